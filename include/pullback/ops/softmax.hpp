// Softmax, its logarithm, and the logarithm of its denominator.
#pragma once

#include <limits>
#include <pullback/autodiff/primitives.hpp>
#include <pullback/backend/plans/softmax.hpp>

namespace pullback {
namespace detail {

struct ExpOfDifference {
  template <class X>
  PULLBACK_HOST_DEVICE X operator()(const X& a, const X& b) const {
    return pullback::exp(a - b);
  }
};

/// x less a row's greatest value, and then the logarithm of its sum, which the first would swallow.
struct LessBoth {
  template <class X>
  PULLBACK_HOST_DEVICE X operator()(X x, X greatest, X log_sum) const {
    return x - greatest - log_sum;
  }
};

/// A softmax's gradient, given the sum along the axis of y dy; or of dy, where y holds logarithms.
struct SoftmaxSlope {
  bool is_log;
  template <class X>
  PULLBACK_HOST_DEVICE X operator()(X y, X dy, X total) const {
    return is_log ? dy - pullback::exp(y) * total : y * (dy - total);
  }
};

template <class X>
struct SoftmaxResult {
  using Gives = SoftmaxPlan::Gives;
  using W = typename X::WorkType;

  X output;
  SoftmaxPlan plan;
  Saved<X> saved_output, saved_input;  // the input only for LogSumExp

  UnaryBackward<X> backward(const X& dy) const {
    if (plan.gives == Gives::LogSumExp) {
      const auto [odds, divisor] = odds_and_total();
      return {odds * (dy / divisor)};
    }
    const X& y = saved_output.get("softmax");
    if (pullback::is_tracked("softmax", y, dy)) {
      const X p = probabilities(), g = cast<W>(dy);
      return {plan.gives == Gives::Probabilities ? p * (g - total(p * g)) : g - p * total(g)};
    }
    if constexpr (HasFused<SoftmaxPlan, typename X::BackendType>) {
      if (y.size() > 0 && y.strides()[plan.axis] == 1) {
        const X dx = X::empty(y.layout(), y.dtype());
        Fused<SoftmaxPlan, typename X::BackendType>::template backward<W>(plan, y.view(), dy.view(), dx.view());
        return {dx};
      }
    }
    const bool is_log = plan.gives == Gives::LogProbabilities;
    const X sums = total(is_log ? dy : elementwise<X>("softmax", dtype_of<W>, Times{}, y, dy));
    return {elementwise<X>("softmax", y.dtype(), SoftmaxSlope{is_log}, y, dy, sums)};
  }

  X tangent(const X& dx) const {
    if (plan.gives == Gives::Probabilities) return *backward(dx).input;  // its Jacobian is symmetric
    if (plan.gives == Gives::LogProbabilities) return dx - total(probabilities() * cast<W>(dx));
    const auto [odds, divisor] = odds_and_total();
    return total(odds * cast<W>(dx)) / divisor;
  }

 private:
  X total(const X& x) const { return sum(x, plan.axis, keep_dims); }

  X probabilities() const {
    const X y = cast<W>(saved_output.get("softmax"));
    return plan.gives == Gives::Probabilities ? y : exp(y);
  }

  /// For LogSumExp: e^(x - y), and its sum, which is not 1 where a large y was rounded. A row of -inf gets 0 over 1.
  std::pair<X, X> odds_and_total() const {
    const X y = detach(saved_output.get("logsumexp"));
    const X x = cast<W>(saved_input.get("logsumexp"));  // small odds would vanish in half
    const X odds = map(ExpOfDifference{}, x, maximum(y, std::numeric_limits<W>::lowest()));
    const X sums = total(odds);
    return {odds, where(sums > 0, sums, 1)};
  }
};

struct Softmax {
  using Gives = SoftmaxPlan::Gives;
  static constexpr std::string_view name = "softmax";
  static constexpr bool closed = true;
  SoftmaxPlan plan;

  template <class X>
  SoftmaxResult<X> forward(const X& x) const {
    const X y = compute(x);
    return {y, plan, y, plan.gives == Gives::LogSumExp ? x : X()};
  }

 private:
  template <class X>
  X compute(const X& x) const {
    using W = typename X::WorkType;
    const bool is_sum = plan.gives == Gives::LogSumExp;
    const Shape shape = is_sum ? x.shape().with(plan.axis, 1) : x.shape();
    const DType type = is_sum ? dtype_of<W> : x.dtype();
    if (x.size() == 0) return WorkTensor<X>::full(shape, -std::numeric_limits<W>::infinity()).copied(type);
    if constexpr (HasFused<SoftmaxPlan, typename X::BackendType>) {
      if (x.strides()[plan.axis] == 1) {  // along any other axis, the ops below run across the dense one
        const X y = X::empty(is_sum ? Layout::row_major(shape) : broadcast_layout(name, {&x}), type);
        Fused<SoftmaxPlan, typename X::BackendType>::template forward<W>(plan, x.view(), y.view());
        return y;
      }
    }
    const X greatest = cast<W>(max(x, plan.axis, keep_dims));
    const X exponentials = elementwise<X>(name, dtype_of<W>, ExpOfDifference{}, x, greatest);
    const X total = sum(exponentials, plan.axis, keep_dims);
    if (is_sum) return where(abs(greatest) == std::numeric_limits<W>::infinity(), greatest, greatest + log(total));
    if (plan.gives == Gives::Probabilities) return elementwise<X>(name, type, Over{}, exponentials, total);
    return elementwise<X>(name, type, LessBoth{}, x, greatest, log(total));
  }
};

template <RealOperand X>
OperandOf<X> softmax(std::string_view op, SoftmaxPlan::Gives gives, const X& x, Index axis) {
  return record(Softmax{{gives, checked_axis(op, axis, x.shape())}}, lift<OperandOf<X>>(x));
}

/// Down to the shape `kept`, one axis at a time.
template <RealOperand X>
WorkTensor<X> logsumexp_to(const X& x, const Shape& kept) {
  OperandOf<X> y = x;
  for (int axis = x.rank() - 1; axis >= 0; --axis)
    if (kept[axis] != x.shape()[axis]) y = softmax("logsumexp", SoftmaxPlan::Gives::LogSumExp, y, axis);
  return cast<typename X::WorkType>(y);
}

template <RealOperand X>
WorkTensor<X> log_softmax_over(std::string_view op, const X& x, std::initializer_list<Axis> listed) {
  const Axes axes = listed.size() > 0 ? Axes(listed) : Axes();
  const Shape kept = axes.reduce(op, x.shape(), true);
  const WorkTensor<X> wide = cast<typename X::WorkType>(x);
  const WorkTensor<X> shifted = x.size() == 0 ? wide : wide - max(detach(wide), axes, keep_dims);
  return shifted - logsumexp_to(shifted, kept);
}

}  // namespace detail

template <RealOperand X>
X softmax(const X& x, Axis axis = -1) {
  return X(Unchecked{}, detail::softmax("softmax", SoftmaxPlan::Gives::Probabilities, x, axis));
}

template <RealOperand X>
X log_softmax(const X& x, Axis axis = -1) {
  return X(Unchecked{}, detail::softmax("log_softmax", SoftmaxPlan::Gives::LogProbabilities, x, axis));
}

/// log(sum(exp(x))), which does not overflow.
template <RealOperand X>
WorkTensor<X> logsumexp(const X& x, const Axes& axes = {}, bool keep = false) {
  using W = typename X::WorkType;
  const Shape kept = axes.reduce("logsumexp", x.shape(), true), shape = axes.reduce("logsumexp", x.shape(), keep);
  int steps = 0;
  for (int axis = 0; axis < x.rank(); ++axis) steps += kept[axis] != x.shape()[axis] ? 1 : 0;
  if (steps < 2 || x.size() == 0) return reshape(detail::logsumexp_to(x, kept), shape);
  // Large results of the first step would be rounded too coarsely for the second to weigh them.
  const WorkTensor<X> wide = cast<W>(x), greatest = max(detach(wide), axes, keep_dims);
  const WorkTensor<X> shift = where(isfinite(greatest), greatest, 0);
  return reshape(detail::logsumexp_to(wide - shift, kept) + shift, shape);
}

/// Over several axes at once; `{}` is all of them.
template <RealOperand X>
X log_softmax(const X& x, std::initializer_list<Axis> axes) {
  return X(Unchecked{}, retype(detail::log_softmax_over("log_softmax", x, axes), x.dtype()));
}

template <RealOperand X>
X softmax(const X& x, std::initializer_list<Axis> axes) {
  return X(Unchecked{}, retype(exp(detail::log_softmax_over("softmax", x, axes)), x.dtype()));
}

}  // namespace pullback
