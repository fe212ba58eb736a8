// Checking ids on the device, where nothing can throw.
#pragma once

#include <pullback/backend/cuda/space.hpp>

namespace pullback::cuda {

PULLBACK_SHARED inline constinit std::atomic<bool> is_checking_ids_at_once{false};

/// For debugging: makes each op that takes ids wait, so that a bad one throws from that op and not at the next wait.
inline void check_ids_at_once(bool on = true) { is_checking_ids_at_once = on; }

struct IdCheck {
  Rule rule;
  Fault* destination = fault();

  PULLBACK_DEVICE bool is_in_range(Index id) const { return id >= rule.first && id < rule.end; }

  /// Whether `id` is in range. If it is not, the next wait throws.
  PULLBACK_DEVICE bool accepts(Index id, Index position) const {
    if (is_in_range(id)) return true;
    report(destination, rule, id, position);
    return false;
  }

  /// Follows the kernel that checks.
  static void settle() {
    if (is_checking_ids_at_once && !is_capturing()) wait();
  }
};

}  // namespace pullback::cuda
