// An optimizer's step on a device that the host does not wait for. The device itself decides whether the step is taken.
#pragma once

#include <pullback/backend/plans/update.hpp>
#include <span>
#include <string_view>

namespace pullback {

/// What the check of the gradients finds. It lies in a tensor of three doubles.
struct StepVerdict {
  double norm;      // of all the gradients, before clipping and without the loss scale
  double factor;    // that they are multiplied by
  double is_taken;  // 1 or 0

  /// For gradients that have this joint norm.
  PULLBACK_HOST_DEVICE static StepVerdict of(double scaled_norm, double loss_scale, double clip_norm) {
    const double norm = scaled_norm / loss_scale, factor = clip_norm / (norm + 1e-6);  // the 1e-6 is PyTorch's
    return {norm, (factor < 1 ? factor : 1) / loss_scale, 1};
  }
};

struct StepGradient {
  View gradient;  // row-major, in float or double
  View updates;   // int64: those that its parameter has had
  std::string_view name;
  double whole_norm;  // that stands in for its own, unless this is negative
};

/// A backend that has `Fused<StepPlan, B>` keeps the step counts in its own memory, and queues all of this:
///
///   check(plan, verdict)          refuses the step if a gradient is not finite, or an error has yet to be thrown
///   prepare<W>(updates, verdict)  gives a pass to `run()`, over TensorUpdates whose `rule()` makes the functor
///   count(plan, verdict)          advances the counts
///   refreshed<T>(count, fill)     values that `fill(T*)` makes on the host, anew for each replay of a graph
///   errors_thrown()               counts the late errors, after each of which the host's counts are stale
struct StepPlan {
  std::string_view op;  // a literal
  std::span<const StepGradient> gradients;
  View steps;  // int64
  double loss_scale, clip_norm;
  bool must_be_finite;
};

namespace detail {

/// At this scale, 2^56 squares of finite floats or doubles have a finite sum.
constexpr double overflow_scale(DType type) { return type == DType::Float32 ? 0x1p-93 : 0x1p-541; }

[[noreturn]] inline void fail_not_finite(std::string_view op, std::string_view parameter, Index step) {
  fail(op, "the gradient of '", parameter, "' is not finite at step ", step, "; nothing was changed");
}

/// Counts can be loaded from a file, so they may hold anything.
constexpr bool is_step_count(Index count) { return count >= 0 && count < INT64_MAX; }

[[noreturn]] inline void fail_step_count(std::string_view op, Index count) {
  fail(op, "the state holds a step count of ", count);
}

}  // namespace detail
}  // namespace pullback
