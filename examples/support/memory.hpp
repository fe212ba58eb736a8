// Refusing a run that cannot fit. Past the machine's memory, the system would kill it unheard.
#pragma once

#include <unistd.h>

#include <cmath>
#include <fstream>
#include <pullback/core/error.hpp>

namespace support {

/// A float, its gradient and AdamW's two moments.
inline constexpr double trained_parameter_bytes = 16;

void require_memory(const auto& model_options, double parameter_bytes, pullback::Index batch, pullback::Index length,
                    std::string_view dtype) {
  const double tokens = static_cast<double>(batch) * static_cast<double>(length);
  const double needed = parameter_bytes * model_options.least_parameters() +
                        (dtype == "bf16" ? 2 : 4) * tokens * model_options.least_saved_per_token();
  double present = static_cast<double>(sysconf(_SC_PHYS_PAGES)) * static_cast<double>(sysconf(_SC_PAGESIZE));
  if (double limit = 0; std::ifstream("/sys/fs/cgroup/memory.max") >> limit) present = std::min(present, limit);
  if (needed > present)
    pullback::fail("memory", "this model, --batch and --length need over ", std::floor(needed / 1e9),
                   " GB, but the machine has ", std::floor(present / 1e9));
}

}  // namespace support
