// Moving elements between lanes.
#pragma once

#include <pullback/backend/cpu/simd/pack.hpp>
#include <utility>

PULLBACK_BEGIN_VECTOR_CODE
namespace pullback::cpu::inline PULLBACK_ISA {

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

/// One of the rounds that turn lanes into registers: the even (Odd = 0) or odd parts of `a`, then those of `b`. Sorted
/// is 1, 2, 4 and so on. The first rounds move lanes within each 16 bytes and the later ones move those whole, as
/// either takes one quick instruction.
template <int Odd, int Sorted, Wide W>
PULLBACK_INLINE Pack<W> unzip(Pack<W> a, Pack<W> b) {
  constexpr int all = lanes<W>, quad = 16 / sizeof(W);
  constexpr int part = Sorted < quad ? 1 : quad, span = Sorted < quad ? quad : all, half = span / 2;
  return [a, b]<int... Lane>(std::integer_sequence<int, Lane...>) {
    Pack<W> picked;
    pick_lanes<(Lane % span / half * all + Lane / span * span + (Lane % half / part * 2 + Odd) * part +
                Lane % part)...>(picked.v, a.v, b.v);
    return picked;
  }(std::make_integer_sequence<int, all>{});
}

/// A square of registers that can be transposed.
template <Wide W>
class Square {
 public:
  Pack<W> get(Index row) const { return rows_[to_size(row)]; }
  void set(Index row, Pack<W> x) { rows_[to_size(row)] = x; }

  template <int Sorted = 1>
  PULLBACK_INLINE void transpose() {
    if constexpr (Sorted < lanes<W>) {
      constexpr Index half = lanes<W> / 2;
      std::array<Pack<W>, half> odd;
      PULLBACK_UNROLL
      for (Index i = 0; i < half; ++i) {
        odd[to_size(i)] = unzip<1, Sorted>(get(2 * i), get(2 * i + 1));
        set(i, unzip<0, Sorted>(get(2 * i), get(2 * i + 1)));
      }
      PULLBACK_UNROLL
      for (Index i = 0; i < half; ++i) set(half + i, odd[to_size(i)]);
      transpose<2 * Sorted>();
    }
  }

 private:
  std::array<Pack<W>, lanes<W>> rows_;
};

/// Exchanges lanes 0 and 1, 2 and 3, and so on.
template <Wide W>
Pack<W> swap_neighbours(Pack<W> x) {
  return [x]<int... Lane>(std::integer_sequence<int, Lane...>) {
    Pack<W> swapped;
    pick_lanes<(Lane ^ 1)...>(swapped.v, x.v, x.v);
    return swapped;
  }(std::make_integer_sequence<int, lanes<W>>{});
}

/// The lanes of the lower or the upper halves of `a` and `b`, by turns.
template <int Half, Wide W>
PULLBACK_INLINE Pack<W> interleave(Pack<W> a, Pack<W> b) {
  return [=]<int... Lane>(std::integer_sequence<int, Lane...>) {
    constexpr int count = sizeof...(Lane);
    Pack<W> both;
    pick_lanes<((Half * count + Lane) / 2 + Lane % 2 * count)...>(both.v, a.v, b.v);
    return both;
  }(std::make_integer_sequence<int, lanes<W>>{});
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

}  // namespace pullback::cpu::inline PULLBACK_ISA
PULLBACK_END_VECTOR_CODE
