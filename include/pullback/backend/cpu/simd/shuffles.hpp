// Moving elements between lanes.
#pragma once

#include <pullback/backend/cpu/simd/pack.hpp>
#include <utility>

PULLBACK_BEGIN_VECTOR_CODE
namespace pullback::cpu::inline PULLBACK_ISA {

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
