// Threads that sleep until they are called. Team does all the scheduling, so this is all that it needs of a pool.
#pragma once

#include <pthread.h>

#include <memory>
#include <mutex>
#include <pullback/core/sanitizer.hpp>
#include <pullback/core/shape.hpp>

namespace pullback::cpu {

/// Keeps `dlclose` from unloading this code while the calling thread lives, by leaving it a destructor to run.
[[gnu::cold]] inline void keep_loaded() {
  struct Pin {
    ~Pin() { asm volatile(""); }
  };
  detail::sanitizer::excuse_leaks(true);  // a child of fork inherits the C library's note of it, but not the thread
  [[maybe_unused]] static thread_local const Pin pin;
  detail::sanitizer::excuse_leaks(false);
}

class Helpers {
 public:
  using Duty = void (*)(const Helpers* home);

  /// Starts as many of `count` threads as the system grants.
  [[gnu::cold]] Helpers(int count, Duty duty) : duty_(duty), threads_(new pthread_t[to_size(count)]) {
    while (count_ < count && pthread_create(&threads_[to_size(count_)], nullptr, serve, this) == 0) ++count_;
  }
  Helpers(const Helpers&) = delete;
  Helpers& operator=(const Helpers&) = delete;

  /// Waits until every call has been answered.
  [[gnu::cold]] ~Helpers() {
    std::unique_lock lock(mutex_);
    are_dismissed_ = true;
    lock.unlock();
    pthread_cond_broadcast(&bell_);
    for (int i = 0; i < count_; ++i) pthread_join(threads_[to_size(i)], nullptr);
    pthread_cond_destroy(&bell_);
  }

  int count() const { return count_; }

  /// Has one thread do the duty once.
  void call() {
    std::unique_lock lock(mutex_);
    ++calls_;
    lock.unlock();
    pthread_cond_signal(&bell_);
  }

 private:
  static void* serve(void* self) {
    keep_loaded();
    Helpers& home = *static_cast<Helpers*>(self);
    while (home.wait_for_call()) home.duty_(&home);
    return nullptr;
  }

  bool wait_for_call() {
    const std::lock_guard lock(mutex_);
    while (calls_ == 0 && !are_dismissed_) pthread_cond_wait(&bell_, mutex_.native_handle());
    if (calls_ == 0) return false;
    --calls_;
    return true;
  }

  Duty duty_;
  std::mutex mutex_;
  pthread_cond_t bell_ = PTHREAD_COND_INITIALIZER;
  int calls_ = 0, count_ = 0;
  bool are_dismissed_ = false;
  std::unique_ptr<pthread_t[]> threads_;  // NOLINT(modernize-avoid-c-arrays): its size is not known beforehand
};

}  // namespace pullback::cpu
