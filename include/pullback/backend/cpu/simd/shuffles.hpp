// Moving elements between lanes.
#pragma once

#include <bit>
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

/// Every other lane of `a` and then of `b`, from lane First.
template <int First, Wide W>
PULLBACK_INLINE Pack<W> every_other_lane(Pack<W> a, Pack<W> b) {
  return [a, b]<int... Lane>(std::integer_sequence<int, Lane...>) {
    Pack<W> picked;
    pick_lanes<(2 * Lane + First)...>(picked.v, a.v, b.v);
    return picked;
  }(std::make_integer_sequence<int, lanes<W>>{});
}

/// A square of registers that can be transposed.
template <Wide W>
class Square {
 public:
  Pack<W> get(Index row) const { return Pack<W>::of(block_.packet[row]); }
  void set(Index row, Pack<W> x) { block_.packet[row] = x.v; }

#ifdef EIGEN_VECTORIZE_AVX512
  // Each of these shuffles is one instruction, and there are half as many as in Eigen's version.
  PULLBACK_INLINE void transpose() {
    constexpr Index half = lanes<W> / 2, rounds = std::countr_zero(std::size_t{lanes<W>});
    PULLBACK_UNROLL
    for (Index round = 0; round < rounds; ++round) {
      std::array<Pack<W>, half> odd;
      PULLBACK_UNROLL
      for (Index i = 0; i < half; ++i) {
        odd[to_size(i)] = every_other_lane<1>(get(2 * i), get(2 * i + 1));
        set(i, every_other_lane<0>(get(2 * i), get(2 * i + 1)));
      }
      PULLBACK_UNROLL
      for (Index i = 0; i < half; ++i) set(half + i, odd[to_size(i)]);
    }
  }
#else
  PULLBACK_FLATTEN void transpose() { packets::ptranspose(block_); }
#endif

 private:
  packets::PacketBlock<Packet<W>, static_cast<int>(lanes<W>)> block_;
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
