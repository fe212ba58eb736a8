// Plain descriptions of what kernels ask of the device layer, and of what it reports back.
#pragma once

#include <atomic>
#include <compare>
#include <pullback/backend/cuda/elements.hpp>
#include <pullback/backend/plans/ids.hpp>
#include <pullback/backend/plans/step.hpp>

namespace pullback::cuda {

inline constexpr int warp_threads = 32, block_threads = 256;

/// The threads that an H100's 132 multiprocessors run at once, at 128 registers each. Work is split by this and not by
/// the device in use, so that sums keep their order.
inline constexpr Index resident_threads = 132 * 512;

/// The threads that share a row: whole warps.
struct TeamSize {
  static constexpr int most = 512;

  int threads;

  static TeamSize at_least(Index threads) { return {static_cast<int>(ceil_div(threads, warp_threads) * warp_threads)}; }
  /// For a kernel that takes quads.
  static TeamSize for_width(Index width) { return {width < quad * block_threads ? warp_threads : block_threads}; }
};

/// How each matrix of a batch lies in memory, in the terms of BLAS.
struct DenseMatrices {
  bool is_row_major;  // or else column-major
  Index leading;      // the step from one row, or column, to the next
  Index batch_stride;

  friend auto operator<=>(const DenseMatrices&, const DenseMatrices&) = default;
};

/// c [batch,rows,cols] = a [batch,rows,depth] b [batch,depth,cols], where no size is zero and c is row-major. It holds
/// the factors' type or its Work type.
struct DenseProduct {
  Index batch, rows, cols, depth;
  DType factors, result;
  DenseMatrices a, b;

  friend auto operator<=>(const DenseProduct&, const DenseProduct&) = default;
};

/// c [rows,cols] = a [rows,depth] b [depth,cols], of which one block of threads computes at most the first `side` rows
/// and columns. It does nothing unless `rows` is positive.
struct TileProduct {
  static constexpr int side = 64;

  Matrix a, b, c;
  Index rows, cols, depth;
};

/// The bytes that cuDNN's arrays are aligned to.
inline constexpr Index dnn_alignment = 16;

/// How an array of four axes lies in memory.
struct Array4 {
  DType type = DType::Float32;
  std::array<Index, 4> sizes{}, strides{};

  static Array4 dense(DType type, const std::array<Index, 4>& sizes) {
    return {type, sizes, {sizes[1] * sizes[2] * sizes[3], sizes[2] * sizes[3], sizes[3], 1}};
  }
  Array4 as(DType other) const { return {other, sizes, strides}; }
  Array4 transposed() const {
    return {type, {sizes[0], sizes[1], sizes[3], sizes[2]}, {strides[0], strides[1], strides[3], strides[2]}};
  }

  friend auto operator<=>(const Array4&, const Array4&) = default;
};

/// Attention over [B,H,L,D] in 16 bits, in which every query sees a key. The last query stands at the last key.
struct FlashAttention {
  Array4 query, key, value, output;
  float scale;
  Index most_behind, most_ahead;  // how far from a query its keys lie; negative for any distance
  bool is_backward = false;
  Array4 doutput{}, dquery{}, dkey{}, dvalue{};

  Index queries() const { return query.sizes[2]; }
  Index keys() const { return key.sizes[2]; }

  friend auto operator<=>(const FlashAttention&, const FlashAttention&) = default;
};

/// y [B,N,1,M] is the cross-correlation of x [B,C,1,L] with w [N,C/groups,1,K]. Either of those can be the result
/// instead, as the gradient of its side.
struct DenseConvolution {
  enum class Result : std::uint8_t { X, W, Y };

  Result result;
  Array4 x, w, y;
  Index stride, dilation, left, right;
  bool allows_tensor_cores;
  bool adds_to_result = false;

  friend auto operator<=>(const DenseConvolution&, const DenseConvolution&) = default;
};

/// What a value on the device must be, and the words for one that is not.
struct Rule {
  enum class Kind : std::uint8_t { Position, Group, Target, FiniteGradient, StepCount };

  Kind kind;
  Index first = 0, end = 0;  // of the ids
  Index detail = 0;          // the axis of a Position, or the Target that is ignored
  Shape indexed{};
  std::array<char, 48> op{};
  const char* parameter = nullptr;  // on the host, for as long as the process lives

  Rule of(std::string_view name) const {
    Rule named = *this;
    name.copy(named.op.data(), op.size() - 1);
    return named;
  }

  [[noreturn]] void reject(Index id, Index position) const {
    namespace words = pullback::detail;
    if (kind == Kind::Position) words::fail_index(op.data(), id, position, detail, indexed);
    if (kind == Kind::Group) words::fail_group_id(op.data(), id, position, first, end);
    if (kind == Kind::Target) words::fail_target(op.data(), id, position, end, detail);
    if (kind == Kind::StepCount) words::fail_step_count(op.data(), id);
    words::fail_not_finite(op.data(), parameter, position);
  }
};

/// The first error that kernels have met since the last wait.
struct Fault {
  enum State : int { None, BeingWritten, Written };

  int state = None;
  Rule rule{};
  Index value = 0, position = 0;
};

/// How many errors have come late: from a wait, or from a replay that was not launched.
PULLBACK_SHARED inline constinit std::atomic<Index> late_errors{0};

/// Throws the error that kernels have left, if they have.
inline void throw_fault(Fault& fault) {
  const std::atomic_ref state(fault.state);
  if (state != Fault::Written) return;
  const Fault found = fault;
  ++late_errors;
  state = Fault::None;
  found.rule.reject(found.value, found.position);
}

}  // namespace pullback::cuda
