// Tells the address sanitizer which of the pool's bytes are out of bounds, as it sees only whole segments.
//
// It is looked for at run time, because files built with and without it may share the pool: a block that one of them
// forbids must be allowed again when the other hands it out.
#pragma once

#include <cstddef>

// NOLINTBEGIN(bugprone-reserved-identifier, readability-identifier-naming): the sanitizer's names
#pragma GCC visibility push(default)
extern "C" [[gnu::weak]] void __asan_poison_memory_region(const volatile void* addr, std::size_t size);
extern "C" [[gnu::weak]] void __asan_unpoison_memory_region(const volatile void* addr, std::size_t size);
extern "C" [[gnu::weak]] void __lsan_disable();
extern "C" [[gnu::weak]] void __lsan_enable();
#pragma GCC visibility pop
// NOLINTEND(bugprone-reserved-identifier, readability-identifier-naming)

namespace pullback::detail::sanitizer {

#ifdef __ELF__  // other linkers refuse a weak symbol that nothing defines
inline bool is_on() { return __asan_poison_memory_region != nullptr; }

inline void forbid(void* memory, std::size_t bytes) {
  if (is_on()) [[unlikely]]
    __asan_poison_memory_region(memory, bytes);
}

inline void allow(void* memory, std::size_t bytes) {
  if (is_on()) [[unlikely]]
    __asan_unpoison_memory_region(memory, bytes);
}

/// While this is on, nothing that the thread allocates is ever reported as a leak.
inline void excuse_leaks(bool on) {
  if (__lsan_disable != nullptr) on ? __lsan_disable() : __lsan_enable();
}
#else
inline bool is_on() { return false; }
inline void forbid(void* /*memory*/, std::size_t /*bytes*/) {}
inline void allow(void* /*memory*/, std::size_t /*bytes*/) {}
inline void excuse_leaks(bool /*on*/) {}
#endif

}  // namespace pullback::detail::sanitizer
