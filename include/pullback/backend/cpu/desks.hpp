// Scratch space that stays with its worker from one op to the next.
//
// The pool hands out whatever was freed last, which another core may well have written. Where cores share no cache,
// taking each of those lines over costs as much as a trip to memory, and a small op then runs slower on two than on
// one.
#pragma once

#include <pullback/core/pool.hpp>
#include <utility>

namespace pullback::cpu {

/// A stack for each worker. One calling thread has them at a time. Like the threads, they last until the program ends.
class Desks {
 public:
  /// From one worker's space to the next. More than this does not stay in a core's own caches anyway.
  static constexpr std::size_t stride = std::size_t{1} << 20;

  /// The first worker's `bytes`. Null if they do not fit, or if another thread has the desks.
  PULLBACK_NOINLINE std::byte* borrow(int workers, std::size_t bytes) {
    if (bytes == 0 || bytes > stride || detail::sanitizer::is_on()) return nullptr;  // the pool has guards
    const void* const caller = &detail::small_blocks;  // an address that tells threads apart
    if (const void* owner = nullptr; owner_ != caller && !owner_.compare_exchange_strong(owner, caller)) return nullptr;
    if (used_ == 0 && workers > workers_) make_room(workers);
    if (workers > workers_ || bytes > stride - used_) {
      give_back(0);
      return nullptr;
    }
    std::byte* const first = memory_ + std::exchange(used_, used_ + bytes);
    for (int i = 0; i < workers; ++i) {
      if (detail::passes_inspection(first + to_size(i) * stride, bytes)) continue;
      give_back(bytes);
      return nullptr;
    }
    return first;
  }

  /// Loans end in reverse order.
  void give_back(std::size_t bytes) {
    used_ -= bytes;
    if (used_ == 0) owner_.store(nullptr, std::memory_order_release);
  }

 private:
  [[gnu::cold]] void make_room(int workers) {
    constexpr std::align_val_t huge_page{2 * stride};
    const std::size_t count = std::bit_ceil(to_size(workers));
    ::operator delete(memory_, huge_page);
    memory_ = static_cast<std::byte*>(::operator new(count * stride, huge_page, std::nothrow));
    workers_ = memory_ != nullptr ? static_cast<int>(count) : 0;
#ifdef MADV_HUGEPAGE
    if (memory_ != nullptr) madvise(memory_, count * stride, MADV_HUGEPAGE);
#endif
  }

  alignas(detail::block_alignment) std::atomic<const void*> owner_{nullptr};
  std::byte* memory_ = nullptr;
  std::size_t used_ = 0;
  int workers_ = 0;
};

PULLBACK_SHARED inline constinit Desks desks;

}  // namespace pullback::cpu
