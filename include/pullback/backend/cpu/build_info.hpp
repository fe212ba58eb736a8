// Which kernels a program is running.
#pragma once

#include <pullback/backend/cpu/backend.hpp>

namespace pullback {

struct BuildInfo {
  std::string_view instruction_set;  // of the kernels: "baseline", "avx2", "avx512_bf16" and so on
  bool is_compiled;                  // they are pullback::compiled's, which chose them for this CPU
  int threads;                       // as num_threads()

  friend std::ostream& operator<<(std::ostream& out, const BuildInfo& info) {
    return out << (info.is_compiled ? "compiled " : "header-only ") << info.instruction_set << " kernels on "
               << info.threads << (info.threads == 1 ? " thread" : " threads");
  }
};

inline BuildInfo build_info() {
  using Traits = BackendTraits<Cpu>;
  return {Traits::instruction_set(), Traits::are_prebuilt, num_threads()};
}

}  // namespace pullback
