// A register that computes like a number, and the outcome of comparing two.
#pragma once

#include <pullback/backend/cpu/simd/instruction_set.hpp>

PULLBACK_BEGIN_VECTOR_CODE
namespace pullback::cpu::inline PULLBACK_ISA {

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

/// Keeps the compiler from loading `x` again for each use, which is slow if it straddles cache lines.
template <Wide W>
PULLBACK_INLINE Pack<W> in_register(Pack<W> x) {
#ifdef EIGEN_VECTORIZE_AVX
  asm("" : "+v"(x.v));
#endif
  return x;
}

/// Keeps later loads from moving above this point. On ARM, GCC hoists them all, and then has too few registers.
PULLBACK_INLINE void hold_back_loads() {
#if defined(__aarch64__) && !defined(__clang__)
  asm volatile("");
#endif
}

}  // namespace pullback::cpu::inline PULLBACK_ISA
PULLBACK_END_VECTOR_CODE
