// The pool of host memory behind tensors, tapes, gradients and scratch space.
#pragma once

#include <atomic>
#include <cstring>
#include <pullback/core/desks.hpp>
#include <pullback/core/error.hpp>
#include <pullback/core/heap.hpp>
#include <pullback/core/process_lock.hpp>

namespace pullback {
namespace detail {

/// One thread's freed small blocks, in lists by size. A block may be freed on any thread. Under the address
/// sanitizer none is kept, so that it tracks each by itself.
class SmallBlocks {
 public:
  static constexpr std::size_t largest = 1024;

  void* allocate(std::size_t bytes) {
    const std::size_t lines = lines_of(bytes);
    Free* block = lists_[lines];
    if (block == nullptr)
      return ::operator new(sanitizer::is_on() ? bytes : lines * block_alignment, alignment, std::nothrow);
    lists_[lines] = block->next;
    room_ += lines;
    return block;
  }

  void free(void* memory, std::size_t bytes) {
    const std::size_t lines = lines_of(bytes);
    if (room_ < lines && !open()) {
      ::operator delete(memory, alignment);
      return;
    }
    lists_[lines] = new (memory) Free{lists_[lines]};
    room_ -= lines;
  }

  void release() {
    for (std::size_t lines = 1; lines < lists_.size(); ++lines)
      while (lists_[lines] != nullptr) ::operator delete(allocate(lines * block_alignment), alignment);
  }

 private:
  static constexpr std::align_val_t alignment{block_alignment};
  static constexpr std::size_t capacity = (std::size_t{8} << 20) / block_alignment;

  struct Free {
    Free* next;
  };

  static std::size_t lines_of(std::size_t bytes) {
    return std::max<std::size_t>((bytes + block_alignment - 1) / block_alignment, 1);
  }

  /// Starts caching on first use. The cache itself has no destructor, as tensors with static storage outlive it.
  PULLBACK_NOINLINE bool open() {
    if (opened_ || sanitizer::is_on()) return false;
    struct Closer {
      SmallBlocks* blocks;
      ~Closer() {
        blocks->release();
        blocks->room_ = 0;
      }
    };
    static thread_local const Closer at_thread_exit{this};
    opened_ = true;
    room_ = capacity;
    return true;
  }

  std::array<Free*, largest / block_alignment + 1> lists_{};
  std::size_t room_ = 0;  // in cache lines
  bool opened_ = false;
};

PULLBACK_SHARED inline constinit Heap heap;
PULLBACK_SHARED inline constinit thread_local SmallBlocks small_blocks;

/// For tests: sees each new block, and may refuse it as if memory had run out.
using BlockInspector = bool (*)(void* memory, std::size_t bytes);
PULLBACK_SHARED inline constinit std::atomic<BlockInspector> block_inspector{nullptr};

inline bool passes_inspection(void* memory, std::size_t bytes) {
  const BlockInspector accepts = block_inspector.load(std::memory_order_relaxed);
  return accepts == nullptr || accepts(memory, bytes);
}

PULLBACK_NOINLINE inline std::size_t bytes_of(std::size_t count, std::size_t size) {
  std::size_t bytes = 0;
  if (__builtin_mul_overflow(count, size, &bytes)) fail("memory", "cannot allocate ", count, " times ", size, " bytes");
  return bytes;
}

inline bool is_small(std::size_t bytes) { return bytes <= SmallBlocks::largest; }

PULLBACK_NOINLINE inline void pool_free(void* memory, std::size_t bytes) noexcept {
  if (is_small(bytes)) {
    small_blocks.free(memory, bytes);
  } else {
    const auto lock = lock_process();
    heap.free(memory);
  }
}

PULLBACK_NOINLINE inline void* pool_allocate(std::size_t bytes) {
  void* memory = nullptr;
  if (is_small(bytes)) {
    memory = small_blocks.allocate(bytes);
  } else {
    const auto lock = lock_process();
    memory = heap.allocate(bytes);
  }
  if (memory != nullptr) {
    if (passes_inspection(memory, bytes)) return memory;
    pool_free(memory, bytes);
  }
  fail("memory", "cannot allocate ", bytes, " bytes");
}

}  // namespace detail

template <class T>
struct PoolAllocator {
  using value_type = T;

  PoolAllocator() = default;
  template <class Other>
  PoolAllocator(const PoolAllocator<Other>& /*stateless*/) {}

  // NOLINTBEGIN(bugprone-sizeof-expression): T may be a pointer
  T* allocate(std::size_t count) { return static_cast<T*>(detail::pool_allocate(detail::bytes_of(count, sizeof(T)))); }
  void deallocate(T* memory, std::size_t count) { detail::pool_free(static_cast<void*>(memory), count * sizeof(T)); }
  // NOLINTEND(bugprone-sizeof-expression)

  friend bool operator==(PoolAllocator, PoolAllocator) = default;
};

/// Uninitialised, cache-line aligned room for `count` values, for the length of a scope.
template <class T>
class Scratch {
 public:
  explicit Scratch(Index count) : count_(to_size(count)), data_(PoolAllocator<T>{}.allocate(count_)) {}
  Scratch(const Scratch&) = delete;
  Scratch& operator=(const Scratch&) = delete;
  ~Scratch() { PoolAllocator<T>{}.deallocate(data_, count_); }

  T* data() const { return data_; }
  T& operator[](Index i) const { return data_[i]; }

 private:
  std::size_t count_;
  T* data_;
};

/// Bytes in the pool, leaving out blocks of a kilobyte or less, and each worker's megabyte of scratch space.
struct MemoryUse {
  std::size_t live = 0;  // in use now
  std::size_t peak = 0;  // the most in use at once, since `reset_peak_memory` or `release_memory`
  std::size_t held = 0;  // taken from the system, whether in use or kept for reuse
};

inline MemoryUse memory_use() {
  const auto lock = detail::lock_process();
  return {detail::heap.live(), detail::heap.peak(), detail::heap.held()};
}

inline void reset_peak_memory() {
  const auto lock = detail::lock_process();
  detail::heap.reset_peak();
}

/// Gives the memory that the pool keeps for reuse back to the system.
inline void release_memory() {
  detail::small_blocks.release();
  detail::desks.release();
  const auto lock = detail::lock_process();
  detail::heap.trim(0);
  detail::heap.reset_peak();
}

/// For tests: fills every new block with NaN, so that a kernel which reads what it has not written shows it.
inline void poison_new_memory(bool on) {
  const detail::BlockInspector fill = [](void* memory, std::size_t bytes) {
    std::memset(memory, 0xff, bytes);
    return true;
  };
  detail::block_inspector = on ? fill : nullptr;
}

}  // namespace pullback
