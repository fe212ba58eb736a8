#pragma once

#include <pullback/core/layout.hpp>

namespace pullback {

/// forward<W>(plan, x, y) and backward<W>(plan, y, dy, dx), along an axis that is dense in x and is not empty.
struct SoftmaxPlan {
  enum class Gives : std::uint8_t { Probabilities, LogProbabilities, LogSumExp };  // the last has no backward
  Gives gives;
  int axis;
};

/// forward<W>(plan, logits [...,C], targets [...], class weights [C] or absent, losses [...], statistics [...,2]) and
/// backward<W>(plan, logits, targets, class weights, statistics, dlosses, dlogits). `forward` checks the targets.
struct CrossEntropyPlan {
  Index ignore_index;
  double smoothing;
};

}  // namespace pullback
