// Sums, means, maxima and minima over any axes, and running sums.
#pragma once

#include <pullback/autodiff/primitives/compare.hpp>

namespace pullback {

/// The axes to reduce over: one, a braced list, or by default all of them.
class Axes {
 public:
  Axes() = default;
  Axes(Index axis) : listed_(Dims{axis}) {}
  Axes(std::same_as<bool> auto flag) = delete;  // as for `Axis`; all axes are kept by `sum(x, {}, keep_dims)`
  Axes(std::initializer_list<Axis> axes) : listed_(Dims()) {
    for (const Index axis : axes) listed_->push_back(axis);
  }
  Axes(const Dims& axes) : listed_(axes) {}

  /// `shape` after the reduction, with the reduced axes kept as size 1 or dropped.
  Shape reduce(std::string_view op, const Shape& shape, bool keep) const {
    const unsigned reduced = mask(op, shape);
    Shape result;
    for (int axis = 0; axis < shape.size(); ++axis) {
      if ((reduced >> axis & 1U) == 0) result.push_back(shape[axis]);
      else if (keep) result.push_back(1);
    }
    return result;
  }

  /// How many elements go into each result.
  Index count(std::string_view op, const Shape& shape) const {
    const unsigned reduced = mask(op, shape);
    Index count = 1;
    for (int axis = 0; axis < shape.size(); ++axis) count *= (reduced >> axis & 1U) != 0 ? shape[axis] : 1;
    return count;
  }

 private:
  unsigned mask(std::string_view op, const Shape& shape) const {
    if (!listed_) return ~0U;
    unsigned mask = 0;
    for (const Index axis : *listed_) {
      const unsigned bit = 1U << checked_axis(op, axis, shape);
      if ((mask & bit) != 0) fail(op, "the axes ", *listed_, " name one axis of ", shape, " twice");
      mask |= bit;
    }
    return mask;
  }

  std::optional<Dims> listed_;
};

/// As the last argument of a reduction: keep the reduced axes, with size 1.
inline constexpr bool keep_dims = true;

/// Sums of 16-bit floats are float, and sums of integers and masks are int64.
template <AnyOperand X>
using SumOf = std::conditional_t<RealOperand<X>, WorkTensor<X>, TensorLike<std::int64_t, X>>;

template <AnyOperand X>
SumOf<X> sum(const X& x, const Axes& axes = {}, bool keep = false) {
  const Shape shape = axes.reduce("sum", x.shape(), keep);
  // Leading axes vanish by broadcasting alone; others need a reshape.
  const Shape kept = axes.reduce("sum", x.shape(), true);
  bool is_direct = true;
  for (int axis = -1; axis >= -shape.size(); --axis) is_direct = is_direct && shape[axis] == kept[axis];
  const detail::SumTo sum_op{is_direct ? shape : kept};
  SumOf<X> y;
  if constexpr (RealOperand<X>) y = {Unchecked{}, detail::linear_map(sum_op, x)};
  else y = detail::linear_map_like(sum_op, cast<std::int64_t>(x));
  return is_direct ? y : reshape(y, shape);
}

template <RealOperand X>
WorkTensor<X> mean(const X& x, const Axes& axes = {}, bool keep = false) {
  return sum(x, axes, keep) / axes.count("mean", x.shape());
}

namespace detail {

template <class X>
struct ExtremumResult {
  X output;
  Saved<X> input, extremum;

  UnaryBackward<X> backward(const X& dy) const { return {shares() * dy}; }
  X tangent(const X& dx) const { return sum_to(shares() * dx, extremum.get("max").shape()); }

 private:
  /// Elements that tie share the gradient equally.
  X shares() const {
    const NoGrad constant;
    const X &x = input.get("max"), &y = extremum.get("max");
    const X hits = cast<typename X::WorkType>(x == y || x != x);
    return hits / sum_to(hits, y.shape());
  }
};

template <Reduction Kind>
struct Extremum {
  static constexpr std::string_view name = Kind == Reduction::Max ? "max" : "min";
  static constexpr bool closed = true;
  Shape kept;

  template <class X>
  ExtremumResult<X> forward(const X& x) const {
    const X y = X::empty(kept, x.dtype());
    if (x.size() > 0) TraitsOf<X>::template reduce<typename X::WorkType, Kind>(x.view(), y.view());
    return {y, x, y};
  }
};

template <Reduction Kind, AnyOperand X>
X extremum(const X& x, const Axes& axes, bool keep) {
  constexpr std::string_view name = Extremum<Kind>::name;
  if (axes.count(name, x.shape()) == 0)
    fail(name, "needs at least one element along each axis that it reduces, but the shape is ", x.shape());
  const Extremum<Kind> op{axes.reduce(name, x.shape(), true)};
  X y;
  if constexpr (RealOperand<X>) y = X(Unchecked{}, record(op, lift<OperandOf<X>>(x)));
  else y = X(Unchecked{}, op.forward(lift<OperandOf<X>>(x)).output);
  return keep ? y : reshape(y, axes.reduce(name, x.shape(), false));
}

struct RunningSum {
  static constexpr std::string_view name = "cumsum";
  int axis;

  template <class X>
  X compute(const X& x) const {
    using W = typename X::WorkType;
    X y = X::empty(x.shape(), dtype_of<W>);
    TraitsOf<X>::template scan<W>(x.view(), axis, y.view());
    return y;
  }
  template <class X>
  X transposed(const X& dy, const Shape& /*input*/) const {
    return flip(linear_map(*this, flip(dy, axis)), axis);
  }
};

}  // namespace detail

/// The greatest values, or NaN where there is one. On masks, this is "any".
template <AnyOperand X>
X max(const X& x, const Axes& axes = {}, bool keep = false) {
  return detail::extremum<Reduction::Max>(x, axes, keep);
}

/// The least values, or NaN where there is one. On masks, this is "all".
template <AnyOperand X>
X min(const X& x, const Axes& axes = {}, bool keep = false) {
  return detail::extremum<Reduction::Min>(x, axes, keep);
}

template <AnyOperand X>
SumOf<X> cumsum(const X& x, Axis axis) {
  const detail::RunningSum running{checked_axis("cumsum", axis, x.shape())};
  if constexpr (RealOperand<X>) return {Unchecked{}, detail::linear_map(running, x)};
  else return detail::linear_map_like(running, cast<std::int64_t>(x));
}

}  // namespace pullback
