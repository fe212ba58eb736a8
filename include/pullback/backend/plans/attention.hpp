// One call of attention, as a kernel sees it.
#pragma once

#include <pullback/core/layout.hpp>
#include <pullback/core/pool_vector.hpp>
#include <pullback/core/random.hpp>

namespace pullback {

/// Queries and keys of one batch row that see each other and nothing else.
struct AttentionSequence {
  Index batch = 0;
  Index first_query = 0, queries = 0;
  Index first_key = 0, keys = 0;

  /// Where a query stands among the keys, both counted from the sequence's start: the last is at the last key.
  constexpr Index position(Index query) const { return query + keys - queries; }
};

/// The real inputs, or their gradients or tangents, of which any may be absent. The bias broadcasts to the scores.
struct AttentionOperands {
  View query, key, value, bias;
};

/// What the forward pass fills. The statistics are row-major [B,H,Lq], in the Work type.
struct AttentionResults {
  View output;  // absent in later passes
  View row_max, row_sum;
  // The output in the Work type, which is `output` itself unless that has 16 bits. Derivatives subtract it from
  // values that may be close to it, which would magnify its rounding.
  View unrounded;
};

struct AttentionPlan {
  using Forward = void(const AttentionPlan&, const AttentionOperands& in, View mask, const AttentionResults& out);
  /// Fills the gradients that are present. That of the bias is row-major W, and arrives zeroed.
  using Backward = void(const AttentionPlan&, const AttentionOperands& in, View mask, const AttentionResults& out,
                        View dy, const AttentionOperands& gradients);
  using Tangent = void(const AttentionPlan&, const AttentionOperands& in, View mask, const AttentionResults& out,
                       const AttentionOperands& tangents, View dy);

  Index batch = 0, kv_heads = 0;
  Index group = 0;  // query heads for each key head
  Index queries = 0, keys = 0;
  Index width = 0, value_width = 0;

  // In order. Together they hold every query and every key.
  PoolVector<AttentionSequence> sequences{};
  // A query sees a key if its position less the key's lies between these, both included.
  Index least_distance = 0, most_distance = 0;

  double scale = 1;
  double softcap = 0;           // 0 for none
  PoolVector<double> slopes{};  // one for each query head, or none

  // A probability is dropped where the key's uniform float, in row-major order of `scores()`, is below `dropout`.
  float dropout = 0;
  double kept_scale = 1;
  RandomKey dropout_key{};

  Index heads() const { return kv_heads * group; }
  Shape scores() const { return {batch, heads(), queries, keys}; }
};

}  // namespace pullback
