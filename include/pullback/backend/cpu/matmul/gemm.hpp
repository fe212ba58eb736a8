// One matrix product, as the kernels of this folder take it.
#pragma once

#include <pullback/backend/cpu/matrix.hpp>

namespace pullback::cpu::inline PULLBACK_ISA {

/// c = a b + bias, in any types and layouts. `bias` is one row, or has no data.
struct Gemm {
  Matrix a, b, c, bias{};

  /// The product that gives a block of c.
  PULLBACK_NOINLINE Gemm block(Index first_row, Index rows, Index first_col, Index cols) const {
    return {a.row_range(first_row, rows), b.col_range(first_col, cols),
            c.row_range(first_row, rows).col_range(first_col, cols),
            bias.data != nullptr ? bias.col_range(first_col, cols) : bias};
  }

  /// The product over a part of the depth.
  PULLBACK_NOINLINE Gemm through(Index first, Index depth) const {
    return {a.col_range(first, depth), b.row_range(first, depth), c, bias};
  }
};

}  // namespace pullback::cpu::inline PULLBACK_ISA
