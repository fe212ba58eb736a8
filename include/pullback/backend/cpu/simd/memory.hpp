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

// Under GCC, Eigen 3.4 overlooks the instructions for half, and converts one lane at a time.
#if defined(EIGEN_VECTORIZE_AVX512)
template <Narrow S>
PULLBACK_INLINE Pack<float> widened(__m256i bits) {
  if constexpr (std::same_as<S, half>) return Pack<float>::of(_mm512_cvtph_ps(bits));
  else return Pack<float>::of(_mm512_castsi512_ps(_mm512_slli_epi32(_mm512_cvtepu16_epi32(bits), 16)));
}

template <Narrow S>
PULLBACK_INLINE __m256i rounded(Pack<float> x) {
  if constexpr (std::same_as<S, half>) return _mm512_cvtps_ph(x.v, _MM_FROUND_TO_NEAREST_INT | _MM_FROUND_NO_EXC);
#ifdef PULLBACK_BF16_DOT
  // The conversion instruction, which Eigen uses, flushes subnormals to zero; round those as integers.
  constexpr int subnormal = 0x20;
  const auto normal = __builtin_bit_cast(__m256i, _mm512_cvtneps_pbh(x.v));
  const __mmask16 tiny = _mm512_fpclass_ps_mask(x.v, subnormal);
  if (tiny == 0) [[likely]]
    return normal;
  const __m512i bits = _mm512_castps_si512(x.v);
  const __m512i odd = _mm512_srli_epi32(_mm512_slli_epi32(bits, 15), 31);
  const __m512i biased = _mm512_add_epi32(bits, _mm512_add_epi32(odd, _mm512_set1_epi32(0x7fff)));
  return _mm512_mask_cvtepi32_epi16(normal, tiny, _mm512_srli_epi32(biased, 16));
#else
  return packets::pcast<Packet<float>, Packet<bfloat16>>(x.v);
#endif
}

/// The first `count` lanes, of at most 16.
PULLBACK_INLINE __mmask16 first_lanes(Index count) { return static_cast<__mmask16>((1U << count) - 1); }
#elif defined(EIGEN_VECTORIZE_AVX)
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
#if defined(EIGEN_VECTORIZE_AVX512)
  } else if constexpr (Narrow<S>) {
    return simd_detail::widened<S>(_mm256_loadu_si256(reinterpret_cast<const __m256i*>(from)));
#elif defined(EIGEN_VECTORIZE_AVX) && defined(__F16C__)
  } else if constexpr (std::same_as<S, half>) {
    return Result::of(_mm256_cvtph_ps(_mm_loadu_si128(reinterpret_cast<const __m128i*>(from))));
#endif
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
#if defined(EIGEN_VECTORIZE_AVX512)
  } else if constexpr (Narrow<S>) {
    _mm256_storeu_si256(reinterpret_cast<__m256i*>(to), simd_detail::rounded<S>(x));
#elif defined(EIGEN_VECTORIZE_AVX) && defined(__F16C__)
  } else if constexpr (std::same_as<S, half>) {
    _mm_storeu_si128(reinterpret_cast<__m128i*>(to), _mm256_cvtps_ph(x.v, _MM_FROUND_TO_NEAREST_INT));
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

template <class S>
PULLBACK_INLINE Pack<Work<S>> load_few(const S* from, Index count) {
#if defined(EIGEN_VECTORIZE_AVX512)
  const __mmask16 mask = first_lanes(count);
  if constexpr (std::same_as<S, float>) return Pack<S>::of(_mm512_maskz_loadu_ps(mask, from));
  if constexpr (std::same_as<S, double>) return Pack<S>::of(_mm512_maskz_loadu_pd(static_cast<__mmask8>(mask), from));
#ifdef PULLBACK_AVX512_16_BIT
  if constexpr (Narrow<S>) return widened<S>(_mm256_maskz_loadu_epi16(mask, from));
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
  const __mmask16 mask = first_lanes(count);
  if constexpr (std::same_as<S, float>) return _mm512_mask_storeu_ps(to, mask, x.v);
  if constexpr (std::same_as<S, double>) return _mm512_mask_storeu_pd(to, static_cast<__mmask8>(mask), x.v);
#elif defined(EIGEN_VECTORIZE_AVX)
  if constexpr (std::same_as<S, float>) return _mm256_maskstore_ps(to, first_words(count), x.v);
  if constexpr (std::same_as<S, double>) return _mm256_maskstore_pd(to, first_words(2 * count), x.v);
#endif
  std::array<S, lanes<Work<S>>> all;
  store(all.data(), x);
  std::copy_n(all.data(), count, to);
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
#ifdef PULLBACK_AVX512_16_BIT
  if constexpr (Narrow<S>) {  // rounding is long, so both ways share it
    const __m256i bits = simd_detail::rounded<S>(x);
    if (left >= lanes<float>) [[likely]]
      return _mm256_storeu_si256(reinterpret_cast<__m256i*>(to), bits);
    return _mm256_mask_storeu_epi16(to, simd_detail::first_lanes(left), bits);
  }
#endif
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
