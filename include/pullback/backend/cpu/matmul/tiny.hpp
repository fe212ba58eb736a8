// Batches of products that are too small to fill a tile. Each lane of a register computes one product.
#pragma once

#include <pullback/backend/cpu/matmul/gemm.hpp>

namespace pullback::cpu::inline PULLBACK_ISA::matmul_detail {

inline Index elements_of(const Gemm& g) { return (g.c.rows + g.c.cols) * g.a.cols + g.c.rows * g.c.cols; }

/// Up to about 12 x 12 x 12, moving the elements into lanes costs less than setting up each product does.
inline bool is_tiny(const Gemm& g) {
  return g.bias.data == nullptr && elements_of(g) <= 512 && g.c.rows * g.c.cols * g.a.cols <= 2048;
}

/// How many tiny products fill about half of L1.
template <Wide W>
Index tiny_run(const Gemm& g) {
  return round_up(ceil_div(Index{16384 / sizeof(W)}, elements_of(g)), lanes<W>);
}

/// Products that lie evenly spaced in memory. Steps are in elements.
struct Run {
  Index count, a_step, b_step, c_step;
};

/// A run of matrices in a buffer that has the same element of each side by side.
template <Wide W>
struct Interleaved {
  W* data;
  Index row_step, col_step;

  /// Elements keep the order that they have in `like`.
  Interleaved(W* buffer, const Matrix& like, Index pitch)
      : data(buffer),
        row_step(like.has_dense_rows() ? like.cols * pitch : pitch),
        col_step(like.has_dense_rows() ? pitch : like.rows * pitch) {}

  /// Copies from, or else to, `count` matrices that lie `step` apart.
  PULLBACK_NOINLINE void exchange(const Matrix& first, Index count, Index step, bool reads) const {
    Matrix m = first.has_dense_rows() ? first : first.transposed();
    if (m.cols == 1) m = m.transposed();
    if (m.rows > 1 && m.is_contiguous()) m = m.joining_rows(m.rows);
    const Index pitch = round_up(count, lanes<W>);
    for (Index i = 0; i < m.rows; ++i) {
      const Matrix theirs{m.at(i, 0), m.type, m.cols, count, m.col_stride, step};
      const Matrix ours = Matrix::of(data + i * m.cols * pitch, m.cols, count, pitch);
      copy(reads ? theirs : ours, reads ? ours : theirs);
    }
  }
};

/// `g` is the run's first product. `buffer` has room for the elements of all, in whole packs.
template <Wide W>
PULLBACK_NOINLINE void multiply_tiny(const Gemm& g, const Run& run, W* buffer) {
  const Index rows = g.c.rows, cols = g.c.cols, depth = g.a.cols, pitch = round_up(run.count, lanes<W>);
  const Interleaved<W> a(buffer, g.a, pitch), b(a.data + rows * depth * pitch, g.b, pitch),
      c(b.data + depth * cols * pitch, g.c, pitch);
  a.exchange(g.a, run.count, run.a_step, true);
  b.exchange(g.b, run.count, run.b_step, true);
  for (Index lane = 0; lane < pitch; lane += lanes<W>) {
    for (Index i = 0; i < rows; ++i) {
      for (Index j = 0; j < cols; ++j) {
        const W *left = a.data + i * a.row_step + lane, *right = b.data + j * b.col_step + lane;
        Pack<W> sum = 0;
        for (Index k = 0; k < depth; ++k) sum = fma(load(left + k * a.col_step), load(right + k * b.row_step), sum);
        store(c.data + i * c.row_step + j * c.col_step + lane, sum);
      }
    }
  }
  c.exchange(g.c, run.count, run.c_step, false);
}

}  // namespace pullback::cpu::inline PULLBACK_ISA::matmul_detail
