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

template <Unit E>
Chunks depth_chunks(const Gemm& g) {
  return Chunks::balanced(g.a.cols, most_depth * unit_depth<E>, 16 * unit_depth<E>);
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
    sums = g.c.is_plain(dtype_of<Sum<E>>) ? 0 : (depth.count() > 1 ? g.c.rows : band_rows) * bias;
  }
  Index total() const { return right + left + sums + bias; }
};

template <Unit E>
void multiply_block(const Gemm& g, E* right) {
  using S = Sum<E>;
  const Buffers<E> sizes(g);
  E* const left = right + sizes.right;
  S* const sums = reinterpret_cast<S*>(left + sizes.left);
  const S* bias = g.bias.data != nullptr ? as_plain(g.bias, sums + sizes.sums).template row<S>(0) : nullptr;
  const Chunks depth = depth_chunks<E>(g), bands{g.c.rows, band_rows};
  const Index passes = std::max<Index>(depth.count(), 1);

  Term<E> term{};
  Product<E> p{.cols = g.c.cols, .terms = {&term, 1}};
  for (Index pass = 0; pass < passes; ++pass) {
    const Matrix b = g.b.row_range(depth.begin(pass), depth.size(pass));
    p.depth = units<E>(b.rows);
    // Packing does not pay for a few rows, nor when b is nearly in that form.
    if (b.is_plain(dtype_of<S>) && Wide<E> && b.cols % lanes<S> == 0 &&
        (g.c.rows <= 4 * tile_rows || std::abs(b.row_stride) <= 2 * strip_cols<E>)) {
      term.b = reinterpret_cast<const E*>(b.data);
      p.b_step = b.row_stride;
    } else {
      term.b = right;
      pack_strips(b, right, p);
    }
    for (Index band = 0; band < bands.count(); ++band) {
      const Index first = bands.begin(band);
      p.rows = bands.size(band);
      term.a = pack_left(g.a.row_range(first, p.rows).col_range(depth.begin(pass), b.rows), left, p);
      const Matrix c = g.c.row_range(first, p.rows);
      const Matrix plain =
          sizes.sums == 0 ? c : Matrix::of(sums + (passes > 1 ? first * sizes.bias : 0), c.rows, c.cols, sizes.bias);
      p.c = plain.row<S>(0);
      p.c_row = plain.row_stride;
      p.start = pass == 0 ? bias : p.c;
      p.start_row = pass == 0 ? 0 : p.c_row;
      multiply(p);
      if (sizes.sums != 0 && pass + 1 == passes) copy(plain, c);
    }
  }
}

/// Cuts a product into at least `pieces` blocks that fit the caches, keeping them square to limit repeated packing.
template <Unit E>
void append_blocks(const Gemm& g, Index pieces, Index threads, PoolVector<Gemm>& blocks) {
  const Index most_rows = g.c.is_plain(dtype_of<Sum<E>>) || depth_chunks<E>(g).count() <= 1 ? 4096 : 576;
  const Index strips = ceil_div(g.c.cols, strip_cols<E>), tiles = ceil_div(g.c.rows, tile_rows);
  // With few rows, packed b is read only once or twice, so it should stay in L1.
  const Index widest = g.c.rows <= 4 * tile_rows && !g.b.has_dense_rows() ? strip_cols<E> : most_cols<E>;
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
  Index cycles = 0;
  for (const Gemm& g : products) cycles += g.cycles<E>();
  const Index threads = threads_for(cycles);
  // Long jobs get spare blocks, for threads that finish early to take.
  constexpr Index long_job = 8'000'000;
  const Index pieces = threads == 1 ? 1 : threads * (cycles > long_job * threads || products.size() > 1 ? 4 : 1);
  PoolVector<Gemm> blocks;
  for (const Gemm& g : products) {
    if (g.c.rows == 0 || g.c.cols == 0) continue;
    const double share = static_cast<double>(g.cycles<E>()) / static_cast<double>(cycles);
    append_blocks<E>(g, std::lround(share * static_cast<double>(pieces)), threads, blocks);
  }
  Index room = 0;
  for (const Gemm& block : blocks) room = std::max(room, Buffers<E>(block).total());
  const Crew crew(std::ssize(blocks), cycles);
  const PerWorker<E> buffers(crew, room);
  crew.run([&](Index block, int worker) { multiply_block(blocks[to_size(block)], buffers[worker]); });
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
