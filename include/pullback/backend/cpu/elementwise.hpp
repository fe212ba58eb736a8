// Runs any functor's loop over whole tensors. Strides, other types and threads are handled here, once for all.
#pragma once

#include <pullback/backend/cpu/functor_loop.hpp>
#include <pullback/backend/cpu/tiles.hpp>

namespace pullback::cpu::inline PULLBACK_ISA {
namespace elementwise_detail {

using Views = std::span<const View>;
static_assert(max_operands <= Space::most_views);

/// Whether a functor's loop can read and write dense rows of `type`.
template <class W>
bool is_direct(DType type) {
  return type == dtype_of<W> || (type == DType::BFloat16 && std::same_as<W, float>);
}

/// About how long one operand of one element takes, in sixteenths of a cycle: it streams through the caches.
inline constexpr Index operand_cost = 3;

/// For `operands` that are all dense arrays of one size, or single numbers, which `whole` holds as one row.
template <class W>
PULLBACK_NOINLINE void run_flat(FunctorLoop<W> function, const void* functor, const OperandRows<W>& whole,
                                std::size_t operands) {
  const Chunks chunks = Chunks::balanced(whole.cols, stream_length(whole.cols), 64);
  Crew(chunks.count(), whole.cols * static_cast<Index>(operands) * operand_cost / 16).run([&](Index chunk, int) {
    OperandRows<W> block;
    block.rows = 1;
    block.cols = chunks.size(chunk);
    for (std::size_t i = 0; i < operands; ++i) {
      block.data[i] = whole.data[i] + chunks.begin(chunk) * whole.steps[i];
      block.row_strides[i] = 0;
      block.steps[i] = whole.steps[i];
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
  bool stages = false;
  for (std::size_t i = 0; i < operands; ++i) {
    const View& view = i < outputs ? results[i] : inputs[i - outputs];
    if (!view) continue;
    stages = stages || !is_direct<W>(view.type) || !runs_along_rows(view);
    present[count] = view;
    place[count++] = i;
  }
  stages = stages || present[0].rank() == 0 || present[0].size(-1) < most_lanes<W>;
  // Tiles are smaller where operands will be staged, so that the buffers of two fit in L1.
  const Tiles tiles(std::span(present.data(), count), stages ? 4096 : stream_length(present[0].size()));
  const Crew crew(tiles.count(), present[0].size() * static_cast<Index>(operands) * operand_cost / 8);
  const Index room = round_up(tiles.most_elements(), most_lanes<W>);
  const PerWorker<W> buffers(crew, room * static_cast<Index>(count));

  crew.run([&](Index tile, int worker) {
    const Tiles::Place at = tiles.place(tile);
    const bool flattens = at.cols < most_lanes<W> && at.rows > 1;  // short rows would leave most lanes idle
    const auto buffer = [&](std::size_t i) {
      return Matrix::of(buffers[worker] + room * static_cast<Index>(i), at.rows, at.cols, at.cols);
    };
    OperandRows<W> block;
    block.rows = flattens ? 1 : at.rows;
    block.cols = flattens ? at.rows * at.cols : at.cols;
    std::fill_n(block.data.begin(), outputs, nullptr);
    std::fill_n(block.row_strides.begin(), outputs, 0);
    std::fill_n(block.steps.begin(), outputs, 0);
    for (std::size_t i = 0; i < count; ++i) {
      Matrix source = tiles.of(i, at);
      const bool is_input = place[i] >= outputs, is_one_row = source.row_stride == 0 || at.rows == 1;
      const bool repeats = Wide<W> && is_input && source.col_stride == 0 && (!flattens || is_one_row);
      if (repeats) source.cols = most_lanes<W>;
      if (is_one_row && (!flattens || repeats)) source.rows = 1, source.row_stride = 0;
      if (!is_direct<W>(source.type) || !source.has_dense_rows() || (flattens && source.row_stride != at.cols)) {
        const Matrix staged =
            Matrix::of(buffer(i).template row<W>(0), source.rows, source.cols, source.rows == 1 ? 0 : source.cols);
        if (is_input) copy(source, staged);
        source = staged;
      }
      block.data[place[i]] = source.data;
      block.row_strides[place[i]] = source.row_stride * size_of(source.type);
      block.steps[place[i]] = repeats ? 0 : size_of(source.type);
    }
    function(functor, block);
    for (std::size_t i = 0; i < count && place[i] < outputs; ++i)
      if (block.data[place[i]] == buffer(i).data) copy(buffer(i), tiles.of(i, at));
  });
}

template <class W>
PULLBACK_NOINLINE void run(FunctorLoop<W> function, const void* functor, Views inputs, Views outputs) {
  const View* first = outputs.data();
  while (!*first)
    if (++first == outputs.data() + outputs.size()) return;
  const Index size = first->layout->row_major_size();
  if (size == 0) return first->size() == 0 ? void() : run_tiled<W>(function, functor, inputs, outputs);

  OperandRows<W> block;  // one row of everything
  alignas(64) std::array<std::array<W, most_lanes<W>>, max_operands> numbers;
  block.rows = 1;
  block.cols = size;
  std::size_t count = 0;
  const auto add = [&](const View& view) {
    const std::size_t i = count++;
    block.data[i] = view.data;
    block.row_strides[i] = block.steps[i] = 0;
    if (!view) return true;
    const Index own_size = &view == first ? size : view.layout->row_major_size();
    if (own_size == size) return block.steps[i] = size_of(view.type), is_direct<W>(view.type);
    if (!Wide<W> || own_size != 1 || view.type != dtype_of<W>) return false;
    numbers[i].fill(*view.as<W>());
    block.data[i] = reinterpret_cast<std::byte*>(numbers[i].data());
    return true;
  };
  bool is_flat = true;
  for (const View* view = outputs.data(); is_flat && view != outputs.data() + outputs.size(); ++view)
    is_flat = add(*view);
  for (const View* view = inputs.data(); is_flat && view != inputs.data() + inputs.size(); ++view) is_flat = add(*view);
  if (!is_flat) run_tiled<W>(function, functor, inputs, outputs);
  else if (size > shortest_stream) run_flat<W>(function, functor, block, count);
  else function(functor, block);
}

}  // namespace elementwise_detail

}  // namespace pullback::cpu::inline PULLBACK_ISA
