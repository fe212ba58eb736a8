// The two ways to launch a kernel: a thread for each index, or a team of threads for each row.
#pragma once

#include <pullback/backend/cuda/device/runtime.hpp>

namespace pullback::cuda {

/// The threads that share a row: a warp or a block. All of them must make the same calls to `reduce`.
struct Team {
  int lane, size;

  /// Combines one value from each thread, in a fixed order, and gives the result to all.
  template <class W, class Combine>
  __device__ W reduce(W value, const Combine& combine) const {
    for (int distance = warp_threads / 2; distance > 0; distance /= 2)
      value = combine(value, static_cast<W>(__shfl_xor_sync(~0U, value, distance)));
    if (size == warp_threads) return value;
    __shared__ W of_warp[TeamSize::most / warp_threads];
    __syncthreads();  // the last call's readers have finished
    if (lane % warp_threads == 0) of_warp[lane / warp_threads] = value;
    __syncthreads();
    value = of_warp[0];
    for (int warp = 1; warp < size / warp_threads; ++warp) value = combine(value, of_warp[warp]);
    return value;
  }
};

namespace launch_detail {

template <class F>
__global__ void __launch_bounds__(block_threads) each_index(Index count, const __grid_constant__ F f) {
  const Index threads = Index{gridDim.x} * block_threads;
  for (Index i = Index{blockIdx.x} * block_threads + threadIdx.x; i < count; i += threads) f(i);
}

/// A functor that `is_lean` is held to 64 registers, so that twice as many of its threads run at once.
template <class F>
inline constexpr int largest_teams_at_once = requires { requires F::is_lean; } ? 2 : 0;  // 0 leaves it to the compiler

template <class F>
__global__ void __launch_bounds__(TeamSize::most, largest_teams_at_once<F>)
    each_row(Index rows, const __grid_constant__ F f) {
  const Team team{static_cast<int>(threadIdx.x), static_cast<int>(blockDim.x)};
  const Index teams = Index{gridDim.x} * blockDim.y;
  for (Index row = Index{blockIdx.x} * blockDim.y + threadIdx.y; row < rows; row += teams) f(row, team);
}

/// Every kernel loops over whatever its grid does not cover.
inline unsigned grid_for(Index blocks) { return static_cast<unsigned>(std::min<Index>(blocks, 1 << 20)); }

}  // namespace launch_detail

/// Queues `f(i)` for each i below `count`, in no order.
template <class F>
void for_each(Index count, const F& f) {
  using namespace launch_detail;
  if (count == 0) return;
  each_index<<<grid_for(ceil_div(count, block_threads)), block_threads, 0, stream()>>>(count, f);
  check(cudaGetLastError(), "a kernel's launch");
}

/// Queues `f(row, team)` for each row.
template <class F>
void for_each_row(Index rows, TeamSize team, const F& f) {
  using namespace launch_detail;
  if (rows == 0) return;
  // A team of several warps has its block to itself, as its barriers stop the whole block.
  const dim3 block(static_cast<unsigned>(team.threads),
                   team.threads == warp_threads ? block_threads / warp_threads : 1);
  each_row<<<grid_for(ceil_div(rows, block.y)), block, 0, stream()>>>(rows, f);
  check(cudaGetLastError(), "a kernel's launch");
}

/// Whether a kernel before this one has left an error that has yet to be thrown.
__device__ inline bool is_pending(const Fault* fault) {
  return *static_cast<const volatile int*>(&fault->state) != Fault::None;
}

/// Leaves an error for the next wait to throw, unless one is there already.
__device__ inline void report(Fault* fault, const Rule& rule, Index value, Index position) {
  if (atomicCAS(&fault->state, Fault::None, Fault::BeingWritten) != Fault::None) return;
  fault->rule = rule;
  fault->value = value;
  fault->position = position;
  __threadfence_system();
  atomicExch(&fault->state, Fault::Written);
}

}  // namespace pullback::cuda
