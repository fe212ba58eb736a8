// One call of pooling along the last axis, as a linear map.
#pragma once

#include <pullback/core/layout.hpp>

namespace pullback {

struct PoolingPlan {
  /// Takes each window's mean. Or, given a `guide` [...,length], the element at which that is first greatest.
  using Forward = void(const PoolingPlan&, View guide, View in, View out);

  Index length, count;  // of the positions, and of the windows; none of these lies wholly in the padding
  Index kernel = 0;     // 0 where the windows adapt to the length
  Index stride = 1, dilation = 1, padding = 0;
  Index counted_padding = 0;   // how far past each end a mean counts zeros
  bool is_transposed = false;  // from the windows back to the positions

  /// Where window j starts and ends, before the padding is cut off.
  Index begin(Index j) const { return kernel > 0 ? j * stride - padding : j * length / count; }
  Index end(Index j) const {
    return kernel > 0 ? begin(j) + (kernel - 1) * dilation + 1 : ceil_div((j + 1) * length, count);
  }
};

}  // namespace pullback
