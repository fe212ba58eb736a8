// What the convolution kernels share. A convolution and its transpose both become sums of shifted rows of a small
// staged window, in which padding, stride and element type have been dealt with.
#pragma once

#include <numeric>
#include <pullback/backend/cpu/shares.hpp>
#include <pullback/backend/cpu/tiles.hpp>
#include <pullback/backend/plans/conv1d.hpp>

namespace pullback::cpu::inline PULLBACK_ISA::conv {

/// Gives each channel of `out` its bias, or zero.
inline void fill_with_bias(View bias, View out) {
  double zero_of_any_type = 0;
  const Layout column = bias ? Layout{{bias.size(), 1}, {bias.stride(0), 0}} : Layout{};
  if (bias) copy({bias.data, bias.type, &column}, out);
  else if (out) copy({reinterpret_cast<std::byte*>(&zero_of_any_type), out.type, &column}, out);
}

/// Those of `count` columns from `first` that exist.
inline Matrix clipped(const Matrix& signal, Index first, Index count) {
  const Index begin = std::clamp<Index>(first, 0, signal.cols);
  return signal.col_range(begin, std::clamp<Index>(first + count, begin, signal.cols) - begin);
}

/// Position j of phase p is output j out_step + origins[p]. Its taps are p, p + phases(), and so on, and each reads
/// column j + shift of its segment. Column j of segment s is input j in_step + segments[s].
///
/// A strided convolution has one phase and a segment for each remainder of the stride; its transpose has the reverse.
struct Stencil {
  struct Tap {
    Index segment, shift;
  };

  Index in_step, out_step, positions;
  PoolVector<Index> origins, segments;
  PoolVector<Tap> taps;
  Index reach = 0;  // the greatest shift

  PULLBACK_NOINLINE Stencil(const Conv1dPlan& plan, Index kernel, Index out_length)
      : in_step(plan.is_transposed ? 1 : plan.stride),
        out_step(plan.is_transposed ? plan.stride : 1),
        positions(ceil_div(out_length + plan.left % out_step, out_step)),
        origins(to_size(std::min(kernel, out_step / std::gcd(out_step, plan.dilation)))),
        taps(to_size(kernel)) {
    for (Index p = 0; p < phases(); ++p) origins[to_size(p)] = p * plan.dilation % out_step - plan.left % out_step;
    // Taps further apart than this get their own segments, so that a wide dilation does not stage its gaps.
    constexpr Index widest_gap = 64;
    PoolVector<Index> reaches;
    for (Index i = 0; i < kernel; ++i) {  // in order of offset
      const Index k = plan.is_transposed ? kernel - 1 - i : i;
      const Index offset =
          plan.is_transposed ? plan.left / out_step - k * plan.dilation / out_step : k * plan.dilation - plan.left;
      const auto shift_in = [&](Index s) { return (offset - segments[to_size(s)]) / in_step; };
      Index s = std::ssize(segments) - 1;
      while (s >= 0 && (offset - segments[to_size(s)]) % in_step != 0) --s;
      if (s < 0 || shift_in(s) > reaches[to_size(s)] + widest_gap) {
        s = std::ssize(segments);
        segments.push_back(offset);
        reaches.push_back(0);
      }
      taps[to_size(k)] = {s, reaches[to_size(s)] = shift_in(s)};
      reach = std::max(reach, shift_in(s));
    }
  }

  Index kernel() const { return std::ssize(taps); }
  Index phases() const { return std::ssize(origins); }
  Index segment_count() const { return std::ssize(segments); }
  Index taps_in(Index phase) const { return ceil_div(kernel() - phase, phases()); }
  const Tap& tap(Index k) const { return taps[to_size(k)]; }

  /// Where the block that starts at position `first` starts in the input, and in the output.
  Index input_at(Index segment, Index first) const { return first * in_step + segments[to_size(segment)]; }
  Index output_at(Index phase, Index first) const { return first * out_step + origins[to_size(phase)]; }

  /// The columns of the input that a block is the first to read, and those of the output that it writes.
  Matrix inputs_of(const Matrix& in, Index first, Index count) const {
    return clipped(in, input_at(segment_count() - 1, first), (count + reach) * in_step);
  }
  Matrix outputs_of(const Matrix& out, Index first, Index count) const {
    return clipped(out, output_at(0, first), count * out_step);
  }
};

/// Some evenly spaced columns of a signal: those that exist, and how many lay before its start.
struct Samples {
  Matrix matrix;
  Index skipped;

  Samples(const Matrix& signal, Index first, Index step, Index count)
      : skipped(std::min(ceil_div(std::max<Index>(-first, 0), step), count)) {
    const Index end = std::clamp(ceil_div(std::max<Index>(signal.cols - first, 0), step), skipped, count);
    matrix = signal.col_range(end > skipped ? first + skipped * step : 0, end - skipped);
    if (matrix.cols > 1) matrix.col_stride *= step;
  }

  /// The columns of a window or of a block of sums that stand for them.
  Matrix part_of(const Matrix& all) const { return all.col_range(skipped, matrix.cols); }

  /// Zeroes the other columns.
  void pad(const Matrix& all) const {
    const Index end = skipped + matrix.cols;
    if (skipped > 0) clear(all.col_range(0, skipped));
    if (end < all.cols) clear(all.col_range(end, all.cols - end));
  }

  /// `to` is dense along one axis.
  static void clear(const Matrix& to) {
    Matrix rows = to.col_stride == 1 ? to : to.transposed();
    if (rows.rows > 1 && rows.is_contiguous()) rows = rows.joining_rows(rows.rows);
    for (Index i = 0; i < rows.rows; ++i) std::memset(rows.at(i, 0), 0, to_size(rows.cols * size_of(rows.type)));
  }
};

/// Column j of `window` becomes column first + j step of `signal`, or zero outside it. The room between the window's
/// rows is its own.
PULLBACK_NOINLINE inline void stage(const Matrix& signal, Index first, Index step, const Matrix& window) {
  const Samples samples(signal, first, step, window.cols);
  // Zeroing a short row's ends takes longer than zeroing all of it along with the others.
  const bool clears_all = samples.matrix.cols < window.cols && window.col_stride == 1 && window.row_stride <= 128;
  if (clears_all) Samples::clear({window.data, window.type, 1, (window.rows - 1) * window.row_stride + window.cols});
  copy(samples.matrix, samples.part_of(window));
  if (!clears_all) samples.pad(window);
}

/// `count` channels of one item of a batch, `step` apart, as [count, L].
inline Matrix channels_of(View signal, Index item, Index first, Index count, Index step = 1) {
  return {signal.at(item * signal.stride(0) + first * signal.stride(1)),
          signal.type,
          count,
          signal.size(2),
          signal.stride(1) * step,
          signal.stride(2)};
}

/// The input of a plain convolution without the end that no tap reaches, which must not touch the weight's gradient
/// even if it holds NaN.
inline Matrix reached_part(const Matrix& input, const Conv1dPlan& plan, Index kernel, Index out_length) {
  const Index end = (out_length - 1) * plan.stride + (kernel - 1) * plan.dilation + 1 - plan.left;
  return clipped(input, 0, end);
}

/// out = bias + the convolution of `in`, or its transpose. Only `bias` may be absent, and nothing is empty.
struct Pass {
  Conv1dPlan plan;
  View in, weight, bias, out;

  Index batch() const { return in.size(0); }
  /// Whether the signals are too large to be waiting in L2.
  bool needs_prefetching() const { return (in.size() + out.size()) * size_of(in.type) > Index{1} << 20; }
  /// Channels in each group.
  Index ins() const { return in.size(1) / plan.groups; }
  Index outs() const { return out.size(1) / plan.groups; }
  /// Whether a group has only a cache line or so of each position. Prefetching would then mostly fetch its neighbours.
  bool groups_share_lines() const {
    return plan.groups > 1 && is_channels_last(*out.layout) && outs() * size_of(out.type) <= 64;
  }

  /// The strides of a view of the weight's shape: from group to group, output to output and input to input.
  std::array<Index, 3> strides_of(View w) const {
    const int out_axis = plan.is_transposed ? 1 : 0;
    return {w.size(0) / plan.groups * w.stride(0), w.stride(out_axis), w.stride(1 - out_axis)};
  }

  /// Whether registers should run across `channels`, rather than along `positions`. They follow the output's layout
  /// unless that leaves many more lanes idle.
  bool runs_across(Index channels, Index positions, Index width) const {
    const Index across = channels * round_up(positions, width), along = positions * round_up(channels, width);
    return is_channels_last(*out.layout) ? 3 * across >= 2 * along : 2 * across > 3 * along;
  }
};

}  // namespace pullback::cpu::inline PULLBACK_ISA::conv
