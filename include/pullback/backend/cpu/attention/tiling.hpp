// How attention's scores are cut into tiles, and which tiles are skipped.
//
// A tile is held transposed, with a row for each key and a column for each query. So softmax runs down the lanes of a
// register and never across them. The query heads of one key head share columns: one query's heads are neighbours.
#pragma once

#include <pullback/backend/cpu/matrix.hpp>
#include <pullback/backend/cpu/threads.hpp>
#include <pullback/backend/plans/attention.hpp>

namespace pullback::cpu::inline PULLBACK_ISA::attention {

// A block of columns is as wide as the widest micro-kernel tile. A panel of blocks shares each packing of the keys.
inline constexpr Index block_cols = 64;
inline constexpr Index panel_blocks = 4;
inline constexpr Index panel_cols = panel_blocks * block_cols;
inline constexpr Index tile_keys = 128;
inline constexpr Index pitch = block_cols + 16;  // between a tile's rows: no power of two, to use all cache sets
// Along the edge of a causal or sliding window, tiles follow it in steps of this many keys and columns.
inline constexpr Index step_keys = 32, step_cols = 16;

struct Range {
  Index begin = 0, end = 0;

  Index size() const { return end - begin; }
  bool empty() const { return end <= begin; }
  Range within(Range bounds) const {
    return {std::clamp(begin, bounds.begin, bounds.end), std::clamp(end, bounds.begin, bounds.end)};
  }
  /// The least range around this one, which is not negative, whose ends are multiples of `step`.
  Range widened(Index step) const { return empty() ? *this : Range{begin / step * step, round_up(end, step)}; }
  /// The `i`-th of `count` pieces whose lengths are a multiple of `step`. The last ones may be short or empty.
  Range piece(Index i, Index count, Index step) const {
    const Index length = round_up(ceil_div(size(), count), step);
    return Range{begin + i * length, begin + (i + 1) * length}.within(*this);
  }
  friend bool operator==(Range, Range) = default;
};

/// Neighbouring columns of one head: one key head of one sequence. Keys count from the sequence's start.
struct Columns {
  const AttentionPlan* plan = nullptr;
  const AttentionSequence* sequence = nullptr;
  Index kv_head = 0;
  Index first = 0, count = 0;

  static Columns of_head(const AttentionPlan& plan, Index sequence, Index kv_head) {
    const AttentionSequence& chosen = plan.sequences[to_size(sequence)];
    return {&plan, &chosen, kv_head, 0, chosen.queries * plan.group};
  }

  Columns part(Range range) const {
    range = range.within({0, count});
    return {plan, sequence, kv_head, first + range.begin, range.size()};
  }
  Columns block(Index i) const { return part({i * block_cols, (i + 1) * block_cols}); }
  Index blocks() const { return ceil_div(count, block_cols); }

  /// The `i`-th of `pieces` of the keys that some column sees, cut between runs of keys.
  Range piece_of_keys(Index i, Index pieces) const {
    return keys_seen().widened(tile_keys).piece(i, pieces, tile_keys);
  }

  Range all_keys() const { return {0, sequence->keys}; }

  /// The keys that some column sees, in whole pairs. There is at least one column.
  Range keys_seen() const {
    const Range exact{sequence->position(first / plan->group) - plan->most_distance,
                      sequence->position((first + count - 1) / plan->group) - plan->least_distance + 1};
    return exact.within(all_keys()).widened(2).within(all_keys());
  }

  /// The columns that see some of these keys, were there any number of columns on either side of these.
  Range reach_of(Range keys) const {
    const auto column_at = [&](Index position) { return (position - sequence->position(0)) * plan->group - first; };
    return {column_at(keys.begin + plan->least_distance), column_at(keys.end + plan->most_distance)};
  }

  /// Calls `f(column, head, query)`, with the head and the query as the tensors index them.
  template <class F>
  void for_each(const F& f) const {
    const Index group = plan->group, first_head = kv_head * group;
    Index member = first % group, query = sequence->first_query + first / group;
    for (Index column = 0; column < count; ++column) {
      f(column, first_head + member, query);
      if (++member == group) member = 0, ++query;
    }
  }

  /// The offset of a query's statistics.
  Index row_number(Index head, Index query) const {
    return (sequence->batch * plan->heads() + head) * plan->queries + query;
  }

  /// These keys' rows of a view [B,Hkv,Lk,N].
  Matrix key_rows(View view, Range keys) const {
    return plane(view, kv_head).row_range(sequence->first_key + keys.begin, keys.size());
  }

  /// Elements `along` the columns' rows of a view [B,H,Lq,N]: in place if strides allow, else in `buffer`.
  template <Wide W>
  Matrix rows(View view, Range along, W* buffer) const {
    if (plan->group == 1) return member_rows(view, 0).col_range(along.begin, along.size());
    Matrix all = Matrix::of(buffer, count, along.size(), along.size());
    if (is_real(view.type)) all.type = view.type;
    for (Index i = 0; i < std::min(plan->group, count); ++i)
      copy(member_rows(view, i).col_range(along.begin, along.size()), every_group(all, i));
    return all;
  }
  template <Wide W>
  Matrix rows(View view, W* buffer) const {
    return rows(view, {0, view.size(3)}, buffer);
  }

  /// Writes the columns' rows of a view [B,H,Lq,N] from rows that are `stride` apart.
  template <Wide W>
  void write(const W* from, Index stride, View view) const {
    for (Index i = 0; i < std::min(plan->group, count); ++i)
      copy(every_group(Matrix::of(from, count, view.size(3), stride), i), member_rows(view, i));
  }

 private:
  Matrix plane(View view, Index head) const {
    return Matrix::of(view, sequence->batch * view.stride(0) + head * view.stride(1));
  }

  /// The rows of columns i, i + group, and so on, which have one head.
  Matrix member_rows(View view, Index i) const {
    const Index group = plan->group;
    return plane(view, kv_head * group + (first + i) % group)
        .row_range(sequence->first_query + (first + i) / group, ceil_div(count - i, group));
  }
  Matrix every_group(const Matrix& all, Index i) const {
    Matrix some = all.row_range(i, ceil_div(count - i, plan->group));
    some.row_stride *= plan->group;
    return some;
  }
};

struct Tile {
  Columns columns;
  Range keys;
  Index block;  // of its panel
  Index col;    // of its first column, in its block
  Index row;    // of its first key, in the run that is packed; even
};

/// Walks a panel's tiles among `keys`, which start at a multiple of `tile_keys`. Calls `pack(run)` for each run of
/// keys, then `visit(tile)` for its tiles. A block has the same tiles whichever panel it is in.
template <class Pack, class Visit>
void for_each_tile(const Columns& panel, Range keys, const Pack& pack, const Visit& visit) {
  keys = panel.keys_seen().within(keys);
  for (Index start = keys.begin / tile_keys * tile_keys; start < keys.end && !keys.empty(); start += tile_keys) {
    const Range run = Range{start, start + tile_keys}.within(keys);
    pack(run);
    for (Index i = 0; i < panel.blocks(); ++i) {
      const Columns block = panel.block(i);
      const Range seen = block.keys_seen().within(run);
      const auto step_end = [&](Index key) { return std::min(seen.end, round_up(key + 1, step_keys)); };
      const auto cols_at = [&](Index key) {
        return block.reach_of({key, step_end(key)}).within({0, block.count}).widened(step_cols);
      };
      for (Index key = seen.begin, end = 0; key < seen.end; key = end) {
        const Range cols = cols_at(key);
        for (end = step_end(key); end < seen.end && cols_at(end) == cols;) end = step_end(end);
        if (!cols.empty()) visit(Tile{block.part(cols), {key, end}, i, cols.begin, key - run.begin});
      }
    }
  }
}

/// The sizes that decide how a call is shared among threads.
struct Extent {
  Index heads = 0;                     // sequences times key heads
  Index blocks = 0;                    // of all heads
  Index most_cols = 0, most_keys = 0;  // of any head
  Index reach = 0;                     // the most keys that a query sees
  Index cycles = 0;                    // of the forward pass, roughly

  explicit Extent(const AttentionPlan& plan) : heads(std::ssize(plan.sequences) * plan.kv_heads) {
    for (const AttentionSequence& sequence : plan.sequences) {
      const Index cols = sequence.queries * plan.group;
      const Index seen = std::min(sequence.keys, plan.most_distance - plan.least_distance + 1);
      blocks += ceil_div(cols, block_cols) * plan.kv_heads;
      most_cols = std::max(most_cols, cols), most_keys = std::max(most_keys, sequence.keys);
      reach = std::max(reach, seen);
      // Two multiply-adds of 16 lanes a cycle. A column's packing costs as much as 32 keys, and softmax 16 of width.
      cycles += ceil_div(cols, 16) * (seen + 32) * (plan.width + plan.value_width + 16) / 2 * plan.kv_heads;
    }
  }

  /// Into how many pieces to cut each block's keys, where the blocks are too few to be shared out. There are some.
  Index key_pieces() const {
    constexpr Index enough_tasks = 32, least_keys = 512;
    return std::min(enough_tasks / blocks, reach / least_keys);
  }
};

/// All heads' columns as independent tasks. Later queries see more keys, so they come first, and threads end together.
class Panels {
 public:
  Panels(const AttentionPlan& plan, const Extent& extent, Index blocks)
      : plan_(plan),
        cols_(blocks * block_cols),
        each_(ceil_div(extent.most_cols, cols_)),
        count_(extent.heads * each_) {}

  /// Panels that are as large as leaves each thread several.
  Panels(const AttentionPlan& plan, const Extent& extent)
      : Panels(plan, extent,
               std::clamp<Index>(extent.blocks / (8 * Index{threads_for(extent.cycles)}), 1, panel_blocks)) {}

  Index count() const { return count_; }

  /// Empty past the end of a short sequence.
  Columns operator[](Index i) const {
    const Index head = i / each_, first = (each_ - 1 - i % each_) * cols_;
    return Columns::of_head(plan_, head / plan_.kv_heads, head % plan_.kv_heads).part({first, first + cols_});
  }

 private:
  const AttentionPlan& plan_;
  Index cols_, each_, count_;
};

}  // namespace pullback::cpu::inline PULLBACK_ISA::attention
