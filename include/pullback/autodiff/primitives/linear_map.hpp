// The op around any primitive that is linear in its one input. Such a primitive needs only `compute(x)` and
// `transposed(dy, input_shape)`, as its tangent is the primitive itself.
#pragma once

#include <pullback/autodiff/record.hpp>

namespace pullback::detail {

template <class F, class X>
using MappedType = decltype(std::declval<const F&>().compute(std::declval<const X&>()));

template <class F, AnyOperand X>
MappedType<F, OperandOf<X>> linear_map(const F& f, const X& x);

template <class F, class X>
struct LinearResult {
  using Y = MappedType<F, X>;

  Y output;
  F f;
  Shape input_shape;

  UnaryBackward<X> backward(const Y& dy) const { return {f.transposed(dy, input_shape)}; }
  Y tangent(const X& dx) const { return linear_map(f, dx); }

  void add_gradient_to(const Y& dy, View total) const
    requires requires { f.add_transposed(dy, total); }
  {
    f.add_transposed(dy, total);
  }
};

template <class F>
struct LinearMap {
  static constexpr std::string_view name = F::name;
  static constexpr bool closed = true;
  static constexpr bool never_skip = requires { requires F::never_skip; };

  const F& f;

  template <class X>
  LinearResult<F, X> forward(const X& x) const {
    return {f.compute(x), f, x.shape()};
  }
};

/// Applies `f`, and records it if `x` is real.
template <class F, AnyOperand X>
MappedType<F, OperandOf<X>> linear_map(const F& f, const X& x) {
  const OperandOf<X>& operand = x;
  if constexpr (RealOperand<X>) return record(LinearMap<F>{f}, operand);
  else return f.compute(operand);
}

/// For a map that keeps the element type.
template <class F, AnyOperand X>
X linear_map_like(const F& f, const X& x) {
  return X(Unchecked{}, linear_map(f, x));
}

}  // namespace pullback::detail
