// Fetching the next blocks of data while the arithmetic on this one runs. The hardware does not: a block's rows are
// short, and nothing reads them until that arithmetic is over.
#pragma once

#include <pullback/backend/cpu/matrix.hpp>

namespace pullback::cpu::inline PULLBACK_ISA {

class Prefetcher {
 public:
  /// Queues a block. One that is sparse in memory is left out, as is any after the third.
  PULLBACK_NOINLINE void add(const Matrix& block) {
    const bool by_rows =
        block.rows == 1 || (block.cols > 1 && std::abs(block.col_stride) <= std::abs(block.row_stride));
    const Matrix m = block.row_ids != nullptr || (by_rows && block.col_ids == nullptr) ? block : block.transposed();
    const Index bytes = size_of(m.type), step = m.col_stride * bytes;
    if (m.rows == 0 || m.cols == 0 || step <= 0 || step > line_bytes || count_ == blocks_.size()) return;
    const Index row_lines = ceil_div(m.cols * step, line_bytes) + 1;  // a row need not start a line
    blocks_[count_++] = {reinterpret_cast<std::uintptr_t>(m.data), m.row_stride * bytes, m.rows, row_lines, m.row_ids};
    lines_ += m.rows * row_lines;
  }

  /// Says how many calls of `step` will follow.
  void spread_over(Index steps) { lines_per_step_ = ceil_div(lines_, std::max<Index>(steps, 1)); }

  PULLBACK_INLINE void step() {
    for (Index left = lines_per_step_; left > 0 && next_ < count_;) {
      Block& block = blocks_[next_];
      const Index end = std::min(block.row_lines, line_ + left);
      const std::uintptr_t row = block.row + (block.ids != nullptr ? to_size(*block.ids * block.row_bytes) : 0);
      for (Index line = line_; line < end; ++line)  // NOLINTNEXTLINE(performance-no-int-to-ptr): may lie past the data
        __builtin_prefetch(reinterpret_cast<const void*>(row + to_size(line * line_bytes)), 0, 2);
      left -= end - line_;
      line_ = end < block.row_lines ? end : 0;
      if (line_ > 0) return;
      if (block.ids != nullptr) ++block.ids;
      else block.row += to_size(block.row_bytes);
      if (--block.rows == 0) ++next_;
    }
  }

 private:
  static constexpr Index line_bytes = 64;

  struct Block {
    std::uintptr_t row;
    Index row_bytes, rows, row_lines;
    const std::int32_t* ids;  // if set, each row is that many rows after `row`
  };

  std::array<Block, 3> blocks_{};
  std::size_t count_ = 0, next_ = 0;
  Index lines_ = 0, lines_per_step_ = 0, line_ = 0;
};

}  // namespace pullback::cpu::inline PULLBACK_ISA
