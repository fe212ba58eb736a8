// The weights of the experts that each token has chosen.
#pragma once

#include <pullback/core/layout.hpp>

namespace pullback {

/// weights[t,j] = scale share(source[t,ids[t,j]]), for a source [...,E] of the Work type. What is written is row-major.
struct RoutingWeightsPlan {
  using Forward = void(const RoutingWeightsPlan&, View source, View ids, View weights);
  using Backward = void(const RoutingWeightsPlan&, View source, View ids, View dweights, View dsource);

  enum class Share : std::uint8_t {
    Score,       // the source itself
    OfScores,    // divided by the sum of the chosen ones, plus `epsilon`
    OfPowers,    // the softmax of the chosen ones
    OfSigmoids,  // their sigmoids, divided by the sum of those
  };

  Share share;
  double epsilon, scale;
};

}  // namespace pullback
