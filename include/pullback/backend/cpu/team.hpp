// The helper threads that all callers share, on Eigen's thread pool.
//
// A caller posts a job and starts on it at once; helpers take a seat if they arrive in time. So nobody waits for a
// thread that is asleep or descheduled and has not begun, and a busy machine costs only the help.
#pragma once

#include <atomic>
#include <chrono>
#include <exception>
#include <memory>
#include <pullback/backend/cpu/cores.hpp>
#include <pullback/backend/cpu/simd.hpp>
#include <pullback/core/pool_vector.hpp>
#include <thread>
#include <unsupported/Eigen/CXX11/ThreadPool>

namespace pullback::cpu {

/// The most threads that the calling thread's ops may use; 0 for no limit of its own.
PULLBACK_SHARED inline constinit thread_local int thread_limit = 0;

/// Numbered tasks. Each worker starts on its own run of them, which keeps the same data on the same core from one op
/// to the next, and then takes what is left of the others'.
class alignas(detail::block_alignment) Job {  // apart from the stack that the caller goes on writing
 public:
  using Function = void (*)(const void* context, Index task, int worker);

  Job(Index tasks, int workers, Function function, const void* context)
      : function_(function), context_(context), workers_(workers), runs_(workers) {
    for (int i = 0; i < workers; ++i) new (&runs_[i]) Run{tasks * i / workers, tasks * (i + 1) / workers};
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
  struct alignas(detail::block_alignment) Run {
    std::atomic<Index> next;
    Index end;
    std::atomic<bool> is_claimed{false};
  };

  Function function_;
  const void* context_;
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
    std::unique_ptr<Eigen::ThreadPool> retired;  // joins its threads after the lock is released
    const auto lock = detail::lock_process();
    if (size_.exchange(threads) != threads) retired.reset(pool_.exchange(nullptr));
  }

  /// Whether to post a job that takes one core about `cycles`. A short one gains only if its data is spread over the
  /// cores already, as it is while long ones keep the helpers awake.
  bool takes(Index cycles) const { return cycles >= long_job || awake_ > 0; }

  void run(Job& job, Index cycles) {
    Post* post = nullptr;
    for (Post& candidate : posts_)
      if (post == nullptr && !candidate.is_taken.exchange(true)) post = &candidate;
    if (post != nullptr) {
      post->job = &job;
      post->is_long = cycles >= long_job;
      post->state = static_cast<std::uint32_t>(job.workers() - 1) * seat;
      wanted_ += job.workers() - 1;
      if (wanted_ > awake_ && cycles >= long_job) wake(cycles);
    }
    job.work(0);
    if (post != nullptr) {
      post->state &= seat - 1;
      for (int spins = 0; post->state != 0; ++spins) spins < eager_spins ? relax() : std::this_thread::yield();
      wanted_ -= job.workers() - 1;
      post->is_taken = false;
    }
    job.rethrow();
  }

 private:
  using Clock = std::chrono::steady_clock;

  static constexpr std::uint32_t seat = 1U << 16;
  static constexpr int eager_spins = 1000;  // some tens of microseconds
  /// Between cores that share no cache, handing over a job and fetching its data take about half of this.
  static constexpr Index long_job = 120'000;
  /// Waking a thread costs as much as a small op, so helpers outstay the gaps between a step's long jobs.
  static constexpr std::chrono::microseconds patience{500};
  /// Waking also costs the caller ten microseconds, and the help comes some fifty later. So it takes this many cycles,
  /// in one job or in several with no gap that a helper would have slept in.
  static constexpr Index worth_waking = 1'000'000;

  /// Where one caller shows its job.
  struct alignas(detail::block_alignment) Post {
    std::atomic<std::uint32_t> state{0};  // free seats * `seat` + helpers at work
    std::atomic<bool> is_taken{false};
    bool is_long = false;
    Job* job = nullptr;
  };

  struct Helper {
    int worker = 1;
    Clock::time_point bedtime = Clock::now() + patience;
  };

  bool try_to_help(Helper& helper) {
    for (Post& post : posts_) {
      std::uint32_t state = post.state;
      if (state < seat || !post.state.compare_exchange_strong(state, state - seat + 1)) continue;
      const bool is_long = post.is_long;
      post.job->work(helper.worker = post.job->claim(helper.worker));
      --post.state;
      if (is_long) helper.bedtime = Clock::now() + patience;
      return true;
    }
    return false;
  }

  void help_until_idle(const Eigen::ThreadPool* home) {
    Helper helper;
    for (int spins = 0; pool_ == home; ++spins) {
      if (try_to_help(helper)) spins = 0;
      if ((spins == 0 || spins >= eager_spins) && Clock::now() > helper.bedtime) break;
      spins < eager_spins ? relax() : std::this_thread::yield();
    }
    --awake_;
    try_to_help(helper);  // a job posted just now counted on this thread
  }

  PULLBACK_NOINLINE void wake(Index cycles) noexcept {
    if (awake_ >= size_ - 1) return;
    const Clock::rep now = Clock::now().time_since_epoch().count();
    if (Clock::duration(now - last_asked_.exchange(now)) > patience) unaided_cycles_ = 0;
    if ((unaided_cycles_ += cycles) < worth_waking && pool_ != nullptr) return;
    const auto lock = detail::lock_process();
    if (pool_ == nullptr && !start()) return;
    for (; awake_ < std::min<int>(wanted_, size_ - 1); ++awake_)
      pool_.load()->Schedule([this, home = pool_.load()] { help_until_idle(home); });
  }

  /// The pool is never destroyed at exit, so that exit is prompt and static objects can still compute.
  bool start() noexcept;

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
  std::atomic<Clock::rep> last_asked_{0};
  std::atomic<Index> unaided_cycles_{0};
  alignas(detail::block_alignment) std::atomic<int> size_{0};
  std::atomic<Eigen::ThreadPool*> pool_{nullptr};
  Eigen::ThreadPool* inherited_ = nullptr;  // kept reachable for leak checkers
  bool watches_forks_ = false;
};

PULLBACK_SHARED inline constinit Team team;

inline bool Team::start() noexcept {
  if (size_ < 2) return false;
  if (!std::exchange(watches_forks_, true)) pthread_atfork(nullptr, nullptr, [] { team.forget_threads(); });
  try {
    pool_ = new Eigen::ThreadPool(size_ - 1, /*allow_spinning=*/false);
  } catch (const std::exception&) {
    size_ = 1;  // the system grants no more threads, and callers can do without
  }
  return pool_ != nullptr;
}

}  // namespace pullback::cpu
