// All the CPU's kernels. This file is compiled once for each instruction set, with PULLBACK_INSTALL naming its entry.
#include <pullback/backend/cpu/cpu.hpp>
#include <pullback/backend/cpu/prebuilt.hpp>

#include "builds.hpp"
#include "functors.hpp"

namespace pullback::cpu {
namespace {

template <class Plan, Wide W>
void install_fused() {
  using From = Fused<Plan, Cpu>;
  using To = PrebuiltFused<Plan>;
  To::template forward<W>.set(From::template forward<W>);
  if constexpr (requires { typename Plan::Backward; }) To::template backward<W>.set(From::template backward<W>);
  if constexpr (requires { typename Plan::Tangent; }) To::template tangent<W>.set(From::template tangent<W>);
}

template <Element W, class... Plans>
void install_for(PlanList<Plans...> /*plans*/) {
  PrebuiltKernels::run_loop<W>.set(Kernels::run_loop<W>);
  install_functors<W>();
  PrebuiltKernels::scan<W>.set(Kernels::scan<W>);
  PrebuiltKernels::scatter_add<W>.set(Kernels::scatter_add<W>);
  PrebuiltKernels::reduce<W, Reduction::Sum>.set(Kernels::reduce<W, Reduction::Sum>);
  PrebuiltKernels::reduce<W, Reduction::Max>.set(Kernels::reduce<W, Reduction::Max>);
  PrebuiltKernels::reduce<W, Reduction::Min>.set(Kernels::reduce<W, Reduction::Min>);
  PrebuiltKernels::argsort<W>.set(Kernels::argsort<W>);
  if constexpr (Wide<W>) {
    PrebuiltKernels::random_uniform<W>.set(Kernels::random_uniform<W>);
    PrebuiltKernels::norms<W>.set(Kernels::norms<W>);
    (install_fused<Plans, W>(), ...);
  }
}

template <Real... T>
void install_products() {
  (PrebuiltKernels::matmul<T>.set(Kernels::matmul<T>), ...);
  (PrebuiltKernels::grouped_matmul<T>.set(Kernels::grouped_matmul<T>), ...);
}

void install() {
  PrebuiltKernels::instruction_set.set(Kernels::instruction_set);
  PrebuiltKernels::copy.set(Kernels::copy);
  PrebuiltKernels::group.set(Kernels::group);
  PrebuiltKernels::gather.set(Kernels::gather);
  PrebuiltKernels::update.set(Kernels::update);
  install_products<float, double, bfloat16, half>();
  install_for<float>(PrebuiltPlans{});
  install_for<double>(PrebuiltPlans{});
  install_for<std::int32_t>(PrebuiltPlans{});
  install_for<std::int64_t>(PrebuiltPlans{});
  install_for<bool>(PrebuiltPlans{});
}

}  // namespace
}  // namespace pullback::cpu

void PULLBACK_INSTALL() { pullback::cpu::install(); }
