// A stand-in for the device layer that runs each kernel as a loop on the host. It checks the kernels' arithmetic and
// indexing without a GPU. It checks nothing of the real layer: launches, shuffles, or NVIDIA's libraries.
#pragma once

#include <numeric>
#include <pullback/backend/cuda/memory.hpp>
#include <pullback/backend/cuda/simulated_team.hpp>
#include <pullback/backend/cuda/tasks.hpp>

namespace pullback::cuda {

inline bool is_available() { return true; }
inline void release_memory() {}

/// Keeps each piece of work with its arguments by value, as a CUDA graph does.
class Recording {
 public:
  Recording() = default;
  explicit Recording(const std::function<void()>& f) {
    open = &work_;
    f();
  }

  void launch() const {
    for (const std::function<void()>& run : work_) run();
  }

  static void queue(const std::function<void()>& run) { is_capturing() ? open->push_back(run) : run(); }

 private:
  static inline std::vector<std::function<void()>>* open = nullptr;
  std::vector<std::function<void()>> work_;
};

inline Fault* fault() {
  static Fault the_fault;
  return &the_fault;
}

inline bool is_pending(const Fault* fault) { return fault->state != Fault::None; }

inline void report(Fault* fault, const Rule& rule, Index value, Index position) {
  if (!is_pending(fault)) *fault = {Fault::Written, rule, value, position};
}

inline void wait() {
  require_not_capturing();
  throw_fault(*fault());
}

inline Counted<Storage> allocate(std::size_t bytes) { return lease(bytes, Storage::on_host); }

inline void upload(const void* host, std::byte* to, std::size_t bytes) {
  const auto* const from = static_cast<const std::byte*>(host);
  Recording::queue([to, parcel = std::vector(from, from + bytes)] { std::ranges::copy(parcel, to); });
}

inline void download(const std::byte* from, void* host, std::size_t bytes) {
  wait();
  std::copy_n(from, bytes, static_cast<std::byte*>(host));
}

/// Backwards, so that a kernel which counts on the order shows it.
template <class F>
void for_each(Index count, const F& f) {
  Recording::queue([count, f] {
    for (Index i = count; i > 0;) f(--i);
  });
}

template <class F>
void for_each_row(Index rows, TeamSize team, const F& f) {
  if (team.threads % warp_threads != 0 || team.threads < 1 || team.threads > TeamSize::most)
    fail("for_each_row", "a team cannot have ", team.threads, " threads");
  for_each(rows, [team, f](Index row) { Lanes::run(team.threads, [&](const Team& lane) { f(row, lane); }); });
}

template <class Key>
void sort_pairs(const Key* keys, const std::int32_t* values, Key* sorted_keys, std::int32_t* sorted_values, int count,
                int bits) {
  if (count < 1 || bits < 1 || bits > 64) fail("sort_pairs", "cannot sort ", count, " pairs by ", bits, " bits");
  Recording::queue([=] {
    std::vector<int> order(to_size(count));
    std::iota(order.begin(), order.end(), 0);
    std::ranges::stable_sort(order, {}, [&](int i) { return keys[i] << (64 - bits); });
    for (std::size_t i = 0; i < order.size(); ++i) sorted_keys[i] = keys[order[i]], sorted_values[i] = values[order[i]];
  });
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
  for_each(tiles, [product_of](Index tile) {
    TileProduct p = product_of(tile);
    p.rows = std::min<Index>(p.rows, TileProduct::side), p.cols = std::min<Index>(p.cols, TileProduct::side);
    if (p.rows > 0) multiply_by_loops(p);
  });
}

/// Throws for what BLAS would. It declines 16-bit factors whose lines are an odd number apart, as BLAS may.
[[nodiscard]] inline bool multiply(const DenseProduct& p, const std::byte* a, const std::byte* b, std::byte* c) {
  if (std::min({p.batch, p.rows, p.cols, p.depth}) < 1 || p.batch > 65'535) fail("multiply", "a size is out of range");
  if (p.result != p.factors && p.result != work_type(p.factors)) fail("multiply", "the types do not go together");
  if (is_narrow(p.factors) && (p.a.leading | p.b.leading) % 2 != 0) return false;
  for_each(p.batch, [=](Index i) {
    const auto matrix = [&](const std::byte* data, DType type, const DenseMatrices& m, Index rows, Index cols) {
      if (m.leading < (m.is_row_major ? cols : rows) || m.batch_stride < 0) fail("multiply", "a stride is too short");
      const Matrix by_rows{{const_cast<std::byte*>(data), type}, i * m.batch_stride, m.leading, 1};
      return m.is_row_major ? by_rows : by_rows.transposed();
    };
    multiply_by_loops({matrix(a, p.factors, p.a, p.rows, p.depth), matrix(b, p.factors, p.b, p.depth, p.cols),
                       matrix(c, p.result, {true, p.cols, p.rows * p.cols}, p.rows, p.cols), p.rows, p.cols, p.depth});
  });
  return true;
}

}  // namespace pullback::cuda

#include <pullback/backend/cuda/simulated_dnn.hpp>
