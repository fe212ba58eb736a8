// An optimizer's two passes over many tensors at once: measuring the gradients, and updating the parameters.
#pragma once

#include <array>
#include <pullback/core/layout.hpp>
#include <span>

namespace pullback {

/// `Fused<UpdatePlan, B>` has these, in which every view is row-major:
///
///   norms<W>(span<const View> tensors, W scale, double* out)   out[i] = the L2 norm of scale * tensors[i]
///   update(singles, doubles)   spans of TensorUpdate, in float and in double; it may throw only before it writes
struct UpdatePlan {};

/// One parameter's part in the update pass: outputs = rule(inputs), elementwise and in place.
template <class F, std::size_t Moments>
struct TensorUpdate {
  F rule;
  std::array<View, 2 + Moments> inputs;   // the value, its gradient, and the moments
  std::array<View, 1 + Moments> outputs;  // the value, and those moments that are kept
  /// A 16-bit parameter, if the value is its master copy. It is set to the rounded result. Where it is not the rounded
  /// value beforehand, something else has written to it, and the rule starts from it instead.
  View narrow;
};

/// A TensorUpdate whose types are forgotten, for a kernel that is compiled once for all rules.
struct AnyUpdate {
  const void* rule;
  std::span<const View> inputs, outputs;
  View narrow;
};

}  // namespace pullback
