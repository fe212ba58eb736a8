// The register loops of depthwise convolution, on blocks [groups, positions] in which each group has its own weights.
#pragma once

#include <pullback/backend/cpu/matrix.hpp>
#include <span>

namespace pullback::cpu::inline PULLBACK_ISA::conv {

/// A block as lines of registers. A register holds neighbouring groups if `Across`, and then a line is a register's
/// worth of groups; else it holds neighbouring positions, and a line is one group. That axis of the block is dense.
template <Wide W, bool Across>
struct Lines {
  Index groups, positions, stride;

  explicit Lines(const Matrix& m) : groups(m.rows), positions(m.cols), stride(Across ? m.col_stride : m.row_stride) {}

  Index count() const { return Across ? ceil_div(groups, lanes<W>) : groups; }
  Index length() const { return Across ? positions : ceil_div(positions, lanes<W>); }
  Index offset(Index line, Index i) const {
    return Across ? line * lanes<W> + i * stride : line * stride + i * lanes<W>;
  }
  /// The lanes from register i of a line to the block's edge.
  Index left(Index line, Index i) const { return Across ? groups - line * lanes<W> : positions - i * lanes<W>; }

  /// A line's share of an array with a value for each group.
  static Pack<W> of_groups(const W* values, Index line) {
    if constexpr (Across) return load(values + line * lanes<W>);
    else return values[line];
  }
};

/// Offsets, in elements: where a tap reads the window, and where its weights and the sums for their gradient start.
struct FilterTap {
  Index window, weights, sums;
};

/// out = bias + the sum over the taps of weight times shifted window, which is readable in whole registers.
template <Wide W, bool Across, Real S>
PULLBACK_NOINLINE void filter(const Matrix& window, std::span<const FilterTap> taps, const W* weights, const W* bias,
                              const Matrix& out) {
  const Lines<W, Across> from(window), to(out);
  const W* const source = window.row<W>(0);
  S* const target = out.row<S>(0);
  const auto tile = [&]<Index Registers>(Index line, Index first) __attribute__((always_inline)) {
    std::array<Pack<W>, Registers> sums;
    const Pack<W> start = from.of_groups(bias, line);
    PULLBACK_UNROLL
    for (Pack<W>& sum : sums) sum = start;
    for (const FilterTap& tap : taps) {
      const Pack<W> weight = from.of_groups(weights + tap.weights, line);
      const W* shifted = source + from.offset(line, first) + tap.window;
      PULLBACK_UNROLL
      for (Index i = 0; i < Registers; ++i)
        sums[to_size(i)] = fma(weight, load(shifted + from.offset(0, i)), sums[to_size(i)]);
    }
    PULLBACK_UNROLL
    for (Index i = 0; i < Registers; ++i)
      store(target + to.offset(line, first + i), sums[to_size(i)], to.left(line, first + i));
  };
  Index first = 0;
  const auto sweep = [&]<Index Registers>() {
    for (; first + Registers <= to.length(); first += Registers)
      for (Index line = 0; line < to.count(); ++line) tile.template operator()<Registers>(line, first);
  };
  sweep.template operator()<8>();
  sweep.template operator()<2>();
  sweep.template operator()<1>();
}

/// For each of a few taps and each line, adds `other` times the shifted window to a register of `sums`.
template <Wide W, bool Across, std::size_t Taps>
PULLBACK_NOINLINE void correlate_few(const Matrix& window, const FilterTap* taps, const Matrix& other, W* sums) {
  const Lines<W, Across> from(window), with(other);
  constexpr Index chains = Taps <= 2 ? 4 : 2;  // of sums for each tap, to cover the latency of an addition
  for (Index line = 0; line < with.count(); ++line) {
    const W* factors = other.row<W>(0) + with.offset(line, 0);
    std::array<const W*, Taps> shifted;
    std::array<std::array<Pack<W>, chains>, Taps> totals;
    PULLBACK_UNROLL
    for (std::size_t t = 0; t < Taps; ++t) {
      shifted[t] = window.row<W>(0) + from.offset(line, 0) + taps[t].window;
      PULLBACK_UNROLL
      for (Pack<W>& total : totals[t]) total = 0;
    }
    const auto add = [&](Index i, Index chain, Index left) __attribute__((always_inline)) {
      const Pack<W> factor = load(factors + with.offset(0, i), left);
      PULLBACK_UNROLL
      for (std::size_t t = 0; t < Taps; ++t) {
        Pack<W>& total = totals[t][to_size(chain)];
        total = fma(factor, load(shifted[t] + from.offset(0, i), left), total);
      }
    };
    Index i = 0;
    for (; i + chains <= with.length() && with.left(line, i + chains - 1) >= lanes<W>; i += chains) {
      PULLBACK_UNROLL
      for (Index chain = 0; chain < chains; ++chain) add(i + chain, chain, lanes<W>);
    }
    for (; i < with.length(); ++i) add(i, 0, with.left(line, i));
    PULLBACK_UNROLL
    for (std::size_t t = 0; t < Taps; ++t) {
      W* sum = sums + taps[t].sums + line * lanes<W>;
      Pack<W> all = load(sum);
      PULLBACK_UNROLL
      for (const Pack<W>& total : totals[t]) all += total;
      store(sum, all);
    }
  }
}

template <Wide W, bool Across>
void correlate(const Matrix& window, std::span<const FilterTap> taps, const Matrix& other, W* sums) {
  static constexpr std::array kernels{&correlate_few<W, Across, 1>, &correlate_few<W, Across, 2>,
                                      &correlate_few<W, Across, 3>, &correlate_few<W, Across, 4>};
  for (std::size_t t = 0; t < taps.size(); t += kernels.size())
    kernels[std::min(kernels.size(), taps.size() - t) - 1](window, &taps[t], other, sums);
}

/// Adds up each line of `block` into a register of `sums`.
template <Wide W, bool Across>
PULLBACK_NOINLINE void add_lines(const Matrix& block, W* sums) {
  const Lines<W, Across> lines(block);
  const W* const values = block.row<W>(0);
  for (Index line = 0; line < lines.count(); ++line, sums += lanes<W>) {
    const auto at = [&](Index i) { return load(values + lines.offset(line, i), lines.left(line, i)); };
    Pack<W> sum = 0;
    Index i = 0;
    for (; i + 4 <= lines.length(); i += 4) sum += (at(i) + at(i + 1)) + (at(i + 2) + at(i + 3));
    for (; i < lines.length(); ++i) sum += at(i);
    store(sums, load(sums) + sum);
  }
}

}  // namespace pullback::cpu::inline PULLBACK_ISA::conv
