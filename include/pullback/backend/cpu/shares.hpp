// The last step of a sum that was split among tasks.
#pragma once

#include <pullback/backend/cpu/simd.hpp>

namespace pullback::cpu::inline PULLBACK_ISA {

/// Adds the later `shares` of `count` values, which lie `step` apart, to the first, in order.
template <Wide W>
void add_shares(W* first, Index count, Index shares, Index step) {
  for (Index i = 0; shares > 1 && i < count; i += lanes<W>) {
    Pack<W> sum = load(first + i, count - i);
    for (Index share = 1; share < shares; ++share) sum += load(first + share * step + i, count - i);
    store(first + i, sum, count - i);
  }
}

}  // namespace pullback::cpu::inline PULLBACK_ISA
