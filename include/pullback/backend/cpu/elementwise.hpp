// Runs any functor's loop over whole tensors. Strides, other types and threads are handled here, once for all.
#pragma once

#include <pullback/backend/cpu/functor_loop.hpp>
#include <pullback/backend/cpu/tiles.hpp>

namespace pullback::cpu::inline PULLBACK_ISA {
namespace elementwise_detail {

using Views = std::span<const View>;

/// How to reach dense rows of `type` in place, if that can be done.
template <class W>
std::optional<Access> dense_access(DType type) {
  if (type == dtype_of<W>) return Access::Plain;
  if (type == DType::BFloat16 && std::same_as<W, float>) return Access::BFloat16;
  return std::nullopt;
}

/// About how long one operand of one element takes, in sixteenths of a cycle: it streams through the caches.
inline constexpr Index operand_cost = 3;

/// The most elements of dense arrays that make one task.
inline constexpr Index flat_chunk = 8192;

/// For `operands` that are all dense arrays of one size, or single numbers, which `whole` holds as one row.
template <class W>
PULLBACK_NOINLINE void run_flat(FunctorLoop<W> function, const void* functor, const OperandRows<W>& whole,
                                std::size_t operands) {
  const Chunks chunks = Chunks::balanced(whole.cols, flat_chunk, 64);
  Crew(chunks.count(), whole.cols * static_cast<Index>(operands) * operand_cost / 16).run([&](Index chunk, int) {
    OperandRows<W> block;
    block.rows = 1;
    block.cols = chunks.size(chunk);
    block.access = whole.access;
    for (std::size_t i = 0; i < operands; ++i) {
      block.data[i] = whole.row(i, chunks.begin(chunk));
      block.row_strides[i] = 0;
    }
    function(functor, block);
  });
}

template <class W>
PULLBACK_NOINLINE void run_tiled(FunctorLoop<W> function, const void* functor, Views inputs, Views results) {
  const std::size_t outputs = results.size(), operands = outputs + inputs.size();
  std::array<View, max_operands> present;
  std::array<std::size_t, max_operands> place{};
  std::size_t count = 0;
  for (std::size_t i = 0; i < operands; ++i) {
    const View& view = i < outputs ? results[i] : inputs[i - outputs];
    if (!view) continue;
    present[count] = view;
    place[count++] = i;
  }
  const Tiles tiles(std::span(present.data(), count), 4096);  // the buffers of two operands fit in L1
  const Crew crew(tiles.count(), present[0].size() * static_cast<Index>(operands) * operand_cost / 8);
  const Index room = round_up(tiles.most_elements(), 16);
  const PerWorker<W> buffers(crew, room * static_cast<Index>(count));

  crew.run([&](Index tile, int worker) {
    const Tiles::Place at = tiles.place(tile);
    const bool flattens = at.cols < lanes<W> && at.rows > 1;  // short rows would leave most lanes idle
    const auto buffer = [&](std::size_t i) {
      return Matrix::of(buffers[worker] + room * static_cast<Index>(i), at.rows, at.cols, at.cols);
    };
    OperandRows<W> block;
    block.rows = flattens ? 1 : at.rows;
    block.cols = flattens ? at.rows * at.cols : at.cols;
    std::fill_n(block.data.begin(), outputs, nullptr);
    std::fill_n(block.row_strides.begin(), outputs, 0);
    for (std::size_t i = 0; i < count; ++i) {
      Matrix source = tiles.of(i, at);
      const bool is_input = place[i] >= outputs, is_one_row = source.row_stride == 0 || at.rows == 1;
      const bool repeats = Wide<W> && is_input && source.col_stride == 0 && (!flattens || is_one_row);
      if (repeats) source.cols = 1;
      if (is_one_row && (!flattens || repeats)) source.rows = 1, source.row_stride = 0;
      std::optional<Access> access = dense_access<W>(source.type);
      if (repeats ? access != Access::Plain
                  : !access || !source.has_dense_rows() || (flattens && source.row_stride != at.cols)) {
        const Matrix staged =
            Matrix::of(buffer(i).template row<W>(0), source.rows, source.cols, source.rows == 1 ? 0 : source.cols);
        if (is_input) copy(source, staged);
        source = staged, access = Access::Plain;
      }
      block.data[place[i]] = reinterpret_cast<W*>(source.data);
      block.row_strides[place[i]] = source.row_stride * size_of(source.type);
      block.access[place[i]] = repeats ? Access::Repeated : *access;
    }
    function(functor, block);
    for (std::size_t i = 0; i < count && place[i] < outputs; ++i)
      if (block.data[place[i]] == buffer(i).template row<W>(0)) copy(buffer(i), tiles.of(i, at));
  });
}

template <class W>
PULLBACK_NOINLINE void run(FunctorLoop<W> function, const void* functor, Views inputs, Views outputs) {
  const View* first = outputs.data();
  while (!*first)
    if (++first == outputs.data() + outputs.size()) return;
  const Index size = first->layout->row_major_size();
  if (size == 0) return first->size() == 0 ? void() : run_tiled<W>(function, functor, inputs, outputs);

  // One row of everything. Its stride is that of one element, by which run_flat finds its chunks.
  OperandRows<W> block;
  block.rows = 1;
  block.cols = size;
  std::size_t count = 0;
  const auto add = [&](const View& view) {
    const std::size_t i = count++;
    block.data[i] = view.as<W>();
    block.row_strides[i] = 0;
    if (!view) return true;
    const Index own_size = &view == first ? size : view.layout->row_major_size();
    if (own_size != size) {
      block.access[i] = Access::Repeated;
      return Wide<W> && own_size == 1 && view.type == dtype_of<W>;
    }
    block.row_strides[i] = sizeof(W);
    if (view.type == dtype_of<W>) return true;
    block.row_strides[i] = sizeof(bfloat16);
    block.access[i] = Access::BFloat16;
    return dense_access<W>(view.type).has_value();
  };
  bool is_flat = true;
  for (const View* view = outputs.data(); is_flat && view != outputs.data() + outputs.size(); ++view)
    is_flat = add(*view);
  for (const View* view = inputs.data(); is_flat && view != inputs.data() + inputs.size(); ++view) is_flat = add(*view);
  if (!is_flat) run_tiled<W>(function, functor, inputs, outputs);
  else if (size > flat_chunk) run_flat<W>(function, functor, block, count);
  else function(functor, block);
}

}  // namespace elementwise_detail

}  // namespace pullback::cpu::inline PULLBACK_ISA
