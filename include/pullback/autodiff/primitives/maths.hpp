// Maths functions. Each takes tensors, or the scalars, packs and dual numbers that a functor is called with.
#pragma once

#include <cmath>
#include <numbers>
#include <pullback/autodiff/primitives/evaluate.hpp>

namespace pullback {

// A function of one real argument: its name, the name of its rule, the function of <cmath> that gives its value, and
// `t` times its slope at `x`. A rule's call operator sees only scalars and packs: `using std::f` finds the scalar form,
// and argument-dependent lookup finds the backend's form for its packs.
// NOLINTBEGIN(bugprone-macro-parentheses): the arguments are names
#define PULLBACK_MATHS_FUNCTION(function, Name, value, ...)                                             \
  template <RealElementwise X>                                                                          \
  PULLBACK_HOST_DEVICE X function(const X& x);                                                          \
  namespace detail {                                                                                    \
  struct Name : Rule {                                                                                  \
    static constexpr std::string_view name = #function;                                                 \
    template <class X>                                                                                  \
    PULLBACK_HOST_DEVICE X operator()(X x) const {                                                      \
      using std::value;                                                                                 \
      return value(x);                                                                                  \
    }                                                                                                   \
    template <std::size_t, class X>                                                                     \
    PULLBACK_HOST_DEVICE X derivative([[maybe_unused]] const X& t, [[maybe_unused]] const X& x) const { \
      return __VA_ARGS__;                                                                               \
    }                                                                                                   \
  };                                                                                                    \
  }                                                                                                     \
  template <RealElementwise X>                                                                          \
  PULLBACK_HOST_DEVICE X function(const X& x) {                                                         \
    return evaluate(detail::Name{}, x);                                                                 \
  }
// NOLINTEND(bugprone-macro-parentheses)

// The slopes of some functions need these before they are defined.
template <RealElementwise X>
PULLBACK_HOST_DEVICE X exp(const X& x);
template <RealElementwise X>
PULLBACK_HOST_DEVICE X cos(const X& x);
template <RealElementwise X>
PULLBACK_HOST_DEVICE X cosh(const X& x);
template <Elementwise X>
PULLBACK_HOST_DEVICE X abs(const X& x);

namespace detail {
template <class X>
PULLBACK_HOST_DEVICE X squared(const X& x) {
  return x * x;
}
}  // namespace detail

PULLBACK_MATHS_FUNCTION(sqrt, Sqrt, sqrt, t / (2 * sqrt(x)))
PULLBACK_MATHS_FUNCTION(exp2, Exp2, exp2, t*(exp2(x) * constant<X>(std::numbers::ln2)))
PULLBACK_MATHS_FUNCTION(expm1, Expm1, expm1, t* exp(x))
PULLBACK_MATHS_FUNCTION(log, Log, log, t / x)
PULLBACK_MATHS_FUNCTION(log2, Log2, log2, t / x * constant<X>(std::numbers::log2e))
PULLBACK_MATHS_FUNCTION(log10, Log10, log10, t / x * constant<X>(std::numbers::log10e))
PULLBACK_MATHS_FUNCTION(log1p, Log1p, log1p, t / (1 + x))

PULLBACK_MATHS_FUNCTION(sin, Sin, sin, t* cos(x))
PULLBACK_MATHS_FUNCTION(cos, Cos, cos, -t* sin(x))
PULLBACK_MATHS_FUNCTION(tan, Tan, tan, t / squared(cos(x)))
PULLBACK_MATHS_FUNCTION(asin, Asin, asin, t / sqrt((1 - x) * (1 + x)))
PULLBACK_MATHS_FUNCTION(acos, Acos, acos, -t / sqrt((1 - x) * (1 + x)))
PULLBACK_MATHS_FUNCTION(atan, Atan, atan, t / (1 + x * x))

PULLBACK_MATHS_FUNCTION(sinh, Sinh, sinh, t* cosh(x))
PULLBACK_MATHS_FUNCTION(cosh, Cosh, cosh, t* sinh(x))
PULLBACK_MATHS_FUNCTION(asinh, Asinh, asinh, t / where(squared(x) < INFINITY, sqrt(squared(x) + 1), abs(x)))
PULLBACK_MATHS_FUNCTION(acosh, Acosh, acosh, t / (sqrt(x - 1) * sqrt(x + 1)))
PULLBACK_MATHS_FUNCTION(atanh, Atanh, atanh, t / ((1 - x) * (1 + x)))

PULLBACK_MATHS_FUNCTION(erf, Erf, erf, t*(exp(-(x* x)) * constant<X>(2 * std::numbers::inv_sqrtpi)))
PULLBACK_MATHS_FUNCTION(erfc, Erfc, erfc, t*(exp(-(x* x)) * constant<X>(-2 * std::numbers::inv_sqrtpi)))

PULLBACK_MATHS_FUNCTION(floor, Floor, floor, zero<X>())
PULLBACK_MATHS_FUNCTION(ceil, Ceil, ceil, zero<X>())
PULLBACK_MATHS_FUNCTION(trunc, Trunc, trunc, zero<X>())
PULLBACK_MATHS_FUNCTION(round, Round, nearbyint, zero<X>())  // halves go to the even neighbour

#undef PULLBACK_MATHS_FUNCTION

namespace detail {

struct Square : Rule {
  static constexpr std::string_view name = "square";
  template <class X>
  PULLBACK_HOST_DEVICE X operator()(X x) const {
    return x * x;
  }
  template <std::size_t, class X>
  PULLBACK_HOST_DEVICE X derivative(const X& t, const X& x) const {
    return t * (2 * x);
  }
};

struct Rsqrt : Rule {
  static constexpr std::string_view name = "rsqrt";
  template <class X>
  PULLBACK_HOST_DEVICE X operator()(X x) const {
    return 1 / pullback::sqrt(x);
  }
  template <std::size_t, class X>
  PULLBACK_HOST_DEVICE X derivative(const X& t, const X& x) const {
    return t * evaluate(*this, x) / (-2 * x);
  }
};

/// The derivative of a rule F whose slope follows from its value.
template <class F>
struct SlopeByValue : Rule {  // NOLINT(bugprone-crtp-constructor-accessibility): functors must be aggregates
  template <std::size_t, class X>
  PULLBACK_HOST_DEVICE X derivative(const X& t, const X& x) const {
    return F::slope_at_value(t, evaluate(F{}, x));
  }
};

struct Exp : SlopeByValue<Exp> {
  static constexpr std::string_view name = "exp";
  template <class X>
  PULLBACK_HOST_DEVICE X operator()(X x) const {
    using std::exp;
    return exp(x);
  }
  template <class X>
  PULLBACK_HOST_DEVICE static X slope_at_value(const X& t, const X& y) {
    return t * y;
  }
};

struct Tanh : SlopeByValue<Tanh> {
  static constexpr std::string_view name = "tanh";
  template <class X>
  PULLBACK_HOST_DEVICE X operator()(X x) const {
    using std::tanh;
    return tanh(x);
  }
  template <class X>
  PULLBACK_HOST_DEVICE static X slope_at_value(const X& t, const X& y) {
    return t * (1 - y * y);
  }
};

/// A rule of its own, because differentiating the quotient gives infinity over infinity for very negative x.
struct Sigmoid : SlopeByValue<Sigmoid> {
  static constexpr std::string_view name = "sigmoid";
  template <class X>
  PULLBACK_HOST_DEVICE X operator()(X x) const {
    return 1 / (1 + pullback::exp(-x));
  }
  template <class X>
  PULLBACK_HOST_DEVICE static X slope_at_value(const X& t, const X& y) {
    return t * (y * (1 - y));
  }
};

struct Abs : Rule {
  static constexpr std::string_view name = "abs";
  template <class X>
  PULLBACK_HOST_DEVICE X operator()(X x) const {
    using std::abs;
    return abs(x);
  }
  template <std::size_t, class X>
  PULLBACK_HOST_DEVICE X derivative(const X& t, const X& x) const {
    return where(x > 0, t, where(x < 0, -t, 0));
  }
};

struct Sign : Rule {
  static constexpr std::string_view name = "sign";
  template <class X>
  PULLBACK_HOST_DEVICE X operator()(X x) const {
    return where(x > 0, 1, where(x < 0, -1, x));
  }
  template <std::size_t, class X>
  PULLBACK_HOST_DEVICE X derivative(const X& /*t*/, const X& /*x*/) const {
    return zero<X>();
  }
};

template <bool Greater>
struct Extreme : Rule {
  static constexpr std::string_view name = Greater ? "maximum" : "minimum";
  template <class X>
  PULLBACK_HOST_DEVICE X operator()(X a, X b) const {
    return where((Greater ? b < a : a < b) || a != a, a, b);
  }
  template <std::size_t I, class X>
  PULLBACK_HOST_DEVICE X derivative(const X& t, const X& a, const X& b) const {
    return where(Greater == (I == 0) ? a < b : b < a, 0, where(a == b, t / 2, t));
  }
};

struct Atan2 : Rule {
  static constexpr std::string_view name = "atan2";
  template <class X>
  PULLBACK_HOST_DEVICE X operator()(X y, X x) const {
    using std::atan2;
    return atan2(y, x);
  }
  template <std::size_t I, class X>
  PULLBACK_HOST_DEVICE X derivative(const X& t, const X& y, const X& x) const {
    // In units of the larger side, no square overflows or vanishes. The slopes are taken to be 0 at the origin.
    const X larger = evaluate(Extreme<true>{}, pullback::abs(x), pullback::abs(y));
    const X unit = where(larger == 0 || larger == INFINITY, 1, larger), u = x / unit, v = y / unit;
    return t * ((I == 0 ? u : -v) / where(larger == 0, 1, (u * u + v * v) * unit));
  }
};

struct Pow : Rule {
  static constexpr std::string_view name = "pow";
  template <class X>
  PULLBACK_HOST_DEVICE X operator()(X a, X b) const {
    using std::pow;
    // CUDA's pow for float is several ulps out.
    if constexpr (std::same_as<X, float>) return static_cast<float>(pow(double{a}, double{b}));
    else return pow(a, b);
  }
  /// a^0 and 0^b are constants, where the formulas would multiply 0 by an infinity.
  template <std::size_t I, class X>
  PULLBACK_HOST_DEVICE X derivative(const X& t, const X& a, const X& b) const {
    constexpr float tiny = 0x1p-126F;  // 1 / a can overflow below this
    if constexpr (I == 0) return t * (b * evaluate(*this, where(b == 0 && a < tiny && a > -tiny, 1, a), b - 1));
    else return t * (evaluate(*this, a, b) * pullback::log(where(a == 0 && b >= 0, 1, a)));
  }
};

/// To a power that is a plain number. The common ones need no logarithm.
struct Power : Rule {
  static constexpr std::string_view name = "pow";
  double exponent;

  template <class X>
  PULLBACK_HOST_DEVICE X operator()(X x) const {
    if (exponent == 1) return x;
    if (exponent == 2) return x * x;
    if (exponent == 3) return x * x * x;
    if (exponent == -1) return 1 / x;
    if (exponent == 0.5) return pullback::sqrt(x);
    if (exponent == -0.5) return Rsqrt{}(x);
    return Pow{}(x, X(constant<X>(exponent)));
  }
  template <std::size_t, class X>
  PULLBACK_HOST_DEVICE X derivative(const X& t, const X& x) const {
    return exponent == 0 ? zero<X>() : t * (constant<X>(exponent) * evaluate(Power{{}, exponent - 1}, x));
  }
};

struct Clamp {
  static constexpr std::string_view name = "clamp";
  template <class X>
  PULLBACK_HOST_DEVICE X operator()(const X& x, const X& low, const X& high) const {
    const X raised = where(x < low || low != low, low, x);
    return where(raised > high || high != high, high, raised);
  }
};

/// Clamp between two numbers, in a third of the steps.
struct ClampBetween {
  static constexpr std::string_view name = "clamp";
  double low, high;
  template <class X>
  PULLBACK_HOST_DEVICE X operator()(const X& x) const {
    if (low != low || high != high) return x * constant<X>(low + high);
    const X raised = where(x < constant<X>(low), constant<X>(low), x);
    return where(raised > constant<X>(high), constant<X>(high), raised);
  }
};

template <bool Infinite>
struct SizeIs {
  template <class X>
  PULLBACK_HOST_DEVICE auto operator()(const X& x) const {
    return Infinite ? evaluate(Abs{}, x) == INFINITY : evaluate(Abs{}, x) < INFINITY;
  }
};

}  // namespace detail

template <Elementwise X>
PULLBACK_HOST_DEVICE X square(const X& x) {
  return evaluate(detail::Square{}, x);
}
template <RealElementwise X>
PULLBACK_HOST_DEVICE X reciprocal(const X& x) {
  return 1 / x;
}
template <RealElementwise X>
PULLBACK_HOST_DEVICE X rsqrt(const X& x) {
  return evaluate(detail::Rsqrt{}, x);
}
template <RealElementwise X>
PULLBACK_HOST_DEVICE X exp(const X& x) {
  return evaluate(detail::Exp{}, x);
}
template <RealElementwise X>
PULLBACK_HOST_DEVICE X tanh(const X& x) {
  return evaluate(detail::Tanh{}, x);
}
template <RealElementwise X>
PULLBACK_HOST_DEVICE X sigmoid(const X& x) {
  return evaluate(detail::Sigmoid{}, x);
}
template <Elementwise X>
PULLBACK_HOST_DEVICE X abs(const X& x) {
  return evaluate(detail::Abs{}, x);
}

/// 1 or -1; a zero or NaN stays as it is.
template <Elementwise X>
PULLBACK_HOST_DEVICE X sign(const X& x) {
  return evaluate(detail::Sign{}, x);
}

/// NaN if either is. Where the two are equal, each gets half of the gradient.
template <class X, class Y>
  requires Elementwise<X, Y>
PULLBACK_HOST_DEVICE Evaluated<X, Y> maximum(const X& a, const Y& b) {
  return evaluate(detail::Extreme<true>{}, a, b);
}
template <class X, class Y>
  requires Elementwise<X, Y>
PULLBACK_HOST_DEVICE Evaluated<X, Y> minimum(const X& a, const Y& b) {
  return evaluate(detail::Extreme<false>{}, a, b);
}

/// minimum(maximum(x, low), high), except that `x` gets all of the gradient at either bound.
template <class X, class Low, class High>
  requires Elementwise<X, Low, High>
PULLBACK_HOST_DEVICE Evaluated<X, Low, High> clamp(const X& x, const Low& low, const High& high) {
  if constexpr (RealOperand<X> && Number<Low> && Number<High>)
    return evaluate(detail::ClampBetween{static_cast<double>(low), static_cast<double>(high)}, x);
  else return evaluate(detail::Clamp{}, x, low, high);
}

template <class Y, class X>
  requires RealElementwise<Y, X>
PULLBACK_HOST_DEVICE Evaluated<Y, X> atan2(const Y& y, const X& x) {
  return evaluate(detail::Atan2{}, y, x);
}

/// A negative base needs a whole exponent, as in std::pow.
template <class X, class Y>
  requires RealElementwise<X, Y>
PULLBACK_HOST_DEVICE Evaluated<X, Y> pow(const X& base, const Y& exponent) {
  if constexpr (Number<Y> && !Number<X>) return evaluate(detail::Power{{}, static_cast<double>(exponent)}, base);
  else return evaluate(detail::Pow{}, base, exponent);
}

// These give what a comparison gives: a mask of the same kind as `x`.
template <RealElementwise X>
PULLBACK_HOST_DEVICE auto isnan(const X& x) {
  return x != x;
}
template <RealElementwise X>
PULLBACK_HOST_DEVICE auto isinf(const X& x) {
  return detail::holds(detail::SizeIs<true>{}, x);
}
template <RealElementwise X>
PULLBACK_HOST_DEVICE auto isfinite(const X& x) {
  return detail::holds(detail::SizeIs<false>{}, x);
}

}  // namespace pullback
