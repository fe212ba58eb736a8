// The fused steps of a mixture of experts. T tokens choose k experts each, which makes M = T k assignments; an
// assignment's slot is its place among them all, sorted by expert. Whatever a kernel writes is row-major.
#pragma once

#include <pullback/core/backend.hpp>

namespace pullback {

/// y[m] = weight[g] x[m] + bias[g] for row m's group g, in one pass.
struct ExpertProjectionPlan {
  /// x [M,K], weight [G,N,K], bias [G,N], y [M,N]
  using Forward = void(const ExpertProjectionPlan&, View x, View weight, View bias, View y);

  GroupsView groups;
};

/// y[t] = the sum over j of weights[t,j] rows[slots[t,j]]. The weights are dense and of the Work type.
struct CombinePlan {
  /// rows [M,H], weights [...,k], y [...,H]
  using Forward = void(const CombinePlan&, View rows, View weights, View y);
  /// Either gradient may be absent.
  using Backward = void(const CombinePlan&, View rows, View weights, View dy, View drows, View dweights);

  View slots;  // [...,k], dense int32: each of 0 to M - 1, once
};

/// The real arguments of a block of SwiGLU experts, or their gradients, of which any may be absent.
struct SwiGluExpertsViews {
  View input;    // [T,H]
  View weights;  // [T,k], dense and of the Work type
  View gate_up;  // [E,2I,H]
  View down;     // [E,H,I]
};

/// `hidden` [M,2I] holds each slot's gate and up projections, in the input's type; y is [T,H].
struct SwiGluExpertsPlan {
  using Forward = void(const SwiGluExpertsPlan&, const SwiGluExpertsViews& arguments, View hidden, View y);
  using Backward = void(const SwiGluExpertsPlan&, const SwiGluExpertsViews& arguments, View hidden, View dy,
                        const SwiGluExpertsViews& gradients);

  GroupsView groups;  // of the M assignments
};

}  // namespace pullback
