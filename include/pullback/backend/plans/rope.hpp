// One call of rotary position embedding.
#pragma once

#include <pullback/core/layout.hpp>

namespace pullback {

/// y = x cos + partner(x) sin, for x [...,L,D]. The tables are row-major W [L,D]. Unless pairs are
/// interleaved, only the first half of each row is filled: the second has the same cosines, and opposite sines.
struct RopePlan {
  using Forward = void(const RopePlan&, View x, View cosines, View sines, View y);

  bool interleaved;  // an element's partner is its neighbour, not the one half a row away
  bool backwards;    // negates sin
};

}  // namespace pullback
