// Matrix products: single, batched and grouped. Each is a list of products that is cut into blocks for the threads.
#pragma once

#include <pullback/backend/cpu/packing.hpp>
#include <pullback/backend/cpu/tiles.hpp>
#include <pullback/core/backend.hpp>

namespace pullback::cpu::inline PULLBACK_ISA {

/// c = a b + bias, in any types and layouts. `bias` is one row, or has no data.
struct Gemm {
  Matrix a, b, c, bias{};

  /// About how long it takes one core: two multiply-adds of a pack each cycle, and packing b costs as much as 16 rows.
  template <Unit E>
  Index cycles() const {
    return (c.rows + 16) * ceil_div(c.cols, lanes<Sum<E>>) * (units<E>(a.cols) + 4) / 2;
  }

  Gemm block(const Chunks& rows, Index i, const Chunks& cols, Index j) const {
    const auto row_part = [&](const Matrix& m) { return m.row_range(rows.begin(i), rows.size(i)); };
    const auto col_part = [&](const Matrix& m) { return m.col_range(cols.begin(j), cols.size(j)); };
    return {row_part(a), col_part(b), col_part(row_part(c)), bias.data != nullptr ? col_part(bias) : bias};
  }
};

namespace matmul_detail {

// A block's packed b, at most 576 units deep and 1 KB wide, stays in L2 while all of its rows stream past. The depth is
// cut by shape alone, as it sets the order of the sums.
inline constexpr Index most_depth = 576;
template <Unit E>
inline constexpr Index most_cols = 1024 / sizeof(E);
// a is packed, and c converted, this many rows at a time: a multiple of both the tile's height and a cache line.
inline constexpr Index band_rows = 48;
// Up to about this many rows, bringing b from memory is a large part of a block's time.
inline constexpr Index some_rows = 4 * band_rows;

template <Unit E>
Chunks depth_chunks(const Gemm& g) {
  return Chunks::balanced(g.a.cols, most_depth * unit_depth<E>, 16 * unit_depth<E>);
}

/// Whether the micro-kernel can write c itself.
template <Unit E>
bool is_writable(const Matrix& c) {
  return c.has_dense_rows() && (c.type == dtype_of<Sum<E>> || c.type == unit_type<E>);
}

/// A worker's buffers for one block, in units, which are as large as sums.
template <Unit E>
struct Buffers {
  Index right, left, sums, bias;

  explicit Buffers(const Gemm& g) {
    const Chunks depth = depth_chunks<E>(g);
    bias = round_up(g.c.cols, strip_cols<E>);
    right = units<E>(depth.length) * bias;
    left = left_room<E>(band_rows, depth.length);
    // Sums that cannot live in c are kept for one band, or for all rows if the depth takes several passes.
    if (depth.count() > 1) sums = g.c.is_plain(dtype_of<Sum<E>>) ? 0 : g.c.rows * bias;
    else sums = is_writable<E>(g.c) ? 0 : band_rows * bias;
  }
  Index total() const { return right + left + sums + bias; }
};

/// The factors of one pass through the depth.
template <Unit E>
Gemm pass_of(const Gemm& g, Index pass) {
  const Chunks depth = depth_chunks<E>(g);
  return {g.a.col_range(depth.begin(pass), depth.size(pass)), g.b.row_range(depth.begin(pass), depth.size(pass)), g.c};
}

/// Whether `g` is better off without packing b: it has few rows, or b is nearly in that form.
template <Unit E>
bool reads_b_in_place(const Gemm& g, bool is_prefetched) {
  if (!Wide<E> || !g.b.is_plain(unit_type<E>) || g.b.cols % lanes<Sum<E>> != 0) return false;
  const Index stride = std::abs(g.b.row_stride);
  // Rows within half a megabyte cannot evict each other from L2, whatever their stride.
  const bool stays_cached = is_prefetched && stride * g.b.rows <= most_cols<E> * 512;
  return g.c.rows <= (stays_cached ? some_rows : 4 * tile_rows) || stride <= 2 * strip_cols<E>;
}

/// Points `p` at `a`. Gathered rows are read where they lie, if the kernel could read them ungathered.
template <Unit E>
const std::byte* set_left(Matrix a, E* buffer, Product<E>& p) {
  const bool is_readable = a.type == unit_type<E> && a.has_dense_rows() && a.cols % unit_depth<E> == 0;
  p.a_ids = is_readable ? std::exchange(a.row_ids, nullptr) : nullptr;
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
template <Unit E>
Prefetcher ahead_of_band(const Gemm& now, Index first, const Gemm& later) {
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
  ahead.spread_over(tile_count<E>(std::min(left, band_rows), now.c.cols));
  return ahead;
}

/// `next` is the block that this worker is likely to take next, or is empty.
template <Unit E>
void multiply_block(const Gemm& g, const Gemm& next, E* right, bool prefetches) {
  using S = Sum<E>;
  const Buffers<E> sizes(g);
  E* const left = right + sizes.right;
  S* const sums = reinterpret_cast<S*>(left + sizes.left);
  const S* bias = g.bias.data != nullptr ? as_plain(g.bias, sums + sizes.sums).template row<S>(0) : nullptr;
  const Chunks bands{g.c.rows, band_rows};
  const Index passes = std::max<Index>(depth_chunks<E>(g).count(), 1);
  // A few rows are too little arithmetic to hide anything behind, and many in order leave little to hide.
  const bool is_gathered = g.a.row_ids != nullptr || g.a.col_ids != nullptr;
  prefetches = prefetches && g.c.rows > 2 * tile_rows && (g.c.rows <= some_rows || is_gathered);

  Term<E> term{};
  Prefetcher ahead;
  Product<E> p{.cols = g.c.cols, .terms = {&term, 1}, .ahead = prefetches ? &ahead : nullptr};
  for (Index pass = 0; pass < passes; ++pass) {
    const bool is_last = pass + 1 == passes;
    const Gemm now = pass_of<E>(g, pass), later = is_last ? pass_of<E>(next, 0) : pass_of<E>(g, pass + 1);
    p.depth = units<E>(now.b.rows);
    if (reads_b_in_place<E>(now, prefetches)) {
      term.b = reinterpret_cast<const E*>(now.b.data);
      p.b_step = now.b.row_stride;
      p.b_strip = strip_cols<E>;  // an earlier, deeper pass may have packed its b
    } else {
      term.b = right;
      pack_strips(now.b, right, p);
    }
    for (Index band = 0; band < bands.count(); ++band) {
      const Index first = bands.begin(band);
      p.rows = bands.size(band);
      term.a = set_left(now.a.row_range(first, p.rows), left, p);
      const Matrix c = g.c.row_range(first, p.rows);
      const Matrix partial =
          sizes.sums == 0 ? c : Matrix::of(sums + (passes > 1 ? first * sizes.bias : 0), c.rows, c.cols, sizes.bias);
      set_result(is_last && is_writable<E>(c) ? c : partial, p);
      p.start = pass == 0 ? bias : partial.row<S>(0);
      p.start_row = pass == 0 ? 0 : partial.row_stride;
      if (prefetches) ahead = ahead_of_band<E>(now, first, later);
      multiply(p);
      if (is_last && !is_writable<E>(c)) copy(partial, c);
    }
  }
}

/// Cuts a product into at least `pieces` blocks that fit the caches, keeping them square to limit repeated packing.
template <Unit E>
void append_blocks(const Gemm& g, Index pieces, Index threads, bool prefetches, PoolVector<Gemm>& blocks) {
  const Index most_rows = g.c.is_plain(dtype_of<Sum<E>>) || depth_chunks<E>(g).count() <= 1 ? 4096 : 576;
  const Index strips = ceil_div(g.c.cols, strip_cols<E>), tiles = ceil_div(g.c.rows, tile_rows);
  // With few rows, packed b is read only once or twice, so it should stay in L1.
  Index widest = g.c.rows <= 4 * tile_rows && !g.b.has_dense_rows() ? strip_cols<E> : most_cols<E>;
  // L2 must hold the next block's b beside this one's.
  if (prefetches && g.c.rows <= some_rows && units<E>(g.a.cols) > most_depth / 2)
    widest = std::min(widest, most_cols<E> / 2);
  Index down = ceil_div(g.c.rows, most_rows), across = ceil_div(g.c.cols, widest);
  const auto is_uneven = [&] {
    return pieces >= threads && down * across < 8 * threads && down * across % threads != 0;
  };
  while ((down * across < pieces || is_uneven()) && (down < tiles || across < strips)) {
    const bool cuts_rows = across == strips || (down < tiles && g.c.rows / down >= g.c.cols / across);
    ++(cuts_rows ? down : across);
  }
  const Chunks rows = Chunks::balanced(g.c.rows, ceil_div(g.c.rows, down), tile_rows);
  const Chunks cols = Chunks::balanced(g.c.cols, ceil_div(g.c.cols, across), strip_cols<E>);
  for (Index i = 0; i < rows.count(); ++i)
    for (Index j = 0; j < cols.count(); ++j) blocks.push_back(g.block(rows, i, cols, j));
}

template <Unit E>
void multiply_all(std::span<const Gemm> products) {
  Index cycles = 0, bytes = 0;
  for (const Gemm& g : products) {
    cycles += g.cycles<E>();
    if (g.c.rows > 0) bytes += g.a.rows * g.a.cols * size_of(g.a.type) + g.b.rows * g.b.cols * size_of(g.b.type);
  }
  // Smaller factors tend to be in a cache already, and prefetching those costs a few percent.
  const bool prefetches = bytes >= Index{4} << 20;
  const Index threads = threads_for(cycles);
  // Long jobs get spare blocks, for threads that finish early to take.
  constexpr Index long_job = 8'000'000;
  const Index pieces = threads == 1 ? 1 : threads * (cycles > long_job * threads || products.size() > 1 ? 4 : 1);
  PoolVector<Gemm> blocks;
  blocks.reserve(products.size() + to_size(pieces) + 1);
  for (const Gemm& g : products) {
    if (g.c.rows == 0 || g.c.cols == 0) continue;
    const double share = static_cast<double>(g.cycles<E>()) / static_cast<double>(cycles);
    append_blocks<E>(g, std::lround(share * static_cast<double>(pieces)), threads, prefetches, blocks);
  }
  Index room = 0;
  for (const Gemm& block : blocks) room = std::max(room, Buffers<E>(block).total());
  const Crew crew(std::ssize(blocks), cycles);
  const PerWorker<E> buffers(crew, room);
  blocks.emplace_back();  // nothing follows the last
  crew.run([&](Index block, int worker) {
    multiply_block(blocks[to_size(block)], blocks[to_size(block + 1)], buffers[worker], prefetches);
  });
}

}  // namespace matmul_detail

template <Wide W>
PULLBACK_NOINLINE void multiply_all(std::span<const Gemm> products, DType precision) {
  with_unit<W>(precision, [&]<class E>(E) { matmul_detail::multiply_all<E>(products); });
}

/// Computes `product(i)` for each i below `count`.
template <Wide W, class F>
void multiply_each(Index count, DType precision, const F& product) {
  PoolVector<Gemm> products;
  products.reserve(to_size(count));
  for (Index i = 0; i < count; ++i) products.push_back(product(i));
  multiply_all<W>(products, precision);
}

/// `bias` is absent or [N].
template <Wide W>
void matmul(View a, View b, View bias, View out, DType precision) {
  if (out.size() == 0) return;
  const int batch_axes = out.rank() - 2;
  const Dims a_strides = a.layout->broadcast(out.shape()).strides, b_strides = b.layout->broadcast(out.shape()).strides;
  multiply_each<W>(out.size() / (out.size(-2) * out.size(-1)), precision, [&](Index i) {
    const auto matrix = [&](View view, const Dims& strides) {
      return Matrix::of(view, offset_of(i, out.shape(), strides, batch_axes));
    };
    return Gemm{matrix(a, a_strides), matrix(b, b_strides), matrix(out, out.layout->strides),
                bias ? Rows(bias)[0] : Matrix{}};
  });
}

/// Group g's rows of `all`, where `offsets` says which part of `order` lists them. A null order is 0, 1, 2 and so on.
inline Matrix group_rows(Matrix all, View offsets, const std::int32_t* order, Index g) {
  const auto* bounds = offsets.as<const std::int32_t>() + g;
  all.row_ids = order;
  return all.row_range(bounds[0], bounds[1] - bounds[0]);
}
inline Matrix group_rows(View all, GroupsView groups, Index g) {
  return group_rows(Matrix::of(all), groups.offsets, groups.order.as<const std::int32_t>(), g);
}

/// Matrix g of a view with three axes.
inline Matrix group_matrix(View all, Index g) { return Matrix::of(all, g * all.stride(0)); }

template <Wide W>
void grouped_matmul(GroupedProduct kind, View a, View b, GroupsView groups, View out, DType precision) {
  multiply_each<W>(groups.offsets.size(0) - 1, precision, [&](Index g) {
    const Matrix rows = group_rows(a, groups, g);
    return kind == GroupedProduct::Project ? Gemm{rows, group_matrix(b, g), group_rows(out, groups, g)}
                                           : Gemm{rows.transposed(), group_rows(b, groups, g), group_matrix(out, g)};
  });
}

}  // namespace pullback::cpu::inline PULLBACK_ISA
