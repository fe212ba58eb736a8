// Chooses the build of the kernels that suits this CPU.
#include <cstdlib>
#include <pullback/backend/cpu/prebuilt.hpp>

#include "builds.hpp"

namespace pullback::cpu {
namespace {

struct Build {
  std::string_view name;
  bool runs_here;
  void (*install)();
};

/// From the plainest to the fastest.
auto builds() {
#ifdef __x86_64__
  __builtin_cpu_init();  // a static object's constructor may get here first
  const bool has_avx2 = __builtin_cpu_supports("x86-64-v3"), has_avx512 = __builtin_cpu_supports("x86-64-v4");
  return std::array{
      Build{"baseline", true, pullback_install_baseline}, Build{"avx2", has_avx2, pullback_install_avx2},
      Build{"avx512", has_avx512, pullback_install_avx512},
      Build{"avx512_bf16", has_avx512 && __builtin_cpu_supports("avx512bf16"), pullback_install_avx512_bf16}};
#else
  return std::array{Build{"baseline", true, pullback_install_baseline}};
#endif
}

void install_best() {
  constexpr const char* variable = "PULLBACK_MAX_INSTRUCTION_SET";
  const char* setting = std::getenv(variable);  // NOLINT(concurrency-mt-unsafe): nothing here sets one
  const std::string_view most = setting != nullptr ? setting : "";
  void (*install)() = nullptr;
  std::string names;
  for (const Build& build : builds()) {
    if (build.runs_here) install = build.install;
    if (build.name == most) return install();
    (names += names.empty() ? "" : ", ") += build.name;
  }
  if (!most.empty()) fail(variable, "'", most, "' is not one of ", names);
  install();
}

}  // namespace

void load_kernels() { [[maybe_unused]] static const bool is_loaded = (install_best(), true); }

}  // namespace pullback::cpu
