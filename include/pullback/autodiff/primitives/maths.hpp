// Maths functions. Each takes tensors, or the scalars, packs and dual numbers that a functor is called with.
#pragma once

#include <cmath>
#include <pullback/autodiff/primitives/compare.hpp>

namespace pullback {
namespace detail {

template <class... Xs>
struct EvaluatedType : std::common_type<Xs...> {};
template <class... Xs>
  requires(AnyOperand<Xs> || ...)
struct EvaluatedType<Xs...> : std::type_identity<Promoted<Xs...>> {};

/// A scalar, a pack or a dual number.
template <class X>
concept Lane = !std::derived_from<X, AnyTensor> && std::convertible_to<double, X> && requires(X x) { x* x; };

}  // namespace detail

/// Arguments that an elementwise function takes together.
template <class... Xs>
concept Elementwise = Combinable<Xs...> || (detail::Lane<Xs> && ...);

/// The same, for a function whose values are real.
template <class... Xs>
concept RealElementwise =
    Elementwise<Xs...> && (RealOperand<Xs> || ...) || ((detail::Lane<Xs> && ...) && !(std::integral<Xs> && ...));

template <class... Xs>
using Evaluated = typename detail::EvaluatedType<Xs...>::type;

/// `f` on whatever its arguments are: one fused pass over tensors, or the chain rule on dual numbers.
template <class F, class... Xs>
  requires Elementwise<Xs...>
PULLBACK_HOST_DEVICE Evaluated<Xs...> evaluate(const F& f, const Xs&... arguments) {
  using Y = Evaluated<Xs...>;
  if constexpr (AnyOperand<Y>) {
    return map(f, arguments...);
  } else if constexpr (!is_dual<Y> || !BaseRule<F>) {
    return f(static_cast<Y>(arguments)...);
  } else if constexpr (sizeof...(Xs) == 1) {
    const Y x(arguments...);
    return {f(x.value), f.template derivative<0>(x.tangent, x.value), x.is_active};
  } else {
    const auto [a, b] = std::array<Y, 2>{Y(arguments)...};
    return Y::chain(f(a.value, b.value), a, f.template derivative<0>(a.tangent, a.value, b.value), b,
                    f.template derivative<1>(b.tangent, a.value, b.value));
  }
}

namespace detail {
struct Exp;
struct Log;
struct Sqrt;
struct Sin;
struct Cos;
struct Tanh;
struct Sigmoid;
struct Abs;
template <bool Greater>
struct Extreme;
}  // namespace detail

// Each function names its rule as a defaulted parameter, because the rules are written in these functions.
template <RealElementwise X, class Rule = detail::Exp>
PULLBACK_HOST_DEVICE X exp(const X& x) {
  return evaluate(Rule{}, x);
}
template <RealElementwise X, class Rule = detail::Log>
PULLBACK_HOST_DEVICE X log(const X& x) {
  return evaluate(Rule{}, x);
}
template <RealElementwise X, class Rule = detail::Sqrt>
PULLBACK_HOST_DEVICE X sqrt(const X& x) {
  return evaluate(Rule{}, x);
}
template <RealElementwise X, class Rule = detail::Sin>
PULLBACK_HOST_DEVICE X sin(const X& x) {
  return evaluate(Rule{}, x);
}
template <RealElementwise X, class Rule = detail::Cos>
PULLBACK_HOST_DEVICE X cos(const X& x) {
  return evaluate(Rule{}, x);
}
template <RealElementwise X, class Rule = detail::Tanh>
PULLBACK_HOST_DEVICE X tanh(const X& x) {
  return evaluate(Rule{}, x);
}
template <RealElementwise X, class Rule = detail::Sigmoid>
PULLBACK_HOST_DEVICE X sigmoid(const X& x) {
  return evaluate(Rule{}, x);
}
template <Elementwise X, class Rule = detail::Abs>
PULLBACK_HOST_DEVICE X abs(const X& x) {
  return evaluate(Rule{}, x);
}

/// NaN if either is. Where the two are equal, each gets half of the gradient.
template <class X, class Y, class Rule = detail::Extreme<true>>
  requires Elementwise<X, Y>
PULLBACK_HOST_DEVICE Evaluated<X, Y> maximum(const X& a, const Y& b) {
  return evaluate(Rule{}, a, b);
}
template <class X, class Y, class Rule = detail::Extreme<false>>
  requires Elementwise<X, Y>
PULLBACK_HOST_DEVICE Evaluated<X, Y> minimum(const X& a, const Y& b) {
  return evaluate(Rule{}, a, b);
}

namespace detail {

// A rule's call operator sees only scalars and packs. `using std::f` finds the scalar form, and argument-dependent
// lookup finds the backend's form for its packs.

struct Rule {
  static constexpr bool is_base_rule = true;
};

struct Exp : Rule {
  static constexpr std::string_view name = "exp";
  template <class X>
  PULLBACK_HOST_DEVICE X operator()(X x) const {
    using std::exp;
    return exp(x);
  }
  template <std::size_t, class X>
  PULLBACK_HOST_DEVICE X derivative(const X& t, const X& x) const {
    return t * pullback::exp(x);
  }
};

struct Log : Rule {
  static constexpr std::string_view name = "log";
  template <class X>
  PULLBACK_HOST_DEVICE X operator()(X x) const {
    using std::log;
    return log(x);
  }
  template <std::size_t, class X>
  PULLBACK_HOST_DEVICE X derivative(const X& t, const X& x) const {
    return t / x;
  }
};

struct Sqrt : Rule {
  static constexpr std::string_view name = "sqrt";
  template <class X>
  PULLBACK_HOST_DEVICE X operator()(X x) const {
    using std::sqrt;
    return sqrt(x);
  }
  template <std::size_t, class X>
  PULLBACK_HOST_DEVICE X derivative(const X& t, const X& x) const {
    return t / (2 * pullback::sqrt(x));
  }
};

struct Sin : Rule {
  static constexpr std::string_view name = "sin";
  template <class X>
  PULLBACK_HOST_DEVICE X operator()(X x) const {
    using std::sin;
    return sin(x);
  }
  template <std::size_t, class X>
  PULLBACK_HOST_DEVICE X derivative(const X& t, const X& x) const {
    return t * pullback::cos(x);
  }
};

struct Cos : Rule {
  static constexpr std::string_view name = "cos";
  template <class X>
  PULLBACK_HOST_DEVICE X operator()(X x) const {
    using std::cos;
    return cos(x);
  }
  template <std::size_t, class X>
  PULLBACK_HOST_DEVICE X derivative(const X& t, const X& x) const {
    return -t * pullback::sin(x);
  }
};

struct Tanh : Rule {
  static constexpr std::string_view name = "tanh";
  template <class X>
  PULLBACK_HOST_DEVICE X operator()(X x) const {
    using std::tanh;
    return tanh(x);
  }
  template <std::size_t, class X>
  PULLBACK_HOST_DEVICE X derivative(const X& t, const X& x) const {
    const X y = pullback::tanh(x);
    return t * (1 - y * y);
  }
};

/// A rule of its own, because differentiating the quotient gives infinity over infinity for very negative x.
struct Sigmoid : Rule {
  static constexpr std::string_view name = "sigmoid";
  template <class X>
  PULLBACK_HOST_DEVICE X operator()(X x) const {
    return 1 / (1 + pullback::exp(-x));
  }
  template <std::size_t, class X>
  PULLBACK_HOST_DEVICE X derivative(const X& t, const X& x) const {
    const X y = pullback::sigmoid(x);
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

}  // namespace detail
}  // namespace pullback
