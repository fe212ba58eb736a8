// One block of a product, on one thread: packing its factors, and the loops around the micro-kernel.
#pragma once

#include <pullback/backend/cpu/matmul/gemm.hpp>
#include <pullback/backend/cpu/packing.hpp>
#include <pullback/backend/cpu/threads.hpp>

namespace pullback::cpu::inline PULLBACK_ISA::matmul_detail {

// a is packed, and c converted, this many rows at a time: a multiple of both the tile's height and a cache line.
inline constexpr Index band_rows = 48;
// Up to about this many rows, bringing b from memory is a large part of a block's time.
inline constexpr Index some_rows = 4 * band_rows;

/// About how long a product takes one core: two multiply-adds of a pack each cycle, or a third fewer in tiles of one
/// pack. Storing a sum costs as much as 8 steps of depth, and packing b as much as 10 rows.
template <Wide W>
Index tile_cycles(Index rows, Index cols, Index depth_units) {
  return 200 + (rows + 10) * std::max<Index>(2 * ceil_div(cols, lanes<W>), 3) * (depth_units + 8) / 4;
}

/// Whether the micro-kernel can write c itself.
template <Wide W>
bool is_writable(const Matrix& c) {
  return c.has_dense_rows() && (c.type == dtype_of<W> || (c.type == DType::BFloat16 && std::same_as<W, float>));
}

/// What the blocks of one product have in common.
struct Blocking {
  Index passes = 1, pass_depth = 0;
  bool prefetches = false;
  // The parts of a worker's buffer, in units, which are as large as sums. A row of sums is as long as the bias.
  Index right = 0, left = 0, sums = 0, bias = 0;

  Index room() const { return right + left + sums + bias; }

  Gemm pass_of(const Gemm& g, Index pass) const {
    return g.through(pass * pass_depth, std::min(pass_depth, g.a.cols - pass * pass_depth));
  }
};

/// Whether `g` is better off without packing b: it has few rows, or b is nearly in that form.
template <Wide W>
bool reads_b_in_place(const Gemm& g, bool is_prefetched) {
  if (!g.b.is_plain(dtype_of<W>) || g.b.cols % lanes<W> != 0) return false;
  const Index stride = std::abs(g.b.row_stride);
  // Rows within half a megabyte cannot evict each other from L2, whatever their stride.
  const bool stays_cached = is_prefetched && stride * g.b.rows * Index{sizeof(W)} <= 512 << 10;
  return g.c.rows <= (stays_cached ? some_rows : 4 * tile_rows) || stride <= 2 * strip_cols<W>;
}

/// Points `p` at `a`. Gathered rows are read where they lie, if the kernel could read them ungathered.
template <Unit E>
const std::byte* set_left(Matrix a, E* buffer, Product<E>& p) {
  p.a_ids = has_unit_rows<E>(a) ? std::exchange(a.row_ids, nullptr) : nullptr;
  return pack_left(a, buffer, p);
}

template <Unit E>
void set_result(const Matrix& c, Product<E>& p) {
  p.c = reinterpret_cast<Sum<E>*>(c.data);
  p.rounded_c = is_narrow(c.type) ? reinterpret_cast<bfloat16*>(c.data) : nullptr;
  p.c_row = c.row_stride;
  p.c_ids = c.row_ids;
}

/// What to fetch during the band of `now` that starts at row `first`: the next band of a, and a share of the next b.
template <Wide W>
PULLBACK_NOINLINE Prefetcher ahead_of_band(const Gemm& now, Index first, const Gemm& later) {
  Prefetcher ahead;
  const Index left = now.a.rows - first;
  const Matrix below = left > band_rows ? now.a.row_range(first + band_rows, left - band_rows) : later.a;
  ahead.add(below.row_range(0, std::min(band_rows, below.rows)));
  // b is shared out over the last few bands: any sooner, and it would be evicted before its turn.
  const Matrix runs = later.b.has_dense_rows() ? later.b : later.b.transposed();
  const Index window = std::min(now.a.rows, 3 * band_rows);
  const auto fetched = [&](Index rows_left) {
    return runs.rows * (window - std::clamp<Index>(rows_left, 0, window)) / window;
  };
  ahead.add(runs.row_range(fetched(left), fetched(left - band_rows) - fetched(left)));
  ahead.spread_over(tile_count<W>(std::min(left, band_rows), now.c.cols));
  return ahead;
}

/// One pass through the depth. `later` is the pass that this worker is likely to take next, if it prefetches.
template <Unit E, class S = Sum<E>>
PULLBACK_NOINLINE void multiply_pass(const Gemm& g, Index pass, const Gemm* later, const Blocking& plan, S* buffer) {
  S* const sums = buffer + plan.right + plan.left;
  const S* const bias =
      pass == 0 && g.bias.data != nullptr ? as_plain(g.bias, sums + plan.sums).template row<S>(0) : nullptr;
  Term<E> term{nullptr, reinterpret_cast<E*>(buffer)};
  Prefetcher ahead;
  Product<E> p{
      .cols = g.c.cols, .depth = units<E>(g.b.rows), .terms = {&term, 1}, .ahead = later != nullptr ? &ahead : nullptr};
  if (Wide<E> && reads_b_in_place<S>(g, plan.prefetches)) {
    term.b = reinterpret_cast<const E*>(g.b.data);
    p.b_step = g.b.row_stride;
  } else {
    pack_strips(g.b, reinterpret_cast<E*>(buffer), p);
  }
  const bool is_last = pass + 1 == plan.passes, writes = is_last && is_writable<S>(g.c);
  for (Index first = 0; first < g.c.rows; first += band_rows) {
    p.rows = std::min(band_rows, g.c.rows - first);
    term.a = set_left(g.a.row_range(first, p.rows), reinterpret_cast<E*>(buffer + plan.right), p);
    const Matrix c = g.c.row_range(first, p.rows);
    const Matrix partial =
        plan.sums == 0 ? c : Matrix::of(sums + (plan.passes > 1 ? first * plan.bias : 0), c.rows, c.cols, plan.bias);
    set_result(writes ? c : partial, p);
    p.start = pass == 0 ? bias : reinterpret_cast<const S*>(partial.data);
    p.start_row = pass == 0 ? 0 : partial.row_stride;
    if (later != nullptr) ahead = ahead_of_band<S>(g, first, *later);
    multiply(p);
    if (is_last && !writes) copy(partial, c);
  }
}

}  // namespace pullback::cpu::inline PULLBACK_ISA::matmul_detail
