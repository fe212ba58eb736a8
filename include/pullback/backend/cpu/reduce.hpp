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
  } else if constexpr (Number<X>) {
    return (Kind == Reduction::Max ? x <= total : x >= total) || total != total ? total : x;
  } else {
    return select(x == x, Kind == Reduction::Max ? max(total, x) : min(total, x), x);
  }
}

/// The reduction of `count` > 0 values.
template <Reduction Kind, class W>
W reduce_row(const W* row, Index count) {
  if constexpr (Wide<W>) {
    // Four chains hide the latency of each step.
    const Pack<W> neutral = Kind == Reduction::Sum ? W{0} : row[0];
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
    W total = row[0];
    for (Index j = 1; j < count; ++j) total = combine<Kind>(total, row[j]);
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
template <Reduction Kind, class W>
void combine_row(W* totals, const W* row, Index count) {
  if constexpr (Wide<W>) {
    for (Index j = 0; j < count; j += lanes<W>)
      store(totals + j, combine<Kind>(load(totals + j, count - j), load(row + j, count - j)), count - j);
  } else {
    for (Index j = 0; j < count; ++j) totals[j] = combine<Kind>(totals[j], row[j]);
  }
}

namespace reduce_detail {

// One pass reduces at most this many elements along or across rows, and later passes reduce the partial results.
// That bounds the rounding error, and splits the work the same way at any thread count.
inline constexpr Index longest_row = 4096;
inline constexpr Index longest_column = 128;

/// Reduces each row of `tile`, or each column, into `totals`. `buffer` holds a row.
template <Reduction Kind, class W>
void reduce_tile(const Matrix& tile, bool along_rows, W* totals, W* buffer) {
  for (Index i = 0; i < tile.rows; ++i) {
    const W* row = as_plain(tile.row_range(i, 1), buffer).template row<W>(0);
    if (along_rows) totals[i] = reduce_row<Kind>(row, tile.cols);
    else if (i == 0) std::copy_n(row, tile.cols, totals);
    else combine_row<Kind>(totals, row, tile.cols);
  }
}

}  // namespace reduce_detail

/// `in` is not empty.
template <Element W>
void reduce(Reduction kind, View in, View out) {
  using namespace reduce_detail;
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
  const Chunks rows = Chunks::balanced(shape[-2], along_rows ? longest_row / cols.size(0) : longest_column);
  const Layout partial = Layout::row_major(along_rows ? shape.with(-1, cols.count()) : shape.with(-2, rows.count()));
  const Scratch<W> partials(partial.shape.product());

  const auto reduce_one = kind == Reduction::Sum   ? reduce_tile<Reduction::Sum, W>
                          : kind == Reduction::Max ? reduce_tile<Reduction::Max, W>
                                                   : reduce_tile<Reduction::Min, W>;
  const Crew crew(space.planes() * rows.count() * cols.count(), in.size() / 4);
  const PerWorker<W> buffers(crew, cols.size(0)), row_totals(crew, rows.size(0));
  crew.run([&](Index task, int worker) {
    const Index j = task % cols.count(), i = task / cols.count() % rows.count();
    const Index plane = task / cols.count() / rows.count();
    const Matrix tile =
        space.plane(0, plane).row_range(rows.begin(i), rows.size(i)).col_range(cols.begin(j), cols.size(j));
    W* const totals = partials.data() + plane * partial.shape[-2] * partial.shape[-1];
    if (!along_rows) return reduce_one(tile, false, totals + i * shape[-1] + cols.begin(j), buffers[worker]);
    reduce_one(tile, true, row_totals[worker], buffers[worker]);
    for (Index r = 0; r < tile.rows; ++r) totals[(rows.begin(i) + r) * cols.count() + j] = row_totals[worker][r];
  });

  Layout rest{shape, space.strides(1)};
  for (int axis = 0; axis < shape.size(); ++axis) rest.shape[axis] /= reduced_size(axis);
  reduce<W>(kind, {reinterpret_cast<std::byte*>(partials.data()), dtype_of<W>, &partial}, {out.data, out.type, &rest});
}

/// Running sums along `axis`, each kept in double and rounded once.
template <Element W>
void scan(View in, int axis, View out) {
  using Total = std::conditional_t<Wide<W>, double, W>;
  if (in.size() == 0) return;
  const Layout in_first = in.layout->without(axis), out_first = out.layout->without(axis);
  const std::array views{View{out.data, out.type, &out_first}, View{in.data, in.type, &in_first}};
  // Neighbouring lines are summed side by side, a block of steps at a time.
  constexpr Index lines = 64, steps = 64;
  const Tiles tiles(views, lines);
  const Crew crew(tiles.count(), in.size());
  const PerWorker<Total> blocks(crew, (steps + 1) * tiles.most_elements());
  crew.run([&](Index tile, int worker) {
    const Tiles::Place at = tiles.place(tile);
    Total* const totals = blocks[worker];  // one row of totals so far, then the block
    for (Index i = 0; i < at.rows; ++i) {
      const auto lines_of = [&](std::size_t which, View view) {
        const Matrix starts = tiles.of(which, at);
        return Matrix{starts.at(i, 0), view.type, view.size(axis), at.cols, view.stride(axis), starts.col_stride};
      };
      std::fill_n(totals, at.cols, Total{0});
      for (Index first = 0; first < in.size(axis); first += steps) {
        const Matrix block = Matrix::of(totals + at.cols, std::min(steps, in.size(axis) - first), at.cols, at.cols);
        copy(lines_of(1, in).row_range(first, block.rows), block);
        for (Index r = 0; r < block.rows; ++r)
          combine_row<Reduction::Sum>(totals + (r + 1) * at.cols, totals + r * at.cols, at.cols);
        copy(block, lines_of(0, out).row_range(first, block.rows));
        std::copy_n(totals + block.rows * at.cols, at.cols, totals);
      }
    }
  });
}

}  // namespace pullback::cpu::inline PULLBACK_ISA
