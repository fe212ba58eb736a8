// What lets one maths function take tensors, or the scalars, packs and dual numbers that a functor is called with.
#pragma once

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
    (Combinable<Xs...> && (RealOperand<Xs> || ...)) || ((detail::Lane<Xs> && ...) && !(std::integral<Xs> && ...));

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

struct Rule {
  static constexpr bool is_base_rule = true;
};

/// A constant that will not widen arithmetic on X. Packs and tensors round any number to their own type.
template <class X>
PULLBACK_HOST_DEVICE constexpr auto constant(double value) {
  if constexpr (std::same_as<X, float>) return static_cast<float>(value);
  else return value;
}

/// A derivative that is zero whatever it multiplies.
template <class X>
PULLBACK_HOST_DEVICE X zero() {
  if constexpr (AnyOperand<X>) return lift<X>(0);
  else return X(0);
}

/// A test on each element, in one pass.
template <class F, class X>
PULLBACK_HOST_DEVICE auto holds(const F& f, const X& x) {
  if constexpr (AnyOperand<X>) return elementwise<MaskOf<X, X>, typename X::WorkType>("compare", DType::Bool, f, x);
  else return f(x);
}

}  // namespace detail
}  // namespace pullback
