#include <pullback/ops/norm.hpp>
#include <pullback/transforms/gradcheck.hpp>
#include <pullback/transforms/jacobian.hpp>
#include <tests/support/check_op.hpp>

namespace testing::derivatives {

using X = pb::Tensor<double>;
using Function = std::function<X(const X&)>;
using Mode = pb::GradientMode;
constexpr std::array all_modes{Mode::Forward, Mode::Reverse, Mode::Mixed};

X scalar(double value) { return X::full({}, value); }

/// The derivative of a function of one number.
Function derivative(const Function& f, bool is_forward) {
  if (!is_forward) return pb::grad(f);
  return [f](const X& x) { return pb::jvp(f, x, X::ones(x.shape())).second; };
}

/// Each bit of `modes` chooses the mode of one level.
Function derivative(Function f, unsigned order, unsigned modes) {
  for (unsigned level = 0; level < order; ++level) f = derivative(f, (modes >> level & 1U) != 0);
  return f;
}

TEST_CASE("grad and value_and_grad take a function that changes its own state") {
  const auto counting = [calls = 0](const X& x) mutable { return x * x * ++calls; };
  const auto slope = pb::grad(counting);
  CHECK(near(slope(scalar(3)), {6}));
  CHECK(near(slope(scalar(3)), {12}));
  CHECK(near(pb::value_and_grad(counting)(scalar(3)).first, {9}));
}

TEST_CASE("derivatives nest in every order of modes") {
  // The n-th derivative of x e^x is (x + n) e^x. The functor is not closed, so its definition is replayed.
  const Function by_ops = [](const X& x) { return x * pb::exp(x); };
  const Function fused = [](const X& x) { return pb::map([](auto a) { return a * pb::exp(a); }, x); };
  for (unsigned order = 1; order <= 4; ++order)
    for (unsigned modes = 0; modes < 1U << order; ++modes)
      for (const Function& f : {by_ops, fused})
        CHECK(near(derivative(f, order, modes)(scalar(0.5)), {(0.5 + order) * std::exp(0.5)}, 1e-12));
}

TEST_CASE("RMSNorm has its second derivative in every nesting") {
  const Function f = [](const X& t) { return pb::select(pb::rms_norm(pb::stack({t, scalar(1)}), {.eps = 0.5}), 0, 0); };
  CHECK(near(f(scalar(1)), {0.816497}));
  for (unsigned modes = 0; modes < 4; ++modes) {
    CHECK(near(derivative(f, 1, modes)(scalar(1)), {0.544331}));
    CHECK(near(derivative(f, 2, modes)(scalar(1)), {-0.544331}));
  }
}

TEST_CASE("one level's perturbation is never taken for another's") {
  for (const bool outer : {false, true}) {
    for (const bool inner : {false, true}) {
      // d/dx (x d/dy (x + y)) = 1, and d/dx (x d/dy (x y)) = 2x, with y at the very tensor x.
      const Function sum = [&](const X& x) { return x * derivative([&](const X& y) { return x + y; }, inner)(x); };
      const Function product = [&](const X& x) { return x * derivative([&](const X& y) { return x * y; }, inner)(x); };
      const Function ignored = [&](const X& x) { return x * derivative([&](const X&) { return x; }, inner)(x); };
      CHECK(near(derivative(sum, outer)(scalar(3)), {1}));
      CHECK(near(derivative(product, outer)(scalar(3)), {6}));
      CHECK(near(derivative(ignored, outer)(scalar(3)), {0}));
    }
  }
}

TEST_CASE("grad gives one gradient for each real argument, and passes the others through") {
  const X a = X::from({2}, {1, 2}), b = X::from({2}, {3, 4});
  const auto ids = pb::Tensor<std::int32_t>::from({1}, {1});
  const auto f = [](const X& x, const auto& at, const X& y, int factor, const X& /*unused*/) {
    return pb::index_select(x * y, 0, at) * factor;
  };
  const auto [value, gradients] = pb::value_and_grad(f)(a, ids, b, 10, a);
  const auto [da, db, dunused] = gradients;
  CHECK(near(value, {80}));
  CHECK(near(da, {0, 40}));
  CHECK(near(db, {0, 20}));
  CHECK(near(dunused, {0, 0}));
  CHECK_FAILS_WITH("must return one element, but its output is [2]", pb::grad(std::identity{})(a));
}

TEST_CASE("an open tape differentiates through a transform, for the parameters that it captures") {
  const X w = leaf<double>({}, {3});
  for (const bool is_forward : {false, true}) {
    pb::Tape tape;
    const X slope = derivative([&](const X& x) { return w * w * x * x; }, is_forward)(scalar(5));
    CHECK(near(slope, {90}));
    CHECK(near(tape.backward(slope)[w], {60}));
  }
  const pb::NoGrad paused;
  CHECK(near(derivative([](const X& x) { return x * x; }, false)(w), {6}));
}

TEST_CASE("a pullback can be called again, and differentiated in dy") {
  const auto [y, pullback] = pb::vjp([](const X& x) { return x * x; }, X::from({2}, {1, 2}));
  CHECK(near(y, {1, 4}));
  CHECK(near(pullback(X::from({2}, {1, 0})), {2, 0}));
  CHECK(near(pullback(X::from({2}, {0, 3})), {0, 12}));
  for (const Mode mode : all_modes) CHECK(near(pb::jacobian(pullback, y, mode), {2, 0, 0, 4}));
  const auto wrong_shape = [&, &f = pullback] { return f(X::ones({3})); };
  CHECK_FAILS_WITH("dy is [3], but the output is [2]", wrong_shape());
}

TEST_CASE("jvp takes and gives tuples, where an undefined tangent is zero") {
  const X a = X::from({2}, {1, 2}), b = X::from({2}, {3, 4}), ones = X::ones({2});
  const auto f = [](const X& x, const X& y) { return std::tuple(x * y, x, x, y); };
  const auto [product, first, again, second] = pb::jvp(f, std::tuple(a, b), std::tuple(ones, X())).second;
  CHECK(near(product, {3, 4}));
  CHECK(near(first, {1, 1}));
  CHECK(near(again, {1, 1}));
  CHECK(near(second, {0, 0}));
  CHECK_FAILS_WITH("jvp: a tensor of shape [2] cannot have a tangent of shape [3]",
                   pb::jvp(std::identity{}, a, X::ones({3})));
}

TEST_CASE("16-bit inputs have 16-bit tangents and float gradients") {
  const auto x = pb::Tensor<pb::bfloat16>::from({2}, {1, 2});
  const auto square = [](const auto& a) { return a * a; };
  const auto tangent = pb::jvp(square, x, pb::Tensor<>::ones({2})).second;
  CHECK(tangent.dtype() == pb::DType::BFloat16);
  CHECK(near(tangent, {2, 4}));
  for (const Mode mode : all_modes) {
    const pb::Tensor<float> slopes = pb::jacobian(square, x, mode);
    CHECK(slopes.dtype() == pb::DType::Float32);
    CHECK(near(slopes, {2, 0, 0, 4}));
  }
}

TEST_CASE("forward mode keeps no tape") {
  const X x = X::ones({1 << 14});
  const Function chain = [](X y) {
    for (int i = 0; i < 100; ++i) y = pb::sin(y);
    return y;
  };
  const std::size_t before = pb::memory_use().live, each = 8 << 14;
  pb::reset_peak_memory();
  const X value = pb::jvp(chain, x, x).first;
  CHECK(pb::memory_use().peak < before + 5 * each);
  CHECK(pb::memory_use().live < before + 2 * each);
}

TEST_CASE("a Jacobian has the output's axes, then the input's, in every mode") {
  for (const auto& [rows, inputs, outputs] :
       {std::array<pb::Index, 3>{2, 3, 5}, {2, 5, 3}, {3, 7, 8}, {3, 8, 2}, {1, 0, 2}, {1, 2, 0}}) {
    const X x = random_values({rows, inputs}), w = random_values({outputs, inputs});
    const Function f = [&](const X& a) { return pb::linear(pb::sin(a), w); };
    X identity = X::zeros({rows, 1, rows, 1});
    for (pb::Index i = 0; i < rows; ++i) identity.data()[i * rows + i] = 1;
    for (const Mode mode : all_modes) {
      Mode chosen = Mode::Mixed;
      CHECK(close(pb::jacobian(f, x, mode, &chosen), identity * pb::unsqueeze(w, 1) * pb::cos(x), 1e-12));
      CHECK(chosen == (mode != Mode::Mixed ? mode : inputs < outputs ? Mode::Forward : Mode::Reverse));
    }
  }
}

TEST_CASE("Jacobians and Hessians of two inputs come in blocks") {
  // f = sum(a^2) b^3
  const auto f = [](const X& a, const X& b) { return pb::sum(a * a) * b * b * b; };
  const std::tuple at(X::from({2}, {1, 2}), scalar(3));
  for (const Mode mode : all_modes) {
    const auto [in_a, in_b] = pb::jacobian(f, at, mode);
    CHECK(same(in_a, X::from({2}, {54, 108})));
    CHECK(same(in_b, scalar(135)));
    const auto blocks = pb::hessian(f, at, mode);
    CHECK(same(std::get<0>(blocks[0]), X::from({2, 2}, {54, 0, 0, 54})));
    CHECK(same(std::get<1>(blocks[0]), X::from({2}, {54, 108})));
    CHECK(same(std::get<0>(blocks[1]), X::from({2}, {54, 108})));
    CHECK(same(std::get<1>(blocks[1]), scalar(90)));
  }
  const auto [along_a, along_b] = pb::hvp(f, at, std::tuple(X::from({2}, {1, 0}), scalar(1)));
  CHECK(near(along_a, {108, 108}));
  CHECK(near(along_b, {144}));
}

TEST_CASE("the Hessian of a quadratic form is its matrix plus the transpose") {
  const X a = random_values({4, 4}), x = random_values({4}), v = random_values({4}), expected = a + pb::transpose(a);
  const Function f = [&](const X& y) { return pb::sum(y * pb::matmul(a, y)); };
  for (const Mode mode : all_modes) CHECK(close(pb::hessian(f, x, mode), expected, 1e-12));
  CHECK(close(pb::hvp(f, x, v), pb::matmul(expected, v), 1e-12));
  CHECK_FAILS_WITH("hessian: the function must return one element", pb::hessian(Function(std::identity{}), x));
}

TEST_CASE("a Jacobian can itself be differentiated") {
  const Function f = [](const X& x) { return pb::cumsum(pb::sin(x), 0) * x; };
  for (const Mode mode : all_modes)
    CHECK(pb::gradcheck([&](const X& x) { return pb::jacobian(f, x, mode); }, random_values({3})));
}

TEST_CASE("all the sweeps of a Jacobian see the same random numbers, and count as one run") {
  for (const Mode mode : all_modes) {
    pb::Rng rng(3), twin(3);
    int runs = 0;
    const Function f = [&](const X& x) {
      runs += pb::is_recomputing() ? 0 : 1;
      return pb::sum(x * pb::uniform<double>({5}, rng));
    };
    CHECK(same(pb::jacobian(f, X::ones({5}), mode), pb::uniform<double>({5}, twin)));
    CHECK(rng == twin);
    CHECK(runs == 1);
  }
}

/// x^2, with one rule wrong.
struct FaultySquare {
  static constexpr std::string_view name = "faulty_square";
  double in_backward = 2, in_tangent = 2, in_definition = 1;

  struct Result {
    X output, for_backward, for_tangent;
    pb::UnaryBackward<X> backward(const X& dy) const { return {dy * for_backward}; }
    X tangent(const X& dx) const { return dx * for_tangent; }
  };
  Result forward(const X& x) const { return {x * x, x * in_backward, x * in_tangent}; }
  X define(const X& x) const { return x * x * in_definition; }
};

TEST_CASE("gradcheck calls the very function that it is given") {
  struct Counting {
    std::unique_ptr<int> cannot_be_copied;
    int calls = 0;
    X operator()(const X& x) { return ++calls, x * x; }
    X operator()(const std::vector<X>& xs) { return (*this)(xs[0]); }
  } f;
  CHECK(pb::gradcheck(f, random_values({2})));
  const int calls = f.calls;
  CHECK(calls > 0);
  CHECK(pb::gradcheck(f, std::vector{random_values({2})}));
  CHECK(f.calls == 2 * calls);
}

TEST_CASE("gradcheck names the mode that is wrong") {
  const auto check = [](FaultySquare op) {
    return pb::gradcheck([&](const X& x) { return pb::record(op, x); }, random_values({3})).failures;
  };
  CHECK(check({}).empty());
  CHECK(check({.in_backward = 2.001}).starts_with("reverse: the derivative in input 0 of shape [3]"));
  CHECK(check({.in_tangent = 2.001}).starts_with("forward: "));
  CHECK(check({.in_definition = 1.001}).starts_with("forward over reverse: "));
  CHECK(check({.in_definition = 1.001}).find("reverse over reverse: ") != std::string::npos);
}

TEST_CASE("gradcheck is not fooled by huge or infinite differences") {
  const X one = X::ones({2});
  CHECK(pb::gradcheck([](const X& x) { return x * x * 1e160; }, one));
  CHECK_FALSE(pb::gradcheck([](const X& x) { return x * pb::detach(x) * 1e160; }, one));
  CHECK_FALSE(pb::gradcheck([&](const X& x) { return x + pb::where(x > 1, one * INFINITY, 0); }, one));
}

}  // namespace testing::derivatives
