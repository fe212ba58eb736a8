// Counting calls to operator new, on all threads.
#pragma once

#include <cstddef>

namespace testing {

/// Sanitizers bring an operator new of their own.
#if defined(__SANITIZE_ADDRESS__) || defined(__SANITIZE_THREAD__)
inline constexpr bool counts_heap = false;
#else
inline constexpr bool counts_heap = true;
#endif

std::size_t heap_allocations();

}  // namespace testing
