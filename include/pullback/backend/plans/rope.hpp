#pragma once

namespace pullback {

/// forward<W>(plan, x [...,L,D], cos [L,D], sin [L,D], y): y = x cos + partner(x) sin. The tables are row-major W.
struct RopePlan {
  bool interleaved;  // an element's partner is its neighbour, not the one half a row away
  bool backwards;    // negates sin
};

}  // namespace pullback
