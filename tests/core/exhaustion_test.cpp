// Running out of memory, or out of the range of a size, throws and leaves everything usable.
#include <pullback/pullback.hpp>
#include <tests/support/check.hpp>

// NOLINTBEGIN(bugprone-reserved-identifier, readability-identifier-naming): sanitizers would end the process instead
extern "C" const char* __asan_default_options() { return "allocator_may_return_null=1"; }
extern "C" const char* __tsan_default_options() { return "allocator_may_return_null=1"; }
// NOLINTEND(bugprone-reserved-identifier, readability-identifier-naming)

namespace testing::exhaustion {

using pb::Index;

/// Whether `f` runs out of memory when the pool hands out `blocks` more blocks and then none.
bool runs_out_after(Index blocks, const std::function<void()>& f) {
  static std::atomic<Index> left;
  left = blocks;
  pb::detail::block_inspector = [](void*, std::size_t) { return left-- > 0; };
  std::string error;
  try {
    f();
  } catch (const pb::Error& thrown) {
    error = thrown.what();
  }
  pb::poison_new_memory(true);
  INFO("memory ran out after ", blocks, " blocks, and the error was: ", error);
  REQUIRE((error.empty() ? blocks > 0 : error.starts_with("memory: cannot allocate")));
  return !error.empty();
}

std::vector<std::vector<double>> snapshot(const pb::NamedTensors& tensors) {
  std::vector<std::vector<double>> values;
  for (const pb::NamedTensor& named : tensors) values.push_back(values_of(named.tensor));
  return values;
}

/// Calls `attempt` with memory running out at its first allocation, then at its second, and so on until it succeeds.
/// Each failure must leave `state` and the thread as they were.
void run_out_at_every_point(const pb::NamedTensors& state, const std::function<void()>& attempt) {
  const auto before = snapshot(state);
  const std::size_t live = pb::memory_use().live;
  for (Index blocks = 0; runs_out_after(blocks, attempt); ++blocks) {
    INFO("memory ran out after ", blocks, " blocks");
    REQUIRE(pb::memory_use().live == live);
    REQUIRE(pb::detail::thread_levels.outermost == nullptr);
    REQUIRE(!pb::is_recomputing());
    REQUIRE(pb::num_threads() == 3);
    REQUIRE(snapshot(state) == before);
  }
}

struct Model {
  static constexpr Index width = 16;
  pb::Rng rng{1};
  pb::nn::Embedding<> embed{7, width, rng};
  pb::nn::Conv1d<> conv{width, width, 3, rng, {.padding = 1}};
  pb::nn::RmsNorm<> norm{width};
  pb::nn::MultiHeadAttention<> attention{width, 2, rng};
  pb::nn::Moe<> moe{width, 8, 4, rng};
  pb::nn::Linear<> head{width, 7, rng};

  void visit(auto&& member) {
    member("embed", embed), member("conv", conv), member("norm", norm), member("attention", attention);
    member("moe", moe), member("head", head);
  }

  pb::Tensor<> loss() const {
    const auto ids = pb::Tensor<std::int32_t>::from({2, 3}, {1, 6, 2, 0, 1, 5});
    pb::Tensor<> x = pb::transpose(conv(pb::transpose(embed(ids))));
    x = x + pb::checkpoint([this](const pb::Tensor<>& h) { return attention(norm(h)); }, x);
    return pb::cross_entropy(head(x + moe(x)), ids);
  }
};

TEST_CASE("a training step can run out of memory anywhere, and then gives the same bits") {
  const Model model, undisturbed;
  pb::AdamW optimizer(pb::parameters(model)), other(pb::parameters(undisturbed));
  const auto step = [](const Model& trained, pb::Optimizer<>& by) {
    pb::Tape tape;
    by.step(tape.backward(trained.loss()));
  };
  run_out_at_every_point(pb::state(model), [&] { step(model, optimizer); });
  step(undisturbed, other);
  CHECK(snapshot(pb::state(model)) == snapshot(pb::state(undisturbed)));
  CHECK(snapshot(pb::state(optimizer)) == snapshot(pb::state(other)));
}

TEST_CASE("nested tapes and forward sweeps can run out of memory anywhere") {
  const auto w = leaf({3}, {1, 2, 3});
  run_out_at_every_point({}, [&] {
    pb::Tape outer, inner;
    const auto slope = inner.backward(pb::sum(pb::rms_norm(w) * w))[w];
    outer.backward(pb::sum(slope * slope));
    pb::jvp([](const pb::Tensor<>& x) { return pb::rms_norm(x) * x; }, w, w);
  });
}

TEST_CASE("a tape goes on after an op that ran out of memory") {
  const auto w = leaf({2}, {1, 2});
  bool ran_out = true;
  for (Index blocks = 0; ran_out; ++blocks) {
    pb::Tape tape;
    const auto square = w * w;
    ran_out = runs_out_after(blocks, [&] {  // enough steps and leaves to grow each of the tape's tables
      for (pb::Tensor<> y = square; tape.steps().size() < 40;) y = y * leaf({1}, {2}) + w;
    });
    REQUIRE(near(tape.backward(pb::sum(square * w))[w], {3, 12}, 0));
  }
}

TEST_CASE("an optimizer step that runs out of memory changes nothing") {
  const auto make = [](const pb::Shape& shape) { return pb::Tensor<>::full(shape, 0.5); };
  const auto dense = make({200, 150});                  // large enough for threads
  const auto turned = pb::transpose(make({300, 200}));  // updated in a copy
  const auto narrow = pb::cast<pb::bfloat16>(make({20, 30}));
  const auto exact = pb::cast<double>(make({3, 2}));
  const pb::NamedTensors parameters{{"dense", dense}, {"turned", turned}, {"narrow", narrow}, {"exact", exact}};
  pb::Gradients gradients;
  gradients.set(dense, make(dense.shape()));
  gradients.set(turned, make(turned.shape()));
  gradients.set(narrow, make(narrow.shape()));
  gradients.set(exact, pb::clone(exact));

  const auto check = [&](pb::Optimizer<>&& optimizer) {
    pb::NamedTensors state = pb::state(optimizer);
    state.insert(state.end(), parameters.begin(), parameters.end());
    run_out_at_every_point(state, [&] { optimizer.step(gradients); });
    CHECK(optimizer.steps() == 1);
  };
  check(pb::AdamW(parameters));
  check(pb::Sgd(parameters, {.lr = 0.1, .momentum = 0.9}));
  check(pb::Muon(parameters));
}

TEST_CASE("gradients that run out of memory while they gain an entry still work") {
  std::vector<pb::Tensor<>> added;  // enough to outgrow any room that the lists start with
  pb::Gradients part;
  for (int i = 0; i < 20; ++i) part.set(added.emplace_back(leaf({1}, {1})), pb::Tensor<>::ones({1}));
  const auto kept = leaf<double>({1}, {1});
  bool ran_out = true;
  for (Index blocks = 0; ran_out; ++blocks) {
    pb::Gradients total;
    total.set(kept, pb::Tensor<double>::ones({1}));
    ran_out = runs_out_after(blocks, [&] { total += part; });
    total *= 3;
    REQUIRE((total[kept].item() == 3 && total.contains(added.back()) != ran_out));
    for (const auto& x : added) REQUIRE((!total.contains(x) || total[x].item() == 3));
  }
}

TEST_CASE("sizes that overflow, or that no machine has room for, throw") {
  constexpr Index huge = Index{1} << 40, most = pb::to_end;
  const auto one = pb::Tensor<>::ones({1});
  const auto repeated = [&](const pb::Shape& shape) { return pb::expand(one, shape); };
  CHECK_FAILS_WITH("cannot be negative", pb::Tensor<>::zeros({2, -3}));
  CHECK_FAILS_WITH("more than 2^56", pb::Tensor<>::empty({huge, huge}));
  CHECK_FAILS_WITH("more than 2^56", pb::Tensor<>::empty({huge, 0, huge}));
  CHECK_FAILS_WITH("more than 2^56", repeated({huge, 1}) + repeated({huge}));
  CHECK_FAILS_WITH("more than 2^56", pb::matmul(repeated({huge, 1}), repeated({1, huge})));
  CHECK_FAILS_WITH("more than 2^56", pb::concat(std::vector(256, repeated({Index{1} << 56}))));
  CHECK_FAILS_WITH("reshape", pb::reshape(one, {huge, huge, -1}));
  CHECK_FAILS_WITH("reshape", pb::reshape(pb::Tensor<>::empty({0}), {Index{1} << 32, Index{1} << 32}));
  CHECK_FAILS_WITH("more than 2^56", pb::pad(one, 0, most, most));
  CHECK_FAILS_WITH("split", pb::split(one, {most, most, 3}));
  CHECK_FAILS_WITH("conv1d", pb::conv1d(repeated({1, 1, 1}), repeated({1, 1, 1}), {.padding = most}));
  CHECK_FAILS_WITH("more than 2^56", pb::conv1d(repeated({huge, 1, 1}), repeated({huge, 1, 1})));
  CHECK_FAILS_WITH("more than 2^56",
                   pb::attention(repeated({1, 1, huge, 1}), repeated({1, 1, 1, 1}), repeated({1, 1, 1, huge})));
  CHECK_FAILS_WITH("memory: cannot allocate", pb::Tensor<>::empty({huge, 1 << 15}));
  for (const Index count : {Index{1} << 61, (Index{1} << 61) - 1, Index{-1}})
    CHECK_FAILS_WITH("memory: cannot allocate", pb::Scratch<double>(count));
  CHECK(pb::sum(pb::Tensor<>::ones({100'000})).item() == 100'000);
}

}  // namespace testing::exhaustion
