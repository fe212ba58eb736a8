#include <pullback/nn/linear.hpp>
#include <pullback/optim/adam.hpp>
#include <pullback/optim/loss_scaler.hpp>
#include <pullback/optim/sgd.hpp>
#include <tests/support/bare_backend.hpp>
#include <tests/support/check.hpp>

namespace testing::unfused_optimizers {

/// A 16-bit layer and its optimizer's state, after steps with an assignment and a huge gradient among them.
template <class B>
pb::NamedTensors trained() {
  pb::Rng generator;
  const pb::nn::Linear<pb::bfloat16, B> layer(5, 7, generator);
  pb::AdamW<B> optimizer(pb::parameters(layer), {}, {.clip_norm = 1});
  for (int step = 0; step < 10; ++step) {
    if (step == 5) pb::nn::init::constant(layer.bias, 2);
    pb::Gradients gradients;
    for (const auto& x : {layer.weight, layer.bias})
      gradients.set(x, pb::normal<float, B>(x.shape(), generator, 0, step == 3 ? 1e25 : 1));
    optimizer.step(gradients);
  }
  pb::NamedTensors all = pb::state(optimizer);
  std::ranges::copy(pb::state(layer), std::back_inserter(all));
  return all;
}

TEST_CASE("an optimizer takes the same steps on a backend's primitives as on the fused kernels") {
  const pb::NamedTensors fused = trained<pb::Cpu>(), bare = trained<Bare>();
  REQUIRE(fused.size() == bare.size());
  for (std::size_t i = 0; i < fused.size(); ++i) CHECK_MESSAGE(close(bare[i], fused[i], 1e-6), fused[i].name);
  CHECK_FAILS_WITH("must be real and on cpu, but 'bias' holds bfloat16 on bare", pb::Sgd({bare.back()}));
}

TEST_CASE("loss scaling recovers gradients that underflow in half") {
  const pb::nn::Linear<> layer(leaf({1, 1}, {0})), identity(pb::Tensor<>::ones({1, 1}));
  const auto x = pb::Tensor<pb::half>::ones({1, 1});
  pb::Sgd optimizer(pb::parameters(layer), {.lr = 0x1p30});
  const auto step_with = [&](pb::LossScaler scaler) {
    pb::Tape tape;
    return scaler.step(optimizer, tape.backward(scaler.scale(pb::sum(identity(layer(x))) * 0x1p-30)));
  };
  CHECK(!step_with(pb::LossScaler({.initial_scale = 0x1p50})));
  CHECK(step_with(pb::LossScaler()) == 0x1p-30);
  CHECK(layer.weight.item() == -1);
}

}  // namespace testing::unfused_optimizers
