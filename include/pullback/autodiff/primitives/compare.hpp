// Comparisons, logic on masks, and `where`.
#pragma once

#include <functional>
#include <pullback/autodiff/primitives/arithmetic.hpp>

namespace pullback {

/// A mask that remembers what was compared, so that `where(x > 0, 1, -1)` in a functor has x's type on tensors too.
template <AnyOperand X>
struct Condition : TensorLike<bool, X> {
  using Compared = X;
  using TensorLike<bool, X>::TensorLike;
};

template <class X>
concept MaskOperand = AnyOperand<X> && std::same_as<typename X::WorkType, bool>;

template <class X, class Y>
using MaskOf =
    std::conditional_t<TypedTensor<Promoted<X, Y>>, TensorLike<bool, FamilyOf<X, Y>>, Condition<FamilyOf<X, Y>>>;

namespace detail {

template <class F, class X, class Y>
MaskOf<X, Y> compare(const F& f, const X& a, const Y& b) {
  using Family = FamilyOf<X, Y>;
  return elementwise<MaskOf<X, Y>, typename Family::WorkType>("compare", DType::Bool, f, lift<Family>(a),
                                                              lift<Family>(b));
}

}  // namespace detail

template <class X, class Y>
  requires Combinable<X, Y>
MaskOf<X, Y> operator<(const X& a, const Y& b) {
  return detail::compare(std::less<>{}, a, b);
}
template <class X, class Y>
  requires Combinable<X, Y>
MaskOf<X, Y> operator<=(const X& a, const Y& b) {
  return detail::compare(std::less_equal<>{}, a, b);
}
template <class X, class Y>
  requires Combinable<X, Y>
MaskOf<X, Y> operator>(const X& a, const Y& b) {
  return b < a;
}
template <class X, class Y>
  requires Combinable<X, Y>
MaskOf<X, Y> operator>=(const X& a, const Y& b) {
  return b <= a;
}
template <class X, class Y>
  requires Combinable<X, Y>
MaskOf<X, Y> operator==(const X& a, const Y& b) {
  return detail::compare(std::equal_to<>{}, a, b);
}
template <class X, class Y>
  requires Combinable<X, Y>
MaskOf<X, Y> operator!=(const X& a, const Y& b) {
  return detail::compare(std::not_equal_to<>{}, a, b);
}

template <MaskOperand X, MaskOperand Y>
X operator&&(const X& a, const Y& b) {
  return detail::elementwise<X>("and", DType::Bool, std::bit_and<>{}, a, b);
}
template <MaskOperand X, MaskOperand Y>
X operator||(const X& a, const Y& b) {
  return detail::elementwise<X>("or", DType::Bool, std::bit_or<>{}, a, b);
}
template <MaskOperand X>
X operator!(const X& a) {
  return detail::elementwise<X>("not", DType::Bool, std::logical_not<>{}, a);
}

/// `where` inside a functor, on scalars, packs or dual numbers. Only the chosen side's tangent is passed on.
template <class Mask, class X, class Y>
  requires(!AnyOperand<Mask> && !AnyOperand<X> && !AnyOperand<Y>)
PULLBACK_HOST_DEVICE auto where(const Mask& mask, const X& a, const Y& b) {
  if constexpr (is_dual<X> || is_dual<Y>) {
    using D = std::conditional_t<is_dual<X>, X, Y>;
    const D first = a, second = b;
    return D(where(mask, first.value, second.value), where(mask, first.tangent, second.tangent),
             first.is_active || second.is_active);
  } else if constexpr (std::same_as<Mask, bool>) {
    using Both = std::common_type_t<X, Y>;
    return mask ? static_cast<Both>(a) : static_cast<Both>(b);
  } else {
    return select(mask, a, b);
  }
}

namespace detail {

struct Choose {
  template <class X>
  PULLBACK_HOST_DEVICE X operator()(X mask, X a, X b) const {
    return where(mask != X(0), a, b);
  }
};

template <class X>
struct WhereResult;

struct Where {
  static constexpr std::string_view name = "where";
  static constexpr bool closed = true;

  template <class X>
  WhereResult<X> forward(const TensorLike<bool, X>& mask, const X& a, const X& b) const {
    return {elementwise<X>(name, promoted_type(a, b), Choose{}, mask, a, b), mask, a.shape(), b.shape()};
  }
};

template <class X>
struct WhereResult {
  using Wanted = BinaryWanted;

  X output;
  Saved<TensorLike<bool, X>> mask;
  Shape first, second;

  BinaryBackward<X> backward(const X& dy, Wanted wanted = {}) const {
    BinaryBackward<X> gradients;
    if (wanted.first) gradients.first = sum_to(tangent(dy, {}), first);
    if (wanted.second) gradients.second = sum_to(tangent({}, dy), second);
    return gradients;
  }

  X tangent(const X& da, const X& db) const {
    const X zero = lift<X>(0);
    return record(Where{}, mask.get(Where::name), da.defined() ? da : expand(zero, first),
                  db.defined() ? db : expand(zero, second));
  }
};

/// What a choice between two plain numbers is. Clang asks for this before it checks `where`'s constraints.
template <AnyOperand Mask, class X, class Y>
struct ChoiceType : std::type_identity<TensorLike<float, Mask>> {};
template <class Compared, Number X, Number Y>
struct ChoiceType<Condition<Compared>, X, Y> : std::type_identity<Compared> {};
template <AnyOperand Mask, class X, class Y>
  requires Combinable<X, Y>
struct ChoiceType<Mask, X, Y> : std::type_identity<Promoted<X, Y>> {};

}  // namespace detail

/// `a` where the mask is true, else `b`. All three broadcast, and `a` and `b` may be plain numbers.
template <MaskOperand Mask, class X, class Y>
  requires(Combinable<X, Y> || (Number<X> && Number<Y>))
typename detail::ChoiceType<Mask, X, Y>::type where(const Mask& mask, const X& a, const Y& b) {
  using Family = OperandOf<typename detail::ChoiceType<Mask, X, Y>::type>;
  const TensorLike<bool, Mask> typed(Unchecked{}, mask);
  const Family first = detail::lift<Family>(a), second = detail::lift<Family>(b);
  if constexpr (RealOperand<Family>) return {Unchecked{}, record(detail::Where{}, typed, first, second)};
  else return {Unchecked{}, detail::Where{}.forward(typed, first, second).output};
}

}  // namespace pullback
