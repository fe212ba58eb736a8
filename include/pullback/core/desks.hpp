// Scratch space that stays with its worker from one op to the next.
//
// The pool hands out whatever was freed last, which another core may well have written. Where cores share no cache,
// taking each of those lines over costs as much as a trip to memory, and a small op then runs slower on two than on
// one.
#pragma once

#include <pthread.h>

#include <atomic>
#include <bit>
#include <pullback/core/config.hpp>
#include <pullback/core/heap.hpp>
#include <utility>

namespace pullback::detail {

/// A stack for each worker. One calling thread has them at a time.
class Desks {
 public:
  /// From one worker's space to the next. More than this does not stay in a core's own caches anyway.
  static constexpr std::size_t stride = std::size_t{1} << 20;

  /// The first worker's `bytes`. Null if they do not fit, or if another thread has the desks.
  PULLBACK_NOINLINE std::byte* borrow(int workers, std::size_t bytes) {
    if (bytes == 0 || bytes > stride || sanitizer::is_on() || !own()) return nullptr;  // the pool has guards
    if (used_ == 0 && workers > workers_) make_room(workers);
    if (workers > workers_ || bytes > stride - used_) {
      give_back(0);
      return nullptr;
    }
    return memory_ + std::exchange(used_, used_ + bytes);
  }

  /// Loans end in reverse order.
  void give_back(std::size_t bytes) {
    used_ -= bytes;
    if (used_ == 0) owner_.store({}, std::memory_order_release);
  }

  /// Gives the memory back to the system, unless it is on loan.
  [[gnu::cold]] void release() {
    if (!own()) return;
    if (used_ == 0) make_room(0);
    give_back(0);
  }

  /// For the child of a fork, in which no thread is left to end a loan. The memory may have been half replaced.
  void forget_loans() {
    if (owner_.exchange({}) != pthread_t{}) memory_ = nullptr, used_ = 0, workers_ = 0;
  }

 private:
  bool own() {
    const pthread_t caller = pthread_self();
    pthread_t owner{};
    return owner_ == caller || owner_.compare_exchange_strong(owner, caller);
  }

  [[gnu::cold]] void make_room(int workers) {
    const std::size_t count = std::bit_ceil(static_cast<std::size_t>(workers));
    if (memory_ != nullptr) return_pages(memory_, static_cast<std::size_t>(workers_) * stride);
    memory_ = workers > 0 ? static_cast<std::byte*>(take_pages(count * stride)) : nullptr;
    workers_ = memory_ != nullptr ? static_cast<int>(count) : 0;
  }

  alignas(block_alignment) std::atomic<pthread_t> owner_{};
  std::byte* memory_ = nullptr;
  std::size_t used_ = 0;
  int workers_ = 0;
};

PULLBACK_SHARED inline constinit Desks desks;

}  // namespace pullback::detail
