// Sums, maxima and minima over any axes, and running sums.
#pragma once

#include <pullback/backend/cpu/tiles.hpp>
#include <pullback/core/backend.hpp>

namespace pullback::cpu::inline PULLBACK_ISA {

/// One step of a reduction, on packs or on scalars. A NaN on either side is passed on.
template <Reduction Kind, class X>
PULLBACK_INLINE X combine(X total, X x) {
  if constexpr (Kind == Reduction::Sum) {
    return total + x;
  } else if constexpr (std::integral<X>) {
    return Kind == Reduction::Max ? std::max(total, x) : std::min(total, x);
  } else {
    return select(x == x, Kind == Reduction::Max ? max(total, x) : min(total, x), x);
  }
}

/// The reduction of `count` > 0 values.
template <Reduction Kind, class S, class W = Work<S>>
W reduce_row(const S* row, Index count) {
  if constexpr (Wide<W>) {
    // Four chains hide the latency of each step.
    const Pack<W> neutral = Kind == Reduction::Sum ? W{0} : static_cast<W>(row[0]);
    std::array<Pack<W>, 4> totals{neutral, neutral, neutral, neutral};
    Index j = 0;
    for (; j + 4 * lanes<W> <= count; j += 4 * lanes<W>) {
      PULLBACK_UNROLL
      for (std::size_t c = 0; c < 4; ++c)
        totals[c] = combine<Kind>(totals[c], load(row + j + static_cast<Index>(c) * lanes<W>));
    }
    Pack<W> total = combine<Kind>(combine<Kind>(totals[0], totals[1]), combine<Kind>(totals[2], totals[3]));
    for (; j < count; j += lanes<W>) total = combine<Kind>(total, load(row + j, count - j, neutral));
    if constexpr (Kind == Reduction::Sum) return sum_of_lanes(total);
    const W nan_or_zero = sum_of_lanes(select(total == total, 0, total));
    return std::isnan(nan_or_zero) ? nan_or_zero : Kind == Reduction::Max ? max_of_lanes(total) : min_of_lanes(total);
  } else {
    if constexpr (std::same_as<W, bool>) {
      constexpr bool decisive = Kind != Reduction::Min;
      return std::memchr(row, decisive, to_size(count)) != nullptr ? decisive : !decisive;
    }
    W total = Kind == Reduction::Sum ? W{0} : row[0];
    // The longest steps, as each ends in a sum of lanes.
    for_each_index<bool>(count, [&](Index j) { total = combine<Kind>(total, row[j]); });
    return total;
  }
}

/// The sum of a[j] b[j].
template <Wide W>
PULLBACK_INLINE W dot(const W* a, const W* b, Index count) {
  Pack<W> even = 0, odd = 0;  // two chains, as each step waits for two loads anyway
  for (Index j = 0; j < count; j += lanes<W>) {
    even = fma(load(a + j, count - j), load(b + j, count - j), even);
    std::swap(even, odd);
  }
  return sum_of_lanes(even + odd);
}

/// totals[j] = combine(totals[j], row[j])
template <Reduction Kind, class W, class S>
void combine_row(W* totals, const S* row, Index count) {
  if constexpr (Wide<W>) {
    for (Index j = 0; j < count; j += lanes<W>)
      store(totals + j, combine<Kind>(load(totals + j, count - j), load(row + j, count - j)), count - j);
  } else {
    for_each_index<S>(count, [&](Index j) { totals[j] = combine<Kind>(totals[j], row[j]); });
  }
}

namespace reduce_detail {

// One pass reduces at most this many elements along or across rows, and later passes reduce the partial results.
// That bounds the rounding error, and splits the work the same way at any thread count.
inline constexpr Index longest_row = 256 * lanes<float>;  // 64 steps in each lane of each chain
inline constexpr Index longest_column = 128;

/// Reduces each dense row of S into `totals`; or each column, continuing from `totals` unless this `is_first`.
template <Reduction Kind, class S, class W>
PULLBACK_NOINLINE void reduce_dense(const Matrix& tile, bool along_rows, bool is_first, W* totals) {
  const Index cols = tile.cols;
  Index i = 0;
  if (along_rows) {
    for (; i < tile.rows; ++i) totals[i] = reduce_row<Kind>(tile.row<S>(i), cols);
    return;
  }
  if (is_first) copy(tile.row_range(i++, 1), Matrix::of(totals, 1, cols, cols));
  if constexpr (Wide<W>) {
    // Eight rows at a time, so that the totals are stored an eighth as often.
    for (const Index stride = tile.row_stride; i + 8 <= tile.rows; i += 8) {
      const S* const first = tile.row<S>(i);
      for (Index j = 0; j < cols; j += lanes<W>) {
        Pack<W> part = load(first + j, cols - j);
        PULLBACK_UNROLL
        for (Index r = 1; r < 8; ++r) part = combine<Kind>(part, load(first + r * stride + j, cols - j));
        store(totals + j, combine<Kind>(load(totals + j, cols - j), part), cols - j);
      }
    }
  }
  for (; i < tile.rows; ++i) combine_row<Kind>(totals, tile.row<S>(i), cols);
}

/// Rows shorter than this would leave most lanes idle, so they are joined or transposed.
inline constexpr Index shortest_row = 12;

/// Reduces each row of `tile`, or each column, into `totals`. `buffer` holds `longest_row` elements.
template <Reduction Kind, class W>
void reduce_tile(const Matrix& tile, bool along_rows, W* totals, W* buffer) {
  constexpr Index fold = 16;
  if (!along_rows && tile.cols < shortest_row && tile.rows >= fold && tile.is_contiguous()) {
    std::array<W, fold * shortest_row> folded;
    reduce_tile<Kind>(tile.joining_rows(fold), false, folded.data(), buffer);
    reduce_dense<Kind, W>(Matrix::of(folded.data(), fold, tile.cols, tile.cols), false, true, totals);
    const Index left = tile.rows % fold;
    return reduce_dense<Kind, W>(as_plain(tile.row_range(tile.rows - left, left), buffer), false, false, totals);
  }
  if (tile.cols < shortest_row && tile.rows >= shortest_row)
    return reduce_dense<Kind, W>(as_plain(tile.transposed(), buffer), !along_rows, true, totals);
  if (tile.is_plain(dtype_of<W>)) return reduce_dense<Kind, W>(tile, along_rows, true, totals);
  if constexpr (std::same_as<W, float> && Kind == Reduction::Sum) {
    if (tile.is_plain(DType::BFloat16)) return reduce_dense<Kind, bfloat16>(tile, along_rows, true, totals);
  }
  for (Index i = 0, rows = longest_row / tile.cols; i < tile.rows; i += rows)
    reduce_dense<Kind, W>(as_plain(tile.row_range(i, std::min(rows, tile.rows - i)), buffer), along_rows, i == 0,
                          along_rows ? totals + i : totals);
}

/// For a loss or a bias's gradient in a small model, planning would cost more than the sum. Gives the size of `out` if
/// `in` is a small dense matrix that is reduced whole or down its columns, and needs no buffer; else 0.
inline Index kept_columns(View in, View out) {
  const Index size = in.layout->row_major_size(), kept = out.layout->row_major_size();
  if (size == 0 || size > longest_row || (kept > 1 && kept < shortest_row)) return 0;
  Index trailing = 1;
  for (int axis = -1; axis >= -out.rank() && out.size(axis) == in.size(axis); --axis) trailing *= in.size(axis);
  return trailing == kept ? kept : 0;
}

/// to[j] = total + from[0] + ... + from[j]. Returns the new total.
template <class Total, class W>
Total scan_along(const W* from, W* to, Index count, Total total) {
  // Each run of four is summed apart from the total, so that only one addition in four waits for the one before.
  Index j = 0;
  for (; j + 4 <= count; j += 4) {
    Total part = from[j];
    PULLBACK_UNROLL
    for (Index k = 1; k < 4; ++k) to[j + k - 1] = static_cast<W>(total + part), part += from[j + k];
    to[j + 3] = static_cast<W>(total += part);
  }
  for (; j < count; ++j) to[j] = static_cast<W>(total += from[j]);
  return total;
}

/// `reduce_one` is the `reduce_tile` of the kind that is wanted.
template <Element W>
void reduce_by(void (*reduce_one)(const Matrix&, bool, W*, W*), View in, View out) {
  if (const Index kept = kept_columns(in, out); kept > 0 && in.type == dtype_of<W> && out.type == dtype_of<W>) {
    const Index cols = kept == 1 ? in.size() : kept;
    return reduce_one(Matrix{in.data, in.type, in.size() / cols, cols, cols}, kept == 1, out.as<W>(), nullptr);
  }

  const std::array views{in, out};
  Space space(views);
  const auto reduced_size = [&](Index axis) { return space.strides(1)[axis] == 0 ? space.shape()[axis] : 1; };
  int longest = space.shape().size() - 1;
  for (int axis = longest - 1; axis >= 0; --axis)
    if (reduced_size(axis) > reduced_size(longest)) longest = axis;
  if (reduced_size(longest) == 1) return copy(in, out);

  const bool along_rows = longest == space.shape().size() - 1;
  if (!along_rows) space.swap_axes(longest, -2);
  const Shape& shape = space.shape();
  const Chunks cols = Chunks::balanced(shape[-1], along_rows ? longest_row : longest_row / 4, 64);
  const Index most_rows = shape[-1] < shortest_row ? longest_row / shape[-1]
                          : along_rows             ? 4 * longest_row / cols.size(0)
                                                   : longest_column;
  const Chunks rows = Chunks::balanced(shape[-2], most_rows);
  const Layout partial = Layout::row_major(along_rows ? shape.with(-1, cols.count()) : shape.with(-2, rows.count()));
  const Scratch<W> partials(partial.shape.product());

  const Crew crew(space.planes() * rows.count() * cols.count(), in.size() / 4);
  const PerWorker<W> buffers(crew, std::min(longest_row, rows.size(0) * cols.size(0))), row_totals(crew, rows.size(0));
  crew.run([&](Index task, int worker) {
    const Index j = task % cols.count(), i = task / cols.count() % rows.count();
    const Index plane = task / cols.count() / rows.count();
    const Matrix tile =
        space.plane(0, plane).row_range(rows.begin(i), rows.size(i)).col_range(cols.begin(j), cols.size(j));
    W* const totals = partials.data() + plane * partial.shape[-2] * partial.shape[-1];
    if (!along_rows) return reduce_one(tile, false, totals + i * shape[-1] + cols.begin(j), buffers[worker]);
    if (cols.count() == 1) return reduce_one(tile, true, totals + rows.begin(i), buffers[worker]);
    reduce_one(tile, true, row_totals[worker], buffers[worker]);
    for (Index r = 0; r < tile.rows; ++r) totals[(rows.begin(i) + r) * cols.count() + j] = row_totals[worker][r];
  });

  Layout rest{shape, space.strides(1)};
  for (int axis = 0; axis < shape.size(); ++axis) rest.shape[axis] /= reduced_size(axis);
  reduce_by(reduce_one, {reinterpret_cast<std::byte*>(partials.data()), dtype_of<W>, &partial},
            {out.data, out.type, &rest});
}

}  // namespace reduce_detail

/// `in` is not empty.
template <Element W, Reduction Kind>
void reduce(View in, View out) {
  reduce_detail::reduce_by(reduce_detail::reduce_tile<Kind, W>, in, out);
}

/// Running sums along `axis`, each kept in double and rounded once.
template <Element W>
void scan(View in, int axis, View out) {
  using Total = std::conditional_t<Wide<W>, double, W>;
  if (in.size() == 0) return;
  // Lines that lie side by side in memory are summed side by side.
  const bool is_along = out.stride(axis) < 8;
  constexpr Index block = 2048;
  const LineBatches lines(std::array{out, in}, axis, is_along ? block / in.size(axis) : 256);
  const Crew crew(lines.batches(), in.size());
  const PerWorker<W> buffers(crew, 2 * std::min(block, in.size()));
  const PerWorker<Total> running(crew, lines.most_per_batch());
  crew.run([&](Index batch, int worker) {
    const Matrix to = lines.of(0, batch), from = lines.of(1, batch);
    Total* const totals = running[worker];
    std::fill_n(totals, to.rows, Total{0});
    for (Index first = 0, steps = block / to.rows; first < to.cols; first += steps) {
      const auto part = [&](const Matrix& whole) {
        const Matrix some = whole.col_range(first, std::min(steps, to.cols - first));
        return is_along ? some : some.transposed();
      };
      const Matrix terms = as_plain(part(from), buffers[worker]), target = part(to);
      const Index count = terms.cols;
      const Matrix sums = target.is_plain(dtype_of<W>)
                              ? target
                              : Matrix::of(buffers[worker] + terms.rows * count, terms.rows, count, count);
      for (Index i = 0; i < terms.rows; ++i) {
        const W* const term = terms.row<W>(i);
        W* const sum = sums.row<W>(i);
        if (is_along) totals[i] = reduce_detail::scan_along(term, sum, count, totals[i]);
        else for_each_index<W>(count, [&](Index j) { sum[j] = static_cast<W>(totals[j] += term[j]); });
      }
      if (sums.data != target.data) copy(sums, target);
    }
  });
}

}  // namespace pullback::cpu::inline PULLBACK_ISA
