// The instruction set that this file is compiled for, and its registers.
#pragma once

#include <pullback/core/scalar.hpp>

// Masks and shuffles for 16-bit elements, which every AVX-512 CPU but the Xeon Phi has.
#if defined(EIGEN_VECTORIZE_AVX512) && defined(__AVX512BW__) && defined(__AVX512VL__)
#define PULLBACK_AVX512_16_BIT
#endif

// Kernels live in an inline namespace named for the instruction set, so that files built with different flags can be
// linked together.
#if defined(PULLBACK_AVX512_16_BIT) && defined(__AVX512BF16__)
#define PULLBACK_ISA avx512_bf16
#define PULLBACK_BF16_DOT
#elif defined(EIGEN_VECTORIZE_AVX512)
#define PULLBACK_ISA avx512
#elif defined(EIGEN_VECTORIZE_AVX2)
#define PULLBACK_ISA avx2
#elif defined(EIGEN_VECTORIZE_AVX)
#define PULLBACK_ISA avx
#elif defined(EIGEN_VECTORIZE)
#define PULLBACK_ISA baseline
#else
#define PULLBACK_ISA scalar
#endif

PULLBACK_BEGIN_VECTOR_CODE
namespace pullback::cpu::inline PULLBACK_ISA {

namespace packets = Eigen::internal;

template <class W>
using Packet = typename packets::packet_traits<W>::type;

/// The elements of W in one register.
template <class W>
inline constexpr Index lanes = packets::packet_traits<W>::size;

#if defined(EIGEN_VECTORIZE_AVX512) || defined(__aarch64__)
inline constexpr int vector_registers = 32;
#else
inline constexpr int vector_registers = 16;
#endif

/// Whether `fma` rounds only once.
#if defined(EIGEN_VECTORIZE_FMA) || defined(__aarch64__)
inline constexpr bool has_fma = true;
#else
inline constexpr bool has_fma = false;
#endif

}  // namespace pullback::cpu::inline PULLBACK_ISA
PULLBACK_END_VECTOR_CODE
