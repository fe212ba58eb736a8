// Compiler attributes.
#pragma once

#include <pullback/core/exact_floats.hpp>

#ifdef __CUDACC__
#define PULLBACK_HOST_DEVICE __host__ __device__
// Maths functions and functors serve tensors on the host as well as numbers on the device, and nvcc warns of each use
// on tensors, although no kernel reaches it.
#ifndef PULLBACK_SHOW_HOST_CALLS
#pragma nv_diag_suppress 20011, 20014
#endif
#else
#define PULLBACK_HOST_DEVICE
#endif

// A class that is the same class in shared libraries built with -fvisibility=hidden.
#define PULLBACK_VISIBLE __attribute__((visibility("default")))
// State with one copy per process, even among those. The tag marks its symbol for cmake/compiled.cmake.
#define PULLBACK_SHARED PULLBACK_VISIBLE __attribute__((abi_tag("shared")))

#define PULLBACK_QUOTE(text) #text
#define PULLBACK_TEXT_OF(macro) PULLBACK_QUOTE(macro)

#define PULLBACK_INLINE inline __attribute__((always_inline))
#define PULLBACK_NOINLINE __attribute__((noinline))

// Inlines everything that a function calls, so that packets stay in registers.
#define PULLBACK_FLATTEN __attribute__((flatten))

// Unrolls a loop over registers completely, at -O2 as at -O3.
#if defined(__clang__) || defined(__CUDA_ARCH__)
#define PULLBACK_UNROLL _Pragma("unroll")
#elif defined(__CUDACC__)
#define PULLBACK_UNROLL  // nvcc and its host compiler each warn of the other's pragma
#else
#define PULLBACK_UNROLL _Pragma("GCC unroll 32")
#endif

// GCC 12 takes the deliberately undefined registers inside its own AVX-512 intrinsics for mistakes (GCC bug 105593),
// and warns that vector types lose their attributes as template arguments.
#if defined(__GNUC__) && !defined(__clang__)
#define PULLBACK_BEGIN_VECTOR_CODE                                                     \
  _Pragma("GCC diagnostic push") _Pragma("GCC diagnostic ignored \"-Wuninitialized\"") \
      _Pragma("GCC diagnostic ignored \"-Wmaybe-uninitialized\"")                      \
          _Pragma("GCC diagnostic ignored \"-Wignored-attributes\"")
#define PULLBACK_END_VECTOR_CODE _Pragma("GCC diagnostic pop")
#else
#define PULLBACK_BEGIN_VECTOR_CODE
#define PULLBACK_END_VECTOR_CODE
#endif
