// A team of threads on the host. Each lane has a stack of its own, and runs until its next `reduce`.
#pragma once

#include <ucontext.h>

#include <cstring>
#include <functional>
#include <pullback/backend/cuda/tasks.hpp>
#include <vector>

namespace pullback::cuda {

struct Team {
  int lane, size;

  template <class W, class Combine>
  W reduce(W value, const Combine& combine) const;
};

class Lanes {
 public:
  using Offer = std::array<std::byte, 8>;

  /// Throws unless all the lanes reduce equally often: a GPU would hang, or give nonsense.
  static void run(int size, const std::function<void(const Team&)>& kernel) {
    constexpr std::size_t stack_bytes = 32 << 10;
    static std::vector<std::byte> stacks(TeamSize::most * stack_bytes);
    kernel_ = &kernel, size_ = size, finished_ = 0;
    for (std::size_t lane = 0; lane < to_size(size); ++lane) {
      getcontext(&lanes_[lane]);
      lanes_[lane].uc_stack = {.ss_sp = &stacks[lane * stack_bytes], .ss_flags = 0, .ss_size = stack_bytes};
      lanes_[lane].uc_link = &scheduler_;
      makecontext(&lanes_[lane], [] { (*kernel_)(Team{running_, size_}), ++finished_; }, 0);
    }
    while (finished_ == 0) {
      for (running_ = size - 1; running_ >= 0; --running_) swapcontext(&scheduler_, &lanes_[to_size(running_)]);
      std::copy_n(offers_.begin(), size, met_.begin());
      is_combined_ = false;
    }
    if (finished_ != size) fail("team", "only ", size - finished_, " of ", size, " lanes came to a reduction");
  }

  template <class W, class Combine>
  static W reduce(W value, const Combine& combine) {
    std::memcpy(&offers_[to_size(running_)], &value, sizeof(W));
    swapcontext(&lanes_[to_size(running_)], &scheduler_);
    const auto met = [](int lane) {
      W offered{};
      std::memcpy(&offered, &met_[to_size(lane)], sizeof(W));
      return offered;
    };
    if (std::exchange(is_combined_, true)) return met(0);
    value = met(0);
    for (int lane = 1; lane < size_; ++lane) value = combine(value, met(lane));
    std::memcpy(met_.data(), &value, sizeof(W));
    return value;
  }

 private:
  static inline const std::function<void(const Team&)>* kernel_ = nullptr;
  static inline int size_ = 0, running_ = 0, finished_ = 0;
  static inline bool is_combined_ = false;
  static inline ucontext_t scheduler_{};
  static inline std::array<ucontext_t, TeamSize::most> lanes_{};
  static inline std::array<Offer, TeamSize::most> offers_{}, met_{};
};

template <class W, class Combine>
W Team::reduce(W value, const Combine& combine) const {
  return Lanes::reduce(value, combine);
}

}  // namespace pullback::cuda
