// The bits of packs, and the functions that the hardware or Eigen supplies, for simd_maths.hpp to build on.
#pragma once

#include <limits>
#include <pullback/backend/cpu/simd/pack.hpp>

PULLBACK_BEGIN_VECTOR_CODE
namespace pullback::cpu::inline PULLBACK_ISA {

/// A register of unsigned integers as wide as W, with the compiler's operators.
template <Wide W>
struct WordsType {
  using Word = std::conditional_t<std::same_as<W, float>, std::uint32_t, std::uint64_t>;
  // NOLINTNEXTLINE(modernize-use-using): GCC needs this form
  typedef Word Type __attribute__((vector_size(sizeof(Packet<W>))));
};
template <Wide W>
using Words = typename WordsType<W>::Type;

template <Wide W>
Words<W> bits_of(Pack<W> x) {
  return __builtin_bit_cast(Words<W>, x.v);
}
template <Wide W>
Pack<W> from_bits(Words<W> bits) {
  return Pack<W>::of(__builtin_bit_cast(Packet<W>, bits));
}

/// Adding this rounds a small number to an integer n, and leaves n plus the exponent's bias in the low bits.
template <Wide W>
inline constexpr W exponent_shift = static_cast<W>(std::same_as<W, float> ? 0x1.8p23 + 127 : 0x1.8p52 + 1023);

/// 2^n for `shifted` = n + exponent_shift, where that is a normal number; and 0 for the n just below those.
template <Wide W>
Pack<W> power_of_two(Pack<W> shifted) {
  return from_bits<W>(bits_of(shifted) << (std::numeric_limits<W>::digits - 1));
}

/// x 2^n, for an integer n from -252 to 254.
inline Pack<float> ldexp(Pack<float> x, Pack<float> n) {
#if defined(EIGEN_VECTORIZE_AVX512)
  return Pack<float>::of(_mm512_scalef_ps(x.v, n.v));
#else
  constexpr float shift = exponent_shift<float>;
  const Pack<float> first_half = fma(n, 0.5, shift);
  return x * power_of_two(first_half) * power_of_two(n - (first_half - shift) + shift);
#endif
}

/// The correctly rounded root. Eigen 3.4 approximates it, and gives NaN for infinity.
template <Wide W>
Pack<W> sqrt(Pack<W> x) {
#if defined(EIGEN_VECTORIZE_AVX512)
  if constexpr (std::same_as<W, float>) return Pack<W>::of(_mm512_sqrt_ps(x.v));
  if constexpr (std::same_as<W, double>) return Pack<W>::of(_mm512_sqrt_pd(x.v));
#elif defined(EIGEN_VECTORIZE_AVX)
  if constexpr (std::same_as<W, float>) return Pack<W>::of(_mm256_sqrt_ps(x.v));
#elif defined(EIGEN_VECTORIZE_SSE2)
  if constexpr (std::same_as<W, float>) return Pack<W>::of(_mm_sqrt_ps(x.v));
#endif
  return Pack<W>::of(packets::psqrt(x.v));
}

namespace eigen {
inline Pack<double> exp(Pack<double> x) { return Pack<double>::of(packets::pexp(x.v)); }
inline Pack<double> log(Pack<double> x) { return Pack<double>::of(packets::plog(x.v)); }
inline Pack<float> sin(Pack<float> x) { return Pack<float>::of(packets::psin(x.v)); }
inline Pack<float> cos(Pack<float> x) { return Pack<float>::of(packets::pcos(x.v)); }
}  // namespace eigen

}  // namespace pullback::cpu::inline PULLBACK_ISA
PULLBACK_END_VECTOR_CODE
