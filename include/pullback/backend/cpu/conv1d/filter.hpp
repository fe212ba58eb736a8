// The register loops of depthwise convolution, on blocks [groups, positions] in which each group has its own weights.
#pragma once

#include <pullback/backend/cpu/prefetcher.hpp>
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

/// Taps that read the window one register apart form a chain, and share their loads.
struct FilterTap {
  static constexpr Index longest_chain = vector_registers / 8;

  Index window, weights, sums;  // offsets, in elements
  Index chain = 1;              // the length of the chain that starts here
};

// Sums for the output and registers of x take a quarter of the registers each.
inline constexpr Index filter_registers = vector_registers / 4;

/// out = bias + the sum over the taps of weight times shifted window. If there are `sums`, each tap also adds x times
/// its shifted window to them, a register for each line: that is the weight's gradient, when the window holds dy.
template <Wide W>
struct Filter {
  Matrix window;  // readable in whole registers
  std::span<const FilterTap> taps;
  const W *weights, *bias;
  Matrix out, x;  // of one type; beside `sums`, `out` may have no data
  W* sums;
  Prefetcher* ahead;
};

namespace filter_detail {

/// Calls `f` with a constant for `length`, which is from 1 to `Most`.
template <Index Most, class F>
PULLBACK_INLINE void with_length(Index length, const F& f) {
  if constexpr (Most > 1) {
    if (length < Most) return with_length<Most - 1>(length, f);
  }
  f(std::integral_constant<Index, Most>{});
}

/// The outputs from register `first` of each line on, in as many tiles of `Registers` as fit. Returns where it stopped.
template <Wide W, bool Across, Real S, bool HasSums, Index Registers>
PULLBACK_NOINLINE Index sweep(const Filter<W>& f, Index first) {
  // The tails are too short for chains to pay for their code.
  constexpr Index longest_chain = Registers == filter_registers ? FilterTap::longest_chain : 1;
  const Lines<W, Across> from(f.window), to(f.out), with(f.x);
  const W *const source = f.window.template row<W>(0), *const weights = f.weights;
  S* const target = reinterpret_cast<S*>(f.out.data);
  const FilterTap *const begin = f.taps.data(), *const end = begin + f.taps.size();
  // Only a tile of one register may end partway along the positions.
  constexpr bool is_whole = !Across && Registers > 1;
  const Index length = is_whole ? to.positions / lanes<W> : to.length();
  for (; first + Registers <= length; first += Registers) {
    for (Index line = 0; line < to.count(); ++line) {
      f.ahead->step();
      const Index left = is_whole ? lanes<W> : to.left(line, first);
      // NOLINTBEGIN(modernize-avoid-c-arrays): indexed with signed counters
      Pack<W> outputs[Registers], x[Registers];
      PULLBACK_UNROLL
      for (Index i = 0; i < Registers; ++i) {
        outputs[i] = from.of_groups(f.bias, line);
        if constexpr (HasSums) x[i] = load(reinterpret_cast<const S*>(f.x.data) + with.offset(line, first + i), left);
      }
      W* const sums = HasSums ? f.sums + line * lanes<W> : nullptr;
      for (const FilterTap* tap = begin; tap != end; tap += longest_chain > 1 ? tap->chain : 1) {
        with_length<longest_chain>(tap->chain, [&](auto chain) __attribute__((always_inline)) {
          constexpr Index taps = decltype(chain)::value;
          Pack<W> weight[taps], total[taps];
          PULLBACK_UNROLL
          for (Index t = 0; t < taps; ++t) weight[t] = from.of_groups(weights + tap[t].weights, line), total[t] = 0;
          const W* shifted = source + from.offset(line, first) + tap->window;
          PULLBACK_UNROLL
          for (Index j = 0; j < Registers + taps - 1; ++j, shifted += from.offset(0, 1)) {
            const Pack<W> value = in_register(load(shifted));
            PULLBACK_UNROLL
            for (Index t = 0; t < taps; ++t) {
              if (j < t || j - t >= Registers) continue;
              outputs[j - t] = fma(weight[t], value, outputs[j - t]);
              if constexpr (HasSums) total[t] = fma(x[j - t], value, total[t]);
            }
          }
          PULLBACK_UNROLL
          for (Index t = 0; t < taps; ++t)
            if constexpr (HasSums) store(sums + tap[t].sums, load(sums + tap[t].sums) + total[t]);
        });
      }
      // NOLINTEND(modernize-avoid-c-arrays)
      if (HasSums && target == nullptr) continue;
      PULLBACK_UNROLL
      for (Index i = 0; i < Registers; ++i) store(target + to.offset(line, first + i), outputs[i], left);
    }
  }
  return first;
}

template <Wide W, bool Across, Real S, bool HasSums>
void sweep_all(const Filter<W>& f) {
  sweep<W, Across, S, HasSums, 1>(f, sweep<W, Across, S, HasSums, filter_registers>(f, 0));
}

}  // namespace filter_detail

template <Wide W, bool Across>
void filter(const Filter<W>& f) {
  with_element(f.out.type, [&]<class S>(S) {
    using filter_detail::sweep_all;
    if constexpr (std::same_as<Work<S>, W>)
      f.sums != nullptr ? sweep_all<W, Across, S, true>(f) : sweep_all<W, Across, S, false>(f);
  });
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
