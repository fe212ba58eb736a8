#include <pullback/nn/batch_norm.hpp>
#include <pullback/nn/dropout.hpp>
#include <pullback/nn/pooling.hpp>
#include <pullback/nn/swiglu.hpp>
#include <pullback/nn/weight_average.hpp>
#include <pullback/transforms/checkpoint.hpp>
#include <tests/support/bare_backend.hpp>
#include <tests/support/reference.hpp>

namespace testing::simple_layers {

namespace nn = pb::nn;

struct Model {
  std::vector<nn::BatchNorm<>> norms{nn::BatchNorm<>(2), nn::BatchNorm<>(2)};
  nn::Dropout dropout;
  nn::MaxPool1d pool{{.kernel = 3}};

  void visit(auto&& member) { member("norms", norms), member("dropout", dropout), member("pool", pool); }
};

TEST_CASE("pooling agrees with PyTorch, and in every mode") {
  int checked = 0;
  for (const ReferenceCase& c : ReferenceCase::load("pooling")) {
    const auto pool = [&]<class X>(const X& typed) -> pb::OperandOf<X> {
      const pb::OperandOf<X>& x = typed;
      const pb::Index kernel = c.integer("kernel"), stride = c.integer("stride"), padding = c.integer("padding");
      if (c.has("count")) return nn::AdaptiveAvgPool1d{c.integer("count")}(x);
      if (c.has("dilation"))
        return nn::MaxPool1d{{kernel, stride, padding, c.integer("dilation"), c.flag("ceil_mode")}}(x);
      return nn::AvgPool1d{{kernel, stride, padding, c.flag("ceil_mode"), c.flag("count_include_pad")}}(x);
    };
    c.check(pool, c.input("x"));
    if (!c.has("dilation") && checked++ < 4) check_op(pool, input({2, 9}));
  }
}

TEST_CASE("the pooling kernel agrees with pooling by primitives, in every layout and across blocks") {
  using Plain = pb::Tensor<double, Bare>;
  for (int i = 0; i < 90; ++i) {
    const pb::Index lines = between(1, 70), length = i % 5 == 0 ? between(1, 4) : between(50, 700);
    const pb::Index kernel = between(1, std::min<pb::Index>(length + 1, i % 7 == 0 ? 300 : 6)), stride = between(1, 7);
    const pb::Index dilation = between(1, kernel <= 2 || length >= 3 * kernel ? 2 : 1), count = between(1, 2 * length);
    const pb::Index padding = length < 5 ? kernel / 2 : between(kernel > length ? 1 : 0, kernel / 2);
    const bool ceil_mode = between(0, 1) == 1;
    INFO(i, ": ", lines, " lines of ", length, ", kernel ", kernel, ", stride ", stride, ", padding ", padding);
    const auto pool = [&]<class X>(const X& x) {
      if (i % 3 == 0) return pb::max_pool1d(x, {kernel, stride, padding, dilation, ceil_mode});
      if (i % 3 == 1) return pb::avg_pool1d(x, {kernel, stride, padding, ceil_mode, i % 4 < 2});
      return pb::adaptive_avg_pool1d(x, count);
    };
    const auto x = i % 2 == 0 ? random_values({2, lines, length}) : pb::transpose(random_values({2, length, lines}));
    const auto dy = random_values(pool(x).shape());
    const auto results = [&]<class X>(X /*kind*/) {
      const X input(pb::Unchecked{}, x);
      pb::Tape tape;
      tape.watch(input);
      const X y = pool(input), dx = tape.backward(y, X(pb::Unchecked{}, dy))[input];
      return std::pair(pb::Tensor<double>(pb::Unchecked{}, y), pb::Tensor<double>(pb::Unchecked{}, dx));
    };
    const auto [y, dx] = results(pb::Tensor<double>());
    const auto [expected_y, expected_dx] = results(Plain());
    CHECK(near(y, values_of(expected_y), 1e-12));
    CHECK(near(dx, values_of(expected_dx), 1e-12));
  }
  check_op([](const auto& x) { return pb::max_pool1d(x, {.kernel = 3, .stride = 2, .padding = 1}); }, input({3, 9}));
}

TEST_CASE("max pooling gives a tie's gradient to the first, and passes NaN on") {
  const auto x = leaf({6}, {1, 1, 0, NAN, -INFINITY, -5});
  pb::Tape tape;
  const auto y = pb::max_pool1d(x);
  CHECK(near(y, {1, NAN, -5}));
  CHECK(near(tape.backward(pb::sum(y))[x], {1, 0, 0, 1, 0, 1}));
  CHECK_FAILS_WITH("a window of 7 does not fit input [6]", pb::max_pool1d(x, {.kernel = 7}));
  CHECK_FAILS_WITH("half the kernel of 3, but is 2", pb::avg_pool1d(x, {.kernel = 3, .padding = 2}));
  CHECK(pb::avg_pool1d(pb::Tensor<>::zeros({0, 6})).shape() == pb::Shape{0, 3});
}

TEST_CASE("GroupNorm and BatchNorm agree with PyTorch") {
  for (const ReferenceCase& c : ReferenceCase::load("channel_norms")) {
    const auto normalize = [&]<class T>(const pb::Tensor<T>& x, const auto& weight, const auto& bias) {
      using W = pb::Work<T>;
      const auto apply = [&](auto layer) {
        layer.weight = pb::cast<W>(weight), layer.bias = pb::cast<W>(bias);
        return layer(x);
      };
      if (c.has("groups")) return apply(nn::GroupNorm<W>(c.integer("groups"), 6));
      nn::BatchNorm<W> layer(6, {.momentum = c.flag("momentum") ? std::optional(c.number("momentum")) : std::nullopt});
      for (const char* batch : {"first", "second"}) layer(pb::cast<W>(c.tensor(batch)));
      nn::train(layer, c.flag("training"));
      return apply(layer);
    };
    c.check(normalize, c.input("x"), c.weight("weight"), c.weight("bias"));
  }
  CHECK_FAILS_WITH("6 channels do not make 4 groups", nn::GroupNorm<>(4, 6));
  CHECK_FAILS_WITH("must be [batch,2,...], but is [3,4]", nn::BatchNorm<>(2)(pb::Tensor<>::zeros({3, 4})));
  CHECK_FAILS_WITH("two values or more", nn::BatchNorm<>(2)(pb::Tensor<>::zeros({1, 2})));
}

TEST_CASE("BatchNorm keeps statistics of values too large for its kernel") {
  const nn::BatchNorm<> layer(1, {.momentum = 1});
  CHECK(near(layer(pb::Tensor<>::from({2, 1}, {1e12F, 5e12F})), {-1, 1}));
  CHECK((near(layer.running_mean / 1e12, {3}) && near(layer.running_var / 1e24, {8})));
}

TEST_CASE("out of training, BatchNorm's input gradient does not depend on the input") {
  nn::BatchNorm<> layer(1, {.eps = 3});
  layer.training = false;
  for (const pb::Shape& shape : {pb::Shape{3, 1}, pb::Shape{1, 1, 3}}) {
    const auto x = pb::Tensor<>::from(shape, {1.0F, INFINITY, NAN});
    pb::Tape tape;
    tape.watch(x);
    CHECK(tape.backward(pb::sum(layer(x)))[x].to_vector() == std::vector{0.5F, 0.5F, 0.5F});
  }
}

TEST_CASE("norms stay accurate over a million values that are alike") {
  constexpr pb::Index length = 1 << 20;
  const auto x = pb::reshape(pb::expand(pb::Tensor<>::from({2}, {1.1F, -1.1F}), {length / 2, 2}), {1, 1, length});
  const auto worst = [](const pb::Tensor<>& y) { return pb::max(pb::abs(pb::abs(y) - 1)).item(); };
  CHECK(worst(pb::layer_norm(x, {.eps = 0})) < 1e-5);
  const nn::BatchNorm<> layer(1, {.eps = 0});
  pb::Tape tape;
  const auto y = layer(x);
  const auto gradients = tape.backward(y, pb::full_like(y, 0.1F));
  CHECK(worst(y) < 1e-5);
  CHECK(gradients[layer.bias].item() == doctest::Approx(0.1 * length).epsilon(1e-5));
}

TEST_CASE("a checkpoint updates BatchNorm's statistics once") {
  const nn::BatchNorm<> layer(1);
  const auto x = leaf({2, 1}, {1, 5});
  pb::Tape tape;
  CHECK(near(tape.backward(pb::checkpoint([&] { return layer(x); }), x)[layer.weight], {4}, 1e-5));
  CHECK((near(layer.running_mean, {0.3}) && near(layer.running_var, {1.7}) && near(layer.num_batches_tracked, {1})));
}

TEST_CASE("RmsNorm and LayerNorm start as plain normalisations") {
  const auto x = pb::Tensor<>::from({2}, {1, 7});
  CHECK(near(nn::RmsNorm<>(2, {.eps = 75})(x), {0.1, 0.7}));
  CHECK(near(nn::LayerNorm<>(2, {.eps = 16})(x), {-0.6, 0.6}));
  CHECK((pb::parameters(nn::RmsNorm<>(2)).size() == 1 && pb::parameters(nn::LayerNorm<>(2)).size() == 2));
}

TEST_CASE("RmsNorm and LayerNorm check their width without a weight or a bias") {
  const nn::RmsNorm<> rms(2, {.eps = 75, .weight = false});
  const nn::LayerNorm<> layer(2, {.eps = 16, .weight = false, .bias = false});
  const auto x = pb::Tensor<>::from({2}, {1, 7});
  CHECK((near(rms(x), {0.1, 0.7}) && near(layer(x), {-0.6, 0.6})));
  CHECK_FAILS_WITH("RmsNorm: the input must be [...,2], but is [2,3]", rms(pb::Tensor<>::ones({2, 3})));
  CHECK_FAILS_WITH("LayerNorm: the input must be [...,2], but is []", layer(pb::Tensor<>::ones({})));
}

TEST_CASE("SwiGlu gates one projection by another, under the names that it is given") {
  const nn::SwiGlu<> layer(4, 6, rng(), {.names = {"w1", "w3", "w2"}});
  const auto x = pb::normal({3, 4}, rng()), gate = layer.gate_proj(x);
  CHECK(close(layer(x), layer.down_proj(gate / (1 + pb::exp(-gate)) * layer.up_proj(x)), 1e-6));
  CHECK(pb::parameters(layer).at(1).name == "w3.weight");
}

TEST_CASE("dropout keeps the mean, and uses one mask in both directions and in every type") {
  const auto x = nn::parameter(pb::Tensor<>::ones({100, 1000}));
  pb::Rng generator(1), twin = generator;
  pb::Tape tape;
  const auto y = nn::Dropout{0.75}(x, generator);
  CHECK(same(tape.backward(pb::sum(y))[x], y));
  CHECK((pb::max(y).item() == 4 && std::abs(pb::mean(y).item() - 1) < 0.02));
  CHECK(same(pb::dropout(pb::cast<double>(x), 0.75, twin), y));
  CHECK(!same(pb::dropout(x, 0.75, generator), y));
  CHECK(near(pb::dropout(pb::Tensor<>::full({1}, INFINITY), 1, generator), {0}));
  CHECK_FAILS_WITH("from 0 to 1, but is 2", pb::dropout(x, 2, generator));
  const auto with_one_mask = [](auto values) {
    pb::Rng fixed;
    return pb::dropout(values, 0.3, fixed);
  };
  check_op(with_one_mask, input({3, 7}));
}

TEST_CASE("eval and freeze reach every layer, and buffers are never trained") {
  Model model;
  const auto x = pb::normal({3, 2}, rng());
  nn::eval(model);
  CHECK(same(model.dropout(x, rng()), x));
  CHECK(close(model.norms[1](x), x, 1e-5));
  nn::train(model);
  model.norms[1](x);
  CHECK(model.norms[1].num_batches_tracked.item() == 1);

  nn::freeze(model);
  nn::unfreeze(model.norms[1]);
  nn::unfreeze(model, pb::named({"0.bias"}));
  CHECK(pb::parameters(pb::clone(model)).size() == 3);
  CHECK(pb::parameters(model).front().name == "norms.0.bias");
  CHECK(pb::state(model).size() == 10);
}

TEST_CASE("weight averages are even or exponential, and are not rounded to the weights' type") {
  const auto w = nn::parameter(pb::Tensor<pb::bfloat16>::ones({1})), target = pb::clone(w);
  nn::WeightAverage even(pb::parameters(w)), exponential(pb::parameters(w), {.decay = 0.999});
  for (int i = 0; i < 1000; ++i) {
    even.update(), exponential.update();
    nn::init::constant(w, i < 499 ? 2 : 4);
  }
  CHECK(near(pb::state(even).back(), {2.999}, 1e-5));
  exponential.copy_to(pb::parameters(target));
  CHECK(near(target, {4 - 2 * std::pow(0.999, 500) - std::pow(0.999, 999)}, 3e-3));
  CHECK_FAILS_WITH("cannot write the average of '' [1] to '' [2]", even.copy_to(pb::state(pb::Tensor<>::ones({2}))));
}

}  // namespace testing::simple_layers
