// The pool's store of large blocks: they are cut from huge-page segments and merge again when freed, so that memory
// which held activations serves gradients next, whatever their sizes.
#pragma once

#include <algorithm>
#include <array>
#include <bit>
#include <cstddef>
#include <cstdint>
#include <new>
#include <pullback/core/huge_pages.hpp>
#include <pullback/core/sanitizer.hpp>

namespace pullback::detail {

/// Every block starts on a cache line, which also suits the widest vector.
inline constexpr std::size_t block_alignment = 64;

/// Not thread-safe: the pool calls it under the process lock.
class Heap {
 public:
  /// Null if the system has no memory left.
  void* allocate(std::size_t bytes) {
    if (bytes > largest_block) return nullptr;
    const std::size_t guard = sanitizer::is_on() ? guard_bytes : 0;
    const std::size_t size = sizeof(Block) + round_to(bytes, block_alignment) + guard;
    Block* block = find(size);
    if (block != nullptr) {
      unlist(block);
    } else if (block = grow(size); block == nullptr) {
      return nullptr;
    }
    if (block->size - size >= smallest_block) split(block, size);
    live_ += block->size;
    peak_ = std::max(peak_, live_);
    sanitizer::allow(block + 1, bytes);
    return block + 1;
  }

  void free(void* memory) {
    Block* block = static_cast<Block*>(memory) - 1;
    live_ -= block->size;
    sanitizer::forbid(memory, block->size - sizeof(Block));
    if (Block* next = block->after(); next != nullptr && next->is_free) {
      unlist(next);
      absorb(block, next);
    }
    if (Block* previous = block->before; previous != nullptr && previous->is_free) {
      unlist(previous);
      absorb(previous, block);
      block = previous;
    }
    list(block);
  }

  /// Gives wholly free segments back to the system until at most `keep` bytes are held.
  void trim(std::size_t keep) {
    for (std::size_t bin = bin_of(huge_page); bin < bin_count; ++bin) {
      for (Block* next = bins_[bin]; next != nullptr && held_ > keep;) {
        Block* block = next;
        next = block->next_free;
        if (block->before != nullptr || !block->is_last) continue;
        unlist(block);
        held_ -= block->size;
        sanitizer::allow(block, block->size);
        return_pages(block, block->size);
      }
    }
  }

  void reset_peak() { peak_ = live_; }
  std::size_t live() const { return live_; }
  std::size_t peak() const { return peak_; }
  std::size_t held() const { return held_; }

 private:
  static constexpr std::size_t smallest_block = 1024;
  static constexpr std::size_t largest_block = SIZE_MAX / 4;  // so that no sum of sizes wraps around
  static constexpr std::size_t guard_bytes = 256;             // after each block, for the address sanitizer
  static constexpr std::size_t bin_count = 128;

  struct alignas(block_alignment) Block {
    std::size_t size = 0;     // with this header
    Block* before = nullptr;  // its neighbour in the segment
    bool is_last = false;
    bool is_free = false;
    Block* next_free = nullptr;
    Block* previous_free = nullptr;

    Block* at(std::size_t offset) { return this + offset / sizeof(Block); }
    Block* after() { return is_last ? nullptr : at(size); }
  };

  static constexpr std::size_t round_to(std::size_t n, std::size_t multiple) {
    return (n + multiple - 1) / multiple * multiple;
  }

  /// Four bins to each doubling of size, from the smallest block up.
  static std::size_t bin_of(std::size_t size) {
    const std::size_t units = std::max(size, smallest_block) / (smallest_block / 4);
    const auto doublings = static_cast<std::size_t>(std::bit_width(units)) - 3;
    return std::min(4 * doublings + (units >> doublings) - 4, bin_count - 1);
  }

  /// The most recently freed block of about the right size, which is the likeliest to be in cache.
  Block* find(std::size_t size) const {
    const std::size_t own = bin_of(size);
    for (Block* block = bins_[own]; block != nullptr; block = block->next_free)
      if (block->size >= size) return block;
    for (std::size_t bin = own + 1; bin < bin_count; bin = (bin | 63) + 1)
      if (const std::uint64_t above = occupied_[bin / 64] >> bin % 64; above != 0)
        return bins_[bin + static_cast<std::size_t>(std::countr_zero(above))];
    return nullptr;
  }

  Block* grow(std::size_t size) {
    // Segments grow with the heap, to keep them few, but slowly, as blocks come to touch all of the last one. Free ones
    // were too small for this request: letting them go once the heap passes 1.5 times its peak keeps it under twice
    // the peak when shapes vary.
    const std::size_t bytes = round_to(std::max(size, held_ / 32), huge_page);
    const std::size_t budget = std::max(peak_, live_ + size) / 2 * 3;
    trim(budget - std::min(budget, bytes));
    void* segment = take_pages(bytes);
    if (segment == nullptr) return nullptr;
    held_ += bytes;
    sanitizer::forbid(static_cast<Block*>(segment) + 1, bytes - sizeof(Block));
    return new (segment) Block{.size = bytes, .is_last = true};
  }

  void split(Block* block, std::size_t size) {
    sanitizer::allow(block->at(size), sizeof(Block));
    auto* rest = new (block->at(size)) Block{.size = block->size - size, .before = block, .is_last = block->is_last};
    if (Block* next = rest->after()) next->before = rest;
    block->size = size;
    block->is_last = false;
    list(rest);
  }

  static void absorb(Block* block, Block* next) {
    block->size += next->size;
    block->is_last = next->is_last;
    if (Block* after = block->after()) after->before = block;
    sanitizer::forbid(next, sizeof(Block));
  }

  void list(Block* block) {
    const std::size_t bin = bin_of(block->size);
    block->is_free = true;
    block->previous_free = nullptr;
    block->next_free = bins_[bin];
    if (block->next_free != nullptr) block->next_free->previous_free = block;
    bins_[bin] = block;
    occupied_[bin / 64] |= std::uint64_t{1} << bin % 64;
  }

  void unlist(Block* block) {
    const std::size_t bin = bin_of(block->size);
    block->is_free = false;
    (block->previous_free != nullptr ? block->previous_free->next_free : bins_[bin]) = block->next_free;
    if (block->next_free != nullptr) block->next_free->previous_free = block->previous_free;
    if (bins_[bin] == nullptr) occupied_[bin / 64] &= ~(std::uint64_t{1} << bin % 64);
  }

  std::array<Block*, bin_count> bins_{};
  std::array<std::uint64_t, bin_count / 64> occupied_{};
  std::size_t live_ = 0;
  std::size_t peak_ = 0;
  std::size_t held_ = 0;
};

}  // namespace pullback::detail
