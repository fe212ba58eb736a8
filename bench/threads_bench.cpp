// What more threads give or cost: on small ops, and on a machine that has less to offer than it seems.
// Each row times one thread and several by turns. Its counters are ratios to one thread: `speedup` in real time, and
// `cpu_cost` in processor time, which is what counts under a CPU quota.
#include <sched.h>

#include <bench/support.hpp>
#include <chrono>
#include <ctime>
#include <thread>

namespace bench::threads {

using Clock = std::chrono::steady_clock;

struct Machine {
  int threads = pb::num_threads();
  int rivals = 0;            // cores that have a thread spinning on them
  bool is_one_core = false;  // which all threads must share
  bool pauses = false;       // between runs, long enough for the helpers to fall asleep
};

/// For the length of a scope, this thread and those that it starts stay on the `nth` of its cores.
class Pinned {
 public:
#ifdef __linux__
  explicit Pinned(int nth) {
    sched_getaffinity(0, sizeof before_, &before_);
    cpu_set_t one{};
    for (std::size_t core = 0; core < CPU_SETSIZE; ++core)
      if (CPU_ISSET(core, &before_) && nth-- == 0) CPU_SET(core, &one);
    sched_setaffinity(0, sizeof one, &one);
  }
  Pinned(const Pinned&) = delete;
  Pinned& operator=(const Pinned&) = delete;
  ~Pinned() { sched_setaffinity(0, sizeof before_, &before_); }

 private:
  cpu_set_t before_{};
#else
  explicit Pinned(int /*nth*/) {}
#endif
};

struct Totals {
  double runs = 0, real = 0, cpu = 0;

  void add_turn(const Run& run, int threads, bool pauses) {
    const pb::ThreadLimit limit(threads);
    const std::clock_t cpu_start = std::clock();
    for (const auto end = Clock::now() + std::chrono::milliseconds(25); Clock::now() < end; ++runs) {
      if (pauses) std::this_thread::sleep_for(std::chrono::milliseconds(1));
      const auto start = Clock::now();
      run();
      real += std::chrono::duration<double>(Clock::now() - start).count();
    }
    cpu += static_cast<double>(std::clock() - cpu_start);
  }
};

void compare(benchmark::State& state, const std::function<Run()>& prepare, const Machine& machine) {
  const int usual = pb::num_threads();
  std::optional<Pinned> pinned;
  if (machine.is_one_core) pinned.emplace(0);
  const auto restart_with = [](int threads) { pb::set_num_threads(1), pb::set_num_threads(threads); };
  restart_with(machine.threads);
  const Run run = prepare();
  run();
  std::vector<std::jthread> rivals;
  rivals.reserve(pb::to_size(machine.rivals));
  for (int core = 0; core < machine.rivals; ++core) {
    rivals.emplace_back([core](const std::stop_token& stop) {
      const Pinned on_its_core(core);
      while (!stop.stop_requested()) benchmark::ClobberMemory();
    });
  }
  Totals one, all;
  for ([[maybe_unused]] auto iteration : state) {
    one.add_turn(run, 1, machine.pauses);
    all.add_turn(run, machine.threads, machine.pauses);
  }
  state.counters["one_thread_us"] = 1e6 * one.real / one.runs;
  state.counters["speedup"] = one.real / one.runs / (all.real / all.runs);
  if (machine.rivals == 0) state.counters["cpu_cost"] = all.cpu / all.runs / (one.cpu / one.runs);
  restart_with(usual);
}

void add_row(const std::string& name, const std::function<Run()>& prepare, const Machine& machine = {}) {
  benchmark::RegisterBenchmark(("threads/" + name).c_str(), compare, prepare, machine)
      ->UseRealTime()
      ->Unit(benchmark::kMillisecond);
}

/// `op` on a square matrix that the calling thread has just written, as an op too small to share would have.
template <class Op>
std::function<Run()> on_fresh_square(Index side, const Op& op) {
  return [=]() -> Run {
    return [=, x = pb::normal({side, side}, rng())]() mutable {
      std::memset(x.data(), 0, pb::to_size(x.size()) * sizeof(float));
      benchmark::DoNotOptimize(op(x));
    };
  };
}

/// Forward and backward through eight layers: some fifty ops in a row.
std::function<Run()> layers(Index rows, Index width) {
  const auto network = [](pb::Tensor<> x, const pb::Tensor<>& w) {
    for (int i = 0; i < 8; ++i) x = x + pb::tanh(pb::matmul(x, w));
    return x;
  };
  return [=] { return forward_and_backward(network, leaf<float>({rows, width}), leaf<float>({width, width})); };
}

const Rows rows([] {
  const auto plus = [](const pb::Tensor<>& x) { return x + x; };
  const auto total = [](const pb::Tensor<>& x) { return pb::sum(x); };
  const auto product = [](const pb::Tensor<>& x) { return pb::matmul(x, x); };
  for (const Index side : {192, 384, 512, 1024}) {
    add_row(pb::detail::join({"small/add/", side}), on_fresh_square(side, plus));
    add_row(pb::detail::join({"small/sum/", side}), on_fresh_square(side, total));
  }
  for (const Index side : {80, 128, 192, 256, 384}) {
    add_row(pb::detail::join({"small/matmul/", side}), on_fresh_square(side, product));
    add_row(pb::detail::join({"after_pause/matmul/", side}), on_fresh_square(side, product), {.pauses = true});
  }
  const int cores = pb::num_threads();
  for (const auto& [rows, width] : {std::pair<Index, Index>{128, 64}, {256, 128}, {1024, 256}}) {
    const std::string name = pb::detail::join({"/layers/", rows, "x", width});
    add_row("idle" + name, layers(rows, width));
    add_row("busy" + name, layers(rows, width), {.rivals = cores});
    add_row("half_busy" + name, layers(rows, width), {.rivals = (cores + 1) / 2});
    add_row("one_core" + name, layers(rows, width), {.is_one_core = true});
    add_row("crowded" + name, layers(rows, width), {.threads = 8 * cores});
  }
});

}  // namespace bench::threads
