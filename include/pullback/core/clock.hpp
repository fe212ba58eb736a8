// A monotonic clock. <chrono> would add to every program's compile time.
#pragma once

#include <cstdint>
#include <ctime>

namespace pullback::detail {

using Nanoseconds = std::int64_t;

inline Nanoseconds now() {
  timespec time{};
  clock_gettime(CLOCK_MONOTONIC, &time);
  return Nanoseconds{time.tv_sec} * 1'000'000'000 + time.tv_nsec;
}

inline double seconds_since(Nanoseconds start) { return 1e-9 * static_cast<double>(now() - start); }

}  // namespace pullback::detail
