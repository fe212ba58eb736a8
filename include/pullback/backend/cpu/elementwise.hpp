// Elementwise functors. A functor compiles to one short loop over plain rows; strides, broadcasting, other types and
// threads are handled once for all of them.
#pragma once

#include <pullback/backend/cpu/simd_maths.hpp>
#include <pullback/backend/cpu/tiles.hpp>

namespace pullback::cpu::inline PULLBACK_ISA {
namespace elementwise_detail {

inline constexpr std::size_t max_operands = 24;

/// Plain rows of each operand, the outputs first. An absent output is null.
template <class W>
struct Block {
  Index rows, cols;
  std::array<W*, max_operands> data;
  std::array<Index, max_operands> row_strides;
};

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
  for (Index i = 0; i < block.rows; ++i) {
    const std::array<W*, outputs> to{(block.data[Out] + i * block.row_strides[Out])...};
    const std::array<const W*, sizeof...(In)> from{(block.data[outputs + In] + i * block.row_strides[outputs + In])...};
    for (Index j = 0; j < cols; j += Wide<W> ? lanes<W> : 1) {
      const auto read = [&](const W* row) {
        if constexpr (Wide<W>) return load(row + j, cols - j);
        else return row[j];
      };
      const auto write = [&](W* row, const auto& result) {
        if (outputs > 1 && row == nullptr) return;
        if constexpr (Wide<W>) store(row + j, as_number<W>(result), cols - j);
        else row[j] = as_number<W>(result);
      };
      const auto results = f(read(from[In])...);
      if constexpr (requires { results[0]; }) (write(to[Out], results[Out]), ...);
      else write(to[0], results);
    }
  }
}

template <class W, class F, std::size_t Inputs, std::size_t Outputs>
PULLBACK_FLATTEN void block_function(const void* functor, const Block<W>& block) {
  run_block(*static_cast<const F*>(functor), block, std::make_index_sequence<Inputs>{},
            std::make_index_sequence<Outputs>{});
}

/// About how long one operand of one element takes, in sixteenths of a cycle: it streams through the caches.
inline constexpr Index operand_cost = 3;

/// For operands that are all plain arrays of W of one size.
template <class W>
void run_flat(BlockFunction<W> function, const void* functor, std::span<const View> views, Index size) {
  const Chunks chunks = Chunks::balanced(size, 8192, 64);
  const auto run_chunk = [&](Index chunk, int) {
    Block<W> block;
    block.rows = 1;
    block.cols = chunks.size(chunk);
    for (std::size_t i = 0; i < views.size(); ++i) {
      block.data[i] = views[i] ? views[i].as<W>() + chunks.begin(chunk) : nullptr;
      block.row_strides[i] = 0;
    }
    function(functor, block);
  };
  if (size <= chunks.length) return run_chunk(0, 0);
  Crew(chunks.count(), size * std::ssize(views) * operand_cost / 16).run(run_chunk);
}

template <class W>
void run_tiled(BlockFunction<W> function, const void* functor, std::span<const View> views, std::size_t outputs) {
  std::array<View, max_operands> present;
  std::array<std::size_t, max_operands> place{};
  std::size_t count = 0;
  for (std::size_t i = 0; i < views.size(); ++i) {
    if (!views[i]) continue;
    present[count] = views[i];
    place[count++] = i;
  }
  const Tiles tiles(std::span(present.data(), count), 2048);  // the buffers of a few operands fit in L1
  const Crew crew(tiles.count(), present[0].size() * std::ssize(views) * operand_cost / 8);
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
      Matrix plain = tiles.of(i, at);
      if (!plain.is_plain(dtype_of<W>) || (flattens && plain.row_stride != at.cols)) {
        const Matrix source = std::exchange(plain, buffer(i));
        const Index distinct_rows = source.row_stride == 0 && !flattens ? 1 : at.rows;
        if (place[i] >= outputs) copy(source.row_range(0, distinct_rows), plain.row_range(0, distinct_rows));
        if (distinct_rows == 1) plain.row_stride = 0;
      }
      block.data[place[i]] = plain.row<W>(0);
      block.row_strides[place[i]] = plain.row_stride;
    }
    function(functor, block);
    for (std::size_t i = 0; i < count && place[i] < outputs; ++i)
      if (block.data[place[i]] == buffer(i).template row<W>(0)) copy(buffer(i), tiles.of(i, at));
  });
}

template <class W>
PULLBACK_NOINLINE void run(BlockFunction<W> function, const void* functor, std::span<const View> views,
                           std::size_t outputs) {
  const View* first = std::find_if(views.data(), views.data() + outputs, [](View view) { return bool(view); });
  const Index size = first == views.data() + outputs ? 0 : first->size();
  if (size == 0) return;
  const bool is_flat = std::ranges::all_of(views, [&](View view) {
    return !view || (view.type == dtype_of<W> && view.size() == size && view.layout->is_row_major());
  });
  is_flat ? run_flat<W>(function, functor, views, size) : run_tiled<W>(function, functor, views, outputs);
}

}  // namespace elementwise_detail

template <Element W, class F, std::size_t Inputs, std::size_t Outputs>
void elementwise(const F& f, const std::array<View, Inputs>& inputs, const std::array<View, Outputs>& outputs) {
  static_assert(Inputs + Outputs <= elementwise_detail::max_operands, "too many operands for one elementwise pass");
  std::array<View, Inputs + Outputs> views;
  std::copy(inputs.begin(), inputs.end(), std::copy(outputs.begin(), outputs.end(), views.begin()));
  elementwise_detail::run<W>(elementwise_detail::block_function<W, F, Inputs, Outputs>, &f, views, Outputs);
}

}  // namespace pullback::cpu::inline PULLBACK_ISA
