// Launches real MPI jobs. A build without MPI reports these as skipped; PULLBACK_PRESET=mpi has it.
#include <cmath>
#include <iterator>
#include <sstream>
#include <tests/examples/workplace.hpp>
#include <vector>

namespace testing::distributed {

#ifdef PULLBACK_MPI
const doctest::skip without_mpi(false);
#else
const doctest::skip without_mpi(true);
#endif

/// A hang ends with status 124.
std::string on(int ranks) {
  return "timeout 120 '" PULLBACK_SOURCE_DIR "/scripts/launch' " + std::to_string(ranks) + ' ';
}

/// The greatest difference between two runs' losses, of which each has `count`.
double loss_gap(const Workplace& here, const std::string& a, const std::string& b, std::size_t count) {
  const auto losses = [&](const std::string& run) {
    std::istringstream column(here.run("tail -n +2 " + run + "/loss.csv | cut -d, -f2- | tr , ' '").output);
    return std::vector<double>(std::istream_iterator<double>(column), {});
  };
  const std::vector<double> first = losses(a), second = losses(b);
  REQUIRE(first.size() == count);
  REQUIRE(second.size() == count);
  double gap = 0;
  for (std::size_t i = 0; i < count; ++i) gap = std::max(gap, std::abs(first[i] - second[i]));
  return gap;
}

TEST_CASE("collectives and parallel steps, on 2 and 4 ranks" * without_mpi) {
  for (const int ranks : {2, 4}) {
    const Finished job = run_command(on(ranks) + "on_ranks");
    INFO(job.output);
    CHECK(job.status == 0);
  }
}

TEST_CASE("train_lm on 2 and 4 ranks has one process's losses, also when a rank has no tokens" * without_mpi) {
  const Workplace here;
  const std::string flags = "$train --data text --steps 20 --batch 3 ";
  REQUIRE(here.run(flags + "--out alone").status == 0);
  for (const int ranks : {2, 4}) {
    for (const std::string mode : {"", " --expert-parallel"}) {
      const Finished job = here.run("rm -rf shared; " + on(ranks) + flags + "--out shared" + mode);
      INFO(ranks, mode, job.output);
      REQUIRE(job.status == 0);
      CHECK(loss_gap(here, "alone", "shared", 21) < 1e-4);
    }
  }
}

TEST_CASE("killing a rank ends the job, which resumes on another number of ranks" * without_mpi) {
  const Workplace here;
  const std::string flags = "$train --data text --steps 300 --lr 0.0001 --save-every 2 --expert-parallel ";
  REQUIRE(here.run(flags + "--out whole").status == 0);
  // Each rank notes its process id. Rank 1 is killed once the first lines of progress have arrived.
  const Finished killed =
      here.run("mkfifo lines; " + on(2) + "sh -c 'echo $$ >pid$OMPI_COMM_WORLD_RANK; exec \"$@\"' - " + flags +
               "--out cut >lines & exec 3<lines; read a <&3; read a <&3; read a <&3; kill -KILL $(cat pid1); " +
               "cat <&3; wait $!");
  CHECK(killed.status == 137);
  CHECK(!killed.said("validation loss"));
  REQUIRE(here.run(on(3) + "train_lm --resume --out cut --expert-parallel").status == 0);
  CHECK(loss_gap(here, "whole", "cut", 301) < 1e-4);
}

TEST_CASE("an error on one rank ends the job with that rank's message" * without_mpi) {
  const Workplace here;
  const auto ends_with = [&](const std::string& command, std::string_view message) {
    const Finished job = here.run(command);
    INFO(job.output);
    CHECK((job.status > 0 && job.status != 124));
    CHECK(job.said(message));
  };
  ends_with(on(3) + "on_ranks --no-skip --test-case='leaving early'", "rank 1 gives up");
  ends_with(on(1) + "$train --data text : -n 1 $train --data nowhere", "rank 1: data: cannot open \"nowhere\"");
  ends_with(on(1) + "$train --data text : -n 1 $train --data text --seed 5",
            R"(rank 0 has "seed 0" where rank 1 has "seed 5")");
}

}  // namespace testing::distributed
