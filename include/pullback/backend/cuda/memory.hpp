// Who holds the device's memory. A graph repeats its work at the same addresses, so it keeps all the blocks that it
// uses.
#pragma once

#include <functional>
#include <map>
#include <mutex>
#include <pullback/core/random.hpp>
#include <pullback/core/storage.hpp>
#include <set>
#include <vector>

namespace pullback::cuda {

/// What a graph's function takes while it is captured.
struct Capture {
  /// Bytes that the host writes anew before each replay.
  struct Refill {
    std::size_t offset;
    std::function<void(std::byte*)> fill;
  };
  struct Key {
    std::size_t offset;
    RandomKey key;
  };

  static constexpr std::size_t most_refilled_bytes = 1 << 20;

  std::multimap<std::size_t, Counted<Storage>> blocks;  // by size; one that only this holds is free for later work
  Counted<Storage> refilled;
  std::size_t refilled_bytes = 0;
  std::vector<Refill> refills;
  std::vector<Key> keys;

  /// The offset of new room in `refilled`.
  std::size_t reserve(std::size_t bytes) {
    constexpr std::size_t alignment = alignof(std::max_align_t);
    if (bytes > most_refilled_bytes - refilled_bytes)
      fail("graph", "its random keys and learning rates take over ", most_refilled_bytes, " bytes");
    return std::exchange(refilled_bytes, refilled_bytes + (bytes + alignment - 1) / alignment * alignment);
  }
};

PULLBACK_SHARED inline constinit Capture* current_capture = nullptr;

inline bool is_capturing() { return current_capture != nullptr; }

inline void require_not_capturing() {
  if (is_capturing()) fail("cuda", "a graph that is being captured cannot wait for the device or read a value");
}

/// All the storages on the device, among which a graph finds those that its function writes or frees.
struct LiveStorages {
  std::mutex mutex;
  std::set<Storage*, std::less<>, PoolAllocator<Storage*>> all;
};

/// Never destroyed, as tensors with static storage may outlive it.
PULLBACK_SHARED inline LiveStorages& live_storages() {
  static LiveStorages* const made = new LiveStorages;
  return *made;
}

/// A storage on a block from `new_block`, or on a free one of the graph that is being captured.
inline Counted<Storage> lease(std::size_t bytes, Counted<Storage> (*new_block)(std::size_t)) {
  const auto block_for_graph = [&] {
    auto& blocks = current_capture->blocks;
    for (auto fit = blocks.lower_bound(bytes); fit != blocks.end() && fit->first / 2 <= bytes; ++fit)
      if (fit->second.is_unique()) return fit->second;
    return blocks.emplace(bytes, new_block(bytes))->second;
  };
  struct Lease : Storage {
    Counted<Storage> block;
  };
  Counted<Storage> block = is_capturing() ? block_for_graph() : new_block(bytes);
  auto* const made = new (PoolAllocator<Lease>{}.allocate(1)) Lease;
  made->data = block->data;
  made->bytes = bytes;
  made->block = std::move(block);
  made->dispose = [](Storage* storage) {
    {
      const std::lock_guard lock(live_storages().mutex);
      live_storages().all.erase(storage);
    }
    auto* const ended = static_cast<Lease*>(storage);
    ended->~Lease();
    PoolAllocator<Lease>{}.deallocate(ended, 1);
  };
  Counted<Storage> storage(made);
  const std::lock_guard lock(live_storages().mutex);
  live_storages().all.insert(made);
  return storage;
}

}  // namespace pullback::cuda
