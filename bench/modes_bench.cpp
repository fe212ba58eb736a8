// The costs of the modes of differentiation. Rows come in groups that are read as ratios.
#include <bench/support.hpp>
#include <pullback/ops/attention.hpp>
#include <pullback/ops/conv1d.hpp>
#include <pullback/ops/expert_projection.hpp>
#include <pullback/ops/norm.hpp>
#include <pullback/transforms/checkpoint.hpp>
#include <pullback/transforms/jacobian.hpp>

namespace bench::modes {

using Floats = pb::Tensor<>;

Floats random(const pb::Shape& shape) { return pb::normal(shape, rng()); }

/// `op` alone, and with a tangent on every input.
template <class Op, std::same_as<pb::Shape>... Shapes>
void add_tangent_rows(const std::string& name, const Op& op, const Shapes&... shapes) {
  add("tangent/" + name + "/forward", [=]() -> Run {
    return [=, inputs = std::tuple(random(shapes)...)] { benchmark::DoNotOptimize(std::apply(op, inputs)); };
  });
  add("tangent/" + name + "/jvp", [=]() -> Run {
    return [=, inputs = std::tuple(random(shapes)...), tangents = std::tuple(random(shapes)...)] {
      benchmark::DoNotOptimize(pb::jvp(op, inputs, tangents));
    };
  });
}

void add_tangent_rows() {
  using pb::Shape;
  add_tangent_rows(
      "conv1d", [](const Floats& x, const Floats& w) { return pb::conv1d(x, w, {.padding = 1}); }, Shape{8, 128, 1024},
      Shape{128, 128, 3});
  add_tangent_rows(
      "rms_norm", [](const Floats& x, const Floats& w) { return pb::rms_norm(x, w); }, Shape{1024, 576}, Shape{576});
  const Shape heads{2, 8, 512, 64};
  add_tangent_rows(
      "attention",
      [](const Floats& q, const Floats& k, const Floats& v) { return pb::attention(q, k, v, {.causal = true}); }, heads,
      heads, heads);
  const auto ids = pb::cast<std::int32_t>(pb::uniform({2048}, rng(), 0, 8));
  add_tangent_rows(
      "expert_projection", [ids](const Floats& x, const Floats& w) { return pb::expert_projection(x, ids, w); },
      Shape{2048, 256}, Shape{8, 512, 256});
}

/// The Jacobian of a network with two hidden layers.
void add_jacobian_rows(Index inputs, Index outputs) {
  for (const auto mode : {pb::GradientMode::Forward, pb::GradientMode::Reverse, pb::GradientMode::Mixed})
    add(pb::detail::join({"jacobian/", inputs, "_to_", outputs, "/", mode}), [=]() -> Run {
      const std::array weights{random({64, inputs}) / 8, random({64, 64}) / 8, random({outputs, 64})};
      const auto f = [weights](const Floats& x) {
        return pb::linear(pb::tanh(pb::linear(pb::tanh(pb::linear(x, weights[0])), weights[1])), weights[2]);
      };
      return [=, x = random({inputs})] { benchmark::DoNotOptimize(pb::jacobian(f, x, mode)); };
    });
}

/// A step over 16 residual blocks. The counter is its peak memory: the activations, and the weights' gradients too.
void sixteen_blocks(benchmark::State& state, bool checkpoints) {
  constexpr Index rows = 1024, width = 128, hidden = 4 * width, blocks = 16;
  struct Block {
    Floats scale = leaf<float>({width}), up = leaf<float>({hidden, width}), down = leaf<float>({width, hidden});
    Floats operator()(const Floats& x) const {
      return x + pb::linear(pb::tanh(pb::linear(pb::rms_norm(x, scale), up)), down);
    }
  };
  const std::array<Block, blocks> model;
  const Floats x = random({rows, width});
  const auto step = [&] {
    pb::Tape tape;
    Floats y = x;
    for (const Block& block : model) y = checkpoints ? pb::checkpoint(block, y) : block(y);
    benchmark::DoNotOptimize(tape.backward(pb::sum(y)));
  };
  const std::size_t before = pb::memory_use().live;
  pb::reset_peak_memory();
  step();  // fills the pool
  for ([[maybe_unused]] auto iteration : state) step();
  state.counters["peak_MB"] = 1e-6 * static_cast<double>(pb::memory_use().peak - before);
}

/// y = y * w on four elements, a thousand times, and back. bench/peers/chain.cpp is the same for libtorch.
void chain(benchmark::State& state, bool tracks_both) {
  constexpr int length = 1000;
  const Floats x = Floats::ones({4}), w = Floats::ones({4}), dy = Floats::ones({4});
  x.set_requires_grad();
  w.set_requires_grad(tracks_both);
  for ([[maybe_unused]] auto iteration : state) {
    pb::Tape tape;
    Floats y = x;
    for (int i = 0; i < length; ++i) y = y * w;
    benchmark::DoNotOptimize(tape.backward(y, dy));
  }
  state.counters["per_op"] = {length, benchmark::Counter::kIsIterationInvariantRate | benchmark::Counter::kInvert};
}

const Rows rows([] {
  add_tangent_rows();
  add_jacobian_rows(4, 1000);
  add_jacobian_rows(1000, 4);
  for (auto* row : {benchmark::RegisterBenchmark("checkpoint/none", sixteen_blocks, false),
                    benchmark::RegisterBenchmark("checkpoint/each_block", sixteen_blocks, true),
                    benchmark::RegisterBenchmark("chain/one_gradient", chain, false),
                    benchmark::RegisterBenchmark("chain/two_gradients", chain, true)})
    row->UseRealTime()->Unit(benchmark::kMillisecond);
});

}  // namespace bench::modes
