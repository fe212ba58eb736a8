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

  Prefetcher* ahead = nullptr;  // optional: takes a step before each tile
};

namespace micro_detail {

// NOLINTBEGIN(modernize-avoid-c-arrays): indexed with signed counters

/// Where each row of a tile lies. A tile that is taller than the rows that are left repeats the last of
/// them, which spares compiling one for each height.
template <Wide S>
struct TileRows {
  Index a[tile_rows];  // in bytes
  Index start[tile_rows], c[tile_rows];
  S bias[tile_rows];
};

/// Reads and writes whole packs. All of `start` is read before any of `c` is written.
template <Unit E, Index Rows, Index Packs, class S = Sum<E>>
PULLBACK_NOINLINE void multiply_tile(const Product<E>& p, const TileRows<S>& rows, Index a_offset, Index b_offset,
                                     const S* start, S* c, const Index* c_rows) {
  constexpr Index width = lanes<S>;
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
        S unit;
        std::memcpy(&unit, a + a_rows[i], sizeof unit);
        const Pack<S> left = unit;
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

/// Tiles have even heights. Fewer than 8 sums take as long as 8, so those get a taller one.
template <Unit E>
auto tile_for(Index rows, Index packs) {
  static constexpr auto tiles = []<Index... I>(std::integer_sequence<Index, I...>) {
    constexpr auto height = [](Index least, Index width) {
      return std::clamp(round_up(ceil_div(8, width), 2), least, tile_rows);
    };
    return std::array{&multiply_tile<E, height(I / tile_packs * 2 + 2, I % tile_packs + 1), I % tile_packs + 1>...};
  }(std::make_integer_sequence<Index, tile_rows / 2 * tile_packs>{});
  return tiles[to_size(rows - 1) / 2 * tile_packs + to_size(packs - 1)];
}

/// Ends a tile whose `sums` could not go straight to c: they are to be rounded, or their last pack is cut short.
template <Real C, class S = Work<C>>
PULLBACK_NOINLINE void finish_tile(const S* sums, const TileRows<S>& rows, Index height, Index cols, const S* start,
                                   C* c) {
  for (Index i = 0; i < height; ++i, sums += strip_cols<S>) {
    C* const to = c + rows.c[i];
    PULLBACK_UNROLL
    for (Index j = 0; j < strip_cols<S>; j += lanes<S>) {
      if (j >= cols) break;
      const Pack<S> sum = load(sums + j);
      store(to + j, start != nullptr ? sum + load(start + rows.start[i] + j, cols - j) : sum, cols - j);
    }
  }
}

template <class C>
PULLBACK_INLINE void prefetch_tile(const C* c, const Index* rows, Index cols) {
  for (Index j = 0; j < cols; j += 64 / Index{sizeof(C)}) {
    PULLBACK_UNROLL
    for (Index i = 0; i < tile_rows; ++i) __builtin_prefetch(c + rows[i] + j, 1);
  }
}

/// One row of tiles, which lies `below` rows below where `rows` says.
template <Unit E, class S = Sum<E>>
PULLBACK_INLINE void multiply_rows(const Product<E>& p, const TileRows<S>& rows, Index below, Index height) {
  constexpr Index strip = strip_cols<E>;
  static constexpr Index spare_rows[tile_rows]{0, strip, 2 * strip, 3 * strip, 4 * strip, 5 * strip};
  alignas(64) S spare[tile_rows * strip];
  const bool rounds = p.rounded_c != nullptr;
  const Index a_offset = below * p.a_row_bytes;
  for (Index col = 0, b_offset = 0; col < p.cols; col += strip, b_offset += p.b_strip) {
    const Index cols = std::min(strip, p.cols - col), packs = (cols + lanes<S> - 1) / lanes<S>;
    const Index c_offset = below * p.c_row + col;
    if (rounds) prefetch_tile(p.rounded_c + c_offset, rows.c, cols);
    else prefetch_tile(p.c + c_offset, rows.c, cols);
    if (p.ahead != nullptr) p.ahead->step();
    const auto tile = tile_for<E>(height, packs);
    const S* const start = p.start != nullptr ? p.start + below * p.start_row + col : nullptr;
    if (!rounds && cols == packs * lanes<S>) {
      tile(p, rows, a_offset, b_offset, start, p.c + c_offset, rows.c);
      continue;
    }
    tile(p, rows, a_offset, b_offset, nullptr, spare, spare_rows);
    if (!rounds) finish_tile(spare, rows, height, cols, start, p.c + c_offset);
    else if constexpr (std::same_as<S, float>) finish_tile(spare, rows, height, cols, start, p.rounded_c + c_offset);
  }
}

// NOLINTEND(modernize-avoid-c-arrays)

}  // namespace micro_detail

/// Each element is summed in order of term and depth, however the product is cut into tiles.
template <Unit E>
PULLBACK_NOINLINE void multiply(const Product<E>& p) {
  // Without these, all tiles of one height have the same TileRows.
  const bool rows_differ = p.a_ids != nullptr || p.c_ids != nullptr || p.row_start != nullptr;
  micro_detail::TileRows<Sum<E>> rows;
  for (Index first = 0, height = 0, below = 0; first < p.rows; first += height, below += height) {
    // The last 8 rows run faster as 4 + 4 than as 6 + 2.
    const Index left = p.rows - first;
    const Index before = std::exchange(height, left == 7 || left == 8 ? 4 : std::min(left, tile_rows));
    if (rows_differ || height != before) {
      below = 0;
      PULLBACK_UNROLL
      for (Index i = 0; i < tile_rows; ++i) {
        const Index row = first + std::min(i, height - 1);
        rows.a[i] = (p.a_ids != nullptr ? p.a_ids[row] : row) * p.a_row_bytes;
        rows.start[i] = row * p.start_row;
        rows.c[i] = (p.c_ids != nullptr ? p.c_ids[row] : row) * p.c_row;
        rows.bias[i] = p.row_start != nullptr ? p.row_start[row] : 0;
      }
    }
    micro_detail::multiply_rows(p, rows, below, height);
  }
}

}  // namespace pullback::cpu::inline PULLBACK_ISA
