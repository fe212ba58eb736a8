// Copies: to another element type, or to row-major order.
#pragma once

#include <pullback/autodiff/primitives/linear_map.hpp>

namespace pullback {
namespace detail {

/// A row-major copy from the family of types that compute in `From` to `type`, which computes in `To`.
template <Element From, Element To>
struct Convert {
  static constexpr std::string_view name = "cast";
  DType type;

  template <class B>
  Operand<To, B> compute(const Operand<From, B>& x) const {
    return {Unchecked{}, x.copied(type)};
  }
  template <class B>
  Operand<From, B> transposed(const Operand<To, B>& dy, const Shape& /*input*/) const {
    if constexpr (std::same_as<From, To>) return dy;  // unrounded
    else return linear_map(Convert<To, From>{dtype_of<From>}, dy);
  }
};

}  // namespace detail

/// A row-major copy in new memory, through which gradients flow.
template <AnyOperand X>
X copy(const X& x) {
  return detail::linear_map_like(detail::Convert<typename X::WorkType, typename X::WorkType>{x.dtype()}, x);
}

/// `x` itself if it is row-major, else a copy that is.
template <AnyOperand X>
X contiguous(const X& x) {
  return x.is_contiguous() ? x : copy(x);
}

/// A cast to a type chosen at run time, which has x's Work type.
template <RealOperand X>
OperandOf<X> retype(const X& x, DType type) {
  using W = typename X::WorkType;
  if (work_type(type) != dtype_of<W>) fail("retype", "cannot hold ", type, " in an operand of ", dtype_of<W>);
  if (x.dtype() == type) return x;
  return detail::linear_map(detail::Convert<W, W>{type}, x);
}

/// `x` itself if it holds T already. A float that an integer type cannot hold saturates, and NaN becomes 0.
template <Element T, AnyOperand X>
TensorLike<T, X> cast(const X& x) {
  if (x.dtype() == dtype_of<T>) return {Unchecked{}, x};
  const detail::Convert<typename X::WorkType, Work<T>> convert{dtype_of<T>};
  if constexpr (Real<T>) return {Unchecked{}, detail::linear_map(convert, x)};
  else return {Unchecked{}, x.copied(dtype_of<T>)};
}

}  // namespace pullback
