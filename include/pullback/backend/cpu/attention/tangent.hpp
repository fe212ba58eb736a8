// Attention's tangent. With P from the saved statistics, and S' the tangent of the logits,
//
//   Y' = (P S') V + P V' - rowsum(P S') Y
#pragma once

#include <pullback/backend/cpu/attention/logits.hpp>
#include <pullback/backend/cpu/shares.hpp>

namespace pullback::cpu::inline PULLBACK_ISA::attention {

struct Direction {
  View query, key, value;  // absent where zero
  OverScores bias;
  View output;

  bool moves_products() const { return query || key; }
  bool moves_logits() const { return moves_products() || bias; }
};

template <Unit E>
class Tangent {
  using W = Sum<E>;

 public:
  Tangent(const Call& call, const Direction& along, Room<W>& room)
      : call_(call),
        along_(along),
        logits_(call, room),
        moves_(room.take(tile_keys * pitch)),
        staging_(room.take(block_cols * call.plan.value_width)),
        keys_(call.plan.width, room),
        key_moves_(call.plan.width, room),
        values_(tile_keys, call.plan.value_width, room),
        value_moves_(tile_keys, call.plan.value_width, room),
        blocks_(panel_of<Block>(room, call.plan)) {}

  /// The sums of a panel's i-th block, in rows of padded width.
  const W* sums(Index i) const { return blocks_[to_size(i)].sums; }

  /// Gives each block of the panel these keys' share of its tangent.
  PULLBACK_NOINLINE void sweep(const Columns& panel, Range keys) {
    const Index width = call_.plan.width, value_width = call_.plan.value_width;
    for (Index i = 0; i < panel.blocks(); ++i) start(panel.block(i), blocks_[to_size(i)]);
    const auto pack = [&](Range run) {
      keys_.pack(panel.key_rows(call_.key, run));
      if (along_.key) key_moves_.pack(panel.key_rows(along_.key, run));
      if (along_.moves_logits()) values_.refer_or_pack(panel.key_rows(call_.value, run), panel.count);
      if (along_.value) value_moves_.refer_or_pack(panel.key_rows(along_.value, run), panel.count);
    };
    for_each_tile(panel, keys, pack, [&](const Tile& tile) {
      const Block& block = blocks_[to_size(tile.block)];
      if (!logits_.compute(tile, keys_, block.queries)) return;
      if (along_.query) multiply(tile, keys_, block.query_moves, width, logits_.staging, moves_);
      if (along_.key)
        multiply(tile, key_moves_, block.queries, width, logits_.staging, moves_, static_cast<bool>(along_.query));
      weigh(tile, block);
      if (along_.moves_logits()) add_weighted(tile, moves_, values_, value_width, block.sums);
      if (along_.value) add_weighted(tile, logits_.values, value_moves_, value_width, block.sums);
    });
    for (Index i = 0; i < panel.blocks(); ++i) finish(panel.block(i), blocks_[to_size(i)]);
  }

 private:
  struct Block {
    RightBuffer<E> queries, query_moves;  // transposed
    W* sums;                              // [block_cols, padded value width]
    W* mean_moves;                        // rowsum(P S')
    Statistics<W> statistics;

    Block(const AttentionPlan& plan, Room<W>& room)
        : queries(plan.width, block_cols, room),
          query_moves(plan.width, block_cols, room),
          sums(room.take(block_cols * padded<W>(plan.value_width))),
          mean_moves(room.take(block_cols)) {}
  };

  void start(const Columns& columns, Block& block) const {
    block.queries.pack(columns.rows(call_.query, logits_.staging).transposed());
    if (along_.query) block.query_moves.pack(columns.rows(along_.query, logits_.staging).transposed());
    block.statistics.read(columns, call_.results);
    std::fill_n(block.sums, columns.count * padded<W>(call_.plan.value_width), 0);
    std::fill_n(block.mean_moves, block_cols, 0);
  }

  /// Turns the logits into P, and the products' tangent into P S', both with dropout.
  PULLBACK_NOINLINE PULLBACK_FLATTEN void weigh(const Tile& tile, const Block& block) const {
    const Index size = tile.keys.size() * pitch, cols = tile.columns.count;
    const Pack<W> scale = call_.plan.scale;
    const bool moves_products = along_.moves_products();
    W *const x = logits_.values, *const moves = moves_;
    const W *const kept = logits_.kept, *const derivatives = logits_.derivatives;
    const W* const bias = along_.bias ? logits_.read(tile, along_.bias) : nullptr;
    for (Index col = 0; col < cols; col += lanes<W>) {
      const auto probability = block.statistics.template probabilities<E>(tile.col + col, logits_.factor);
      Pack<W> mean = 0;
      const auto weights = [&](Index at, Pack<W>& p, Pack<W>& moved) {
        p = probability(load(x + at));
        moved = moves_products ? load(moves + at) * (derivatives != nullptr ? load(derivatives + at) : scale) : 0;
        moved = p * (bias != nullptr ? moved + load(bias + at) : moved);
        mean += moved;
        if (kept != nullptr) p *= load(kept + at), moved *= load(kept + at);
      };
      for (Index at = col; at < size; at += 2 * pitch) {
        Pack<W> p, moved, next_p = 0, next_moved = 0;
        weights(at, p, moved);
        if (at + pitch < size) weights(at + pitch, next_p, next_moved);
        store_two_rows<E>(x + at, p, next_p);
        store_two_rows<E>(moves + at, moved, next_moved);
      }
      store(block.mean_moves + tile.col + col, load(block.mean_moves + tile.col + col) + mean);
    }
  }

  void finish(const Columns& columns, const Block& block) const {
    const Index width = call_.plan.value_width, stride = padded<W>(width);
    const Matrix y = as_plain(columns.rows(call_.results.unrounded, logits_.staging), staging_);
    for (Index col = 0; col < columns.count; ++col) {
      const Pack<W> mean = block.mean_moves[col];
      const W* const from = y.row<W>(col);
      W* const row = block.sums + col * stride;
      for (Index j = 0; j < width; j += lanes<W>) store(row + j, load(row + j) - mean * load(from + j, width - j));
    }
  }

  const Call& call_;
  const Direction& along_;
  Logits<W> logits_;
  W* moves_;  // a tile
  W* staging_;
  LeftBuffer<E> keys_, key_moves_;
  RightBuffer<E> values_, value_moves_;
  std::array<Block, panel_blocks> blocks_;
};

/// With few queries against many keys, each task takes a piece of one block's keys, and their shares are then added.
template <Unit E>
void tangent(const Call& call, const Direction& along) {
  using W = Sum<E>;
  const Extent extent(call.plan);
  if (extent.blocks == 0) return;
  const Index pieces = std::max<Index>(extent.key_pieces(), 1), stride = padded<W>(call.plan.value_width);
  const Panels panels = pieces > 1 ? Panels(call.plan, extent, 1) : Panels(call.plan, extent);
  const Index size = pieces > 1 ? std::min(extent.most_cols, block_cols) * stride : 0;
  const Scratch<W> shares(panels.count() * pieces * size);
  const auto run = [&](Tangent<E>& kernel, Index task, int) {
    const Columns panel = panels[task / pieces];
    if (panel.count == 0) return;
    kernel.sweep(panel, panel.piece_of_keys(task % pieces, pieces));
    if (pieces > 1) std::copy_n(kernel.sums(0), panel.count * stride, shares.data() + task * size);
    else
      for (Index i = 0; i < panel.blocks(); ++i) panel.block(i).write(kernel.sums(i), stride, along.output);
  };
  run_tasks<Tangent<E>, W>(Crew(panels.count() * pieces, extent.cycles * 5 / 2), run, call, along);
  for (Index i = 0; pieces > 1 && i < panels.count(); ++i) {
    W* const total = shares.data() + i * pieces * size;
    add_shares(total, panels[i].count * stride, pieces, size);
    panels[i].write(total, stride, along.output);
  }
}

}  // namespace pullback::cpu::inline PULLBACK_ISA::attention
