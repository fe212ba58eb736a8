// A user's program: it trains a model with each of the four op families, and prints the loss at every step.
#include <iomanip>
#include <iostream>
#include <pullback/pullback.hpp>

namespace pb = pullback;

constexpr pb::Index batch = 4, length = 24, width = 32;

struct Model {
  pb::nn::Conv1d<> conv;
  pb::nn::RmsNorm<> norm;
  pb::Tensor<> experts;

  void visit(auto&& member) { member("conv", conv), member("norm", norm), member("experts", experts); }

  pb::Tensor<> operator()(const pb::Tensor<>& x, const pb::Tensor<std::int32_t>& ids) const {
    const auto h = pb::reshape(norm(pb::transpose(pb::silu(conv(x)))), {batch, 1, length, width});
    return pb::expert_projection(pb::reshape(h + pb::attention(h, h, h, {.causal = true}), {-1, width}), ids, experts);
  }
};

int main() {
  std::cerr << pb::build_info() << '\n';
  pb::Rng rng(0);
  const Model model{{1, width, 3, rng, {.padding = 1}}, pb::nn::RmsNorm<>(width), pb::Tensor<>::zeros({3, 1, width})};
  model.experts.set_requires_grad();
  pb::AdamW optimizer(pb::parameters(model), {.lr = 3e-3});
  std::vector<std::int32_t> ids(batch * length);
  for (int step = 0; step < 30; ++step) {
    const auto x = pb::uniform({batch, 1, length}, rng, -3, 3);
    for (std::int32_t& id : ids) id = static_cast<std::int32_t>(rng.below(3));
    pb::Tape tape;
    const auto y = model(x, pb::Tensor<std::int32_t>::from({batch * length}, ids));
    const auto loss = pb::mse_loss(y, pb::reshape(x, {-1, 1}));
    optimizer.step(tape.backward(loss));
    std::cout << std::setprecision(9) << loss.item() << '\n';
  }
}
