// Whether a job that could be shared among threads should be.
//
// Sharing a job of a few microseconds doubles its speed if the cores are close and each has its data already, and
// halves it if they are far apart or must exchange the data. No estimate can tell which, and a virtual machine's cores
// even move. So a thread that runs such jobs one after another tries both ways now and then, and keeps the faster.
#pragma once

#include <algorithm>
#include <pullback/core/clock.hpp>
#include <pullback/core/shape.hpp>

namespace pullback::cpu {

/// What one calling thread has learnt from its recent jobs.
class Pace {
  using Nanoseconds = detail::Nanoseconds;

 public:
  /// Waking a thread costs as much as a small op, so helpers outstay the gaps between the ops of a step.
  static constexpr Nanoseconds patience = 500'000;

  /// For a job that takes one core about `cycles`.
  bool shares(Index cycles, bool helpers_sleep, Nanoseconds now) {
    if (was_long_) last_long_ = now;
    was_long_ = cycles >= long_job;
    const bool follows_gap = now - last_ > patience;
    last_ = now;
    unbroken_cycles_ = std::min(follows_gap ? cycles : unbroken_cycles_ + cycles, worth_waking);
    // Long jobs spread the data over the cores, and the short ones between them follow it there.
    const bool is_spread = was_long_ || now - last_long_ < patience;
    if (follows_gap || is_spread) start_lap(now);
    if (now - lap_start_ >= lap) finish_lap(now);
    lap_cycles_ += cycles;
    return (!helpers_sleep || unbroken_cycles_ == worth_waking) && (is_spread || prefers_sharing_ != is_trial_);
  }

 private:
  /// Between cores that share no cache, handing over a job and fetching its data can take half of this.
  static constexpr Index long_job = 300'000;
  /// Waking costs the caller ten microseconds, and the help comes some fifty later.
  static constexpr Index worth_waking = 1'000'000;
  static constexpr Nanoseconds lap = 1'000'000;
  static constexpr int most_laps = 64;  // between trials, which then cost a percent at worst

  void start_lap(Nanoseconds now) { lap_start_ = now, lap_cycles_ = 0; }

  void finish_lap(Nanoseconds now) {
    const double speed = static_cast<double>(lap_cycles_) / static_cast<double>(now - lap_start_);
    if (is_trial_) {
      const bool wins = speed > usual_speed_;
      if (wins) prefers_sharing_ = !prefers_sharing_, usual_speed_ = speed;
      laps_left_ = laps_ = wins ? 2 : std::min(2 * laps_, most_laps);
      is_trial_ = false;
    } else {
      const bool is_other_work = std::max(speed, usual_speed_) > 1.5 * std::min(speed, usual_speed_);
      if (is_other_work) laps_ = 2, laps_left_ = std::min(laps_left_, 2);
      usual_speed_ = speed;
      is_trial_ = --laps_left_ == 0;
    }
    start_lap(now);
  }

  Nanoseconds last_ = 0, last_long_ = 0, lap_start_ = 0;
  Index unbroken_cycles_ = 0, lap_cycles_ = 0;
  double usual_speed_ = 0;
  int laps_ = 2, laps_left_ = 2;
  bool was_long_ = false, prefers_sharing_ = true, is_trial_ = false;
};

PULLBACK_SHARED inline constinit thread_local Pace pace;

}  // namespace pullback::cpu
