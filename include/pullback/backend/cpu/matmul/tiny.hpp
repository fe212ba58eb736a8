// Batches of products that are too small to fill a tile. Each lane of a register computes one product.
#pragma once

#include <pullback/backend/cpu/matmul/gemm.hpp>

namespace pullback::cpu::inline PULLBACK_ISA::matmul_detail {

inline Index elements_of(const Gemm& g) { return (g.c.rows + g.c.cols) * g.a.cols + (g.c.rows + 1) * g.c.cols; }

/// Whether moving the elements into lanes costs less than setting up each would: up to 18 x 18 x 18 in 16 lanes.
template <Wide W>
bool is_tiny(const Gemm& g) {
  return elements_of(g) <= 64 * lanes<W>;
}

/// How many tiny products fill about half of L1.
template <Wide W>
Index tiny_run(const Gemm& g) {
  return round_up(ceil_div(Index{16384 / sizeof(W)}, elements_of(g)), lanes<W>);
}

/// How many elements apart the matrices of evenly spaced products lie.
struct Steps {
  Index a, b, c;
};

/// Evenly spaced matrices in a buffer that has the same element of each side by side.
template <Wide W>
class Interleaved {
 public:
  /// Where all are one matrix, a single pack holds each element.
  PULLBACK_NOINLINE Interleaved(W* buffer, const Matrix& first, Index count, Index step)
      : data_(buffer), first_(first), count_(step == 0 ? lanes<W> : count), step_(step) {
    // Elements keep the order that they have in memory.
    row_step = first.has_dense_rows() ? first.cols * pitch() : pitch();
    col_step = first.has_dense_rows() ? pitch() : first.rows * pitch();
    if (!first.has_dense_rows()) first_ = first.transposed();
    if (first_.cols == 1) first_ = first_.transposed();
    if (first_.rows > 1 && first_.is_contiguous()) first_ = first_.joining_rows(first_.rows);
  }

  /// The first element of the matrices in the pack that starts at `lane`.
  W* at(Index lane) const { return step_ == 0 ? data_ : data_ + lane; }
  W* end() const { return data_ + first_.rows * first_.cols * pitch(); }

  void read() const { exchange(true); }
  void write() const { exchange(false); }

  Index row_step, col_step;

 private:
  Index pitch() const { return round_up(count_, lanes<W>); }

  PULLBACK_NOINLINE void exchange(bool reads) const {
    for (Index i = 0; i < first_.rows; ++i) {
      const Matrix theirs{first_.at(i, 0), first_.type, first_.cols, count_, first_.col_stride, step_};
      const Matrix ours = Matrix::of(data_ + i * first_.cols * pitch(), first_.cols, count_, pitch());
      copy(reads ? theirs : ours, reads ? ours : theirs);
    }
  }

  W* data_;
  Matrix first_;
  Index count_, step_;
};

/// `g` is the first of `count` products. `buffer` has room for the elements of all, in whole packs.
template <Wide W>
PULLBACK_NOINLINE void multiply_tiny(const Gemm& g, Index count, const Steps& steps, W* buffer) {
  const Interleaved<W> a(buffer, g.a, count, steps.a), b(a.end(), g.b, count, steps.b), c(b.end(), g.c, count, steps.c),
      bias(c.end(), g.bias, count, 0);
  a.read(), b.read(), bias.read();
  const bool has_bias = g.bias.data != nullptr;
  constexpr std::size_t together = 4;  // columns that share each load of a; a short run repeats its last
  for (Index j = 0, rows = g.c.rows, cols = g.c.cols, depth = g.a.cols; j < cols; j += Index{together}) {
    Index col[together];  // NOLINT(modernize-avoid-c-arrays): nvcc mistranslates a std::array of this size
    for (std::size_t t = 0; t < together; ++t) col[t] = std::min(j + static_cast<Index>(t), cols - 1);
    for (Index lane = 0; lane < count; lane += lanes<W>) {
      for (Index i = 0; i < rows; ++i) {
        std::array<Pack<W>, together> sums;
        PULLBACK_UNROLL
        for (std::size_t t = 0; t < together; ++t) sums[t] = has_bias ? load(bias.at(0) + col[t] * lanes<W>) : 0;
        const W *left = a.at(lane) + i * a.row_step, *right = b.at(lane);
        for (Index k = 0; k < depth; ++k, left += a.col_step, right += b.row_step) {
          PULLBACK_UNROLL
          for (std::size_t t = 0; t < together; ++t)
            sums[t] = fma(load(left), load(right + col[t] * b.col_step), sums[t]);
        }
        PULLBACK_UNROLL
        for (std::size_t t = 0; t < together; ++t) store(c.at(lane) + i * c.row_step + col[t] * c.col_step, sums[t]);
      }
    }
  }
  c.write();
}

}  // namespace pullback::cpu::inline PULLBACK_ISA::matmul_detail
