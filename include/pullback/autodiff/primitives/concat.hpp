// Joining tensors, and padding them.
#pragma once

#include <pullback/autodiff/primitives/views.hpp>

namespace pullback {
namespace detail {

template <class X>
struct ConcatBackward {
  PoolVector<std::optional<X>> inputs;
  auto by_input() { return std::tie(inputs); }
};

template <class X>
struct ConcatResult;

struct Concat {
  static constexpr std::string_view name = "concat";
  static constexpr bool closed = true;
  Index axis;

  template <class X>
  ConcatResult<X> forward(const PoolVector<X>& parts) const {
    if (parts.empty()) fail(name, "needs at least one tensor");
    const X& first = parts.front();
    const int along = checked_axis(name, axis, first.shape());
    ConcatResult<X> result;
    Index size = 0;
    DType type = first.dtype();
    for (const X& part : parts) {
      if (part.rank() != first.rank() || part.shape().without(along) != first.shape().without(along))
        fail(name, "the shapes ", first.shape(), " and ", part.shape(), " may differ only along axis ", axis);
      if (part.dtype() != type) type = work_type(type);
      result.spans.push_back({along, size, part.shape()[along]});
      size = checked_size(name, {size + part.shape()[along]});
    }
    result.shape = first.shape().with(along, size);
    result.output = X::empty(result.shape, type);
    for (std::size_t i = 0; i < parts.size(); ++i)
      TraitsOf<X>::copy(parts[i].view(), result.spans[i].of(result.output).view());
    return result;
  }
};

template <class X>
struct ConcatResult {
  X output;
  Shape shape;
  PoolVector<Span> spans;

  ConcatBackward<X> backward(const X& dy) const {
    ConcatBackward<X> gradients;
    for (const Span& span : spans) gradients.inputs.emplace_back(linear_map(Slice{span}, dy));
    return gradients;
  }

  X tangent(PoolVector<X> tangents) const {
    const X zero = X::zeros({}, dtype_of<typename X::WorkType>);
    for (std::size_t i = 0; i < spans.size(); ++i)
      if (!tangents[i].defined()) tangents[i] = expand(zero, shape.with(spans[i].axis, spans[i].count));
    return record(Concat{spans.front().axis}, tangents);
  }
};

}  // namespace detail

template <class Range>
concept TensorRange = std::ranges::input_range<Range> && AnyOperand<std::ranges::range_value_t<Range>>;

template <TensorRange Range>
std::ranges::range_value_t<Range> concat(const Range& tensors, Axis axis = 0) {
  using X = std::ranges::range_value_t<Range>;
  PoolVector<OperandOf<X>> parts;
  for (const X& x : tensors) parts.push_back(x);
  if constexpr (RealOperand<X>) return X(Unchecked{}, record(detail::Concat{axis}, parts));
  else return X(Unchecked{}, detail::Concat{axis}.forward(parts).output);
}

template <AnyOperand X>
X concat(std::initializer_list<X> tensors, Axis axis = 0) {
  return concat(std::span(tensors.begin(), tensors.size()), axis);
}

/// Joins tensors of one shape along a new axis.
template <TensorRange Range>
std::ranges::range_value_t<Range> stack(const Range& tensors, Axis axis = 0) {
  PoolVector<std::ranges::range_value_t<Range>> parts;
  for (const auto& x : tensors) {
    if (!parts.empty() && x.shape() != parts.front().shape().without(axis))
      fail("stack", "all shapes must be the same, but there are ", parts.front().shape().without(axis), " and ",
           x.shape());
    parts.push_back(unsqueeze(x, axis));
  }
  return concat(parts, axis);
}

template <AnyOperand X>
X stack(std::initializer_list<X> tensors, Axis axis = 0) {
  return stack(std::span(tensors.begin(), tensors.size()), axis);
}

/// Adds `before` and `after` elements of `value` along `axis`.
template <AnyOperand X>
X pad(const X& x, Axis axis, Index before, Index after, typename X::WorkType value = 0) {
  const int along = checked_axis("pad", axis, x.shape());
  if (before < 0 || after < 0) fail("pad", "cannot pad by ", before, " and ", after, "; slice removes elements");
  const X filler(Unchecked{}, WorkTensor<X>::full({}, value).copied(x.dtype()));
  return concat({expand(filler, x.shape().with(along, before)), x, expand(filler, x.shape().with(along, after))},
                along);
}

}  // namespace pullback
