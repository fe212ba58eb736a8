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
  PrebuiltKernels::reduce<W>.set(Kernels::reduce<W>);
  PrebuiltKernels::argsort<W>.set(Kernels::argsort<W>);
  if constexpr (Wide<W>) {
    PrebuiltKernels::random_uniform<W>.set(Kernels::random_uniform<W>);
    PrebuiltKernels::matmul<W>.set(Kernels::matmul<W>);
    PrebuiltKernels::grouped_matmul<W>.set(Kernels::grouped_matmul<W>);
    PrebuiltKernels::norms<W>.set(Kernels::norms<W>);
    (install_fused<Plans, W>(), ...);
  }
}

void install() {
  PrebuiltKernels::instruction_set.set(Kernels::instruction_set);
  PrebuiltKernels::copy.set(Kernels::copy);
  PrebuiltKernels::group.set(Kernels::group);
  PrebuiltKernels::gather.set(Kernels::gather);
  PrebuiltKernels::update.set(Kernels::update);
  install_for<float>(PrebuiltPlans{});
  install_for<double>(PrebuiltPlans{});
  install_for<std::int32_t>(PrebuiltPlans{});
  install_for<std::int64_t>(PrebuiltPlans{});
  install_for<bool>(PrebuiltPlans{});
}

}  // namespace
}  // namespace pullback::cpu

void PULLBACK_INSTALL() { pullback::cpu::install(); }
