// What the benchmarks share. A row is named FAMILY/CASE/f32 or FAMILY/CASE/bf16, and reports real time.
#pragma once

#include <benchmark/benchmark.h>

#include <functional>
#include <pullback/autodiff/primitives.hpp>
#include <string>

namespace pb = pullback;

namespace bench {

using pb::Index;

/// One iteration of a benchmark, with the data that it needs captured.
using Run = std::function<void()>;

/// A row's label, as in "rows=32 width=64". bench/compare builds PyTorch's side of the row from it.
inline std::string describe(std::initializer_list<std::pair<std::string, Index>> sizes) {
  std::string label;
  for (const auto& [name, size] : sizes) label += (label.empty() ? "" : " ") + name + "=" + std::to_string(size);
  return label;
}

/// Registers `name`. `prepare` runs untimed, and only if the row is chosen. `flops` is per iteration, if known.
inline void add(const std::string& name, const std::function<Run()>& prepare, double flops = 0,
                const std::string& label = "") {
  const auto time = [=](benchmark::State& state) {
    {
      const Run run = prepare();
      run(), run();  // fills the pool
      for ([[maybe_unused]] auto iteration : state) run();
    }
    pb::release_memory();
    state.SetLabel(label);
    if (flops > 0) state.counters["FLOP/s"] = {flops, benchmark::Counter::kIsIterationInvariantRate};
  };
  benchmark::RegisterBenchmark(name.c_str(), time)->UseRealTime()->Unit(benchmark::kMillisecond);
}

/// Registers `name`/f32 and `name`/bf16, prepared by `prepare(T{})`.
template <class Prepare>
void add_both_types(const std::string& name, const Prepare& prepare, double flops = 0, const std::string& label = "") {
  add(name + "/f32", [=] { return prepare(float{}); }, flops, label);
  add(name + "/bf16", [=] { return prepare(pb::bfloat16{}); }, flops, label);
}

inline pb::Rng& rng() {
  static pb::Rng generator;
  return generator;
}

template <pb::Real T>
pb::Tensor<T> leaf(const pb::Shape& shape) {
  auto x = pb::normal<T>(shape, rng());
  x.set_requires_grad();
  return x;
}

/// An op row: `op(inputs...)` on a tape, and the gradients of all the inputs for a row-major dy.
template <class Op, class... Inputs>
Run forward_and_backward(const Op& op, const Inputs&... inputs) {
  const auto y = op(inputs...);
  return [=, dy = pb::normal<typename decltype(y)::ElementType>(y.shape(), rng())] {
    pb::Tape tape;
    benchmark::DoNotOptimize(tape.backward(op(inputs...), dy));
  };
}

/// Runs `register_rows` before main.
struct Rows {
  explicit Rows(void (*register_rows)()) { register_rows(); }
};

}  // namespace bench
