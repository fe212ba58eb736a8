// Dividing things evenly.
#pragma once

#include <pullback/core/scalar.hpp>

namespace pullback {

/// Things `first` to `first + count - 1`.
struct Share {
  Index first, count;
};

/// Part number `part` of `total` things in `parts` parts, which are consecutive and differ in size by at most 1.
constexpr Share share_of(Index total, Index part, Index parts) {
  const Index each = total / parts, extra = total % parts;
  return part < extra ? Share{part * (each + 1), each + 1} : Share{part * each + extra, each};
}

}  // namespace pullback
