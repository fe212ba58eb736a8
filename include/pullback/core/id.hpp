// The identities of tensors.
#pragma once

#include <atomic>
#include <cstdint>
#include <pullback/core/config.hpp>

namespace pullback {

/// A tensor's identity. Ids start at 1 and are never reused.
using TensorId = std::uint64_t;

namespace detail {

PULLBACK_SHARED inline constinit std::atomic<TensorId> unclaimed_id{1};
PULLBACK_SHARED inline constinit thread_local TensorId thread_next_id = 0;

/// Threads claim ids in batches, so that they do not contend for the counter.
inline TensorId new_id() {
  constexpr TensorId batch = 1024;
  if (thread_next_id % batch == 0) thread_next_id = unclaimed_id.fetch_add(1, std::memory_order_relaxed) * batch;
  return thread_next_id++;
}

/// An id above that of every tensor so far, on any thread, and below that of every later one on this thread.
inline TensorId dividing_id() {
  thread_next_id = 0;
  return new_id();
}

}  // namespace detail
}  // namespace pullback
