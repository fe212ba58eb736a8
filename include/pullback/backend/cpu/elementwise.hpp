// Elementwise functors. A functor compiles to one short loop over dense rows; strides, other types and threads are
// handled once for all of them.
#pragma once

#include <pullback/backend/cpu/simd_maths.hpp>
#include <pullback/backend/cpu/tiles.hpp>

namespace pullback::cpu::inline PULLBACK_ISA {
namespace elementwise_detail {

inline constexpr std::size_t max_operands = 24;

/// How the loop reaches an operand. It branches on this, which costs less than a second pass or a second copy of the
/// code.
enum class Access : std::uint8_t {
  Plain,
  Repeated,  // one W for the whole row
  BFloat16
};

/// Rows of each operand, the outputs first. An absent output is null.
template <class W>
struct Block {
  Index rows, cols;
  std::array<W*, max_operands> data;
  std::array<Index, max_operands> row_strides;  // in bytes
  std::array<Access, max_operands> access{};

  W* row(std::size_t operand, Index i) const {
    return reinterpret_cast<W*>(reinterpret_cast<std::byte*>(data[operand]) + i * row_strides[operand]);
  }

  void set(std::size_t operand, const Matrix& rows_of, Access how) {
    data[operand] = reinterpret_cast<W*>(rows_of.data);
    row_strides[operand] = rows_of.row_stride * size_of(rows_of.type);
    access[operand] = how;
  }
};

/// How to reach dense rows of `type` in place, if that can be done.
template <class W>
std::optional<Access> dense_access(DType type) {
  if (type == dtype_of<W>) return Access::Plain;
  if (type == DType::BFloat16 && std::same_as<W, float>) return Access::BFloat16;
  return std::nullopt;
}

template <class W>
PULLBACK_INLINE auto read(const W* row, Access access, Index j, Index left) {
  if constexpr (Wide<W>) {
    if (access == Access::Plain) return load(row + j, left);
    if constexpr (std::same_as<W, float>) {
      if (access == Access::BFloat16) return load(reinterpret_cast<const bfloat16*>(row) + j, left);
    }
    return Pack<W>(*row);
  } else {
    return row[j];
  }
}

template <class W, class Value>
PULLBACK_INLINE void write(W* row, Access access, Index j, Index left, Value value) {
  if constexpr (std::same_as<W, float>) {
    if (access == Access::BFloat16) return store(reinterpret_cast<bfloat16*>(row) + j, value, left);
  }
  if constexpr (Wide<W>) store(row + j, value, left);
  else row[j] = value;
}

using Views = std::span<const View>;

template <class W>
using BlockFunction = void (*)(const void* functor, const Block<W>&);

/// What a functor gave for one output, as a number: a comparison counts as 1 or 0.
template <class W, class Result>
PULLBACK_INLINE auto as_number(const Result& result) {
  if constexpr (!Wide<W>) return static_cast<W>(result);
  else if constexpr (std::same_as<Result, Mask<W>>) return select(result, 1, 0);
  else return Pack<W>(result);
}

template <class W, class F, std::size_t... In, std::size_t... Out>
PULLBACK_INLINE void run_block(const F f, const Block<W>& block, std::index_sequence<In...> /*inputs*/,
                               std::index_sequence<Out...> /*outputs*/) {
  constexpr std::size_t outputs = sizeof...(Out);
  const Index cols = block.cols;
  const std::array<Access, outputs + sizeof...(In)> access{block.access[Out]..., block.access[outputs + In]...};
  for (Index i = 0; i < block.rows; ++i) {
    const std::array<W*, outputs> to{block.row(Out, i)...};
    const std::array<const W*, sizeof...(In)> from{block.row(outputs + In, i)...};
    for (Index j = 0; j < cols; j += Wide<W> ? lanes<W> : 1) {
      const auto put = [&](W* row, Access how, const auto& result) {
        if (outputs == 1 || row != nullptr) write(row, how, j, cols - j, as_number<W>(result));
      };
      const auto results = f(read(from[In], access[outputs + In], j, cols - j)...);
      if constexpr (requires { results[0]; }) (put(to[Out], access[Out], results[Out]), ...);
      else put(to[0], access[0], results);
    }
  }
}

template <class W, class F, std::size_t Inputs, std::size_t Outputs>
PULLBACK_FLATTEN void block_function(const void* functor, const Block<W>& block) {
#ifndef __CUDA_ARCH__  // nvcc's pass for the device refuses a pack in any functor that the device could run
  run_block(*static_cast<const F*>(functor), block, std::make_index_sequence<Inputs>{},
            std::make_index_sequence<Outputs>{});
#endif
}

/// About how long one operand of one element takes, in sixteenths of a cycle: it streams through the caches.
inline constexpr Index operand_cost = 3;

/// The most elements of dense arrays that make one task.
inline constexpr Index flat_chunk = 8192;

/// For `operands` that are all dense arrays of one size, or single numbers, which `whole` holds as one row.
template <class W>
PULLBACK_NOINLINE void run_flat(BlockFunction<W> function, const void* functor, const Block<W>& whole,
                                std::size_t operands) {
  const Chunks chunks = Chunks::balanced(whole.cols, flat_chunk, 64);
  Crew(chunks.count(), whole.cols * static_cast<Index>(operands) * operand_cost / 16).run([&](Index chunk, int) {
    Block<W> block;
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
PULLBACK_NOINLINE void run_tiled(BlockFunction<W> function, const void* functor, Views inputs, Views results) {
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
    Block<W> block;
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
      block.set(place[i], source, repeats ? Access::Repeated : *access);
    }
    function(functor, block);
    for (std::size_t i = 0; i < count && place[i] < outputs; ++i)
      if (block.data[place[i]] == buffer(i).template row<W>(0)) copy(buffer(i), tiles.of(i, at));
  });
}

template <class W>
PULLBACK_NOINLINE void run(BlockFunction<W> function, const void* functor, Views inputs, Views outputs) {
  const View* first = outputs.data();
  while (!*first)
    if (++first == outputs.data() + outputs.size()) return;
  const Index size = first->layout->row_major_size();
  if (size == 0) return first->size() == 0 ? void() : run_tiled<W>(function, functor, inputs, outputs);

  // One row of everything. Its stride is that of one element, by which run_flat finds its chunks.
  Block<W> block;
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

template <Element W, class F, std::size_t Inputs, std::size_t Outputs>
void elementwise(const F& f, const std::array<View, Inputs>& inputs, const std::array<View, Outputs>& outputs) {
  static_assert(Inputs + Outputs <= elementwise_detail::max_operands, "too many operands for one elementwise pass");
  elementwise_detail::run<W>(elementwise_detail::block_function<W, F, Inputs, Outputs>, &f, inputs, outputs);
}

}  // namespace pullback::cpu::inline PULLBACK_ISA
