// A stand-in for the device layer that runs each kernel as a loop on the host. It checks the kernels' arithmetic and
// indexing without a GPU. It checks nothing of the real layer: launches, teams of many threads, cuBLASLt, CUB, graphs.
#pragma once

#include <numeric>
#include <pullback/backend/cuda/tasks.hpp>
#include <pullback/core/storage.hpp>

namespace pullback::cuda {

inline bool is_available() { return true; }
inline void release_memory() {}

inline Fault* fault() {
  static Fault the_fault;
  return &the_fault;
}

inline void report(Fault* fault, const IdRule& rule, Index id, Index position) {
  *fault = {Fault::Written, rule, id, position};
}

inline void wait() {
  const Fault found = std::exchange(*fault(), {});
  if (found.state == Fault::Written) found.rule.reject(found.id, found.position);
}

inline Counted<Storage> allocate(std::size_t bytes) { return Storage::on_host(bytes); }

inline void upload(const void* host, std::byte* to, std::size_t bytes) {
  std::copy_n(static_cast<const std::byte*>(host), bytes, to);
}

inline void download(const std::byte* from, void* host, std::size_t bytes) {
  std::copy_n(from, bytes, static_cast<std::byte*>(host));
  wait();
}

struct Team {
  int lane = 0, size = 1;

  template <class W, class Combine>
  W reduce(W value, const Combine& /*combine*/) const {
    return value;
  }
};

/// Backwards, so that a kernel which counts on the order shows it.
template <class F>
void for_each(Index count, const F& f) {
  while (count > 0) f(--count);
}

template <class F>
void for_each_row(Index rows, Index /*width*/, const F& f) {
  for_each(rows, [&](Index row) { f(row, Team{}); });
}

template <class Key>
void sort_pairs(const Key* keys, const std::int32_t* values, Key* sorted_keys, std::int32_t* sorted_values, int count,
                int bits) {
  if (count < 1 || bits < 1 || bits > 64) fail("sort_pairs", "cannot sort ", count, " pairs by ", bits, " bits");
  std::vector<int> order(to_size(count));
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, {}, [&](int i) { return keys[i] << (64 - bits); });
  for (const int i : order) *sorted_keys++ = keys[i], *sorted_values++ = values[i];
}

inline void multiply_by_loops(const TileProduct& p) {
  const auto rows_of = [&](const Matrix& m, Index rows) {
    std::vector<double> values;
    for (Index i = 0; i < rows; ++i)
      for (Index k = 0; k < p.depth; ++k) values.push_back(m.elements.get<double>(m.at(i, k)));
    return values;
  };
  const std::vector<double> a = rows_of(p.a, p.rows), b = rows_of(p.b.transposed(), p.cols);
  for (Index i = 0; i < p.rows; ++i) {
    for (Index j = 0; j < p.cols; ++j) {
      const double *row = a.data() + i * p.depth, *col = b.data() + j * p.depth;
      p.c.elements.set(p.c.at(i, j), std::inner_product(row, row + p.depth, col, 0.0));
    }
  }
}

template <Wide W, class F>
void for_each_tile(Index tiles, DType /*precision*/, const F& product_of) {
  for_each(tiles, [&](Index tile) {
    TileProduct p = product_of(tile);
    p.rows = std::min<Index>(p.rows, TileProduct::side), p.cols = std::min<Index>(p.cols, TileProduct::side);
    if (p.rows > 0) multiply_by_loops(p);
  });
}

/// Refuses what BLAS would.
inline void multiply(const DenseProduct& p, const std::byte* a, const std::byte* b, std::byte* c) {
  if (std::min({p.batch, p.rows, p.cols, p.depth}) < 1 || p.batch > 65'535) fail("multiply", "a size is out of range");
  if (p.result != p.factors && p.result != work_type(p.factors)) fail("multiply", "the types do not go together");
  for_each(p.batch, [&](Index i) {
    const auto matrix = [&](const std::byte* data, DType type, const DenseMatrices& m, Index rows, Index cols) {
      if (m.leading < (m.is_row_major ? cols : rows) || m.batch_stride < 0) fail("multiply", "a stride is too short");
      const Matrix by_rows{{const_cast<std::byte*>(data), type}, i * m.batch_stride, m.leading, 1};
      return m.is_row_major ? by_rows : by_rows.transposed();
    };
    multiply_by_loops({matrix(a, p.factors, p.a, p.rows, p.depth), matrix(b, p.factors, p.b, p.depth, p.cols),
                       matrix(c, p.result, {true, p.cols, p.rows * p.cols}, p.rows, p.cols), p.rows, p.cols, p.depth});
  });
}

}  // namespace pullback::cuda
