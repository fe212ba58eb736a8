#include <sys/wait.h>
#include <unistd.h>

#include <cfenv>
#include <latch>
#include <tests/support/check_op.hpp>
#include <tests/support/files.hpp>
#include <tests/support/sanitizers.hpp>
#include <thread>

namespace testing::threads {

constexpr pb::Index long_job = 1'000'000'000;

/// Calls `f(worker)` once on each of the test's three threads, all at the same time.
void on_every_worker(const std::function<void(int)>& f) {
  std::latch all_started(3);
  pb::cpu::Crew(3, long_job).run([&](pb::Index, int worker) {
    all_started.arrive_and_wait();
    f(worker);
  });
}

TEST_CASE("every task runs exactly once, with many callers at a time") {
  std::atomic<int> wrong = 0;
  std::vector<std::jthread> callers(12);
  for (std::jthread& caller : callers) {
    caller = std::jthread([&] {
      for (std::size_t tasks = 0; tasks < 300; ++tasks) {
        std::vector<int> runs(tasks);
        const pb::cpu::Crew crew(std::ssize(runs), long_job);
        crew.run([&](pb::Index task, int worker) { runs[pb::to_size(task)] += worker < crew.size() ? 1 : 2; });
        wrong += runs != std::vector(tasks, 1) ? 1 : 0;
      }
    });
  }
  callers.clear();
  CHECK(wrong == 0);
}

TEST_CASE("a worker's exception reaches the caller, and the pool goes on") {
  CHECK_FAILS_WITH("worker: 2", on_every_worker([](int worker) { worker == 2 ? pb::fail("worker", worker) : void(); }));
  std::atomic<int> workers = 0;
  on_every_worker([&](int worker) { workers += 1 << worker; });
  CHECK(workers == 7);
}

TEST_CASE("workers compute in the caller's floating-point mode") {
  std::array<float, 3> sums{};
  const auto add_a_little = [&](int worker) {
    const volatile float tiny = 1e-20F;
    sums[pb::to_size(worker)] = 1 + tiny;
  };
  std::fesetround(FE_UPWARD);
  on_every_worker(add_a_little);
  std::fesetround(FE_TONEAREST);
  CHECK(std::ranges::min(sums) > 1);
  on_every_worker(add_a_little);
  CHECK(std::ranges::max(sums) == 1);
}

TEST_CASE("each worker's scratch space is its own, however large, and whoever else has some") {
  std::atomic<int> wrong = 0;
  const auto fill_and_check = [&](int caller) {
    for (const pb::Index count : {1, 1000, 100'000, 300'000}) {  // three of the third size overflow a desk
      const pb::cpu::Crew crew(3, long_job);
      const std::array<pb::cpu::PerWorker<int>, 3> spaces{{{crew, count}, {crew, count}, {crew, count}}};
      const auto space = [&](int i) { return spaces[pb::to_size(i / 3)][i % 3]; };
      for (int i = 0; i < 9; ++i) std::fill_n(space(i), count, 9 * caller + i);
      for (int i = 0; i < 9; ++i) wrong += std::count(space(i), space(i) + count, 9 * caller + i) == count ? 0 : 1;
    }
  };
  std::jthread other(fill_and_check, 1);
  fill_and_check(0);
  pb::release_memory();  // which must spare what is on loan
  fill_and_check(0);
  other.join();
  CHECK(wrong == 0);
}

TEST_CASE("short jobs are shared while that is the faster way, and a lone one wakes nobody") {
  pb::cpu::Pace pace;
  pb::detail::Nanoseconds now = 1'000'000'000;
  const auto percent_shared = [&](pb::Index cycles, pb::Index alone_us, pb::Index shared_us) {
    int count = 0;
    for (int job = 0; job < 100'000; ++job) {
      const bool shares = pace.shares(cycles, true, now);
      now += 1000 * (shares ? shared_us : alone_us);
      count += shares ? 1 : 0;
    }
    return count / 1000;
  };
  CHECK(percent_shared(40'000, 10, 6) >= 96);
  CHECK(percent_shared(40'000, 10, 14) <= 3);
  CHECK(percent_shared(40'000, 10, 9) >= 90);
  CHECK(percent_shared(400'000, 100, 140) >= 99);
  CHECK(percent_shared(400'000, 2000, 2000) == 0);
  CHECK(percent_shared(long_job, 2000, 2000) == 100);
}

TEST_CASE("the tightest CPU quota from the process's control group upwards limits the cores") {
  const auto cores_with = [](std::string_view groups, std::initializer_list<std::array<std::string, 2>> files) {
    const ScratchFolder root;
    const auto write = [&](const std::string& name, std::string_view text) {
      std::filesystem::create_directories((root / name).parent_path());
      root.write(name, text);
    };
    write("proc/self/cgroup", groups);
    for (const auto& [name, text] : files) write("sys/fs/cgroup/" + name, text + "\n");
    return pb::cpu::within_cpu_quota(16, root.path());
  };
  CHECK(cores_with("0::/\n", {}) == 16);
  CHECK(cores_with("0::/\n", {{"cpu.max", "max 100000"}}) == 16);
  CHECK(cores_with("0::/\n", {{"cpu.max", "250000 100000"}}) == 3);
  CHECK(cores_with("0::/a/b:c\n", {{"a/cpu.max", "400000 100000"}, {"a/b:c/cpu.max", "1000 100000"}}) == 1);
  CHECK(cores_with("0::/a/b\n", {{"a/cpu.max", "400000 100000"}, {"a/b/cpu.max", "max 100000"}}) == 4);
  const std::string version_1 = "3:cpuset:/other\n2:cpu,cpuacct:/docker/1\n0::/\n";
  CHECK(cores_with(version_1, {{"cpu/cpu.cfs_quota_us", "-1"}, {"cpu/cpu.cfs_period_us", "100000"}}) == 16);
  CHECK(cores_with(version_1, {{"cpu/cpu.cfs_quota_us", "100000"}, {"cpu/cpu.cfs_period_us", "50000"}}) == 2);
  CHECK(cores_with(version_1, {{"cpu/other/cpu.cfs_quota_us", "1000"}, {"cpu/other/cpu.cfs_period_us", "1000"}}) == 16);
}

TEST_CASE("ThreadLimit caps only its own thread, and only for its scope") {
  {
    const pb::ThreadLimit two(2), many(9);
    CHECK(pb::cpu::Crew(100, long_job).size() == 2);
    int elsewhere = 0;
    std::thread([&] { elsewhere = pb::num_threads(); }).join();
    CHECK(elsewhere == 3);
  }
  CHECK(pb::num_threads() == 3);
  CHECK_FAILS_WITH("at least 1 thread", pb::ThreadLimit(0));
  CHECK_FAILS_WITH("but got -1", pb::set_num_threads(-1));
}

TEST_CASE("the pool can be resized while another thread computes") {
  const auto x = random_values({200, 200});
  const auto expected = pb::matmul(x, x);
  std::atomic<int> wrong = 0;
  std::jthread busy([&](const std::stop_token& stop) {
    while (!stop.stop_requested()) wrong += same(pb::matmul(x, x), expected) ? 0 : 1;
  });
  for (const int threads : {1, 5, 2, 8, 1, 4, 3}) {
    pb::set_num_threads(threads);
    CHECK(same(pb::matmul(x, x), expected));
  }
  busy = {};
  CHECK(wrong == 0);
}

#ifndef PULLBACK_THREAD_SANITIZER  // which cannot start threads after a fork
TEST_CASE("a child of fork runs parallel ops on threads of its own, and exits") {
  const auto x = random_values({300, 300});
  const auto expected = pb::matmul(x, x);
  const std::jthread allocating([&](const std::stop_token& stop) {
    while (!stop.stop_requested()) pb::matmul(x, x);
  });
  for (int round = 0; round < 10; ++round) {
    const pid_t child = fork();
    if (child == 0) {
      alarm(60);  // a hang becomes a failure
      on_every_worker([](int) {});
      _exit(same(pb::matmul(x, x), expected) ? 0 : 1);
    }
    int status = -1;
    waitpid(child, &status, 0);
    CHECK(status == 0);
  }
}
#endif

}  // namespace testing::threads
