#include <pullback/ops/channel_norm.hpp>
#include <tests/support/reference.hpp>

namespace testing::norm {

auto norm_with(bool centers, double eps) {
  return [=](auto x, auto w, auto b) {
    return centers ? pb::layer_norm(x, w, b, {.eps = eps}) : pb::rms_norm(x, w, b, {.eps = eps});
  };
}

TEST_CASE("the norms agree with PyTorch") {
  for (const ReferenceCase& c : ReferenceCase::load("norm"))
    c.check(norm_with(c.flag("centers"), c.number("eps")), c.input("x"), c.weight("weight"), c.weight("bias"));
}

TEST_CASE("the norms in every mode") {
  for (int i = 0;
       const pb::Shape& shape :
       {pb::Shape{5}, {3, 17}, {2, 3, 4, 32}, {between(2, 9), between(65, 99)}, {331, 130}, {0, 4}, {3, 0}}) {
    for (const bool centers : {false, true}) {
      ++i;
      check_op(norm_with(centers, 1e-5), input(shape), weight({shape[-1]}).only_if(i % 3 != 0),
               weight({shape[-1]}).only_if(i % 5 != 0));
    }
  }
}

auto channel_norm_with(pb::Index groups) {
  return [=](auto x, auto w, auto b) { return pb::detail::channel_norm({{1e-5, groups}}, x, w, b); };
}

TEST_CASE("the channel norms in every mode") {
  for (int i = 0; const pb::Shape& shape :
                  {pb::Shape{5, 6}, {301, 34}, {1, 4, 3, 7}, {3, 6, between(65, 99)}, {9, 8, 700}, {0, 4, 3}}) {
    for (const pb::Index groups : {0, 2}) {
      ++i;
      check_op(channel_norm_with(groups), input(shape), weight({shape[1]}).only_if(i % 3 != 0),
               weight({shape[1]}).only_if(i % 5 != 0));
    }
  }
}

TEST_CASE("a frozen channel norm in every mode") {
  const auto moments = random_values({6, 4}, 0.5, 2) * pb::Tensor<double>::from({4}, {1, 0, 1, 1});
  const auto frozen = [&](auto x, auto w, auto b) {
    return pb::detail::channel_norm({{1e-5, 0, true}, pb::cast<typename decltype(x)::WorkType>(moments)}, x, w, b);
  };
  for (const pb::Shape& shape : {pb::Shape{5, 6}, {3, 6, 37}}) check_op(frozen, input(shape), weight({6}), weight({6}));
}

TEST_CASE("the channel norms survive huge values and a large mean") {
  const pb::Tensor<> absent;
  for (const pb::Shape& shape : {pb::Shape{2, 1}, {1, 1, 2}}) {
    for (const auto& values : {std::array{3e30F, 4e30F}, std::array{1e7F, 1e7F + 1}}) {
      const auto x = pb::Tensor<>::from(shape, values);
      CHECK(near(pb::detail::channel_norm({{0, 0}}, x, absent, absent), {-1, 1}));
    }
  }
}

TEST_CASE("the typed norms give statistics and only the gradients asked for") {
  const auto x = pb::Tensor<pb::bfloat16>::from({2, 2}, {1, 7, -2, 2});
  const auto w = pb::Tensor<>::from({2}, {1, 2}), b = pb::Tensor<>::from({2}, {10, 20});
  const pb::RmsNormOutput<pb::bfloat16> rms = pb::RmsNorm{.eps = 0}.forward(x, w);
  CHECK(near(rms.rstd, {0.2, 0.5}));
  const pb::RmsNormBackward<pb::bfloat16> all = rms.backward(pb::Tensor<pb::bfloat16>::ones({2, 2}));
  CHECK(near(all.weight.value(), {-0.8, 2.4}));
  CHECK((all.input && !all.bias));

  const pb::LayerNormOutput<pb::bfloat16> layer = pb::LayerNorm{.eps = 0}.forward(x, w, b);
  CHECK(near(layer.output, {9, 22, 9, 22}));
  CHECK(near(layer.mean, {4, 0}));
  CHECK(near(layer.rstd, {1.0 / 3, 0.5}));
  const auto frozen = layer.backward(x, {.input = false, .weight = false});
  CHECK((!frozen.input && !frozen.weight));
  CHECK(near(frozen.bias.value(), {-1, 9}));
}

TEST_CASE("squares that overflow or vanish do not spoil a norm") {
  const auto check_rows = [] {
    CHECK(near(pb::rms_norm(pb::Tensor<pb::half>::full({4}, 300)), {1, 1, 1, 1}));
    CHECK(near(pb::rms_norm(pb::Tensor<pb::bfloat16>::full({4}, 0.0625)), {1, 1, 1, 1}));
    CHECK(near(pb::rms_norm(pb::Tensor<>::from({2}, {3e19F, 4e19F})), {0.848528, 1.131371}));
    CHECK(near(pb::rms_norm(pb::Tensor<double>::from({2}, {3e200, 4e200})), {0.848528, 1.131371}));
    CHECK(near(pb::rms_norm(pb::Tensor<>::from({2}, {3e-30F, 4e-30F}), {.eps = 0}), {0.848528, 1.131371}));
    CHECK(near(pb::layer_norm(pb::Tensor<>::from({2}, {3e30F, 4e30F})), {-1, 1}));
    const auto x = leaf({2}, {3e19F, 4e19F});
    pb::Tape tape;
    const auto dx = tape.backward(pb::rms_norm(x), pb::Tensor<>::from({2}, {1e19F, 0}))[x];
    CHECK(near(dx, {0.181019, -0.135765}));  // sqrt(2) (16, -12) / 125
  };
  check_rows();
  CHECK(near(pb::layer_norm(pb::Tensor<>::from({3}, {3e38F, 3e38F, -3e38F})), {0.707107, 0.707107, -1.414214}));
  const pb::UseDefinitions definitions;
  check_rows();
}

TEST_CASE("a large common offset does not cancel in layer_norm") {
  CHECK(near(pb::layer_norm(pb::Tensor<>::from({2}, {99'999, 100'001}), {.eps = 0}), {-1, 1}));
}

TEST_CASE("the rounding of the mean does not reach layer_norm") {
  const auto check_rows = [] {
    for (const float value : {12345.678F, -0.1F, 7.7e12F, 1.1e30F})
      CHECK(same(pb::layer_norm(pb::Tensor<>::full({1, 768}, value)), pb::Tensor<>::zeros({1, 768})));
    CHECK(same(pb::layer_norm(pb::Tensor<double>::full({77}, 1.1e15 / 7)), pb::Tensor<double>::zeros({77})));

    // Adding 12345 is exact for these multiples of its ulp, and changes neither the norm nor its derivatives.
    for (const int levels : {1, 2, 50}) {
      std::vector<float> steps(771), slopes(771);
      for (float& step : steps) step = static_cast<float>(between(0, levels - 1)) / 1024;
      for (float& slope : slopes) slope = static_cast<float>(between(-9, 9));
      const auto w = pb::Tensor<>::ones({771}), along = pb::Tensor<>::from({771}, slopes);
      w.set_requires_grad();
      const auto results = [&](float offset) {
        const auto x = pb::Tensor<>::from({771}, steps) + 0.6787109375F + offset;
        const auto tangent = pb::LayerNorm{}.forward(x, w).tangent(along, along, {});
        pb::Tape tape;
        tape.watch(x);
        const auto y = pb::layer_norm(x, w);
        const pb::Gradients gradients = tape.backward(y, along);
        return std::array<pb::AnyTensor, 4>{pb::detach(y), gradients[x], gradients[w], tangent};
      };
      const auto far = results(12345), centered = results(-0.6787109375F);
      for (std::size_t i = 0; i < far.size(); ++i) CHECK(near(far[i], values_of(centered[i]), 1e-3));
    }
  };
  check_rows();
  const pb::UseDefinitions definitions;
  check_rows();
}

TEST_CASE("the means in layer_norm do not drift over a long row of like values") {
  constexpr pb::Index each = 300'000;
  const auto x = pb::concat({pb::Tensor<>::full({each}, 0.1F), pb::Tensor<>::full({each}, 2.3F)}, 0);
  x.set_requires_grad();
  pb::Tape tape;
  const auto y = pb::layer_norm(x, {.eps = 0});
  const auto dx = tape.backward(y, pb::Tensor<>::full(x.shape(), 1.1F))[x];
  CHECK(pb::max(pb::abs(pb::abs(y) - 1)).item() < tolerance_of(pb::DType::Float32));
  CHECK(pb::max(pb::abs(dx)).item() < tolerance_of(pb::DType::Float32));  // the sum of y is a constant
}

TEST_CASE("rms_norm of zeros") {
  const auto x = leaf({4}, {0, 0, 0, 0}), w = leaf({4}, {1, 1, 1, 1});
  pb::Tape tape;
  const auto y = pb::rms_norm(x, w);
  const pb::Gradients gradients = tape.backward(y, pb::Tensor<>::from({4}, {1, 2, 3, 4}));
  CHECK(near(y, {0, 0, 0, 0}));
  CHECK(near(gradients[x], {1000, 2000, 3000, 4000}));
  CHECK(near(gradients[w], {0, 0, 0, 0}));
}

TEST_CASE("the second derivative of rms_norm in every nesting of modes") {
  using Scalar = pb::Tensor<double>;
  using Function = std::function<Scalar(const Scalar&)>;
  const auto forward = [](const Function& f) -> Function {
    return [f](const Scalar& at) {
      const pb::detail::Sweep sweep;
      const Scalar t = pb::alias(at);
      sweep.attach("test", t, Scalar::ones({1}));
      return Scalar(sweep.tangent_of(f(t)));
    };
  };
  const auto reverse = [](const Function& f) -> Function {
    return [f](const Scalar& t) {
      pb::Tape tape;
      tape.watch(t);
      return tape.backward(f(t))[t];
    };
  };
  const Function f = [](const Scalar& t) {
    return pb::slice(pb::rms_norm(pb::pad(t, 0, 0, 1, 1), {.eps = 0.5}), 0, 0, 1);
  };
  const auto one = Scalar::ones({1});
  CHECK(near(f(one), {0.816497}));
  for (const Function& slope : {forward(f), reverse(f)}) {
    CHECK(near(slope(one), {0.544331}));
    CHECK(near(forward(slope)(one), {-0.544331}));
    CHECK(near(reverse(slope)(one), {-0.544331}));
  }
}

TEST_CASE("the norms name what is wrong") {
  const auto x = pb::Tensor<>::ones({8, 4}), three = pb::Tensor<>::ones({3});
  CHECK_FAILS_WITH("rms_norm: input [8,4] needs a weight of [4], but it is [3]", pb::rms_norm(x, three));
  CHECK_FAILS_WITH("layer_norm: input [8,4] needs a bias of [4], but it is [3]", pb::layer_norm(x, {}, three));
  CHECK_FAILS_WITH("needs an axis", pb::rms_norm(pb::Tensor<>::ones({})));
  for (const double eps : {-1.0, double{NAN}, double{INFINITY}}) CHECK_FAILS_WITH("eps", pb::rms_norm(x, {.eps = eps}));
  const auto out = pb::RmsNorm{}.forward(x);
  CHECK_FAILS_WITH("dy must have the output's shape [8,4], but is [3]", out.backward(three));
  CHECK_FAILS_WITH("cannot have a tangent of shape [3]", out.tangent(three, {}, {}));
  out.rstd.assign(pb::Tensor<>::ones({}));
  CHECK_FAILS_WITH("has been written to", out.backward(x));
  const auto w = leaf({4}, {1, 1, 1, 1});
  const auto saved = pb::RmsNorm{}.forward(x, w);
  const pb::Tape tape;
  CHECK_FAILS_WITH("not recorded", saved.backward(x));
  CHECK_FAILS_WITH("not recorded", saved.tangent(x, {}, {}));
  CHECK_FAILS_WITH("an open tape tracks an argument", pb::RmsNorm{}.forward(leaf({1}, {1})));
}

}  // namespace testing::norm
