// The instruction that multiplies pairs of bfloat16.
#pragma once

#include <pullback/backend/cpu/simd/pack.hpp>

PULLBACK_BEGIN_VECTOR_CODE
namespace pullback::cpu::inline PULLBACK_ISA {

/// Two bfloat16 values that are neighbours along the depth of a product: the unit of the dot instruction.
struct Bf16Pair {
  bfloat16 first, second;
};

#ifdef PULLBACK_BF16_DOT
inline constexpr bool has_bf16_dot = true;

/// Lane i of the result holds lane i of `first` and of `second`, rounded, as a Bf16Pair.
inline Pack<float> pair_up(Pack<float> first, Pack<float> second) {
  const __m512i interleave = _mm512_set_epi16(31, 15, 30, 14, 29, 13, 28, 12, 27, 11, 26, 10, 25, 9, 24, 8, 23, 7, 22,
                                              6, 21, 5, 20, 4, 19, 3, 18, 2, 17, 1, 16, 0);
  const auto halves = __builtin_bit_cast(__m512i, _mm512_cvtne2ps_pbh(second.v, first.v));
  return Pack<float>::of(_mm512_castsi512_ps(_mm512_permutexvar_epi16(interleave, halves)));
}

/// As `store`, but cheaper, as subnormals become zero. The dot instruction takes them for zero anyway.
PULLBACK_INLINE void store_for_dot(bfloat16* to, Pack<float> x) {
  _mm256_storeu_si256(reinterpret_cast<__m256i*>(to), __builtin_bit_cast(__m256i, _mm512_cvtneps_pbh(x.v)));
}

/// sum + a.first b.first + a.second b.second, for lanes that hold Bf16Pairs.
PULLBACK_INLINE Pack<float> dot_pairs(Pack<float> a, Pack<float> b, Pack<float> sum) {
  return Pack<float>::of(_mm512_dpbf16_ps(sum.v, __builtin_bit_cast(__m512bh, a.v), __builtin_bit_cast(__m512bh, b.v)));
}
#else
inline constexpr bool has_bf16_dot = false;
Pack<float> pair_up(Pack<float> first, Pack<float> second);            // never called
void store_for_dot(bfloat16* to, Pack<float> x);                       // never called
Pack<float> dot_pairs(Pack<float> a, Pack<float> b, Pack<float> sum);  // never called
#endif

}  // namespace pullback::cpu::inline PULLBACK_ISA
PULLBACK_END_VECTOR_CODE
