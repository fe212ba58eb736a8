// The maths and activation functions.
#include <pullback/ops/activations.hpp>
#include <tests/support/reference.hpp>

namespace testing::maths {

using Floats = pb::Tensor<float>;
using Doubles = pb::Tensor<double>;
constexpr double inf = INFINITY;

/// One template serves all four types, as operands tell the 16-bit ones apart at run time.
template <class X>
std::vector<X (*)(const X&)> all_functions() {
  using A = const X&;
  return {[](A x) { return pb::sqrt(x + 3); },
          pb::exp<X>,
          pb::exp2<X>,
          pb::expm1<X>,
          [](A x) { return pb::log(x + 3); },
          [](A x) { return pb::log2(x + 3); },
          [](A x) { return pb::log10(x + 3); },
          [](A x) { return pb::log1p(x / 4); },
          pb::sin<X>,
          pb::cos<X>,
          [](A x) { return pb::tan(x / 4); },
          [](A x) { return pb::asin(x / 4); },
          [](A x) { return pb::acos(x / 4); },
          pb::atan<X>,
          pb::sinh<X>,
          pb::cosh<X>,
          pb::tanh<X>,
          pb::asinh<X>,
          [](A x) { return pb::acosh(x + 4); },
          [](A x) { return pb::atanh(x / 4); },
          pb::erf<X>,
          pb::erfc<X>,
          pb::floor<X>,
          pb::ceil<X>,
          pb::trunc<X>,
          pb::round<X>,
          pb::square<X>,
          [](A x) { return pb::reciprocal(x + 3); },
          [](A x) { return pb::rsqrt(x + 3); },
          pb::sigmoid<X>,
          pb::abs<X>,
          pb::sign<X>,
          [](A x) { return pb::clamp(x, -1, 0.5F); },
          [](A x) { return pb::pow(x, 3); },
          [](A x) { return pb::pow(x + 3, -1.25F); },
          [](A x) { return pb::pow(1.5F, x); },
          pb::relu<X>,
          pb::silu<X>,
          [](A x) { return pb::leaky_relu(x, 0.25); },
          [](A x) { return pb::elu(x, 0.5); },
          pb::selu<X>,
          pb::gelu<X>,
          pb::gelu_tanh<X>,
          [](A x) { return pb::softplus(x, 2); },
          pb::log_sigmoid<X>,
          pb::mish<X>,
          pb::softsign<X>,
          [](A x) { return pb::hardtanh(x); },
          [](A x) { return pb::hardsigmoid(2 * x); },
          [](A x) { return pb::hardswish(2 * x); }};
}

TEST_CASE("every function agrees with PyTorch, in every mode, on tensors and on dual numbers") {
  const std::vector<ReferenceCase> cases = ReferenceCase::load("maths");
  REQUIRE(cases.size() == all_functions<float>().size());
  for (std::size_t i = 0; i < cases.size(); ++i) {
    INFO("function ", i);
    const auto f = [i]<class X>(const X& x) { return all_functions<pb::OperandOf<X>>()[i](x); };
    const Given<false> x = cases[i].input("x");
    cases[i].check(f, x);
    check_op(f, x);

    const Outcome expected = run_in_double(subject_of<false>(f), {{x.values}}, Doubles::ones);
    std::vector<double> values, slopes;
    for (const double at : values_of(x.values)) {
      const auto y = all_functions<pb::Dual<float>>()[i]({static_cast<float>(at), 1, true});
      values.push_back(y.value), slopes.push_back(y.tangent);
    }
    CHECK(near(expected[0], values));
    CHECK(near(expected[1], slopes));
  }
}

TEST_CASE("functions of several tensors in every mode") {
  const auto several = [](auto a, auto b) {
    return pb::pow(b, a) + pb::atan2(a, b) + pb::clamp(a, -b, b) + pb::swiglu(a, b);
  };
  check_op(several, input({3, 19}), input({19}, 0.5, 2));
}

constexpr std::array edges{0.0,
                           0x1p-1074,
                           0x1p-149,
                           0x3p-140,
                           0x1p-126,
                           1e-20,
                           0.5,
                           1 - 0x1p-24,
                           1.0,
                           1 + 0x1p-23,
                           1.5,
                           2.0,
                           2.5,
                           3.0,
                           9.5,
                           88.7,
                           89.4,
                           103.0,
                           127.9,
                           149.0,
                           709.7,
                           745.0,
                           1e5,
                           0x1p23 + 1,
                           1e19,
                           3.4e38,
                           1e308,
                           inf,
                           std::numeric_limits<double>::quiet_NaN()};

template <class W>
std::vector<W> with_both_signs(std::vector<double> sizes) {
  sizes.insert(sizes.end(), edges.begin(), edges.end());
  std::vector<W> all;
  for (const double size : sizes) all.insert(all.end(), {static_cast<W>(size), static_cast<W>(-size)});
  return all;
}

/// Infinite unless a NaN, an infinity and the sign of a zero are just right.
template <class W>
double ulps_between(W actual, long double exact) {
  const auto rounded = static_cast<W>(exact);
  if (std::isnan(rounded) || std::isnan(actual)) return std::isnan(rounded) && std::isnan(actual) ? 0 : inf;
  if (std::signbit(actual) != std::signbit(rounded)) return inf;
  if (std::isinf(rounded)) return actual == rounded ? 0 : inf;
  const int exponent = std::max(std::ilogb(rounded), std::numeric_limits<W>::min_exponent - 1);
  return static_cast<double>(std::ldexp(std::abs(actual - exact), std::numeric_limits<W>::digits - 1 - exponent));
}

template <class W>
void check_ulps() {
  using X = pb::Operand<W>;
  using Exact = long double (*)(long double);
  std::vector<double> sizes = values_of(pb::exp2(random_values({3000}, -149, 128)));
  for (const double bound : {1.0, 2.0, 11.0, 110.0})
    for (const double size : values_of(random_values({3000}, 0, bound))) sizes.push_back(size);
  const std::vector<W> arguments = with_both_signs<W>(sizes);
  const auto x = pb::Tensor<W>::from({std::ssize(arguments)}, arguments);
  const auto check = [&](std::string_view name, X (*f)(const X&), Exact exact, double bound) {
    const std::vector<W> results = pb::Tensor<W>(f(x)).to_vector();
    std::pair<double, W> worst{};
    for (std::size_t i = 0; i < results.size(); ++i)
      if (const double error = ulps_between(results[i], exact(arguments[i])); error > worst.first)
        worst = {error, arguments[i]};
    CHECK_MESSAGE(worst.first <= bound, std::string(name), " in ", sizeof(W), " bytes at ", worst.second);
  };
  check("sqrt", pb::sqrt, sqrtl, 0.501), check("exp", pb::exp, expl, 4), check("exp2", pb::exp2, exp2l, 2);
  check("expm1", pb::expm1, expm1l, 2), check("log", pb::log, logl, 2), check("log2", pb::log2, log2l, 2);
  check("log10", pb::log10, log10l, 2), check("log1p", pb::log1p, log1pl, 2);
  check("sin", pb::sin, sinl, 3), check("cos", pb::cos, cosl, 3), check("tan", pb::tan, tanl, 4);
  check("asin", pb::asin, asinl, 4), check("acos", pb::acos, acosl, 4), check("atan", pb::atan, atanl, 3);
  check("sinh", pb::sinh, sinhl, 4), check("cosh", pb::cosh, coshl, 4), check("tanh", pb::tanh, tanhl, 3);
  check("asinh", pb::asinh, asinhl, 3), check("acosh", pb::acosh, acoshl, 3), check("atanh", pb::atanh, atanhl, 3);
  check("erf", pb::erf, erfl, 3), check("erfc", pb::erfc, erfcl, 8);
  check("floor", pb::floor, floorl, 0), check("ceil", pb::ceil, ceill, 0), check("trunc", pb::trunc, truncl, 0);
  check("round", pb::round, nearbyintl, 0);
  check("rsqrt", pb::rsqrt, [](long double v) { return 1 / sqrtl(v); }, 2);

  const std::vector<W> pairs = with_both_signs<W>(values_of(random_values({60}, 0, 30)));
  const auto b = pb::Tensor<W>::from({std::ssize(pairs)}, pairs), a = pb::unsqueeze(b, 1);
  const std::vector<W> powers = pb::pow(a, b).to_vector(), angles = pb::atan2(a, b).to_vector();
  for (std::size_t i = 0; i < powers.size(); ++i) {
    const W first = pairs[i / pairs.size()], second = pairs[i % pairs.size()];
    if (ulps_between(powers[i], powl(first, second)) > 0.6) FAIL("pow of ", first, " and ", second, " is ", powers[i]);
    if (ulps_between(angles[i], atan2l(first, second)) > 3)
      FAIL("atan2 of ", first, " and ", second, " is ", angles[i]);
  }
}

TEST_CASE("functions are within a few ulps of <cmath>, at zeros, subnormals, infinities and NaN too") {
  check_ulps<float>();
  check_ulps<double>();
}

TEST_CASE("gelu keeps its relative accuracy far into the tail") {
  const Floats x = pb::cast<float>(random_values({4000}, -12, 6));
  const std::vector<float> arguments = x.to_vector(), results = pb::gelu(x).to_vector();
  for (std::size_t i = 0; i < results.size(); ++i) {
    const long double at = arguments[i];
    if (ulps_between(results[i], at / 2 * erfcl(-at / sqrtl(2))) > 8 + 2 * at * at)
      FAIL("gelu of ", at, " is ", results[i]);
  }
}

TEST_CASE("exact cases come out exact") {
  CHECK(near(pb::pow(Floats::from({4}, {3, -2, 10, 4}), Floats::from({4}, {2, 5, 7, -0.5F})), {9, -32, 1e7, 0.5}, 0));
  CHECK(near(pb::log10(Floats::from({3}, {1, 1000, 1e10F})), {0, 3, 10}, 0));
  CHECK(near(pb::log2(pb::exp2(Floats::from({3}, {-149, 3, 127}))), {-149, 3, 127}, 0));
  const auto x = Floats::from({4}, {-2, 0, INFINITY, NAN});
  CHECK(near(pb::sign(x), {-1, 0, 1, NAN}, 0));
  CHECK(near(pb::clamp(x, -1, 1), {-1, 0, 1, NAN}, 0));
  CHECK(near(pb::clamp(x, NAN, 1), {NAN, NAN, NAN, NAN}, 0));
  CHECK(near(pb::clamp(1, x, 3), {1, 1, 3, NAN}, 0));
  CHECK(near(pb::isnan(x), {0, 0, 0, 1}, 0));
  CHECK(near(pb::isinf(-x), {0, 0, 1, 0}, 0));
  CHECK(near(pb::isfinite(x), {1, 1, 0, 0}, 0));
  CHECK(near(pb::map([](auto v) { return pb::where(pb::isfinite(v), v, 7); }, x), {-2, 0, 7, 7}, 0));
  const auto whole = pb::Tensor<std::int32_t>::from({3}, {-5, 0, 2});
  CHECK(near(pb::clamp(pb::square(whole), 1, 9) * pb::sign(whole) + pb::abs(whole), {-4, 0, 6}, 0));
}

/// The first and the second derivative of `f` at each of `at`.
std::array<Floats, 2> derivatives(pb::Operand<float> (*f)(const pb::Operand<float>&), std::initializer_list<float> at) {
  const auto x = leaf({std::ssize(at)}, at);
  pb::Tape outer, inner;
  const Floats first = inner.backward(pb::sum(f(x)))[x];
  return {first, outer.backward(pb::sum(first + 0 * x))[x]};
}

TEST_CASE("powers have the right slopes at zero and for negative bases") {
  using X = pb::Operand<float>;
  const auto squared = derivatives([](const X& x) { return pb::pow(x, 2); }, {0, -3});
  CHECK((near(squared[0], {0, -6}) && near(squared[1], {2, 2})));
  const auto linear = derivatives([](const X& x) { return pb::pow(x, 1) + pb::pow(x, 0); }, {0, -3});
  CHECK((near(linear[0], {1, 1}) && near(linear[1], {0, 0})));
  const auto base = leaf({4}, {0, 0, 0, 1e-44F}), exponent = leaf({4}, {0, 1, 2, 0});
  pb::Tape tape;
  const pb::Gradients gradients = tape.backward(pb::sum(pb::pow(base, exponent)));
  CHECK(near(gradients[base], {0, 1, 0, 0}));
  CHECK(near(gradients[exponent], {0, 0, 0, std::log(double{1e-44F})}));
}

TEST_CASE("activations and their first two derivatives stay finite far from zero") {
  using X = pb::Operand<float>;
  using F = X (*)(const X&);
  for (const F f : std::initializer_list<F>{
           pb::silu, pb::gelu, pb::gelu_tanh, pb::mish, [](const X& x) { return pb::elu(x); },
           [](const X& x) { return pb::softplus(x); }, [](const X& x) { return -pb::log_sigmoid(-x); }}) {
    CHECK(near(f(Floats::from({2}, {200, 1e6})), {200, 1e6}));
    const auto [first, second] = derivatives(f, {-1e6, -200, 200, 1e6});
    CHECK((near(first, {0, 0, 1, 1}) && near(second, {0, 0, 0, 0})));
  }
  const auto at_zero = derivatives([](const X& x) { return pb::softplus(x); }, {0});
  CHECK((near(at_zero[0], {0.5}) && near(at_zero[1], {0.25})));
  CHECK(near(pb::gelu(Floats::full({}, -8)) / -4.97676845941743e-15, {1}, 1e-5));
  CHECK(near(derivatives([](const X& x) { return pb::clamp(x, 0, 6) + 2 * pb::relu6(x); }, {0, 1, 6, 7})[0],
             {1, 3, 1, 0}));
  CHECK_FAILS_WITH("beta must be finite and not 0", pb::softplus(Floats::ones({}), 0));
  CHECK_FAILS_WITH("needs bounds in order", pb::hardtanh(Floats::ones({}), 1, 0));
}

/// Far from zero, each activation is a straight line on either side.
template <class W>
void check_asymptotes() {
  using X = pb::Operand<W>;
  struct Line {
    double slope, offset;
  };
  const auto check = [](std::string_view name, X (*f)(const X&), Line left, Line right) {
    constexpr W most = std::numeric_limits<W>::max();
    for (const W size : {W{1e10F}, W{1e19F}, W{1e30F}, std::sqrt(most), most / 2, most}) {
      for (const W at : {-size, size}) {
        INFO(std::string(name), " at ", at);
        const Line line = at < 0 ? left : right;
        const auto x = leaf<W>({1}, {at});
        pb::Tape outer, inner;
        const pb::Tensor<W> y(f(x));
        CHECK(near(y, {line.slope * at + line.offset}));
        CHECK(near(inner.backward(y, pb::Tensor<W>::ones({1}))[x], {line.slope}));  // in recording ops
        CHECK(near(outer.backward(y, pb::Tensor<W>::ones({1}))[x], {line.slope}));  // in one pass
      }
    }
  };
  constexpr Line zero{0, 0}, one{0, 1}, identity{1, 0};
  check("silu", pb::silu, zero, identity), check("gelu", pb::gelu, zero, identity);
  check("gelu_tanh", pb::gelu_tanh, zero, identity), check("mish", pb::mish, zero, identity);
  check("hardswish", pb::hardswish, zero, identity), check("hardsigmoid", pb::hardsigmoid, zero, one);
  check("sigmoid", pb::sigmoid, zero, one), check("log_sigmoid", pb::log_sigmoid, identity, zero);
  check("tanh", pb::tanh, {0, -1}, one), check("softsign", pb::softsign, {0, -1}, one);
  check("softplus", [](const X& x) { return pb::softplus(x, 2); }, zero, identity);
  check("elu", [](const X& x) { return pb::elu(x); }, {0, -1}, identity);
}

TEST_CASE("activations and their slopes are right out to the largest number") {
  check_asymptotes<float>();
  check_asymptotes<double>();
  CHECK(near(derivatives(pb::softsign, {-1e10F, 1e10F})[0] * 1e20, {1, 1}));
}

/// Against closed forms in long double, whose range holds the square of any double.
template <class W>
void check_slopes_of_squares() {
  using Limits = std::numeric_limits<W>;
  for (const W size : {Limits::min() * 4, std::sqrt(Limits::min()) / 1024, W{1}, W{0x1p30}, W{0x1p31},
                       std::sqrt(Limits::max()) * 2, Limits::max() / 64}) {
    INFO("at ", size);
    const auto x = leaf<W>({1}, {-size}), y = leaf<W>({1}, {size * 3});
    pb::Tape outer, inner;
    const pb::Tensor<W> angle = pb::atan2(y, x), arc = pb::asinh(x);
    const long double wide = size;
    for (pb::Tape* tape : {&inner, &outer}) {  // in recording ops, then in one pass
      const pb::Gradients of_angle = tape->backward(angle, pb::Tensor<W>::ones({1}), {.keep = true});
      CHECK(ulps_between(of_angle[x].item(), -0.3L / wide) <= 4);
      CHECK(ulps_between(of_angle[y].item(), -0.1L / wide) <= 4);
      CHECK(ulps_between(tape->backward(arc, pb::Tensor<W>::ones({1}))[x].item(), 1 / hypotl(wide, 1)) <= 2);
    }
  }
}

TEST_CASE("the slopes of asinh and atan2 are right where squares overflow or vanish") {
  check_slopes_of_squares<float>();
  check_slopes_of_squares<double>();
}

}  // namespace testing::maths
