// Reductions that are made of the primitive ones.
#pragma once

#include <pullback/autodiff/primitives.hpp>

namespace pullback {
namespace detail {

struct SquaredDifference {
  static constexpr std::string_view name = "variance";
  template <class X>
  PULLBACK_HOST_DEVICE X operator()(const X& a, const X& b) const {
    return pullback::square(a - b);
  }
};

/// A square root with a slope of 0 at 0, so that constant data has a finite gradient.
struct Deviation {
  static constexpr std::string_view name = "standard_deviation";
  template <class X>
  PULLBACK_HOST_DEVICE X operator()(const X& variance) const {
    return where(variance == 0, 0, pullback::sqrt(where(variance == 0, 1, variance)));
  }
};

template <AnyOperand X>
TensorLike<std::int32_t, X> first_position(std::string_view op, const X& x, std::optional<Axis> axis, bool keep,
                                           Order order) {
  OperandOf<X> values = axis ? detach(x) : flatten(detach(x));
  if constexpr (RealOperand<X>) {
    // Sorting takes NaN for the greatest value, but it is also what `min` gives.
    if (std::exchange(order, Order::Descending) == Order::Ascending) values = -values;
  }
  const auto positions = first_in_order(op, values, 1, axis.value_or(0), order);
  return reshape(positions, (axis ? Axes(*axis) : Axes()).reduce(op, x.shape(), keep));
}

/// `max` or `min` of a mask, where no elements give the neutral answer.
template <Reduction Kind, AnyOperand X>
TensorLike<bool, X> quantify(std::string_view op, const X& x, const Axes& axes, bool keep) {
  if (axes.count(op, x.shape()) > 0) return extremum<Kind>(cast<bool>(x), axes, keep);
  return TensorLike<bool, X>::full(axes.reduce(op, x.shape(), keep), Kind == Reduction::Min);
}

}  // namespace detail

/// The sum of squared distances from the mean, over n - `correction`.
template <RealOperand X>
WorkTensor<X> variance(const X& x, const Axes& axes = {}, bool keep = false, double correction = 1) {
  const double freedom = std::max(static_cast<double>(axes.count("variance", x.shape())) - correction, 0.0);
  const WorkTensor<X> wide = cast<typename X::WorkType>(x);
  return sum(map(detail::SquaredDifference{}, wide, mean(wide, axes, keep_dims)), axes, keep) / freedom;
}

template <RealOperand X>
WorkTensor<X> standard_deviation(const X& x, const Axes& axes = {}, bool keep = false, double correction = 1) {
  return map(detail::Deviation{}, variance(x, axes, keep, correction));
}

/// The first position of what `max` gives. With no axis, it counts all the elements in row-major order.
template <AnyOperand X>
TensorLike<std::int32_t, X> argmax(const X& x, std::optional<Axis> axis = {}, bool keep = false) {
  return detail::first_position("argmax", x, axis, keep, Order::Descending);
}

template <AnyOperand X>
TensorLike<std::int32_t, X> argmin(const X& x, std::optional<Axis> axis = {}, bool keep = false) {
  return detail::first_position("argmin", x, axis, keep, Order::Ascending);
}

/// Whether some element is not zero.
template <AnyOperand X>
TensorLike<bool, X> any(const X& x, const Axes& axes = {}, bool keep = false) {
  return detail::quantify<Reduction::Max>("any", x, axes, keep);
}

/// Whether no element is zero.
template <AnyOperand X>
TensorLike<bool, X> all(const X& x, const Axes& axes = {}, bool keep = false) {
  return detail::quantify<Reduction::Min>("all", x, axes, keep);
}

}  // namespace pullback
