// Counting calls to operator new, on all threads.
#pragma once

#include <cstddef>
#include <tests/support/sanitizers.hpp>

namespace testing {

/// Sanitizers bring an operator new of their own.
#if defined(PULLBACK_ADDRESS_SANITIZER) || defined(PULLBACK_THREAD_SANITIZER)
inline constexpr bool counts_heap = false;
#else
inline constexpr bool counts_heap = true;
#endif

std::size_t heap_allocations();

}  // namespace testing
