#include <pullback/ops/softmax.hpp>
#include <pullback/transforms/grad.hpp>
#include <tests/support/reference.hpp>

namespace testing::softmax {

constexpr double inf = std::numeric_limits<double>::infinity();

auto of_kind(pb::Index kind, pb::Index axis) {
  return [=](const auto& x) -> pb::AnyTensor {
    if (kind == 2) return pb::logsumexp(x, axis);
    return kind == 0 ? pb::softmax(x, axis) : pb::log_softmax(x, axis);
  };
}

TEST_CASE("softmax, log_softmax and logsumexp agree with PyTorch") {
  for (const ReferenceCase& c : ReferenceCase::load("softmax"))
    c.check(of_kind(c.integer("kind"), c.integer("axis")), c.input("x"));
}

TEST_CASE("softmax, log_softmax and logsumexp in every mode") {
  for (pb::Index kind = 0; kind < 3; ++kind) {
    check_op(of_kind(kind, -1), input({3, 19}));
    check_op(of_kind(kind, 1), input({2, 5, 7}));
    check_op(of_kind(kind, 1), input({0, 4}));
    check_op(of_kind(kind, 1), input({300, 130}));
  }
}

TEST_CASE("softmax over several axes is softmax over their elements") {
  const auto x = random_values({2, 3, 5}), flat = pb::reshape(x, {2, 15});
  CHECK(close(pb::reshape(pb::softmax(x, {1, 2}), {2, 15}), pb::softmax(flat), 1e-12));
  CHECK(close(pb::logsumexp(x, {1, 2}), pb::logsumexp(flat, 1), 1e-12));
  CHECK(near(pb::logsumexp(x), {std::log(pb::sum(pb::exp(x)).item())}, 1e-12));
  const auto odds = pb::Tensor<double>::from({2, 2}, {1, 2, 3, 4});
  CHECK(near(pb::softmax(pb::log(odds), {}), {0.1, 0.2, 0.3, 0.4}, 1e-12));
  CHECK(close(pb::log_softmax(pb::log(odds), {}), pb::log(odds / 10), 1e-12));
}

TEST_CASE("the sums of softmax do not drift over a large vocabulary of like logits") {
  constexpr pb::Index rest = 299'999;
  const auto row = [](float first, float others) {
    return pb::concat({pb::Tensor<>::full({1}, first), pb::Tensor<>::full({rest}, others)}, 0);
  };
  const auto x = row(1, 0.125F), dy = row(0, 0.1F);
  x.set_requires_grad();
  const double first = 1 / (1 + rest * std::exp(-0.875));
  const auto ratio = [](const pb::Tensor<>& all, double expected) { return pb::select(all, 0, 0).item() / expected; };
  const auto one = doctest::Approx(1).epsilon(tolerance_of(pb::DType::Float32)).scale(0);
  pb::Tape tape;
  const auto p = pb::softmax(x, 0), log_p = pb::log_softmax(x, 0);
  CHECK(ratio(p, first) == one);
  CHECK(ratio(tape.backward(p, dy, {.keep = true})[x], -0.1 * first * (1 - first)) == one);
  CHECK(ratio(tape.backward(log_p, dy)[x], -0.1 * rest * first) == one);
}

TEST_CASE("softmax is right for huge, infinite and NaN logits, along either axis") {
  const auto rows = pb::Tensor<double>::from({5, 2}, {1e9, 1e9, 0, -inf, -inf, -inf, inf, 0, NAN, -inf});
  for (const pb::Index axis : {1, 0}) {
    const auto x = pb::cast<float>(axis == 1 ? rows : pb::transpose(rows));
    const auto by_row = [&](const auto& y) { return axis == 1 ? y : pb::transpose(y); };
    CHECK(near(pb::slice(by_row(pb::softmax(x, axis)), 0, 0, 3), {0.5, 0.5, 1, 0, NAN, NAN}));
    CHECK(near(pb::slice(by_row(pb::log_softmax(x, axis)), 0, 0, 2), {-std::log(2), -std::log(2), 0, -inf}));
    CHECK(near(pb::logsumexp(x, axis), {1e9, 0, -inf, inf, NAN}));
  }
  CHECK(near(pb::logsumexp(pb::Tensor<>::zeros({2, 0}), 1), {-inf, -inf}));
  CHECK_FAILS_WITH("softmax: axis 2 is out of range", pb::softmax(rows, 2));
}

TEST_CASE("logsumexp weighs huge logits rightly, along any axes and in each mode") {
  constexpr double third = 1.0 / 3;
  for (const float huge : {1e4F, 1e10F, -1e10F, std::numeric_limits<float>::max()}) {
    const auto x = leaf({2, 2}, {huge, huge, huge, -INFINITY});
    const auto check = [&](const pb::Axes& axes, const std::vector<double>& weights) {
      const auto f = [&](const pb::Tensor<>& a) { return pb::sum(pb::logsumexp(a, axes)); };
      const auto first = pb::Tensor<>::from({2, 2}, {1, 0, 0, 0});
      CHECK(near(pb::jvp(f, x, first).second, {weights[0]}));
      pb::Tape outer, inner;
      const pb::Tensor<> gradient = inner.backward(f(x))[x];
      CHECK(near(gradient, weights));
      CHECK(near(pb::sum(outer.backward(gradient, first)[x] * first), {weights[0] * (1 - weights[0])}));
    };
    check(1, {0.5, 0.5, 1, 0});
    check(0, {0.5, 1, 0.5, 0});
    check({}, {third, third, third, 0});
  }
  const auto blocks = pb::Tensor<>::from({3, 2, 1}, {-INFINITY, -INFINITY, INFINITY, 0, NAN, 0});
  CHECK(near(pb::logsumexp(pb::expand(blocks, {3, 2, 2}), {1, 2}), {-inf, inf, NAN}));
}

TEST_CASE("the gradient of logsumexp counts odds that are too small for half") {
  constexpr pb::Index rest = 250'000;
  const auto x = pb::concat({pb::Tensor<pb::half>::zeros({1}), pb::Tensor<pb::half>::full({rest}, -17.5)}, 0);
  x.set_requires_grad();
  pb::Tape tape;
  const auto dx = tape.backward(pb::logsumexp(x))[x];
  CHECK(near(pb::select(dx, 0, 0), {1 / (1 + rest * std::exp(-17.5))}, 1e-3));
}

TEST_CASE("a bad list of axes is reported under the name of the op") {
  const auto x = pb::Tensor<>::ones({2, 3});
  CHECK_FAILS_WITH("softmax: axis 5", pb::softmax(x, {0, 5}));
  CHECK_FAILS_WITH("log_softmax: axis 5", pb::log_softmax(x, {0, 5}));
}

}  // namespace testing::softmax
