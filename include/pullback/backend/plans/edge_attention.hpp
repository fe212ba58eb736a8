// One call of attention along the edges of a graph.
#pragma once

#include <pullback/core/backend.hpp>

namespace pullback {

/// The probabilities are row-major W [B,H,E]. So is the bias gradient, which must be present for those of the query
/// and the key. A gradient that is not wanted is absent.
struct EdgeAttentionPlan {
  struct Tensors {
    View query, key, value;  // [B,H,Lq,D], [B,Hkv,Lk,D], [B,Hkv,Lk,Dv]
    View bias;               // broadcasts to [B,H,E]; may be absent among the inputs
  };
  using Forward = void(const EdgeAttentionPlan&, const Tensors& inputs, View y, View probabilities);
  using Backward = void(const EdgeAttentionPlan&, const Tensors& inputs, View probabilities, View dy,
                        const Tensors& gradients);

  double scale;
  View queries, keys;  // dense int32 [E]: the two ends of each edge
  GroupsView by_query, by_key;
};

}  // namespace pullback
