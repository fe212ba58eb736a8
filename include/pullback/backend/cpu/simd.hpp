// Vector registers. This is the only file that names Eigen's packet layer, which is internal API, or a vector
// intrinsic.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstring>
#include <limits>
#include <pullback/backend/cpu/float_mode.hpp>
#include <pullback/core/scalar.hpp>
#include <utility>

// Kernels live in an inline namespace named for the instruction set, so that files built with different flags can be
// linked together.
#if defined(EIGEN_VECTORIZE_AVX512) && defined(__AVX512BF16__) && defined(__AVX512BW__) && defined(__AVX512VL__)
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

template <class W>
struct Pack;

/// The outcome of comparing packs.
template <class W>
struct Mask;

#if defined(EIGEN_VECTORIZE_AVX512)
// A bit for each lane. Eigen would widen it to a register and narrow it again, which triples the cost of a choice.
template <class W>
struct Mask {
  static constexpr bool is_float = std::same_as<W, float>;
  using Bits = std::conditional_t<is_float, __mmask16, __mmask8>;
  Bits bits;

  template <int Predicate>
  static Mask compare(Packet<W> a, Packet<W> b) {
    if constexpr (is_float) return {_mm512_cmp_ps_mask(a, b, Predicate)};
    else return {_mm512_cmp_pd_mask(a, b, Predicate)};
  }
  static Mask less(Packet<W> a, Packet<W> b) { return compare<_CMP_LT_OQ>(a, b); }
  static Mask at_most(Packet<W> a, Packet<W> b) { return compare<_CMP_LE_OQ>(a, b); }
  static Mask equal(Packet<W> a, Packet<W> b) { return compare<_CMP_EQ_OQ>(a, b); }

  friend Mask operator&&(Mask a, Mask b) { return {static_cast<Bits>(a.bits & b.bits)}; }
  friend Mask operator||(Mask a, Mask b) { return {static_cast<Bits>(a.bits | b.bits)}; }
  friend Mask operator!(Mask a) { return {static_cast<Bits>(~a.bits)}; }
  friend bool any_lane(Mask mask) { return mask.bits != 0; }

  /// Each lane from `a` where the mask holds, else from `b`.
  friend Pack<W> select(Mask mask, Pack<W> a, Pack<W> b) {
    if constexpr (is_float) return Pack<W>::of(_mm512_mask_blend_ps(mask.bits, b.v, a.v));
    else return Pack<W>::of(_mm512_mask_blend_pd(mask.bits, b.v, a.v));
  }
};
#else
// Each lane is all ones or all zeros.
template <class W>
struct Mask {
  Packet<W> bits;

  static Mask less(Packet<W> a, Packet<W> b) { return {packets::pcmp_lt(a, b)}; }
  static Mask at_most(Packet<W> a, Packet<W> b) { return {packets::pcmp_le(a, b)}; }
  static Mask equal(Packet<W> a, Packet<W> b) { return {packets::pcmp_eq(a, b)}; }

  friend Mask operator&&(Mask a, Mask b) { return {packets::pand(a.bits, b.bits)}; }
  friend Mask operator||(Mask a, Mask b) { return {packets::por(a.bits, b.bits)}; }
  friend Mask operator!(Mask a) { return {packets::pxor(a.bits, packets::ptrue(a.bits))}; }
  friend bool any_lane(Mask mask) { return packets::predux_any(__builtin_bit_cast(Packet<float>, mask.bits)); }

  friend Pack<W> select(Mask mask, Pack<W> a, Pack<W> b) { return Pack<W>::of(packets::pselect(mask.bits, a.v, b.v)); }
};
#endif

/// A register of W that computes like a number.
template <class W>
struct Pack {
  Packet<W> v;

  Pack() = default;
  template <Number N>
  Pack(N value) : v(packets::pset1<Packet<W>>(static_cast<W>(value))) {}

  static Pack of(Packet<W> packet) {
    Pack pack;
    pack.v = packet;
    return pack;
  }
  /// `first`, `first` + 1, and so on.
  static Pack ramp(W first) { return of(packets::plset<Packet<W>>(first)); }

  friend Pack operator+(Pack a, Pack b) { return of(packets::padd(a.v, b.v)); }
  friend Pack operator-(Pack a, Pack b) { return of(packets::psub(a.v, b.v)); }
  friend Pack operator*(Pack a, Pack b) { return of(packets::pmul(a.v, b.v)); }
  friend Pack operator/(Pack a, Pack b) { return of(packets::pdiv(a.v, b.v)); }
  friend Pack operator-(Pack a) { return of(packets::pxor(a.v, Pack(-0.0).v)); }  // pnegate loses the sign of zero
  Pack& operator+=(Pack b) { return *this = *this + b; }
  Pack& operator-=(Pack b) { return *this = *this - b; }
  Pack& operator*=(Pack b) { return *this = *this * b; }
  Pack& operator/=(Pack b) { return *this = *this / b; }

  friend Mask<W> operator<(Pack a, Pack b) { return Mask<W>::less(a.v, b.v); }
  friend Mask<W> operator<=(Pack a, Pack b) { return Mask<W>::at_most(a.v, b.v); }
  friend Mask<W> operator>(Pack a, Pack b) { return b < a; }
  friend Mask<W> operator>=(Pack a, Pack b) { return b <= a; }
  friend Mask<W> operator==(Pack a, Pack b) { return Mask<W>::equal(a.v, b.v); }
  friend Mask<W> operator!=(Pack a, Pack b) { return !(a == b); }

  /// a b + c
  friend Pack fma(Pack a, Pack b, Pack c) { return of(packets::pmadd(a.v, b.v, c.v)); }
  /// A NaN in `a` is passed on; one in `b` may not be.
  friend Pack max(Pack a, Pack b) { return of(packets::pmax(a.v, b.v)); }
  friend Pack min(Pack a, Pack b) { return of(packets::pmin(a.v, b.v)); }
  friend Pack abs(Pack a) { return of(packets::pabs(a.v)); }
  friend Pack copysign(Pack size, Pack sign) {
    return of(packets::por(abs(size).v, packets::pand(sign.v, Pack(-0.0).v)));
  }
  // Without a rounding instruction, Eigen loses the sign of a zero.
  friend Pack floor(Pack a) { return copysign(of(packets::pfloor(a.v)), a); }
  friend Pack nearbyint(Pack a) { return copysign(of(packets::print(a.v)), a); }

  friend W sum_of_lanes(Pack a) { return packets::predux(a.v); }
  /// Meaningless if a lane is NaN.
  friend W max_of_lanes(Pack a) { return packets::predux_max(a.v); }
  friend W min_of_lanes(Pack a) { return packets::predux_min(a.v); }
};

// nvcc spells a type for its host compiler as it first met it, which would be through a member of some array.
static_assert(sizeof(Pack<float>) == sizeof(Pack<double>));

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
#if defined(EIGEN_VECTORIZE_AVX512) && defined(__AVX512BW__) && defined(__AVX512VL__)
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
#if defined(__AVX512BW__) && defined(__AVX512VL__)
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

#if defined(EIGEN_VECTORIZE_AVX512) && defined(__AVX512BW__) && defined(__AVX512VL__)
#define PULLBACK_HAS_COMB

/// Moves a register of floats from or to every `step`-th element of memory, with one shuffle for each part of the
/// memory that they span. It touches no element between them.
class Comb {
 public:
  static constexpr Index widest_step = 16;

  constexpr explicit Comb(Index step) : parts_(to_size(ceil_div(15 * step + 1, 32))) {
    for (Index lane = 0; lane < 16; ++lane) {
      const auto part = to_size(lane * step / 32), place = to_size(lane * step % 32);
      places_[to_size(lane)] = static_cast<std::uint16_t>(place);
      owners_[part][place] = static_cast<std::uint16_t>(lane);
      in_register_[part] |= static_cast<__mmask16>(1U << lane);
      in_memory_[part] |= 1U << place;
    }
  }

  template <class S>
  PULLBACK_INLINE Pack<float> load(const S* from) const {
    const __m256i places = _mm256_loadu_epi16(places_.data());
    if constexpr (Narrow<S>) {
      __m512i all = _mm512_setzero_si512();
      for (std::size_t i = 0; i < parts_; ++i, from += 32)
        all = _mm512_mask_permutexvar_epi16(all, in_register_[i], _mm512_castsi256_si512(places),
                                            _mm512_maskz_loadu_epi16(in_memory_[i], from));
      return Pack<float>::of(packets::pcast<Packet<S>, Packet<float>>(_mm512_castsi512_si256(all)));
    } else {
      __m512 all = _mm512_setzero_ps();
      for (std::size_t i = 0; i < parts_; ++i, from += 32) {
        const __m512 low = _mm512_maskz_loadu_ps(half_of(i, 0), from),
                     high = _mm512_maskz_loadu_ps(half_of(i, 1), from + 16);
        all =
            _mm512_mask_mov_ps(all, in_register_[i], _mm512_permutex2var_ps(low, _mm512_cvtepu16_epi32(places), high));
      }
      return Pack<float>::of(all);
    }
  }

  template <class S>
  PULLBACK_INLINE void store(S* to, Pack<float> x) const {
    if constexpr (Narrow<S>) {
      std::array<S, 16> rounded;
      cpu::store(rounded.data(), x);
      const __m512i values = _mm512_castsi256_si512(_mm256_loadu_epi16(rounded.data()));
      for (std::size_t i = 0; i < parts_; ++i, to += 32)
        _mm512_mask_storeu_epi16(to, in_memory_[i],
                                 _mm512_permutexvar_epi16(_mm512_loadu_epi16(owners_[i].data()), values));
    } else {
      for (std::size_t i = 0; i < 2 * parts_; ++i, to += 16) {
        const __m512i owners = _mm512_cvtepu16_epi32(_mm256_loadu_epi16(&owners_[i / 2][i % 2 * 16]));
        _mm512_mask_storeu_ps(to, half_of(i / 2, i % 2), _mm512_permutexvar_ps(owners, x.v));
      }
    }
  }

 private:
  __mmask16 half_of(std::size_t part, std::size_t half) const {
    return static_cast<__mmask16>(in_memory_[part] >> 16 * half);
  }

  std::size_t parts_;                                      // of 32 elements each
  std::array<std::uint16_t, 16> places_{};                 // of each lane, within its part
  std::array<std::array<std::uint16_t, 32>, 8> owners_{};  // the lane at each place of each part
  std::array<__mmask16, 8> in_register_{};                 // the lanes of each part
  std::array<__mmask32, 8> in_memory_{};                   // and their places
};
#endif

/// Keeps the compiler from loading `x` again for each use, which is slow if it straddles cache lines.
template <Wide W>
PULLBACK_INLINE Pack<W> in_register(Pack<W> x) {
#ifdef EIGEN_VECTORIZE_AVX
  asm("" : "+v"(x.v));
#endif
  return x;
}

/// A square of registers that can be transposed.
template <Wide W>
class Square {
 public:
  Pack<W> get(Index row) const { return Pack<W>::of(block_.packet[row]); }
  void set(Index row, Pack<W> x) { block_.packet[row] = x.v; }
  PULLBACK_FLATTEN void transpose() { packets::ptranspose(block_); }

 private:
  packets::PacketBlock<Packet<W>, static_cast<int>(lanes<W>)> block_;
};

/// Sets `to` to the given lanes of `a` and `b`, which are numbered as one.
template <int... Lane, class To, class From>
PULLBACK_INLINE void pick_lanes(To& to, const From& a, const From& b) {
#ifdef __CUDACC__  // nvcc does not expand a pack among the builtin's arguments
  constexpr int count = sizeof(a) / sizeof(a[0]);
  to = To{(Lane < count ? a : b)[Lane % count]...};
#else
  to = __builtin_shufflevector(a, b, Lane...);
#endif
}

/// Exchanges lanes 0 and 1, 2 and 3, and so on.
template <Wide W>
Pack<W> swap_neighbours(Pack<W> x) {
  return [x]<int... Lane>(std::integer_sequence<int, Lane...>) {
    Pack<W> swapped;
    pick_lanes<(Lane ^ 1)...>(swapped.v, x.v, x.v);
    return swapped;
  }(std::make_integer_sequence<int, lanes<W>>{});
}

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

/// The lower or the upper half of the lanes, as doubles.
template <int Half>
Pack<double> widen_half(Pack<float> x) {
  typedef double Both __attribute__((vector_size(2 * sizeof(x))));  // NOLINT(modernize-use-using)
  const Both both = __builtin_convertvector(x.v, Both);
  return [&both]<int... Lane>(std::integer_sequence<int, Lane...>) {
    Pack<double> wide;
    pick_lanes<(Lane + Half * lanes<double>)...>(wide.v, both, both);
    return wide;
  }(std::make_integer_sequence<int, lanes<double>>{});
}

inline Pack<float> narrow_halves(Pack<double> lower, Pack<double> upper) {
  return [&]<int... Lane>(std::integer_sequence<int, Lane...>) {
    typedef double Both __attribute__((vector_size(2 * sizeof(lower))));  // NOLINT(modernize-use-using)
    Both both;
    pick_lanes<Lane...>(both, lower.v, upper.v);
    return Pack<float>::of(__builtin_convertvector(both, Packet<float>));
  }(std::make_integer_sequence<int, lanes<float>>{});
}

/// Whether `fma` rounds only once.
#if defined(EIGEN_VECTORIZE_FMA) || defined(__aarch64__)
inline constexpr bool has_fma = true;
#else
inline constexpr bool has_fma = false;
#endif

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

// Eigen's own functions, for simd_maths.hpp to build on.
namespace eigen {
inline Pack<double> exp(Pack<double> x) { return Pack<double>::of(packets::pexp(x.v)); }
inline Pack<double> log(Pack<double> x) { return Pack<double>::of(packets::plog(x.v)); }
inline Pack<float> sin(Pack<float> x) { return Pack<float>::of(packets::psin(x.v)); }
inline Pack<float> cos(Pack<float> x) { return Pack<float>::of(packets::pcos(x.v)); }
}  // namespace eigen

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
