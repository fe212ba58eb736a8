// One call of GroupNorm or BatchNorm.
#pragma once

#include <pullback/backend/plans/norm.hpp>

namespace pullback {

/// The input is [B,C,L] and not empty, and the weight and bias are [C] or absent. Each set of values that is normalized
/// together has a row of `moments` [sets,4]: its mean, what rounding took from that, rstd, and its variance. What the
/// kernels write is row-major.
struct ChannelNormPlan {
  /// False, with the output unfinished, for values or shapes that the op's definition serves better.
  using Forward = bool(const ChannelNormPlan&, const NormViews& arguments, View output, View moments);
  using Backward = void(const ChannelNormPlan&, const NormViews& arguments, View moments, View dy,
                        const NormViews& gradients);

  double eps;
  Index groups;            // a set is a group of one example; or, if this is 0, a channel of all examples
  bool is_frozen = false;  // the moments are given, and do not depend on the input

  Index sets(const Shape& input) const { return groups > 0 ? input[0] * groups : input[1]; }
};

}  // namespace pullback
