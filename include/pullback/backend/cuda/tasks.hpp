// Plain descriptions of what kernels ask of the device layer, and of what it reports back.
#pragma once

#include <compare>
#include <pullback/backend/cuda/elements.hpp>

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

/// What ids must be, and the words for one that is not.
struct IdRule {
  enum class Kind : std::uint8_t { Position, Group, Target };

  Kind kind;
  Index first, end;
  Index detail = 0;  // the axis of a Position, or the Target that is ignored
  Shape indexed{};
  std::array<char, 48> op{};

  IdRule of(std::string_view name) const {
    IdRule named = *this;
    name.copy(named.op.data(), op.size() - 1);
    return named;
  }

  [[noreturn]] void reject(Index id, Index position) const {
    if (kind == Kind::Position)
      fail(op.data(), "index ", id, " at position ", position, " is out of range for axis ", detail, " of ", indexed);
    if (kind == Kind::Group)
      fail(op.data(), "row ", position, " has id ", id, ", but the ids here run from ", first, " to ", end - 1);
    fail(op.data(), "target ", id, " at position ", position, " is not one of the ", end, " classes, nor the ignored ",
         detail);
  }
};

/// The first bad id that kernels have met since the last wait.
struct Fault {
  enum State : int { None, BeingWritten, Written };

  int state = None;
  IdRule rule{};
  Index id = 0, position = 0;
};

}  // namespace pullback::cuda
