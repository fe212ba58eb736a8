// Products with few rows or few columns, as dot products along the depth. Those fill every lane, and read the large
// factor where it lies: a layer applied to one token streams through its weight once.
#pragma once

#include <pullback/backend/cpu/matmul/gemm.hpp>
#include <pullback/backend/cpu/packing.hpp>

namespace pullback::cpu::inline PULLBACK_ISA::matmul_detail {

// A tile is this many lines of the large factor by this many of the small one.
inline constexpr Index dot_lines = 4, dot_few = tile_packs;
// In units. Also bounds the length of a running sum.
inline constexpr Index most_dot_depth = 2048;

/// About how long a product takes one core. Adding up a tile's lanes costs as much as 10 packs of depth.
template <Wide W>
Index dot_cycles(Index few, Index many, Index depth_units) {
  const Index height = few == 1 ? 2 : round_up(few, dot_few);
  return 200 + height * round_up(many, dot_lines) * (ceil_div(depth_units, lanes<W>) + 10) / 2;
}

/// The units that `multiply_by_dots` needs for a block.
template <Wide W>
Index dots_room(Index few, Index many, Index depth_units) {
  return (few + dot_lines) * round_up(std::min(depth_units, most_dot_depth), lanes<W>) + few * many;
}

/// The rows of `m` as plain units: in place, or in `buffer`.
template <Unit E>
Matrix as_units(const Matrix& m, Sum<E>* buffer, Index pitch) {
  if (has_unit_rows<E>(m)) return m;
  pack_rows(m, reinterpret_cast<E*>(buffer), pitch);
  return {reinterpret_cast<std::byte*>(buffer), unit_type<E>, m.rows, m.cols, pitch * unit_depth<E>};
}

// NOLINTBEGIN(modernize-avoid-c-arrays): indexed with signed counters

/// Stores the sum of each pack's lanes, in whole packs. Two packs at a time share the shuffles, in place.
template <Index Count, int Added = 1, class S>
PULLBACK_INLINE void store_sums_of_lanes(Pack<S>* packs, S* to) {
  if constexpr (Added < lanes<S>) {
    PULLBACK_UNROLL
    for (Index i = 0; i < Count; i += 2) {
      const Pack<S> a = packs[i], b = packs[std::min(i + 1, Count - 1)];
      packs[i / 2] = unzip<0, Added>(a, b) + unzip<1, Added>(a, b);
    }
    store_sums_of_lanes<ceil_div(Count, 2), 2 * Added>(packs, to);
  } else {
    PULLBACK_UNROLL
    for (Index i = 0; i < Count; ++i) store(to + i * lanes<S>, packs[i]);
  }
}

/// Adds the dot product of row i of `few` and row j of `many` to `to[i * few_step + j * many_step]`, for up to Few
/// rows.
template <Unit E, Index Few, class S = Sum<E>>
PULLBACK_NOINLINE void add_dots(const Matrix& few, const Matrix& many, S* to, Index few_step, Index many_step) {
  const Index height = few.rows, depth = units<E>(few.cols), rest = depth % lanes<S>;
  const S *left[Few], *right[dot_lines];  // a short tile repeats its last line
  for (Index i = 0; i < Few; ++i) left[i] = few.row<S>(std::min(i, height - 1));
  for (Index first = 0; first < many.rows; first += dot_lines, to += dot_lines * many_step) {
    const Index lines = std::min(dot_lines, many.rows - first);
    PULLBACK_UNROLL
    for (Index j = 0; j < dot_lines; ++j) right[j] = many.row<S>(first + std::min(j, lines - 1));
    Pack<S> sums[Few * dot_lines];
    PULLBACK_UNROLL
    for (Pack<S>& sum : sums) sum = 0;
    const auto step = [&](Index k, Index count) __attribute__((always_inline)) {
      Pack<S> shared[Few];
      PULLBACK_UNROLL
      for (Index i = 0; i < Few; ++i) shared[i] = in_register(load(left[i] + k, count));
      PULLBACK_UNROLL
      for (Index j = 0; j < dot_lines; ++j) {
        const Pack<S> line = in_register(load(right[j] + k, count));
        PULLBACK_UNROLL
        for (Index i = 0; i < Few; ++i)
          sums[i * dot_lines + j] = multiply_add<E>(shared[i], line, sums[i * dot_lines + j]);
      }
    };
    for (Index k = 0; k < depth - rest; k += lanes<S>) step(k, lanes<S>);
    if (rest > 0) step(depth - rest, rest);
    S totals[round_up(Few * dot_lines, lanes<S>)];
    store_sums_of_lanes<Few * dot_lines>(sums, totals);
    for (Index j = 0; j < lines; ++j) {
      PULLBACK_UNROLL
      for (Index i = 0; i < Few; ++i)
        if (i < height) to[i * few_step + j * many_step] += totals[i * dot_lines + j];
    }
  }
}

// NOLINTEND(modernize-avoid-c-arrays)

template <Unit E, class S = Sum<E>>
PULLBACK_NOINLINE void multiply_by_dots(const Gemm& g, bool has_few_rows, S* buffer) {
  const Index rows = g.c.rows, cols = g.c.cols, most = most_dot_depth * unit_depth<E>;
  const Index few_step = has_few_rows ? cols : 1, many_step = has_few_rows ? 1 : cols;
  const Index pitch = round_up(std::min(units<E>(g.a.cols), most_dot_depth), lanes<S>);
  S* const lines = buffer + (has_few_rows ? rows : cols) * pitch;
  S* const sums = lines + dot_lines * pitch;
  const Matrix result = Matrix::of(sums, rows, cols, cols);
  if (g.bias.data != nullptr) copy({g.bias.data, g.bias.type, rows, cols, 0, g.bias.col_stride}, result);
  else std::fill_n(sums, rows * cols, S{0});
  for (Index k = 0; k < g.a.cols; k += most) {
    const Gemm pass = g.through(k, std::min(most, g.a.cols - k));
    const Matrix b = pass.b.transposed();
    const Matrix few = as_units<E>(has_few_rows ? pass.a : b, buffer, pitch), &many = has_few_rows ? b : pass.a;
    // Lines that are packed, or read more than once, are taken a few at a time so that they stay in L1.
    const Index run = few.rows <= dot_few && has_unit_rows<E>(many) ? many.rows : dot_lines;
    for (Index j = 0; j < many.rows; j += run) {
      const Matrix some = as_units<E>(many.row_range(j, std::min(run, many.rows - j)), lines, pitch);
      for (Index i = 0; i < few.rows; i += dot_few) {
        const Index count = std::min(dot_few, few.rows - i);
        const auto add = count == 1 ? add_dots<E, 1> : add_dots<E, dot_few>;
        add(few.row_range(i, count), some, sums + i * few_step + j * many_step, few_step, many_step);
      }
    }
  }
  copy(result, g.c);
}

}  // namespace pullback::cpu::inline PULLBACK_ISA::matmul_detail
