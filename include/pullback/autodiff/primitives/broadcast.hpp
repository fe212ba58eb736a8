// The shape, layout and type of an elementwise result.
#pragma once

#include <pullback/core/tensor.hpp>

namespace pullback {
namespace detail {

/// Defined even with no operand: Clang forms an operator's return type before it checks the constraints, for any two
/// types that argument-dependent lookup brings here, such as iterators over tensors.
template <class... Xs>
struct FirstOperand {};
template <class X, class... Rest>
struct FirstOperand<X, Rest...> : std::conditional_t<AnyOperand<X>, std::type_identity<X>, FirstOperand<Rest...>> {};

template <class X, class T>
concept TensorOf = std::same_as<typename X::ElementType, T>;

template <class X, class Family>
concept FitsWith = Number<X> || std::derived_from<X, Family>;

}  // namespace detail

/// The operand type that all the tensors among Xs derive from.
template <class... Xs>
using FamilyOf = OperandOf<typename detail::FirstOperand<Xs...>::type>;

/// Tensors and plain numbers that can meet in one elementwise op: the tensors share a backend and a Work type. An
/// integer tensor takes integers only, and bfloat16 does not meet half.
template <class... Xs>
concept Combinable = (AnyOperand<Xs> || ...) && (detail::FitsWith<Xs, FamilyOf<Xs...>> && ...) &&
                     (RealOperand<FamilyOf<Xs...>> || !(std::floating_point<Xs> || ...)) &&
                     !((detail::TensorOf<Xs, bfloat16> || ...) && (detail::TensorOf<Xs, half> || ...));

/// What they give: T with Work<T> gives T.
template <class... Xs>
using Promoted =
    std::conditional_t<((TypedTensor<Xs> || Number<Xs>) && ...),
                       TensorLike<std::conditional_t<(detail::TensorOf<Xs, bfloat16> || ...), bfloat16,
                                                     std::conditional_t<(detail::TensorOf<Xs, half> || ...), half,
                                                                        typename FamilyOf<Xs...>::WorkType>>,
                                  FamilyOf<Xs...>>,
                       FamilyOf<Xs...>>;

namespace detail {

/// A tensor as its operand type, or a number as an operand with no axes.
template <AnyOperand Family, class X>
decltype(auto) lift(const X& x) {
  using W = typename Family::WorkType;
  if constexpr (Number<X>) return Family(WorkTensor<Family>::full({}, checked_element<W>("arithmetic", x)));
  else return static_cast<const Family&>(x);
}

template <class... Xs>
DType promoted_type(const AnyTensor& first, const Xs&... rest) {
  DType type = first.dtype();
  ((type = is_narrow(type) || !is_narrow(rest.dtype()) ? type : rest.dtype()), ...);
  return type;
}

using TensorList = std::initializer_list<const AnyTensor*>;

/// The inputs' broadcast shape, laid out in memory like the first that has all of it: transposed data stays so.
PULLBACK_NOINLINE inline Layout broadcast_layout(std::string_view op, TensorList inputs) {
  Shape shape;
  for (const AnyTensor* x : inputs) shape = broadcast_shapes(op, shape, x->shape());
  checked_size(op, shape);
  for (const AnyTensor* x : inputs)
    if (x->shape() == shape && !x->layout().repeats()) return Layout::ordered(shape, x->layout().memory_order());
  return Layout::row_major(shape);
}

/// The first input's layout, if it is row-major and all have its shape: the usual case, which needs no layout built.
inline const Layout* common_layout(TensorList inputs) {
  const Layout& first = (*inputs.begin())->layout();
  for (const auto* x = inputs.begin() + 1; x != inputs.end(); ++x)
    if ((*x)->shape() != first.shape) return nullptr;
  return first.row_major_size() > 0 ? &first : nullptr;
}

/// Room for an elementwise result.
template <AnyOperand X>
PULLBACK_NOINLINE X broadcast_result(std::string_view op, TensorList inputs, DType type) {
  if (const Layout* common = common_layout(inputs)) return X::empty(*common, type);
  return X::empty(broadcast_layout(op, inputs), type);
}

/// One unrecorded pass of `f`, computing in W, into a new Y of `type`.
template <AnyOperand Y, Element W = typename Y::WorkType, class F, class... Xs>
Y elementwise(std::string_view op, DType type, const F& f, const Xs&... inputs) {
  Y output(Unchecked{}, broadcast_result<OperandOf<Y>>(op, {&inputs...}, type));
  TraitsOf<Y>::template elementwise<W>(f, std::array{inputs.view()...}, std::array{output.view()});
  return output;
}

}  // namespace detail
}  // namespace pullback
