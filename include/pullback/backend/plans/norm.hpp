// One call of RMSNorm or LayerNorm over the last axis.
#pragma once

#include <pullback/core/layout.hpp>

namespace pullback {

/// The three arguments of a norm, or their gradients, or their tangents. Any of them may be absent.
struct NormViews {
  View input;         // [...,H]
  View weight, bias;  // [H]
};

/// One number per row, dense and of the Work type. Only `rstd` is present unless the norm centers.
struct NormStatistics {
  View rstd, mean;
  View remainder;  // what rounding took from the mean, which a large rstd would magnify
};

/// y = (x - mean) rstd weight + bias, where the mean counts as zero unless the norm `Centers`. What the kernels write
/// is row-major. No call has an empty input.
template <bool Centers>
struct NormPlan {
  using Forward = void(const NormPlan&, const NormViews& arguments, View output, const NormStatistics&);
  using Backward = void(const NormPlan&, const NormViews& arguments, const NormStatistics&, View dy,
                        const NormViews& gradients);
  using Tangent = void(const NormPlan&, const NormViews& arguments, const NormStatistics&, const NormViews& tangents,
                       View output);

  double eps;
};

}  // namespace pullback
