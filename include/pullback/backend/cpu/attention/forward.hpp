// Attention's forward pass: one sweep over the keys with a running softmax.
#pragma once

#include <pullback/backend/cpu/attention/logits.hpp>

namespace pullback::cpu::inline PULLBACK_ISA::attention {

/// A block's softmax over the keys so far. The sums are of exp(logit - row_max).
template <Wide W>
struct Running {
  Index stride;
  W *row_max, *row_sum;  // [block_cols]
  W* sums;               // [block_cols, stride], of weighted values

  Running(const AttentionPlan& plan, Room<W>& room)
      : stride(padded<W>(plan.value_width)),
        row_max(room.take(block_cols)),
        row_sum(room.take(block_cols)),
        sums(room.take(block_cols * stride)) {}

  void clear(Index cols) const {
    std::fill_n(row_max, block_cols, -infinity<W>);
    std::fill_n(row_sum, block_cols, 0);
    std::fill_n(sums, cols * stride, 0);
  }

  /// Takes `candidate` into the maxima of a pack of columns, from `col` up to `end`. Returns their new shift.
  Pack<W> raise(Index col, Index end, Pack<W> candidate) const {
    const Pack<W> before = load(row_max + col), after = max(before, candidate), shift = shift_for(after);
    const Pack<W> decay = select(before == -infinity<W>, 1, exp_nonpositive(before - shift));
    store(row_max + col, after);
    store(row_sum + col, load(row_sum + col) * decay);
    if (any_lane(decay != 1)) scale_sums(col, end, decay);
    return shift;
  }

  /// Takes in the softmax over other keys.
  void absorb(const Running& other, Index cols) const {
    for (Index col = 0; col < cols; col += lanes<W>) {
      const Pack<W> theirs = load(other.row_max + col);
      raise(col, cols, theirs);
      other.raise(col, cols, load(row_max + col));
      store(row_sum + col, load(row_sum + col) + load(other.row_sum + col));
    }
    for (Index i = 0; i < cols * stride; i += lanes<W>) store(sums + i, load(sums + i) + load(other.sums + i));
  }

  void finish(const Columns& block, const AttentionResults& to) const {
    for (Index col = 0; col < block.count; col += lanes<W>)
      scale_sums(col, block.count, inverse_of(load(row_sum + col)));
    block.write(sums, stride, to.output);
    if (is_narrow(to.output.type)) block.write(sums, stride, to.unrounded);
    block.for_each([&](Index col, Index head, Index query) {
      to.row_max.as<W>()[block.row_number(head, query)] = row_max[col];
      to.row_sum.as<W>()[block.row_number(head, query)] = row_sum[col];
    });
  }

 private:
  void scale_sums(Index col, Index end, Pack<W> factors) const {
    std::array<W, lanes<W>> each;
    store(each.data(), factors);
    const Index width = stride;
    W* row = sums + col * width;
    for (Index lane = 0; lane < std::min(lanes<W>, end - col); ++lane, row += width) {
      const Pack<W> factor = each[to_size(lane)];
      for (Index j = 0; j < width; j += lanes<W>) store(row + j, load(row + j) * factor);
    }
  }
};

template <Unit E>
class Forward {
  using W = Sum<E>;

 public:
  Forward(const Call& call, Room<W>& room)
      : call_(call),
        logits_(call, room),
        keys_(call.plan.width, room),
        values_(tile_keys, call.plan.value_width, room),
        queries_(panel_of<RightBuffer<E>>(room, call.plan.width, block_cols)),
        running_(panel_of<Running<W>>(room, call.plan)) {}

  void run(const Columns& panel) {
    sweep(panel, panel.all_keys(), running_.data());
    for (Index i = 0; i < panel.blocks(); ++i) running_[to_size(i)].finish(panel.block(i), call_.results);
  }

  /// Gives each block of the panel its softmax over these keys.
  PULLBACK_NOINLINE void sweep(const Columns& panel, Range keys, const Running<W>* running) {
    for (Index i = 0; i < panel.blocks(); ++i) {
      queries_[to_size(i)].pack(panel.block(i).rows(call_.query, logits_.staging).transposed());
      running[i].clear(panel.block(i).count);
    }
    const auto pack = [&](Range run) {
      keys_.pack(panel.key_rows(call_.key, run));
      values_.refer_or_pack(panel.key_rows(call_.value, run), panel.count);
    };
    for_each_tile(panel, keys, pack, [&](const Tile& tile) {
      if (!logits_.compute(tile, keys_, queries_[to_size(tile.block)])) return;
      const bool is_thin = tile.columns.count <= lanes<W> / 8 && tile.keys.size() >= 2 * lanes<W>;
      if (is_thin && logits_.kept == nullptr) exponentiate_few(tile, running[tile.block]);
      else exponentiate(tile, running[tile.block]);
      add_weighted(tile, logits_.values, values_, call_.plan.value_width, running[tile.block].sums);
    });
  }

 private:
  /// Turns the logits into the weights of the values.
  PULLBACK_NOINLINE PULLBACK_FLATTEN void exponentiate(const Tile& tile, const Running<W>& running) const {
    const Index size = tile.keys.size() * pitch, cols = tile.columns.count;
    const Pack<W> factor = logits_.factor;
    W* const x = logits_.values;
    const W* const kept = logits_.kept;
    for (Index col = 0; col < cols; col += lanes<W>) {
      Pack<W> even = load(x + col), odd = load(x + size - pitch + col);
      for (Index at = col; at + pitch < size; at += 2 * pitch)
        even = max(even, load(x + at)), odd = max(odd, load(x + at + pitch));
      const Pack<W> shift = running.raise(tile.col + col, tile.col + cols, scaled(max(even, odd), factor));

      Pack<W> sum = 0;
      const auto power = [&](Index at) { return power_of<E>(load(x + at), factor, shift); };
      for (Index at = col; at < size; at += 2 * pitch) {
        const bool has_second = at + pitch < size;
        Pack<W> first = power(at), second = has_second ? power(at + pitch) : 0;
        sum = add_as_rounded<E>(sum, first, second);
        if (kept != nullptr) first *= load(kept + at), second *= has_second ? load(kept + at + pitch) : 0;
        store_two_rows<E>(x + at, first, second);
      }
      store(running.row_sum + tile.col + col, load(running.row_sum + tile.col + col) + sum);
    }
  }

  /// As `exponentiate`, for columns so few that registers had better run along the keys.
  PULLBACK_NOINLINE PULLBACK_FLATTEN void exponentiate_few(const Tile& tile, const Running<W>& running) const {
    const Index keys = tile.keys.size(), cols = tile.columns.count;
    const Pack<W> factor = logits_.factor;
    W *const x = logits_.values, *const line = logits_.spare;
    for (Index col = 0; col < cols; ++col) {
      store(line + keys, Pack<W>(-infinity<W>));
      for (Index key = 0; key < keys; ++key) line[key] = x[key * pitch + col];
      Pack<W> greatest = -infinity<W>, sum = 0;
      for (Index key = 0; key < keys; key += lanes<W>) greatest = max(greatest, load(line + key));
      const Pack<W> candidate = scaled<W>(max_of_lanes(greatest), factor);
      running.raise(tile.col, tile.col + cols, select(Pack<W>::ramp(0) == col, candidate, -infinity<W>));
      const Pack<W> shift = shift_for<W>(running.row_max[tile.col + col]);
      for (Index key = 0; key < keys; key += lanes<W>) {
        const Pack<W> weight = power_of<E>(load(line + key), factor, shift);
        sum = add_as_rounded<E>(sum, weight, 0);
        store_in_row<E>(line, key, weight);
      }
      running.row_sum[tile.col + col] += sum_of_lanes(sum);
      for (Index i = 0; i < units<E>(keys); ++i) std::memcpy(x + i * unit_depth<E> * pitch + col, line + i, sizeof(W));
    }
  }

  const Call& call_;
  Logits<W> logits_;
  LeftBuffer<E> keys_;
  RightBuffer<E> values_;
  std::array<RightBuffer<E>, panel_blocks> queries_;  // transposed
  std::array<Running<W>, panel_blocks> running_;
};

/// With few queries against many keys, each task takes a piece of one block's keys, and the pieces are then merged.
template <Unit E>
void forward_in_pieces(const Call& call, const Extent& extent, Index pieces) {
  using W = Sum<E>;
  const Panels blocks(call.plan, extent, 1);
  const Index size = Room<W>::template needed_by<Running<W>>(call.plan);
  const Scratch<W> memory(blocks.count() * pieces * size);
  const auto running = [&](Index task) {
    Room<W> room(memory.data() + task * size);
    return Running<W>(call.plan, room);
  };
  const auto sweep = [&](Forward<E>& kernel, Index task, int) {
    const Columns block = blocks[task / pieces];
    if (block.count == 0) return;
    const Running<W> part = running(task);
    kernel.sweep(block, block.piece_of_keys(task % pieces, pieces), &part);
  };
  run_tasks<Forward<E>, W>(Crew(blocks.count() * pieces, extent.cycles), sweep, call);
  Crew(blocks.count(), extent.cycles / extent.reach * pieces).run([&](Index i, int) {
    if (blocks[i].count == 0) return;
    const Running<W> all = running(i * pieces);
    for (Index piece = 1; piece < pieces; ++piece) all.absorb(running(i * pieces + piece), blocks[i].count);
    all.finish(blocks[i], call.results);
  });
}

template <Unit E>
void forward(const Call& call) {
  const Extent extent(call.plan);
  if (extent.blocks == 0) return;
  if (const Index pieces = extent.key_pieces(); pieces > 1) return forward_in_pieces<E>(call, extent, pieces);
  const Panels panels(call.plan, extent);
  const auto run = [&](Forward<E>& kernel, Index task, int) {
    if (const Columns panel = panels[task]; panel.count > 0) kernel.run(panel);
  };
  run_tasks<Forward<E>, Sum<E>>(Crew(panels.count(), extent.cycles), run, call);
}

}  // namespace pullback::cpu::inline PULLBACK_ISA::attention
