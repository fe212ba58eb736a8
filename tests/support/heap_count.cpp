#include <algorithm>
#include <atomic>
#include <cstdlib>
#include <new>
#include <tests/support/heap_count.hpp>

namespace {
std::atomic<std::size_t> allocations{0};
}  // namespace

std::size_t testing::heap_allocations() { return allocations; }

#if !defined(PULLBACK_ADDRESS_SANITIZER) && !defined(PULLBACK_THREAD_SANITIZER)
// The standard library's other forms of new and delete call these.
// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name)
void* operator new(std::size_t bytes, std::align_val_t alignment) {
  ++allocations;
  void* memory = nullptr;
  if (posix_memalign(&memory, std::max(static_cast<std::size_t>(alignment), sizeof memory), bytes) != 0)
    throw std::bad_alloc();
  return memory;
}
void* operator new(std::size_t bytes) { return operator new(bytes, std::align_val_t{alignof(std::max_align_t)}); }
void operator delete(void* memory) noexcept { std::free(memory); }
void operator delete(void* memory, std::size_t /*bytes*/) noexcept { std::free(memory); }
void operator delete(void* memory, std::align_val_t /*alignment*/) noexcept { std::free(memory); }
void operator delete(void* memory, std::size_t /*bytes*/, std::align_val_t /*alignment*/) noexcept {
  std::free(memory);
}
// NOLINTEND(readability-inconsistent-declaration-parameter-name)
#endif
