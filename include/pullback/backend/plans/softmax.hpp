#pragma once

#include <pullback/core/layout.hpp>

namespace pullback {

/// Along an axis that is dense in x and is not empty.
struct SoftmaxPlan {
  using Forward = void(const SoftmaxPlan&, View x, View y);
  using Backward = void(const SoftmaxPlan&, View y, View dy, View dx);

  enum class Gives : std::uint8_t { Probabilities, LogProbabilities, LogSumExp };  // the last has no backward
  Gives gives;
  int axis;
};

/// Logits [...,C], targets and losses [...], class weights [C] or absent, and statistics [...,2].
struct CrossEntropyPlan {
  /// Checks the targets.
  using Forward = void(const CrossEntropyPlan&, View logits, View targets, View weights, View losses, View statistics);
  using Backward = void(const CrossEntropyPlan&, View logits, View targets, View weights, View statistics, View dlosses,
                        View dlogits);

  Index ignore_index;
  double smoothing;
};

}  // namespace pullback
