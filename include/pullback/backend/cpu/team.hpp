// The helper threads that all callers share.
//
// A caller posts a job and starts on it at once; helpers take a seat if they arrive in time. So nobody waits for a
// thread that is asleep or descheduled and has not begun, and a busy machine costs only the help.
#pragma once

#include <sched.h>

#include <atomic>
#include <exception>
#include <memory>
#include <pullback/backend/cpu/cores.hpp>
#include <pullback/backend/cpu/float_mode.hpp>
#include <pullback/backend/cpu/helpers.hpp>
#include <pullback/backend/cpu/pace.hpp>
#include <pullback/core/pool_vector.hpp>
#include <utility>

namespace pullback::cpu {

/// The most threads that the calling thread's ops may use; 0 for no limit of its own.
PULLBACK_SHARED inline constinit thread_local int thread_limit = 0;

/// Numbered tasks. Each worker starts on its own run of them, which keeps the same data on the same core from one op
/// to the next, and then takes what is left of the others'.
class alignas(detail::block_alignment) Job {  // apart from the stack that the caller goes on writing
 public:
  using Function = void (*)(const void* context, Index task, int worker);

  Job(Index tasks, Index cycles, int workers, Function function, const void* context)
      : function_(function), context_(context), task_cycles_(cycles / tasks), workers_(workers), runs_(workers) {
    for (int i = 0; i < workers; ++i) new (&runs_[i]) Run{tasks * i / workers, tasks * (i + 1) / workers, i == 0};
  }

  int workers() const { return workers_; }

  /// A worker's number for a helper that has a seat: the `usual` one if it is free.
  int claim(int usual) {
    int worker = usual < workers_ ? usual : 1;
    while (runs_[worker].is_claimed.exchange(true)) worker = worker + 1 < workers_ ? worker + 1 : 1;
    return worker;
  }

  void work(int worker) noexcept {
    const ScopedFloatMode callers_mode(mode_);
    const int limit = std::exchange(thread_limit, 1);  // a task runs its own loops alone
    try {
      for (int i = 0; i < workers_; ++i) {
        Run& run = runs_[(worker + i) % workers_];
        if (i > 0 && run.is_claimed && (run.end - run.next) * task_cycles_ < worth_taking) continue;
        for (Index task = 0; !failed_ && (task = run.next++) < run.end;) function_(context_, task, worker);
      }
    } catch (...) {
      if (!failed_.exchange(true)) error_ = std::current_exception();
    }
    thread_limit = limit;
  }

  void rethrow() const {
    if (error_) std::rethrow_exception(error_);
  }

 private:
  /// Taking over the end of another's run moves its data to this core, and the next op moves it back.
  static constexpr Index worth_taking = 60'000;  // cycles

  struct alignas(detail::block_alignment) Run {
    std::atomic<Index> next;
    Index end;
    std::atomic<bool> is_claimed{false};
  };

  Function function_;
  const void* context_;
  Index task_cycles_;
  int workers_;
  FloatMode mode_ = FloatMode::current();
  Scratch<Run> runs_;
  std::atomic<bool> failed_{false};
  std::exception_ptr error_;
};

class Team {
 public:
  int size() {
    if (size_ == 0) size_ = usable_cores();
    return size_;
  }

  void resize(int threads) {
    std::unique_ptr<Helpers> retired;  // joins its threads after the lock is released
    const auto lock = detail::lock_process();
    if (size_.exchange(threads) != threads) retired.reset(pool_.exchange(nullptr));
  }

  /// Whether the helpers have started, and all gone to sleep.
  bool sleeps() const { return awake_ == 0 && pool_ != nullptr; }

  void run(Job& job) {
    Post* post = nullptr;
    for (Post& candidate : posts_)
      if (post == nullptr && !candidate.is_taken.exchange(true)) post = &candidate;
    if (post != nullptr) {
      post->job = &job;
      post->state = static_cast<std::uint32_t>(job.workers() - 1) * seat;
      wanted_ += job.workers() - 1;
      if (wanted_ > awake_) wake();
    }
    job.work(0);
    if (post != nullptr) {
      post->state &= seat - 1;
      for (int spins = 0; post->state != 0; ++spins) wait_a_little(spins);
      wanted_ -= job.workers() - 1;
      post->is_taken = false;
    }
    job.rethrow();
  }

 private:
  static constexpr std::uint32_t seat = 1U << 16;
  static constexpr int eager_spins = 1000;  // some tens of microseconds

  /// Where one caller shows its job.
  struct alignas(detail::block_alignment) Post {
    std::atomic<std::uint32_t> state{0};  // free seats * `seat` + helpers at work
    std::atomic<bool> is_taken{false};
    Job* job = nullptr;
  };

  static void wait_a_little(int spins) {
    if (spins < eager_spins) relax();
    else sched_yield();
  }

  /// `worker` is the number that this helper had last.
  bool try_to_help(int& worker) {
    for (Post& post : posts_) {
      std::uint32_t state = post.state;
      if (state < seat || !post.state.compare_exchange_strong(state, state - seat + 1)) continue;
      worker = post.job->claim(worker);
      post.job->work(worker);
      --post.state;
      return true;
    }
    return false;
  }

  void help_until_idle(const Helpers* home) {
    detail::Nanoseconds deadline = 0;
    int worker = 1;
    for (int spins = 0; pool_ == home; ++spins) {
      if (try_to_help(worker)) spins = 0;
      if (spins == eager_spins) deadline = detail::now() + Pace::patience;
      if (spins > eager_spins && detail::now() > deadline) break;
      wait_a_little(spins);
    }
    --awake_;
    try_to_help(worker);  // a job posted just now counted on this thread
  }

  PULLBACK_NOINLINE void wake() noexcept {
    if (awake_ >= size_ - 1) return;
    pthread_once(&fork_handler_, watch_forks);  // before the lock, which a fork in another thread may be waiting for
    if (pool_ == nullptr) keep_loaded();
    const auto lock = detail::lock_process();
    if (pool_ == nullptr && !start()) return;
    for (; awake_ < std::min<int>(wanted_, size_ - 1); ++awake_) pool_.load()->call();
  }

  /// The pool is never destroyed at exit, so that exit is prompt and static objects can still compute.
  bool start() noexcept;
  static void watch_forks();

  /// A child has none of its parent's threads, so it starts a pool of its own.
  void forget_threads() {
    inherited_ = pool_.exchange(nullptr);
    awake_ = wanted_ = 0;
    for (Post& post : posts_) {
      post.state = 0;
      post.is_taken = false;
    }
  }

  std::array<Post, 8> posts_{};  // further callers work alone
  alignas(detail::block_alignment) std::atomic<int> wanted_{0};
  std::atomic<int> awake_{0};
  alignas(detail::block_alignment) std::atomic<int> size_{0};
  std::atomic<Helpers*> pool_{nullptr};
  Helpers* inherited_ = nullptr;  // kept reachable for leak checkers
  pthread_once_t fork_handler_ = PTHREAD_ONCE_INIT;
};

PULLBACK_SHARED inline constinit Team team;

[[gnu::cold]] inline void Team::watch_forks() {
  pthread_atfork(nullptr, nullptr, [] { team.forget_threads(), detail::desks.forget_loans(); });
}

[[gnu::cold]] inline bool Team::start() noexcept {
  if (size_ < 2) return false;
  try {
    pool_ = new Helpers(size_ - 1, [](const Helpers* home) { team.help_until_idle(home); });
    size_ = pool_.load()->count() + 1;  // the system may grant fewer threads, and callers can do without
  } catch (const std::exception&) {
    size_ = 1;
  }
  return pool_ != nullptr;
}

}  // namespace pullback::cpu
