// The one register-tiled matrix kernel. Linear layers, convolution, attention and experts are loops around it.
//
// It multiplies units E: float, double, or a pair of bfloat16 where the CPU has a dot instruction for them.
#pragma once

#include <pullback/backend/cpu/prefetcher.hpp>
#include <span>

namespace pullback::cpu::inline PULLBACK_ISA {

template <class E>
concept Unit = Wide<E> || std::same_as<E, Bf16Pair>;

/// The type that products of E add up in. It has E's size.
template <Unit E>
using Sum = std::conditional_t<Wide<E>, E, float>;

/// How many steps of depth one unit holds, and of what type.
template <Unit E>
inline constexpr Index unit_depth = Wide<E> ? 1 : 2;
template <Unit E>
inline constexpr DType unit_type = dtype_of<std::conditional_t<Wide<E>, E, bfloat16>>;

/// Calls `f(E{})` with the fastest unit for factors that may be rounded to `precision`.
template <Wide W, class F>
void with_unit([[maybe_unused]] DType precision, const F& f) {
  if constexpr (has_bf16_dot && std::same_as<W, float>) {
    if (precision == DType::BFloat16) return f(Bf16Pair{});
  }
  f(W{});
}

/// sum + a b, for lanes that hold units.
template <Unit E>
PULLBACK_INLINE Pack<Sum<E>> multiply_add(Pack<Sum<E>> a, Pack<Sum<E>> b, Pack<Sum<E>> sum) {
  if constexpr (Wide<E>) return fma(a, b, sum);
  else return dot_pairs(a, b, sum);
}

// Two multiply-add ports with a latency of 4 to 6 cycles need 8 to 12 independent sums. With 32 registers, 6 x 4 sums
// leave 4 for a row of b and a few for elements of a, and take 10 loads per 24 multiply-adds. With 16, 6 x 2 fit.
inline constexpr Index tile_rows = 6;
inline constexpr Index tile_packs = vector_registers / 8;
template <Unit E>
inline constexpr Index strip_cols = tile_packs * lanes<Sum<E>>;

/// About how many tiles a product has.
template <Unit E>
constexpr Index tile_count(Index rows, Index cols) {
  return ceil_div(rows, tile_rows) * ceil_div(cols, strip_cols<E>);
}

/// One block product a b. Only the addresses differ between the terms of a Product.
template <Unit E>
struct Term {
  const std::byte* a;
  const E* b;
};

/// c = start + row_start + the sum of all terms, for a [rows, depth], b [depth, cols] and c [rows, cols].
template <Unit E>
struct Product {
  Index rows = 0, cols = 0;
  Index depth = 0;  // in units
  std::span<const Term<E>> terms{};

  // a is read one unit at a time, so any strides do. They are in bytes, as pairs need not be aligned.
  Index a_row_bytes = 0, a_step_bytes = sizeof(E);
  // b has dense rows, readable up to a whole number of packs. Each `strip_cols` columns start `b_strip` after the last.
  Index b_step = 0, b_strip = strip_cols<E>;

  Sum<E>* c = nullptr;
  Index c_row = 0;
  // Optional. `start` is c itself to accumulate, or a bias for each column with a row stride of 0.
  const Sum<E>* start = nullptr;
  Index start_row = 0;
  const Sum<E>* row_start = nullptr;  // optional: a bias for each row

  // Optional: row i of a, or of c, is the ids[i]-th in memory.
  const std::int32_t *a_ids = nullptr, *c_ids = nullptr;
  bfloat16* rounded_c = nullptr;  // optional, for float sums only: takes the place of c

  Prefetcher* ahead = nullptr;  // optional: takes a step before each tile, unless the product is slender
};

namespace micro_detail {

// NOLINTBEGIN(modernize-avoid-c-arrays): indexed with signed counters

/// Where each row of a tile lies, from where its first would without ids. A tile that is taller than the rows that are
/// left repeats the last of them, which spares compiling one for each height.
template <Wide S>
struct TileRows {
  Index a[tile_rows];  // in bytes
  Index start[tile_rows], c[tile_rows];
  S bias[tile_rows]{};
  Index height = 0;

  template <Unit E>
  PULLBACK_INLINE void move_to(const Product<E>& p, Index first, Index rows) {
    const auto each_row = [rows](const auto& set) __attribute__((always_inline)) {
      PULLBACK_UNROLL
      for (Index i = 0; i < tile_rows; ++i) set(i, std::min(i, rows - 1));
    };
    if (std::exchange(height, rows) != rows)
      each_row(
          [&](Index i, Index row) { a[i] = row * p.a_row_bytes, start[i] = row * p.start_row, c[i] = row * p.c_row; });
    if (p.row_start != nullptr) each_row([&](Index i, Index row) { bias[i] = p.row_start[first + row]; });
    if (p.a_ids != nullptr) gather(a, p.a_ids, first, p.a_row_bytes);
    if (p.c_ids != nullptr) gather(c, p.c_ids, first, p.c_row);
  }

 private:
  PULLBACK_NOINLINE void gather(Index* offsets, const std::int32_t* ids, Index first, Index stride) const {
    for (Index i = 0; i < tile_rows; ++i) offsets[i] = (ids[first + std::min(i, height - 1)] - first) * stride;
  }
};

template <Wide S>
PULLBACK_INLINE Pack<S> broadcast_unit(const std::byte* from) {
  S unit;
  std::memcpy(&unit, from, sizeof unit);
  return unit;
}

/// Fetches the lines that a tile will write.
template <Index Rows, Index Cols, class C>
PULLBACK_INLINE void prefetch_tile(const C* c, const Index* rows) {
  PULLBACK_UNROLL
  for (Index i = 0; i < Rows; ++i) {
    PULLBACK_UNROLL
    for (Index j = 0; j < Cols; j += 64 / Index{sizeof(C)}) __builtin_prefetch(c + rows[i] + j, 1);
  }
}

/// Reads and writes whole packs. All of `start` is read before any of `c` is written.
template <Unit E, Index Rows, Index Packs, class S = Sum<E>>
PULLBACK_NOINLINE void multiply_tile(const Product<E>& p, const TileRows<S>& rows, Index a_offset, Index b_offset,
                                     const S* start, S* c, const Index* c_rows) {
  constexpr Index width = lanes<S>;
  prefetch_tile<Rows, Packs * width>(c, c_rows);
  Pack<S> sums[Rows][Packs];
  Index a_rows[Rows];
  PULLBACK_UNROLL
  for (Index i = 0; i < Rows; ++i) {
    a_rows[i] = rows.a[i];
    const Pack<S> bias = rows.bias[i];
    PULLBACK_UNROLL
    for (Index j = 0; j < Packs; ++j) sums[i][j] = bias;
  }

  const Index a_step = p.a_step_bytes, b_step = p.b_step;
  for (const Term<E>& term : p.terms) {
    const std::byte* a = term.a + a_offset;
    const S* b = reinterpret_cast<const S*>(term.b + b_offset);
    for (Index k = p.depth; k > 0; --k, a += a_step, b += b_step) {
      Pack<S> right[Packs];
      PULLBACK_UNROLL
      for (Index j = 0; j < Packs; ++j) right[j] = in_register(load(b + j * width));
      PULLBACK_UNROLL
      for (Index i = 0; i < Rows; ++i) {
        if (Rows * Packs + Rows + Packs > vector_registers && i == Rows / 2) hold_back_loads();
        const Pack<S> left = broadcast_unit<S>(a + a_rows[i]);
        PULLBACK_UNROLL
        for (Index j = 0; j < Packs; ++j) sums[i][j] = multiply_add<E>(left, right[j], sums[i][j]);
      }
    }
  }

  if (start != nullptr) {
    PULLBACK_UNROLL
    for (Index i = 0; i < Rows; ++i) {
      const S* const from = start + rows.start[i];
      PULLBACK_UNROLL
      for (Index j = 0; j < Packs; ++j) sums[i][j] += load(from + j * width);
    }
  }
  PULLBACK_UNROLL
  for (Index i = 0; i < Rows; ++i) {
    S* const to = c + c_rows[i];
    PULLBACK_UNROLL
    for (Index j = 0; j < Packs; ++j) store(to + j * width, sums[i][j]);
  }
}

/// The height of the tile that computes `rows`. The narrow ones at a product's right edge come in fewer heights.
constexpr Index tile_height(Index rows, Index packs) {
  if (packs == tile_packs && rows != 3) return std::max<Index>(rows, 2);
  return rows <= 4 ? 4 : tile_rows;
}

template <Unit E>
auto tile_for(Index rows, Index cols) {
  static constexpr auto tiles = []<Index... I>(std::integer_sequence<Index, I...>) {
    return std::array{&multiply_tile<E, tile_height(I / tile_packs + 1, I % tile_packs + 1), I % tile_packs + 1>...};
  }(std::make_integer_sequence<Index, tile_rows * tile_packs>{});
  return tiles[to_size(rows - 1) * tile_packs + to_size(cols - 1) / lanes<Sum<E>>];
}

/// Ends a tile whose `sums` could not go straight to c: they are to be rounded, or their last pack is cut short.
template <Real C, class S = Work<C>>
PULLBACK_NOINLINE void finish_tile(const S* sums, const TileRows<S>& rows, Index cols, const S* start, C* c) {
  for (Index i = 0; i < rows.height; ++i, sums += strip_cols<S>) {
    C* const to = c + rows.c[i];
    PULLBACK_UNROLL
    for (Index j = 0; j < strip_cols<S>; j += lanes<S>) {
      if (j >= cols) break;
      const Pack<S> sum = load(sums + j);
      store(to + j, start != nullptr ? sum + load(start + rows.start[i] + j, cols - j) : sum, cols - j);
    }
  }
}

/// The row of tiles that starts at row `first`.
template <Unit E, class S = Sum<E>>
PULLBACK_INLINE void multiply_rows(const Product<E>& p, const TileRows<S>& rows, Index first) {
  constexpr Index strip = strip_cols<E>;
  static constexpr Index spare_rows[tile_rows]{0, strip, 2 * strip, 3 * strip, 4 * strip, 5 * strip};
  alignas(64) S spare[tile_rows * strip];
  const Index a_offset = first * p.a_row_bytes;
  for (Index col = 0, b_offset = 0; col < p.cols; col += strip, b_offset += p.b_strip) {
    if (p.ahead != nullptr) p.ahead->step();
    const Index cols = std::min(strip, p.cols - col), c_offset = first * p.c_row + col;
    const auto tile = tile_for<E>(rows.height, cols);
    const S* const start = p.start != nullptr ? p.start + first * p.start_row + col : nullptr;
    const auto by_way_of_spare = [&](auto* c) __attribute__((always_inline)) {
      tile(p, rows, a_offset, b_offset, nullptr, spare, spare_rows);
      finish_tile(spare, rows, cols, start, c + c_offset);
    };
    if (p.rounded_c != nullptr) {
      prefetch_tile<tile_rows, strip>(p.rounded_c + c_offset, rows.c);
      if constexpr (std::same_as<S, float>) by_way_of_spare(p.rounded_c);
    } else if (cols % lanes<S> != 0) {
      by_way_of_spare(p.c);
    } else {
      tile(p, rows, a_offset, b_offset, start, p.c + c_offset, rows.c);
    }
  }
}

/// Whether a product is so narrow and shallow that setting up each tile would take longer than its multiply-adds.
template <Unit E>
bool is_slender(const Product<E>& p) {
  const bool is_plain = p.terms.size() == 1 && p.a_ids == nullptr && p.c_ids == nullptr && p.row_start == nullptr;
  return is_plain && p.cols <= 2 * lanes<Sum<E>> && p.depth <= (p.cols <= lanes<Sum<E>> ? 32 : 8);
}

/// The first `rows`, which fill whole tiles, of the pack of columns at `col` in the first strip. The sums go straight
/// to c. `p` is a copy, which no store can alias.
template <Unit E, Real C, class S = Sum<E>>
PULLBACK_NOINLINE void multiply_column(const Product<E> p, Index rows, Index col, C* c) {
  const Term<E> term = p.terms[0];
  const Index left = p.cols - col;
  c += col;
  for (Index first = 0; first < rows; first += tile_rows) {
    Pack<S> sums[tile_rows];
    PULLBACK_UNROLL
    for (Pack<S>& sum : sums) sum = 0;
    const std::byte* a = term.a + first * p.a_row_bytes;
    const S* b = reinterpret_cast<const S*>(term.b) + col;
    for (Index k = p.depth; k > 0; --k, a += p.a_step_bytes, b += p.b_step) {
      const Pack<S> right = in_register(load(b));
      PULLBACK_UNROLL
      for (Index i = 0; i < tile_rows; ++i)
        sums[i] = multiply_add<E>(broadcast_unit<S>(a + i * p.a_row_bytes), right, sums[i]);
    }
    if (p.start != nullptr) {
      const S* start = p.start + first * p.start_row + col;
      PULLBACK_UNROLL
      for (Pack<S>& sum : sums) sum += load(start, left), start += p.start_row;
    }
    PULLBACK_UNROLL
    for (const Pack<S>& sum : sums) store(c, sum, left), c += p.c_row;
  }
}

// NOLINTEND(modernize-avoid-c-arrays)

}  // namespace micro_detail

/// Each element is summed in order of term and depth, however the product is cut into tiles.
template <Unit E>
PULLBACK_NOINLINE void multiply(const Product<E>& p) {
  Index first = micro_detail::is_slender(p) ? p.rows - p.rows % tile_rows : 0;
  for (Index col = 0; first > 0 && col < p.cols; col += lanes<Sum<E>>) {
    if (p.rounded_c == nullptr) micro_detail::multiply_column(p, first, col, p.c);
    else if constexpr (std::same_as<Sum<E>, float>) micro_detail::multiply_column(p, first, col, p.rounded_c);
  }
  for (micro_detail::TileRows<Sum<E>> rows; first < p.rows; first += rows.height) {
    // The last 8 rows run faster as 4 + 4 than as 6 + 2.
    const Index left = p.rows - first;
    rows.move_to(p, first, left == 7 || left == 8 ? 4 : std::min(left, tile_rows));
    micro_detail::multiply_rows(p, rows, first);
  }
}

}  // namespace pullback::cpu::inline PULLBACK_ISA
