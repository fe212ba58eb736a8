// One call of a convolution or of its transpose.
#pragma once

#include <pullback/core/layout.hpp>

namespace pullback {

/// Tap k joins position j of the strided side to position j stride + k dilation - left of the other side. The sizes
/// come from the views: input and output [B,C,L], weight [strided side's channels, the other's / groups, K].
struct Conv1dPlan {
  /// `bias` may be absent.
  using Forward = void(const Conv1dPlan&, View x, View weight, View bias, View y);
  /// Any gradient may be absent. Those of the weight and the bias are row-major, and hold W.
  using Backward = void(const Conv1dPlan&, View x, View weight, View dy, View dx, View dweight, View dbias);

  Index stride, dilation, groups, left;
  bool is_transposed;  // the input is the strided side, rather than the output

  /// The map that takes the output's gradient to the input's.
  Conv1dPlan transposed() const { return {stride, dilation, groups, left, !is_transposed}; }
};

/// Whether a [B,C,L] tensor lies in memory as [B,L,C].
inline bool is_channels_last(const Layout& layout) {
  return layout.shape[1] > 1 && layout.strides[1] != 0 && std::abs(layout.strides[1]) < std::abs(layout.strides[2]);
}

}  // namespace pullback
