// Plain descriptions of what kernels ask of the device layer, and of what it reports back.
#pragma once

#include <atomic>
#include <compare>
#include <pullback/backend/cuda/elements.hpp>
#include <pullback/backend/plans/step.hpp>

namespace pullback::cuda {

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
    if (kind == Kind::FiniteGradient) pullback::detail::fail_not_finite(op.data(), parameter, position);
    if (kind == Kind::StepCount) pullback::detail::fail_step_count(op.data(), id);
    if (kind == Kind::Position)
      fail(op.data(), "index ", id, " at position ", position, " is out of range for axis ", detail, " of ", indexed);
    if (kind == Kind::Group)
      fail(op.data(), "row ", position, " has id ", id, ", but the ids here run from ", first, " to ", end - 1);
    fail(op.data(), "target ", id, " at position ", position, " is not one of the ", end, " classes, nor the ignored ",
         detail);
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
