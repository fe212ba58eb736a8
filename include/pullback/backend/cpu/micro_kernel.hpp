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
  bfloat16* rounded_c = nullptr;  // optional, for pairs only: takes the place of c

  Prefetcher* ahead = nullptr;  // optional: takes a step before each tile
};

namespace micro_detail {

template <Unit E, Index Rows, Index Packs>
PULLBACK_NOINLINE void multiply_tile(const Product<E>& p, Index row, Index strip) {
  using S = Sum<E>;
  constexpr Index width = lanes<S>;
  const Index col = strip * strip_cols<E>;
  const auto c_at = [row, col, ids = p.c_ids, c_row = p.c_row](Index i) {
    return (ids != nullptr ? ids[row + i] : row + i) * c_row + col;
  };
  const auto with_c = [&p](const auto& f) __attribute__((always_inline)) {
    if constexpr (!Wide<E>) {
      if (p.rounded_c != nullptr) return f(p.rounded_c);
    }
    f(p.c);
  };
  with_c([&]<class C>(C* c) __attribute__((always_inline)) {
    PULLBACK_UNROLL
    for (Index i = 0; i < Rows; ++i) {
      PULLBACK_UNROLL
      for (Index j = 0; j < Packs; j += Wide<C> ? 1 : 2) __builtin_prefetch(c + c_at(i) + j * width, 1);
    }
  });

  if (p.ahead != nullptr) p.ahead->step();
  // NOLINTBEGIN(modernize-avoid-c-arrays): indexed with signed counters
  Pack<S> sums[Rows][Packs];
  Index a_rows[Rows];  // in bytes from the first
  PULLBACK_UNROLL
  for (Index i = 0; i < Rows; ++i) {
    const Pack<S> first = p.row_start != nullptr ? p.row_start[row + i] : S{0};
    PULLBACK_UNROLL
    for (Index j = 0; j < Packs; ++j) sums[i][j] = first;
    a_rows[i] = (p.a_ids != nullptr ? p.a_ids[row + i] - p.a_ids[row] : i) * p.a_row_bytes;
  }

  const Index a_first = (p.a_ids != nullptr ? p.a_ids[row] : row) * p.a_row_bytes;
  const Index a_step = p.a_step_bytes, b_step = p.b_step;
  for (const Term<E>& term : p.terms) {
    const std::byte* a = term.a + a_first;
    const S* b = reinterpret_cast<const S*>(term.b + strip * p.b_strip);
    for (Index k = p.depth; k > 0; --k, a += a_step, b += b_step) {
      Pack<S> right[Packs];
      PULLBACK_UNROLL
      for (Index j = 0; j < Packs; ++j) right[j] = in_register(load(b + j * width));
      PULLBACK_UNROLL
      for (Index i = 0; i < Rows; ++i) {
        S unit;
        std::memcpy(&unit, a + a_rows[i], sizeof unit);
        const Pack<S> left = unit;
        PULLBACK_UNROLL
        for (Index j = 0; j < Packs; ++j) {
          if constexpr (Wide<E>) sums[i][j] = fma(left, right[j], sums[i][j]);
          else sums[i][j] = dot_pairs(left, right[j], sums[i][j]);
        }
      }
    }
  }

  const Index last = p.cols - col - (Packs - 1) * width;  // only the last pack can be cut short
  if (p.start != nullptr) {
    const S* start = p.start + row * p.start_row + col;
    PULLBACK_UNROLL
    for (Index i = 0; i < Rows; ++i) {
      PULLBACK_UNROLL
      for (Index j = 0; j < Packs; ++j)
        sums[i][j] += load(start + i * p.start_row + j * width, j + 1 < Packs ? width : last);
    }
  }
  with_c([&](auto* c) __attribute__((always_inline)) {
    PULLBACK_UNROLL
    for (Index i = 0; i < Rows; ++i) {
      auto* const to = c + c_at(i);
      PULLBACK_UNROLL
      for (Index j = 0; j < Packs; ++j) store(to + j * width, sums[i][j], j + 1 < Packs ? width : last);
    }
  });
  // NOLINTEND(modernize-avoid-c-arrays)
}

template <Unit E, Index Rows>
void multiply_rows(const Product<E>& p, Index row) {
  static constexpr auto tiles = []<Index... Less>(std::integer_sequence<Index, Less...>) {
    return std::array{&multiply_tile<E, Rows, Less + 1>...};
  }(std::make_integer_sequence<Index, tile_packs>{});
  for (Index strip = 0, left = ceil_div(p.cols, lanes<Sum<E>>); left > 0; ++strip, left -= tile_packs)
    tiles[to_size(std::min(left, tile_packs) - 1)](p, row, strip);
}

}  // namespace micro_detail

/// Each element is summed in order of term and depth, however the product is cut into tiles.
template <Unit E>
PULLBACK_NOINLINE void multiply(const Product<E>& p) {
  using micro_detail::multiply_rows;
  Index row = 0;
  // The last 8 rows run faster as 4 + 4 than as 6 + 2.
  for (; p.rows - row >= tile_rows && p.rows - row != 8; row += tile_rows) multiply_rows<E, tile_rows>(p, row);
  if (p.rows - row == 5) return multiply_rows<E, 5>(p, row);
  for (; p.rows - row >= 4; row += 4) multiply_rows<E, 4>(p, row);
  for (; p.rows - row >= 2; row += 2) multiply_rows<E, 2>(p, row);
  if (row < p.rows) multiply_rows<E, 1>(p, row);
}

}  // namespace pullback::cpu::inline PULLBACK_ISA
