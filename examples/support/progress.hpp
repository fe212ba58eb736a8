// The progress of a training run: one line that is redrawn on a terminal, or plain lines when piped.
#pragma once

#include <unistd.h>

#include <chrono>
#include <cstdio>
#include <pullback/core/scalar.hpp>

namespace support {

class Progress {
  using Index = pullback::Index;
  using Clock = std::chrono::steady_clock;

 public:
  /// `done` of `steps` were taken before this process started. A launcher relays output through a terminal of its own,
  /// wherever that ends up, so relayed lines are always plain.
  Progress(Index steps, Index done, Index tokens_per_step, bool is_relayed = false)
      : steps_(steps),
        first_(done),
        tokens_(tokens_per_step),
        is_terminal_(!is_relayed && isatty(STDOUT_FILENO) == 1) {}
  Progress(const Progress&) = delete;
  Progress& operator=(const Progress&) = delete;
  ~Progress() {
    if (is_terminal_ && shown_ > start_) std::putchar('\n');
    std::fflush(stdout);
  }

  /// Call after each step, counting from 1. The loss that is shown is the mean since the last line.
  void update(Index step, double loss) {
    using namespace std::chrono_literals;
    total_ += loss, ++count_;
    const Clock::time_point now = Clock::now();
    const bool is_due =
        is_terminal_ ? now - shown_ > 100ms : step % pullback::ceil_div(steps_, 20) == 0 || now - shown_ > 30s;
    if (!is_due && step != first_ + 1 && step != steps_) return;

    const double each = std::chrono::duration<double>(now - start_).count() / static_cast<double>(step - first_);
    const long long left = std::llround(each * static_cast<double>(steps_ - step));
    std::printf("%sstep %lld/%lld  loss %.4f  %.0f tokens/s  %lld:%02lld left%s", is_terminal_ ? "\r" : "",
                static_cast<long long>(step), static_cast<long long>(steps_), total_ / count_,
                static_cast<double>(tokens_) / each, left / 60, left % 60, is_terminal_ ? "\033[K" : "\n");
    std::fflush(stdout);
    shown_ = now, total_ = count_ = 0;
  }

 private:
  Index steps_, first_, tokens_;
  bool is_terminal_;
  Clock::time_point start_ = Clock::now(), shown_ = start_;
  double total_ = 0, count_ = 0;
};

}  // namespace support
