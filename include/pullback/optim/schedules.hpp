// Learning-rate schedules. Each is a pure function from the number of steps taken to a factor on the rate.
#pragma once

#include <cmath>
#include <functional>
#include <numbers>
#include <pullback/core/error.hpp>
#include <utility>
#include <vector>

namespace pullback {

using Schedule = std::function<double(Index step)>;

namespace detail {

inline void require_at_least(std::string_view name, Index value, Index least) {
  if (value < least) fail("schedule", name, " must be at least ", least, ", but is ", value);
}

/// How far `step` is from `first` to `last`, from 0 to 1.
inline double progress(Index step, Index first, Index last) {
  require_at_least("the step", step, 0);
  if (step >= last) return 1;
  return step <= first ? 0 : static_cast<double>(step - first) / static_cast<double>(last - first);
}

/// Rises in equal parts to 1, which the last of `warmup` steps gets. No step has a rate of zero.
inline double warmup_factor(Index step, Index warmup) {
  require_at_least("the step", step, 0);
  return progress(step + 1, 0, warmup);
}

inline double cosine_between(double from, double to, double progress) {
  return to + (from - to) * (1 + std::cos(std::numbers::pi * progress)) / 2;
}

}  // namespace detail

/// A linear warm-up, then half a cosine down to `floor` at step `total`, where it stays.
struct WarmupCosine {
  Index warmup = 0;
  Index total = 0;
  double floor = 0;

  double operator()(Index step) const {
    detail::require_at_least("total", total, 1);
    detail::require_at_least("warmup", warmup, 0);
    if (step < warmup) return detail::warmup_factor(step, warmup);
    return detail::cosine_between(1, floor, detail::progress(step, warmup, total));
  }
};

/// A linear warm-up, `hold` steps at 1, then a decay to `floor` at step `total`: a straight one, if `power` is 1.
struct WarmupPolynomial {
  Index warmup = 0;
  Index hold = 0;
  Index total = 0;
  double floor = 0;
  double power = 1;

  double operator()(Index step) const {
    detail::require_at_least("total", total, 1);
    detail::require_at_least("warmup", warmup, 0);
    detail::require_at_least("hold", hold, 0);
    if (step < warmup) return detail::warmup_factor(step, warmup);
    return floor + (1 - floor) * std::pow(1 - detail::progress(step, warmup + hold, total), power);
  }
};

/// A linear warm-up, then a decay with the inverse square root of the step.
struct WarmupInverseSqrt {
  Index warmup = 1;

  double operator()(Index step) const {
    detail::require_at_least("warmup", warmup, 1);
    if (step < warmup) return detail::warmup_factor(step, warmup);
    return std::sqrt(static_cast<double>(warmup) / static_cast<double>(step + 1));
  }
};

/// A straight line from `from` to `to` over `steps`, and `to` from then on.
struct LinearRamp {
  double from = 1.0 / 3;
  double to = 1;
  Index steps = 5;

  double operator()(Index step) const { return std::lerp(from, to, detail::progress(step, 0, steps)); }
};

/// Multiplies by `gamma` after each `every` steps. With `every` = 1, that is exponential decay.
struct StepDecay {
  Index every = 1;
  double gamma = 0.1;

  double operator()(Index step) const {
    detail::require_at_least("every", every, 1);
    detail::require_at_least("the step", step, 0);
    const Index drops = step / every;
    return std::pow(gamma, drops);
  }
};

/// Multiplies by `gamma` at each milestone.
struct MultiStepDecay {
  std::vector<Index> milestones{};
  double gamma = 0.1;

  double operator()(Index step) const {
    detail::require_at_least("the step", step, 0);
    double passed = 0;
    for (const Index milestone : milestones) passed += milestone <= step ? 1 : 0;
    return std::pow(gamma, passed);
  }
};

/// Half a cosine from 1 to `floor`, again and again, each time over `growth` times as many steps.
struct CosineRestarts {
  Index period = 0;
  Index growth = 1;
  double floor = 0;

  double operator()(Index step) const {
    detail::require_at_least("period", period, 1);
    detail::require_at_least("growth", growth, 1);
    detail::require_at_least("the step", step, 0);
    auto length = static_cast<double>(period), into = static_cast<double>(growth == 1 ? step % period : step);
    while (into >= length) into -= std::exchange(length, length * static_cast<double>(growth));
    return detail::cosine_between(1, floor, into / length);
  }
};

/// Up from `from` to 1 over the first `rise` of `total` steps, then down to `to`, both along cosines.
struct OneCycle {
  Index total = 0;
  double rise = 0.3;
  double from = 1.0 / 25;
  double to = 1.0 / 25 / 1e4;

  double operator()(Index step) const {
    detail::require_at_least("total", total, 1);
    detail::require_at_least("the step", step, 0);
    if (!(rise >= 0 && rise <= 1)) fail("schedule", "rise must be from 0 to 1, but is ", rise);
    const auto at = static_cast<double>(step), last = static_cast<double>(total - 1);
    const double peak = rise * static_cast<double>(total) - 1;
    if (at < peak) return detail::cosine_between(from, 1, at / peak);
    return at >= last ? to : detail::cosine_between(1, to, (at - peak) / (last - peak));
  }
};

}  // namespace pullback
