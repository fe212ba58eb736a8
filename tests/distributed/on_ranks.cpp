// Cases that every rank of a job runs together; distributed_test.cpp launches them. Expected values come from doing
// all the ranks' work in one process.
#include <pullback/distributed/data_parallel.hpp>
#include <pullback/pullback.hpp>
#include <tests/support/check.hpp>
#include <tests/support/heap_count.hpp>

namespace testing::on_ranks {

namespace dist = pb::distributed;
using Doubles = pb::Tensor<double>;

/// Starts MPI as a program of its own would. The pieces are tiny, so that every message takes the path of a huge one.
const dist::Communicator& world() {
  static const dist::Communicator ranks = [] {
    int threading = 0;
    MPI_Init_thread(nullptr, nullptr, MPI_THREAD_FUNNELED, &threading);
    std::atexit([] { MPI_Finalize(); });
    return dist::Communicator(MPI_COMM_WORLD, {.piece_bytes = 40});
  }();
  return ranks;
}

/// Small whole numbers, which every type holds exactly.
Doubles values(const pb::Shape& shape, int seed) {
  pb::Rng rng(static_cast<std::uint64_t>(seed));
  return pb::cast<double>(pb::cast<std::int32_t>(pb::uniform(shape, rng, -9, 9)));
}

using Collective = std::function<pb::Operand<float>(const pb::Operand<float>&)>;

/// `by_hand(all inputs, rank)` is what that rank should get.
void check_collective(const Collective& collective, const std::function<pb::Index(int)>& rows_of,
                      const std::function<Doubles(const std::vector<Doubles>&, int)>& by_hand) {
  const int me = world().rank();
  std::vector<Doubles> inputs;
  pb::Tape whole;
  for (int rank = 0; rank < world().size(); ++rank) whole.watch(inputs.emplace_back(values({rows_of(rank), 7}, rank)));
  Doubles loss = Doubles::zeros({});
  for (int rank = 1; rank < world().size(); ++rank)  // rank 0 makes no use of its result
    loss = loss + pb::sum(by_hand(inputs, rank) * values(by_hand(inputs, rank).shape(), 10 + rank));
  const Doubles expected_gradient =
      whole.backward(loss + 0 * pb::sum(inputs[pb::to_size(me)]))[inputs[pb::to_size(me)]];
  const Doubles expected = by_hand(inputs, me);

  for (const pb::DType type : {pb::DType::Float32, pb::DType::BFloat16, pb::DType::Float16}) {
    const pb::Operand<float> across(pb::Unchecked{}, pb::transpose(inputs[pb::to_size(me)]).copied(type));
    const pb::Operand<float> x = pb::transpose(across);
    pb::Tape tape;
    tape.watch(x);
    const pb::Operand<float> y = collective(x);
    CHECK(same(y, expected));
    const pb::Tensor<> used = me == 0 ? 0 * pb::sum(x) : pb::sum(y * pb::cast<float>(values(y.shape(), 10 + me)));
    CHECK(same(tape.backward(used)[x], expected_gradient));
  }
}

TEST_CASE("the collectives and their gradients") {
  const auto five = [](int) { return pb::Index{5}; };
  const auto total = [](const std::vector<Doubles>& xs, int) { return pb::sum(pb::stack(xs), 0); };
  const auto share = [](const Doubles& x, int rank) {
    const auto [first, count] = world().share_of(x.size(0), rank);
    return pb::slice(x, 0, first, first + count);
  };
  check_collective([](const auto& x) { return dist::all_reduce(world(), x); }, five, total);
  check_collective([](const auto& x) { return dist::reduce_scatter(world(), x); }, five,
                   [&](const auto& xs, int rank) { return share(total(xs, rank), rank); });
  check_collective([](const auto& x) { return dist::broadcast(world(), x, 1); }, five,
                   [](const auto& xs, int) { return xs[1]; });
  const auto ragged = [](int rank) { return pb::Index{3} * rank; };
  check_collective([](const auto& x) { return dist::all_gather(world(), x); }, ragged,
                   [](const auto& xs, int) { return pb::concat(xs); });
  check_collective([](const auto& x) { return dist::all_to_all(world(), x); }, ragged,
                   [&](std::vector<Doubles> xs, int rank) {
                     for (Doubles& x : xs) x = share(x, rank);
                     return pb::concat(xs);
                   });
  const Doubles fine = leaf<double>({1}, {1 + 0x1p-40});
  pb::Tape tape;
  const Doubles all = dist::all_gather(world(), dist::all_reduce(world(), fine));
  CHECK(near(pb::mean(all), {world().size() * (1 + 0x1p-40)}, 1e-15));
  CHECK(tape.backward(pb::sum(all))[fine].item() == std::pow(world().size(), 2));  // each rank adds up a copy from each
}

TEST_CASE("ranks that make different calls all get an error, and can go on") {
  const bool is_odd_one = world().rank() == 1;
  CHECK_FAILS_WITH(R"(rank 0 has "all_reduce of float[2], not recorded" where rank 1 has "all_reduce of float[3])",
                   dist::all_reduce(world(), pb::Tensor<>::ones({is_odd_one ? 3 : 2})));
  CHECK_FAILS_WITH(R"(rank 0 has "broadcast of float[2], not recorded" where rank 1 has "broadcast of float[2] from)",
                   dist::broadcast(world(), pb::Tensor<>::ones({2}), is_odd_one ? 1 : 0));
  {
    const pb::Tape tape;
    const pb::Tensor<> x = leaf({2}, {1, 2});
    CHECK_FAILS_WITH(R"(where rank 1 has "all_reduce of float[2], not recorded")",
                     dist::all_reduce(world(), is_odd_one ? pb::detach(x) : x));
  }
  pb::Rng rng;
  pb::nn::Linear<> layer(4, is_odd_one ? 3 : 2, rng);
  CHECK_FAILS_WITH(R"(rank 0 has "weight float[2,4]" where rank 1 has "weight float[3,4]")",
                   dist::DataParallel(world(), layer));
  CHECK(dist::all_reduce(world(), pb::Tensor<>::ones({})).item() == static_cast<float>(world().size()));
}

struct Model {
  pb::nn::Linear<> always, sometimes, never;
  pb::nn::Moe<> moe;

  explicit Model(pb::Rng rng)
      : always(6, 6, rng), sometimes(6, 6, rng), never(6, 6, rng), moe(6, 4, 3, rng, {.routing = {.top_k = 2}}) {}
  void visit(auto&& member) {
    member("always", always), member("sometimes", sometimes), member("never", never), member("moe", moe);
  }

  /// Rank r has 3r rows, and only rank 1 uses `sometimes`.
  pb::Tensor<> squares(int rank) const {
    const pb::Tensor<> x = always(pb::cast<float>(values({pb::Index{3} * rank, 6}, rank)));
    return pb::square(moe(rank == 1 ? sometimes(x) : x));
  }
};

TEST_CASE("parallel steps equal one process's, with idle ranks, unused parameters and clipping") {
  const pb::OptimizerOptions clipped{.clip_norm = 0.01, .allow_missing = true};
  for (const bool shards : {false, true}) {
    Model alone{pb::Rng(0)}, shared{pb::Rng(static_cast<std::uint64_t>(world().rank()))};
    if (shards) dist::shard_experts(world(), shared);
    dist::DataParallel replicas(world(), shared, {.bucket_bytes = 100});
    pb::Sgd one(pb::parameters(alone), {.lr = 1, .momentum = 0.9}, clipped),
        each(pb::parameters(shared), {.lr = 1, .momentum = 0.9}, clipped);
    for (int step = 0; step < 3; ++step) {
      pb::Tape whole;
      std::vector<pb::Tensor<>> parts(pb::to_size(world().size()));
      for (int rank = 0; pb::Tensor<> & part : parts) part = alone.squares(rank++);
      const pb::Tensor<> loss = pb::mean(pb::concat(parts));
      const double norm = one.step(whole.backward(loss));

      pb::Tape tape;
      const pb::Tensor<> mine = shared.squares(world().rank());
      const pb::Gradients gradients =
          step == 1 ? replicas.sum(tape.backward(pb::sum(mine) / pb::concat(parts).size()))
                    : replicas.backward(tape, mine.size() > 0 || step == 0 ? pb::mean(mine) : pb::Tensor<>::zeros({}),
                                        static_cast<double>(mine.size()));
      CHECK(!gradients.contains(shared.never.weight));
      CHECK(each.step(gradients) == doctest::Approx(norm));
      if (step != 1) CHECK(replicas.loss() == doctest::Approx(loss.item()));
      if (shards) CHECK_FAILS_WITH("the norm is unknown", each.step(gradients + gradients));
    }
    CHECK(replicas.gather(pb::state(shared.moe.experts)).front().tensor.size(0) ==
          (!shards || world().rank() == 0 ? 3 : 0));
    pb::nn::freeze(shared.always);
    CHECK_FAILS_WITH("the model's parameters have changed", replicas.sum({}));
    dist::gather_experts(world(), shared);
    const pb::NamedTensors expected = pb::state(alone), actual = pb::state(shared);
    for (std::size_t i = 0; i < expected.size(); ++i) CHECK(close(actual[i], expected[i], 1e-5));
  }
}

TEST_CASE("a warmed-up parallel step makes no heap allocation" * doctest::skip(!counts_heap)) {
  for (const bool shards : {false, true}) {
    Model model{pb::Rng(0)};
    if (shards) dist::shard_experts(world(), model);
    dist::DataParallel replicas(world(), model, {.bucket_bytes = 100});
    pb::Sgd optimizer(pb::parameters(model), {.lr = 0, .momentum = 0.9}, {.clip_norm = 1, .allow_missing = true});
    std::size_t before = 0;
    for (int step = 0; step < 8; ++step) {
      if (step == 4) before = heap_allocations();
      pb::Tape tape;
      const pb::Tensor<> mine = model.squares(world().rank());
      optimizer.step(replicas.backward(tape, pb::mean(mine), static_cast<double>(mine.size())));
    }
    const std::size_t allocations = heap_allocations() - before;
    CHECK(allocations == 0);
  }
}

TEST_CASE("ranks divide the host's cores") {
  const int ranks = world().size();
  CHECK(pb::num_threads() <= std::max(pb::cpu::usable_cores() / ranks, 1));
}

// Run only when asked for by name. The second needs 10 GB:
//   scripts/launch 2 build/mpi/bin/on_ranks --no-skip --test-case='past*'
TEST_CASE("leaving early" * doctest::skip()) {
  if (world().rank() == 1) FAIL("rank 1 gives up");
  dist::all_reduce(world(), pb::Tensor<>::ones({}));
}

TEST_CASE("past 2^31 bytes" * doctest::skip()) {
  const dist::Communicator ranks(world().channel().handle());
  constexpr pb::Index count = (pb::Index{1} << 29) + 5;
  const auto x = pb::expand(pb::Tensor<>::full({}, static_cast<float>(ranks.rank() + 1)), {count});
  const auto is_all = [](const pb::Tensor<>& y, int value) { return y.size() == count && pb::min(y == value).item(); };
  CHECK(is_all(dist::all_reduce(ranks, x), ranks.size() * (ranks.size() + 1) / 2));
  CHECK(is_all(dist::broadcast(ranks, x, 1), 2));
  dist::RowCounts to_next(pb::to_size(ranks.size()));
  to_next[pb::to_size((ranks.rank() + 1) % ranks.size())] = count;
  CHECK(is_all(dist::all_to_all(ranks, x, to_next).rows, ranks.rank() == 0 ? ranks.size() : ranks.rank()));
}

}  // namespace testing::on_ranks
