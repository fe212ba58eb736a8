// Loading and storing packs, whole or in part.
#pragma once

#include <algorithm>
#include <pullback/backend/cpu/simd/pack.hpp>

PULLBACK_BEGIN_VECTOR_CODE
namespace pullback::cpu::inline PULLBACK_ISA {

namespace simd_detail {

/// Whether Eigen converts a whole register of S to and from float.
template <class S>
inline constexpr bool converts_in_registers = lanes<float> >= 8 && lanes<S> == lanes<float>;

#if defined(EIGEN_VECTORIZE_AVX) && !defined(EIGEN_VECTORIZE_AVX512)
/// A mask over the first `words` 32-bit words.
inline __m256i first_words(Index words) {
  return _mm256_castps_si256((Pack<float>::ramp(0) < Pack<float>(words)).bits);
}
#endif

}  // namespace simd_detail

/// A register of elements, widened if they are 16-bit. No alignment is needed.
template <class S>
PULLBACK_INLINE Pack<Work<S>> load(const S* from) {
  using Result = Pack<Work<S>>;
  if constexpr (!Narrow<S>) {
    return Result::of(packets::ploadu<Packet<S>>(from));
  } else if constexpr (simd_detail::converts_in_registers<S>) {
    return Result::of(packets::pcast<Packet<S>, Packet<float>>(packets::ploadu<Packet<S>>(from)));
  } else {
    std::array<float, lanes<float>> wide;
    for (std::size_t i = 0; i < wide.size(); ++i) wide[i] = static_cast<float>(from[i]);
    return load(wide.data());
  }
}

template <class S>
PULLBACK_INLINE void store(S* to, Pack<Work<S>> x) {
  if constexpr (!Narrow<S>) {
    packets::pstoreu(to, x.v);
#ifdef PULLBACK_BF16_DOT
  } else if constexpr (std::same_as<S, bfloat16>) {
    // The conversion instruction, which Eigen uses, flushes subnormals to zero; round those as integers.
    constexpr int subnormal = 0x20;
    auto rounded = __builtin_bit_cast(__m256i, _mm512_cvtneps_pbh(x.v));
    if (const __mmask16 tiny = _mm512_fpclass_ps_mask(x.v, subnormal); tiny != 0) [[unlikely]] {
      const __m512i bits = _mm512_castps_si512(x.v);
      const __m512i odd = _mm512_and_si512(_mm512_srli_epi32(bits, 16), _mm512_set1_epi32(1));
      const __m512i biased = _mm512_add_epi32(bits, _mm512_add_epi32(odd, _mm512_set1_epi32(0x7fff)));
      rounded = _mm512_mask_cvtepi32_epi16(rounded, tiny, _mm512_srli_epi32(biased, 16));
    }
    _mm256_storeu_si256(reinterpret_cast<__m256i*>(to), rounded);
#endif
  } else if constexpr (simd_detail::converts_in_registers<S>) {
    packets::pstoreu(to, packets::pcast<Packet<float>, Packet<S>>(x.v));
  } else {
    std::array<float, lanes<float>> wide;
    store(wide.data(), x);
    for (std::size_t i = 0; i < wide.size(); ++i) to[i] = static_cast<S>(wide[i]);
  }
}

namespace simd_detail {

/// Copies fewer elements than fill a register, touching no memory beyond them.
template <class S>
PULLBACK_INLINE void copy_few(const S* from, S* to, Index count) {
#ifdef PULLBACK_AVX512_16_BIT
  if constexpr (Narrow<S>) {
    const auto mask = static_cast<__mmask16>((1U << count) - 1);
    _mm256_mask_storeu_epi16(to, mask, _mm256_maskz_loadu_epi16(mask, from));
    return;
  }
#endif
  std::copy_n(from, count, to);
}

template <class S>
PULLBACK_INLINE Pack<Work<S>> load_few(const S* from, Index count) {
#if defined(EIGEN_VECTORIZE_AVX512)
  const auto mask = static_cast<__mmask16>((1U << count) - 1);
  if constexpr (std::same_as<S, float>) return Pack<S>::of(_mm512_maskz_loadu_ps(mask, from));
  if constexpr (std::same_as<S, double>) return Pack<S>::of(_mm512_maskz_loadu_pd(static_cast<__mmask8>(mask), from));
#ifdef PULLBACK_AVX512_16_BIT
  if constexpr (Narrow<S>)
    return Pack<float>::of(packets::pcast<Packet<S>, Packet<float>>(_mm256_maskz_loadu_epi16(mask, from)));
#endif
#elif defined(EIGEN_VECTORIZE_AVX)
  if constexpr (std::same_as<S, float>) return Pack<S>::of(_mm256_maskload_ps(from, first_words(count)));
  if constexpr (std::same_as<S, double>) return Pack<S>::of(_mm256_maskload_pd(from, first_words(2 * count)));
#endif
  std::array<S, lanes<Work<S>>> padded;
  padded.fill(static_cast<S>(0.0F));
  std::copy_n(from, count, padded.data());
  return load(padded.data());
}

template <class S>
PULLBACK_INLINE void store_few(S* to, Pack<Work<S>> x, Index count) {
#if defined(EIGEN_VECTORIZE_AVX512)
  const auto mask = static_cast<__mmask16>((1U << count) - 1);
  if constexpr (std::same_as<S, float>) return _mm512_mask_storeu_ps(to, mask, x.v);
  if constexpr (std::same_as<S, double>) return _mm512_mask_storeu_pd(to, static_cast<__mmask8>(mask), x.v);
#elif defined(EIGEN_VECTORIZE_AVX)
  if constexpr (std::same_as<S, float>) return _mm256_maskstore_ps(to, first_words(count), x.v);
  if constexpr (std::same_as<S, double>) return _mm256_maskstore_pd(to, first_words(2 * count), x.v);
#endif
  std::array<S, lanes<Work<S>>> all;
  store(all.data(), x);
  copy_few(all.data(), to, count);
}

}  // namespace simd_detail

/// Reads at most `left` elements, which is not negative. Lanes past them are zero.
template <class S>
PULLBACK_INLINE Pack<Work<S>> load(const S* from, Index left) {
  if (left >= lanes<Work<S>>) [[likely]]
    return load(from);
  return simd_detail::load_few(from, left);
}

/// Writes at most `left` elements, which is not negative.
template <class S>
PULLBACK_INLINE void store(S* to, Pack<Work<S>> x, Index left) {
  if (left >= lanes<Work<S>>) [[likely]]
    return store(to, x);
  simd_detail::store_few(to, x, left);
}

/// As `load`, with `padding` in the lanes past the end.
template <class S>
PULLBACK_INLINE Pack<Work<S>> load(const S* from, Index left, Pack<Work<S>> padding) {
  using P = Pack<Work<S>>;
  if (left >= lanes<Work<S>>) [[likely]]
    return load(from);
  return select(P::ramp(0) < P(left), simd_detail::load_few(from, left), padding);
}

}  // namespace pullback::cpu::inline PULLBACK_ISA
PULLBACK_END_VECTOR_CODE
