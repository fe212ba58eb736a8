// The limits of this machine under this build's flags, on all threads, for the other rows to be set against.
#include <bench/support.hpp>
#include <pullback/backend/cpu/micro_kernel.hpp>

namespace bench::peak {

namespace cpu = pb::cpu;
using P = cpu::Pack<float>;

// Two ports with a latency of up to 6 cycles need 12 independent sums, and some CPUs with 32 registers have four ports.
constexpr std::size_t chains = cpu::vector_registers * 3 / 4;
constexpr Index steps = 1 << 16, tasks_per_thread = 16, long_job = Index{1} << 40;

template <cpu::Unit E>
PULLBACK_NOINLINE void multiply_in_registers() {
  // Factors with many set bits draw the power, and so get the clock, that real data does.
  P a = P::ramp(-7.3F) * 0.137F, b = P::ramp(-5.1F) * 0.291F;
  std::array<P, chains> sums;
  for (std::size_t i = 0; i < chains; ++i) sums[i] = i;
  for (Index step = 0; step < steps; ++step) {
    PULLBACK_UNROLL
    for (std::size_t i = 0; i < chains; ++i) {
      if constexpr (pb::Wide<E>) sums[i] = fma(sums[i], 0.731F, b);
      else sums[i] = cpu::dot_pairs(a, b, sums[i]);
    }
  }
  PULLBACK_UNROLL
  for (std::size_t i = 0; i < chains; ++i) a += sums[i];
  benchmark::DoNotOptimize(sum_of_lanes(a));
}

/// Without a dot instruction, bfloat16 is multiplied as float, and has float's peak.
void add_arithmetic(const std::string& name, pb::DType precision) {
  cpu::with_unit<float>(precision, [&]<class E>(E) {
    const Index tasks = tasks_per_thread * pb::num_threads();
    const auto run = [tasks] { cpu::Crew(tasks, long_job).run([](Index, int) { multiply_in_registers<E>(); }); };
    const Index per_step = 2 * Index{chains} * cpu::lanes<float> * cpu::unit_depth<E>;
    add("peak/" + name, [run] { return Run(run); }, static_cast<double>(tasks * steps * per_step));
  });
}

/// Counts the bytes read and the bytes written, of buffers far larger than the caches.
void copy(benchmark::State& state) {
  constexpr Index count = Index{64} << 20;
  {
    const auto from = pb::Tensor<>::ones({count}), to = pb::Tensor<>::zeros({count});
    const cpu::Chunks parts = cpu::Chunks::balanced(count, count / pb::num_threads());
    const float* source = from.view().as<float>();
    float* target = to.view().as<float>();
    for ([[maybe_unused]] auto iteration : state) {
      cpu::Crew(parts.count(), long_job).run([&](Index i, int) {
        std::copy_n(source + parts.begin(i), parts.size(i), target + parts.begin(i));
      });
    }
  }
  pb::release_memory();
  state.SetBytesProcessed(state.iterations() * 2 * count * Index{sizeof(float)});
}

const Rows rows([] {
  add_arithmetic("f32", pb::DType::Float32);
  add_arithmetic("bf16", pb::DType::BFloat16);
  benchmark::RegisterBenchmark("peak/copy", copy)->UseRealTime()->Unit(benchmark::kMillisecond);
});

}  // namespace bench::peak
