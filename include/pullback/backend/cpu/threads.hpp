// How many threads ops use, and how kernels share out work.
//
// Results must not depend on the thread count. So a sum that spans tasks is split by shape, into partial sums that are
// added in task order; work whose outputs are independent may be split any way.
#pragma once

#include <optional>
#include <pullback/backend/cpu/team.hpp>

namespace pullback {

/// The threads that an op may use, the calling one included. By default, the cores that the process may use.
inline int num_threads() {
  const int all = cpu::team.size();
  return cpu::thread_limit > 0 ? std::min(all, cpu::thread_limit) : all;
}

inline void set_num_threads(int threads) {
  constexpr int most = 4096;
  if (threads < 1 || threads > most) fail("set_num_threads", "needs 1 to ", most, " threads, but got ", threads);
  cpu::team.resize(threads);
}

/// For the length of a scope, caps the threads that the calling thread's ops use.
class ThreadLimit {
 public:
  explicit ThreadLimit(int threads) {
    if (threads < 1) fail("ThreadLimit", "needs at least 1 thread, but got ", threads);
    cpu::thread_limit = before_ > 0 ? std::min(before_, threads) : threads;
  }
  ThreadLimit(const ThreadLimit&) = delete;
  ThreadLimit& operator=(const ThreadLimit&) = delete;
  ~ThreadLimit() { cpu::thread_limit = before_; }

 private:
  int before_ = cpu::thread_limit;
};

namespace cpu {

/// The threads worth using for work that takes one core about `cycles`.
inline int threads_for(Index cycles) {
  // Handing over a job and its data costs about a microsecond, so each thread should get a few.
  constexpr Index cycles_per_thread = 10'000;
  if (cycles < 2 * cycles_per_thread) return 1;
  return static_cast<int>(std::min<Index>(num_threads(), cycles / cycles_per_thread));
}

/// The workers for one parallel loop.
class Crew {
 public:
  Crew(Index tasks, Index cycles)
      : tasks_(tasks), cycles_(cycles), size_(static_cast<int>(std::clamp<Index>(tasks, 1, threads_for(cycles)))) {}

  int size() const { return size_; }

  /// Calls `f(task, worker)` for each task, with `worker` below size(). An exception reaches the caller.
  template <std::invocable<Index, int> F>
  void run(const F& f) const {
    run([](const void* context, Index task, int worker) { (*static_cast<const F*>(context))(task, worker); }, &f);
  }

 private:
  PULLBACK_NOINLINE void run(Job::Function function, const void* context) const {
    std::optional<Job> job;
    try {
      if (size_ > 1 && pace.shares(cycles_, team.sleeps(), detail::now()))
        job.emplace(tasks_, cycles_, size_, function, context);
    } catch (const std::exception&) {
      job.reset();  // out of memory: working alone needs none, and an optimizer may have begun to write
    }
    if (job) return team.run(*job);
    for (Index task = 0; task < tasks_; ++task) function(context, task, 0);
  }

  Index tasks_, cycles_;
  int size_;
};

/// Uninitialised bytes for each worker of a crew, for the length of a scope: on their desks, or else from the pool.
class WorkerBytes {
 public:
  PULLBACK_NOINLINE WorkerBytes(const Crew& crew, std::size_t bytes)
      : bytes_(to_size(round_up(static_cast<Index>(bytes), static_cast<Index>(detail::block_alignment)))),
        first_(crew.size() > 1 ? detail::desks.borrow(crew.size(), bytes_) : nullptr) {
    for (int worker = 0; first_ != nullptr && worker < crew.size(); ++worker) {
      if (detail::passes_inspection((*this)[worker], bytes_)) continue;
      detail::desks.give_back(bytes_);
      first_ = nullptr;
    }
    if (first_ != nullptr) return;
    stride_ = bytes_;
    first_ = pooled_.emplace(static_cast<Index>(bytes_) * crew.size()).data();
  }
  WorkerBytes(const WorkerBytes&) = delete;
  WorkerBytes& operator=(const WorkerBytes&) = delete;
  PULLBACK_NOINLINE ~WorkerBytes() {
    if (!pooled_) detail::desks.give_back(bytes_);
  }

  void* operator[](int worker) const { return first_ + to_size(worker) * stride_; }

 private:
  std::size_t bytes_;
  std::byte* first_;
  std::size_t stride_ = detail::Desks::stride;
  std::optional<Scratch<std::byte>> pooled_;
};

/// Scratch space for each worker of a crew. The caller takes it, so that workers allocate nothing.
template <class T>
class PerWorker {
 public:
  PerWorker(const Crew& crew, Index count) : bytes_(crew, to_size(count) * sizeof(T)) {}

  T* operator[](int worker) const { return static_cast<T*>(bytes_[worker]); }

 private:
  WorkerBytes bytes_;
};

/// `total` items cut into runs of `length`, of which the last may be shorter.
struct Chunks {
  Index total;
  Index length;

  /// Runs of equal length, as near as can be, of at most `most` items rounded up to a `multiple`.
  static Chunks balanced(Index total, Index most, Index multiple = 1) {
    const Index count = std::max<Index>(ceil_div(total, std::max<Index>(most, 1)), 1);
    return {total, round_up(std::max<Index>(ceil_div(total, count), 1), multiple)};
  }

  Index count() const { return ceil_div(total, length); }
  Index begin(Index chunk) const { return chunk * length; }
  Index end(Index chunk) const { return std::min(total, begin(chunk) + length); }
  Index size(Index chunk) const { return end(chunk) - begin(chunk); }
};

}  // namespace cpu
}  // namespace pullback
