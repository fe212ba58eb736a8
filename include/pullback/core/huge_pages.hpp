// Memory from the system, in huge pages where it has them.
#pragma once

#include <sys/mman.h>

#include <cstddef>
#include <new>

namespace pullback::detail {

inline constexpr std::size_t huge_page = std::size_t{2} << 20;

/// Null if there is no memory left.
inline void* take_pages(std::size_t bytes) {
  void* const memory = ::operator new(bytes, std::align_val_t{huge_page}, std::nothrow);
#ifdef MADV_HUGEPAGE
  if (memory != nullptr) madvise(memory, bytes, MADV_HUGEPAGE);
#endif
  return memory;
}

inline void return_pages(void* memory, std::size_t bytes) {
  madvise(memory, bytes, MADV_DONTNEED);  // the allocator may keep the addresses, but must not keep them resident
  ::operator delete(memory, std::align_val_t{huge_page});
}

}  // namespace pullback::detail
