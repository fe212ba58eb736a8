// The CPU backend, with all its fused kernels.
#pragma once

#include <pullback/backend/cpu/backend.hpp>

#ifndef PULLBACK_OMITS_CPU_KERNELS
#include <pullback/backend/cpu/attention.hpp>
#include <pullback/backend/cpu/channel_norm.hpp>
#include <pullback/backend/cpu/combine.hpp>
#include <pullback/backend/cpu/conv1d.hpp>
#include <pullback/backend/cpu/edge_attention.hpp>
#include <pullback/backend/cpu/experts.hpp>
#include <pullback/backend/cpu/norm.hpp>
#include <pullback/backend/cpu/pooling.hpp>
#include <pullback/backend/cpu/rope.hpp>
#include <pullback/backend/cpu/softmax.hpp>
#endif

namespace pullback {

#ifdef PULLBACK_OMITS_CPU_KERNELS
template <class Plan>
  requires cpu::PrebuiltPlans::has<Plan>
struct Fused<Plan, Cpu> : cpu::PrebuiltFused<Plan> {};
#endif

template <>
struct Fused<UpdatePlan, Cpu> {
  using Traits = BackendTraits<Cpu>;

  template <Wide W>
  static constexpr auto norms = Traits::norms<W>;

  template <class Single, class Double, std::size_t Moments>
  static void update(std::span<const TensorUpdate<Single, Moments>> singles,
                     std::span<const TensorUpdate<Double, Moments>> doubles) {
    PoolVector<AnyUpdate> all;
    all.reserve(singles.size() + doubles.size());
    for (const auto& [rule, inputs, outputs, narrow] : singles) all.push_back({&rule, inputs, outputs, narrow});
    for (const auto& [rule, inputs, outputs, narrow] : doubles) all.push_back({&rule, inputs, outputs, narrow});
    Traits::update(Traits::loop_of<float, Single, 2 + Moments, 1 + Moments>(),
                   Traits::loop_of<double, Double, 2 + Moments, 1 + Moments>(), all);
  }
};

}  // namespace pullback
