// The state of a core that is not in its vector registers.
#pragma once

#include <cfenv>
#include <cstdint>

namespace pullback::cpu {

/// Tells the core that this thread is waiting in a loop.
inline void relax() {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("yield");
#endif
}

/// A thread's rounding direction and its treatment of subnormals.
class FloatMode {
 public:
#if defined(__x86_64__)
  static FloatMode current() { return FloatMode(__builtin_ia32_stmxcsr()); }
  void enter() const { __builtin_ia32_ldmxcsr(static_cast<unsigned>(bits_)); }
  FloatMode flushing_subnormals() const { return FloatMode(bits_ | 0x8040); }  // MXCSR's FTZ and DAZ
#elif defined(__aarch64__)
  static FloatMode current() {
    std::uint64_t bits = 0;
    asm volatile("mrs %0, fpcr" : "=r"(bits));
    return FloatMode(bits);
  }
  void enter() const { asm volatile("msr fpcr, %0" : : "r"(bits_)); }
  FloatMode flushing_subnormals() const { return FloatMode(bits_ | 1U << 24); }  // FPCR's FZ
#else
  static FloatMode current() { return FloatMode(static_cast<std::uint64_t>(std::fegetround())); }
  void enter() const { std::fesetround(static_cast<int>(bits_)); }
  FloatMode flushing_subnormals() const { return *this; }
#endif

 private:
  explicit FloatMode(std::uint64_t bits) : bits_(bits) {}
  std::uint64_t bits_;
};

/// Runs a scope in another floating-point mode.
class ScopedFloatMode {
 public:
  explicit ScopedFloatMode(FloatMode mode) { mode.enter(); }
  ScopedFloatMode(const ScopedFloatMode&) = delete;
  ScopedFloatMode& operator=(const ScopedFloatMode&) = delete;
  ~ScopedFloatMode() { before_.enter(); }

 private:
  FloatMode before_ = FloatMode::current();
};

}  // namespace pullback::cpu
