// The lock around the little state that all threads share.
#pragma once

#include <pthread.h>

#include <mutex>
#include <pullback/core/config.hpp>

namespace pullback::detail {

PULLBACK_SHARED inline constinit std::mutex process_mutex;
PULLBACK_SHARED inline constinit pthread_once_t fork_handlers = PTHREAD_ONCE_INIT;

/// fork() takes the lock too, so that a child never inherits it from a thread that it does not have.
[[nodiscard]] PULLBACK_NOINLINE inline std::unique_lock<std::mutex> lock_process() {
  pthread_once(&fork_handlers, [] {
    pthread_atfork([] { process_mutex.lock(); }, [] { process_mutex.unlock(); }, [] { process_mutex.unlock(); });
  });
  return std::unique_lock(process_mutex);
}

}  // namespace pullback::detail
