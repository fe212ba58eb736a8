#include <pullback/nn/embedding.hpp>
#include <pullback/nn/linear.hpp>
#include <pullback/optim/sgd.hpp>
#include <tests/support/check_op.hpp>

namespace testing::linear_layer {

namespace nn = pb::nn;
using Names = std::vector<std::string>;

Names names_of(const pb::NamedTensors& tensors) {
  Names names;
  for (const pb::NamedTensor& x : tensors) names.push_back(x.name);
  return names;
}

double deviation_of(const pb::Tensor<>& x) { return std::sqrt(pb::mean(x * x).item()); }

struct Tied {
  nn::Embedding<> embed{7, 4, rng()};
  nn::Linear<> hidden{4, 4, rng()}, head{embed.weight};

  void visit(auto&& member) { member("embed", embed), member("hidden", hidden), member("head", head); }
  pb::Tensor<> operator()(const pb::Tensor<int>& ids) const { return head(hidden(embed(ids))); }
};

TEST_CASE("Linear starts as PyTorch's does, and computes in its input's type") {
  const nn::Linear<> layer(100, 300, rng());
  CHECK(layer.weight.shape() == pb::Shape{300, 100});
  CHECK(deviation_of(layer.weight) == doctest::Approx(0.1 / std::sqrt(3)).epsilon(1e-3));
  CHECK((pb::max(pb::abs(layer.bias)).item() <= 0.1F && pb::max(layer.bias).item() > 0.09F));
  CHECK(names_of(pb::parameters(layer)) == Names{"weight", "bias"});
  CHECK(names_of(pb::parameters(nn::Linear<>(2, 2, rng(), {.bias = false}))) == Names{"weight"});

  const auto x = pb::normal({5, 100}, rng());
  const auto expected = pb::sum(pb::unsqueeze(x, 1) * layer.weight, -1) + layer.bias;
  const pb::Tensor<pb::bfloat16> narrow = layer(pb::cast<pb::bfloat16>(x));
  CHECK(close(layer(x), expected, 1e-6));
  CHECK(close(narrow, expected, 1e-2));
}

TEST_CASE("an embedding's padding entry starts at zero and gets no gradient") {
  const nn::Embedding<> table(3, 2, rng(), {.padding_idx = -2});
  const auto ids = pb::Tensor<int>::from({2, 2}, {2, 1, 2, 0});
  pb::Tape tape;
  const pb::Tensor<pb::bfloat16> rows = table.lookup<pb::bfloat16>(ids);
  CHECK(near(tape.backward(pb::sum(rows))[table.weight], {1, 1, 0, 0, 2, 2}));
  CHECK(near(pb::select(table.weight, 0, 1), {0, 0}));
  CHECK_FAILS_WITH("padding_idx 3 is out of range", nn::Embedding<>(3, 2, rng(), {.padding_idx = 3}));
}

TEST_CASE("initialisers have their variances") {
  const auto w = nn::parameter(pb::Tensor<>::empty({200, 100, 3}));
  const auto has_deviation = [&](double expected) { return std::abs(deviation_of(w) / expected - 1) < 0.01; };
  nn::init::kaiming_normal(w, rng());
  CHECK(has_deviation(std::sqrt(2.0 / 300)));
  nn::init::kaiming_uniform(w, rng(), 1);
  CHECK(has_deviation(std::sqrt(1.0 / 300)));
  nn::init::xavier_normal(w, rng(), 3);
  CHECK(has_deviation(3 * std::sqrt(2.0 / 900)));
  nn::init::xavier_uniform(w, rng());
  CHECK(has_deviation(std::sqrt(2.0 / 900)));
  for (const double cutoff : {0.9, 2.0}) {
    nn::init::truncated_normal(w, rng(), 0, 0.5, cutoff);
    const double density = std::exp(-cutoff * cutoff / 2) / std::sqrt(2 * std::numbers::pi);
    CHECK(has_deviation(0.5 * std::sqrt(1 - 2 * cutoff * density / std::erf(cutoff / std::numbers::sqrt2))));
    CHECK(pb::max(pb::abs(w)).item() <= 0.5 * cutoff);
  }
  CHECK_FAILS_WITH("two axes or more", nn::init::xavier_normal(pb::Tensor<>::empty({3}), rng()));
}

TEST_CASE("the orthogonal initialiser fills wide and tall matrices") {
  const auto wide = pb::Tensor<>::empty({2, 5}), tall = pb::Tensor<>::empty({5, 2});
  nn::init::orthogonal(wide, rng(), 2), nn::init::orthogonal(tall, rng());
  CHECK(near(pb::matmul(wide, pb::transpose(wide)), {4, 0, 0, 4}));
  CHECK(near(pb::matmul(pb::transpose(tall), tall), {1, 0, 0, 1}));
}

TEST_CASE("a tied weight is one parameter under two names") {
  const Tied model, twin = pb::clone(model);
  CHECK(names_of(pb::parameters(model)) == Names{"embed.weight", "hidden.weight", "hidden.bias"});
  CHECK(pb::state(model).back().name == "head.weight");
  CHECK((twin.head.weight.id() == twin.embed.weight.id() && twin.head.weight.id() != model.head.weight.id()));
}

TEST_CASE("LoRA starts as no change, trains alone, and merges, beside a tie too") {
  Tied model;
  const auto ids = pb::Tensor<int>::from({3}, {6, 0, 2});
  const auto before = model(ids), table = pb::clone(model.embed.weight);
  nn::add_lora(model, rng(), {.rank = 2, .alpha = 6, .only = pb::named({"head"})});
  CHECK(same(model(ids), before));
  CHECK(names_of(pb::parameters(model)) == Names{"head.lora_A.weight", "head.lora_B.weight"});
  CHECK(names_of(nn::lora_state(model)) == names_of(pb::parameters(model)));
  CHECK_FAILS_WITH("'head.weight' has an adapter already", nn::add_lora(model, rng()));
  CHECK_FAILS_WITH("no weight", nn::add_lora(model, rng(), {.only = pb::named({"hid"})}));

  pb::Sgd optimizer(pb::parameters(model), {.lr = 0.1});
  pb::Tape tape;
  optimizer.step(tape.backward(pb::sum(model(ids))));
  const auto after = model(ids), update = 3 * pb::matmul(model.head.lora->up, model.head.lora->down);
  CHECK(!close(after, before, 1e-3));
  nn::merge_lora(model);
  CHECK(close(model(ids), after, 1e-5));
  CHECK(close(model.head.weight, table + update, 1e-6));
  CHECK(same(model.embed.weight, table));
  CHECK(nn::lora_state(model).empty());
}

}  // namespace testing::linear_layer
