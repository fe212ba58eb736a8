// Pooling and its transpose. A register holds one position of neighbouring lines, so any window is a plain loop.
#pragma once

#include <pullback/backend/cpu/backend.hpp>
#include <pullback/backend/cpu/tiles.hpp>
#include <pullback/backend/plans/pooling.hpp>

namespace pullback {
namespace cpu::inline PULLBACK_ISA::pooling {

/// A task's windows, and the positions that they reach.
struct Block {
  Index first_window, windows, first, positions;
  Index first_own, own;  // the positions that the transpose writes, counted from `first`

  /// The transpose also needs the earlier windows that reach into its positions.
  static Block of(const PoolingPlan& plan, Index begin, Index end) {
    const auto inside = [&](Index position) { return std::clamp<Index>(position, 0, plan.length); };
    const Index own_begin = inside(plan.begin(begin));
    const Index next = end < plan.count ? inside(plan.begin(end)) : plan.length;
    const Index own_end = plan.is_transposed ? next : own_begin;
    while (plan.is_transposed && begin > 0 && plan.end(begin - 1) > own_begin) --begin;
    const Index first = inside(plan.begin(begin)), last = std::max(inside(plan.end(end - 1)), own_end);
    return {begin, end - begin, first, last - first, own_begin - first, own_end - own_begin};
  }
};

/// Plain rows of W, with a column for each line.
template <Wide W>
struct Plane {
  W* data;
  Index stride;

  explicit Plane(const Matrix& m) : data(reinterpret_cast<W*>(m.data)), stride(m.row_stride) {}
};

/// Where `x` takes over from the greatest so far. The first NaN wins.
template <Wide W>
PULLBACK_INLINE Mask<W> beats(Pack<W> x, Pack<W> best) {
  return best == best && !(x <= best);  // NOLINT(misc-redundant-expression): false for NaN
}

enum class Rule : std::uint8_t { Mean, Guided, Greatest };  // the last is for positions that are their own guide

/// `guide` and `positions` have a row for each of the block's positions, and `windows` for each of its windows.
template <Wide W, bool IsTransposed, Rule Chosen>
PULLBACK_NOINLINE void run_block(PoolingPlan plan, const Block& block, Index lines, Plane<W> guide, Plane<W> positions,
                                 Plane<W> windows) {
  const Index step = plan.dilation, origin = block.first;
  for (Index j = block.first_window, last = j + block.windows; j < last; ++j, windows.data += windows.stride) {
    Index begin = plan.begin(j), end = plan.end(j);
    const Pack<W> size = std::min(end, plan.length + plan.counted_padding) - std::max(begin, -plan.counted_padding);
    if (begin < 0) begin += round_up(-begin, step);
    begin -= origin, end = std::min(end, plan.length) - origin;
    for (Index line = 0; line < lines; line += lanes<W>) {
      const Index left = lines - line;
      const auto at = [=](Plane<W> plane, Index i) { return load(plane.data + i * plane.stride + line, left); };
      const auto add_at = [=](Index i, Pack<W> x) {
        store(positions.data + i * positions.stride + line, at(positions, i) + x, left);
      };
      Pack<W> value = IsTransposed ? at(windows, 0) : at(positions, begin);
      if constexpr (Chosen == Rule::Greatest) {
        for (Index i = begin + step; i < end; i += step) {
          const Pack<W> x = at(positions, i);
          value = select(x == x, max(value, x), x);  // NOLINT(misc-redundant-expression): false for NaN
        }
      } else if constexpr (Chosen == Rule::Guided) {
        Pack<W> best = at(guide, begin);
        for (Index i = begin + step; i < end; i += step) {
          const Pack<W> x = at(guide, i);
          if constexpr (!IsTransposed) value = select(beats(x, best), at(positions, i), value);
          best = select(beats(x, best), x, best);
        }
        for (Index i = begin; IsTransposed && i < end; i += step) {
          const Mask<W> loses = beats(best, at(guide, i));
          add_at(i, select(loses, 0, value));
          value = select(loses, value, 0);
        }
      } else if constexpr (IsTransposed) {
        value /= size;
        for (Index i = begin; i < end; ++i) add_at(i, value);
      } else {
        constexpr Index run = 256;  // partial sums keep a long window accurate
        for (Index i = begin + 1; i < end;) {
          Pack<W> sum = 0;
          for (const Index stop = std::min(end, i + run); i < stop; ++i) sum += at(positions, i);
          value += sum;
        }
        value /= size;
      }
      if constexpr (!IsTransposed) store(windows.data + line, value, left);
    }
  }
}

template <Wide W>
void run(const PoolingPlan& plan, View guide, View in, View out) {
  if (out.size() == 0) return;
  const View positions = plan.is_transposed ? out : in, windows = plan.is_transposed ? in : out;
  const bool is_along_lines = std::abs(positions.stride(-1)) <= 1;
  const LineBatches<3> lines({positions, windows, guide ? guide : positions}, in.rank() - 1,
                             is_along_lines ? std::max<Index>(lanes<W>, 16) : 64);
  // A block of positions stays in L1, and is long beside the windows that it shares with its neighbours.
  const Index wanted = std::max(4096 / lines.most_per_batch(), 4 * (plan.end(0) - plan.begin(0)));
  const Index most = wanted / ceil_div(plan.length, plan.count);
  const Chunks chunks = Chunks::balanced(plan.count, most, most >= 64 ? 16 : 1);
  const Scratch<Block> blocks(chunks.count());
  Index room = 0;
  for (Index i = 0; i < chunks.count(); ++i) {
    blocks[i] = Block::of(plan, chunks.begin(i), chunks.end(i));
    room = std::max(room, std::max(blocks[i].positions, blocks[i].windows) * lines.most_per_batch());
  }
  const Crew crew(lines.batches() * chunks.count(), (positions.size() + windows.size()) / 2);
  const PerWorker<W> guides(crew, guide ? room : 0), inputs(crew, room), outputs(crew, room);
  crew.run([&](Index task, int worker) {
    const Block& block = blocks[task % chunks.count()];
    const auto part = [&](std::size_t view) {
      const Matrix all = lines.of(view, task / chunks.count()).transposed();
      return view == 1 ? all.row_range(block.first_window, block.windows) : all.row_range(block.first, block.positions);
    };
    const Matrix from = as_plain(part(plan.is_transposed ? 1 : 0), inputs[worker]),
                 to = part(plan.is_transposed ? 0 : 1);
    const bool guides_itself = !guide || (!plan.is_transposed && guide.data == in.data && guide.layout == in.layout);
    const Plane<W> greatest(guides_itself ? from : as_plain(part(2), guides[worker]));
    const bool in_place = !plan.is_transposed && to.is_plain(dtype_of<W>);
    const Matrix result = in_place ? to : Matrix::of(outputs[worker], to.rows, to.cols, to.cols);
    if (plan.is_transposed) {
      std::memset(outputs[worker], 0, to_size(to.rows * to.cols) * sizeof(W));
      const auto spread = guide ? run_block<W, true, Rule::Guided> : run_block<W, true, Rule::Mean>;
      spread(plan, block, to.cols, greatest, Plane<W>(result), Plane<W>(from));
      copy(result.row_range(block.first_own, block.own), to.row_range(block.first_own, block.own));
    } else {
      const auto by_guide = guides_itself ? run_block<W, false, Rule::Greatest> : run_block<W, false, Rule::Guided>;
      (guide ? by_guide : run_block<W, false, Rule::Mean>)(plan, block, to.cols, greatest, Plane<W>(from),
                                                           Plane<W>(result));
      if (!in_place) copy(result, to);
    }
  });
}

}  // namespace cpu::inline PULLBACK_ISA::pooling

template <>
struct Fused<PoolingPlan, Cpu> {
  template <Wide W>
  static constexpr auto forward = cpu::pooling::run<W>;
};

}  // namespace pullback
