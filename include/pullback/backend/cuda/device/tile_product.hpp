// Products whose sizes only the device knows, which cuBLASLt cannot be given without a wait.
#pragma once

#include <mma.h>

#include <pullback/backend/cuda/device/launch.hpp>

namespace pullback::cuda {
namespace tile_detail {

inline constexpr int side = TileProduct::side, step = 32;
inline constexpr int padding = 8;  // keeps rows on different banks, and a multiple of 16 bytes as wmma needs

/// Fills `to` from a matrix of `rows` by `cols`, with zeros past its edges. Neighbouring threads read neighbours.
template <class W, int Rows, int Cols, class S>
__device__ void stage(const Matrix& from, Index rows, Index cols, S (&to)[Rows][Cols + padding]) {
  const bool runs_down = from.row_stride == 1 && from.col_stride != 1;
  for (int e = static_cast<int>(threadIdx.x); e < Rows * Cols; e += block_threads) {
    const int i = runs_down ? e % Rows : e / Cols, j = runs_down ? e / Rows : e % Cols;
    to[i][j] = convert<S>(i < rows && j < cols ? from.elements.get<W>(from.at(i, j)) : W{0});
  }
}

/// Each thread sums 4 by 4 elements, 16 apart.
template <class W>
struct PlainSums {
  W sums[4][4] = {};

  __device__ static int row(int i) { return static_cast<int>(threadIdx.x) / 16 + 16 * i; }
  __device__ static int col(int j) { return static_cast<int>(threadIdx.x) % 16 + 16 * j; }

  __device__ void add(const W (&a)[side][step + padding], const W (&b)[step][side + padding]) {
    for (int k = 0; k < step; ++k)
      for (int e = 0; e < 16; ++e) sums[e / 4][e % 4] += a[row(e / 4)][k] * b[k][col(e % 4)];
  }

  __device__ void store(const TileProduct& p) const {
    PULLBACK_UNROLL
    for (int e = 0; e < 16; ++e)
      if (row(e / 4) < p.rows && col(e % 4) < p.cols)
        p.c.elements.set(p.c.at(row(e / 4), col(e % 4)), sums[e / 4][e % 4]);
  }
};

/// Each of the eight warps sums 16 by 32 elements on the tensor cores.
template <class S>
struct TensorCoreSums {
  template <class Use, class T, class Order = void>
  using Fragment = nvcuda::wmma::fragment<Use, 16, 16, 16, T, Order>;

  Fragment<nvcuda::wmma::accumulator, float> sums[2];

  __device__ static int row() { return static_cast<int>(threadIdx.x) / warp_threads / 2 * 16; }
  __device__ static int col(int half) { return static_cast<int>(threadIdx.x) / warp_threads % 2 * 32 + 16 * half; }

  __device__ TensorCoreSums() {
    for (auto& sum : sums) nvcuda::wmma::fill_fragment(sum, 0.0F);
  }

  __device__ void add(const S (&a)[side][step + padding], const S (&b)[step][side + padding]) {
    namespace wmma = nvcuda::wmma;
    for (int k = 0; k < step; k += 16) {
      Fragment<wmma::matrix_a, S, wmma::row_major> left;
      wmma::load_matrix_sync(left, &a[row()][k], step + padding);
      for (int half = 0; half < 2; ++half) {
        Fragment<wmma::matrix_b, S, wmma::row_major> right;
        wmma::load_matrix_sync(right, &b[k][col(half)], side + padding);
        wmma::mma_sync(sums[half], left, right, sums[half]);
      }
    }
  }

  __device__ void store(const TileProduct& p) const {
    __shared__ __align__(32) float c[side][side + padding];
    for (int half = 0; half < 2; ++half)
      nvcuda::wmma::store_matrix_sync(&c[row()][col(half)], sums[half], side + padding, nvcuda::wmma::mem_row_major);
    __syncthreads();
    for (int e = static_cast<int>(threadIdx.x); e < side * side; e += block_threads)
      if (e / side < p.rows && e % side < p.cols) p.c.elements.set(p.c.at(e / side, e % side), c[e / side][e % side]);
    __syncthreads();
  }
};

template <class W, class S, class F>
__global__ void __launch_bounds__(block_threads) each_tile(Index tiles, const __grid_constant__ F product_of) {
  __shared__ __align__(32) S a[side][step + padding];
  __shared__ __align__(32) S b[step][side + padding];
  for (Index tile = blockIdx.x; tile < tiles; tile += gridDim.x) {
    const TileProduct p = product_of(tile);
    if (p.rows <= 0) continue;
    std::conditional_t<Wide<S>, PlainSums<W>, TensorCoreSums<S>> sums;
    for (Index k = 0; k < p.depth; k += step) {
      stage<W, side, step>(p.a.from_col(k), p.rows, p.depth - k, a);
      stage<W, step, side>(p.b.from_row(k), p.depth - k, p.cols, b);
      __syncthreads();
      sums.add(a, b);
      __syncthreads();
    }
    sums.store(p);
  }
}

template <class W, class S, class F>
void launch(Index tiles, const F& product_of) {
  each_tile<W, S><<<launch_detail::grid_for(tiles), block_threads, 0, stream()>>>(tiles, product_of);
  check(cudaGetLastError(), "a kernel's launch");
}

}  // namespace tile_detail

/// Queues the TileProduct `product_of(i)` for each i below `tiles`. The factors are rounded to a 16-bit `precision`.
template <Wide W, class F>
void for_each_tile(Index tiles, DType precision, const F& product_of) {
  if (tiles == 0) return;
  if constexpr (std::same_as<W, float>) {
    if (precision == DType::BFloat16) return tile_detail::launch<W, Bf16>(tiles, product_of);
    if (precision == DType::Float16) return tile_detail::launch<W, F16>(tiles, product_of);
  }
  tile_detail::launch<W, W>(tiles, product_of);
}

}  // namespace pullback::cuda
