// An optimizer's count of steps, and the learning rates that follow from it.
#pragma once

#include <pullback/backend/cpu/backend.hpp>
#include <pullback/backend/plans/step.hpp>
#include <pullback/core/tensor.hpp>
#include <pullback/optim/schedules.hpp>

namespace pullback::detail {

PULLBACK_NOINLINE inline void require_nonnegative(std::string_view op, std::string_view name, double value) {
  if (!(value >= 0) || std::isinf(value)) fail(op, name, " must be finite and not negative, but is ", value);
}

/// Whether B's steps are queued on a device, which the host does not wait for.
template <class B>
concept QueuesSteps = HasFused<StepPlan, B>;

/// A count lives where the step is decided.
template <class B>
using StepCount = Tensor<std::int64_t, std::conditional_t<QueuesSteps<B>, B, Cpu>>;

/// The element of a host tensor.
template <class T>
T& only_element(const AnyTensor& x) {
  return *x.view().as<T>();
}

inline Index checked_count(std::string_view op, Index count) {
  if (!is_step_count(count)) fail_step_count(op, count);
  return count;
}

/// Copies share the count and the rates.
template <class B>
class StepClock {
 public:
  std::string_view name;
  Schedule schedule;
  StepCount<B> count = StepCount<B>::zeros({});
  PoolVector<Tensor<double>> rates{};  // each group's own, on the host

  StepClock(std::string_view op, Schedule factors) : name(op), schedule(std::move(factors)) {
    if constexpr (QueuesSteps<B>) {
      forecast_ = Tensor<std::int64_t>::empty({2});
      forecast() = {0, stamp()};
    }
  }

  Index steps() const {
    if constexpr (QueuesSteps<B>) {
      if (forecast().stamp != stamp()) forecast() = {checked_count(name, count.item()), stamp()};
      return forecast().steps;
    } else {
      return checked_count(name, only_element<Index>(count));
    }
  }

  double factor() const { return schedule ? schedule(steps()) : 1; }

  /// Writes each group's rate for the next step.
  void schedule_rates(double* out) const {
    const double scheduled = factor();
    for (const Tensor<double>& rate : rates)
      require_nonnegative(name, "the scheduled lr", *out++ = only_element<double>(rate) * scheduled);
  }

  /// As `schedule_rates`, for a step that is about to be queued.
  void operator()(double* out) const {
    const Index taken = steps();
    schedule_rates(out);
    forecast().steps = taken + 1;
  }

  /// For a step that was announced, and then not taken.
  void doubt_forecast() const { forecast().stamp = -1; }

 private:
  /// The host's copy of a device's count. The device takes every step until one is refused, and then none until that
  /// error has been thrown. So the copy is right for every step that is taken, as long as `stamp()` stays the same.
  struct Forecast {
    Index steps, stamp;
  };

  Forecast& forecast() const { return *reinterpret_cast<Forecast*>(forecast_.body().data); }
  Index stamp() const { return static_cast<Index>(count.version()) + Fused<StepPlan, B>::errors_thrown(); }

  AnyTensor forecast_;
};

}  // namespace pullback::detail
