// Attention's backward pass. Each tile's probabilities P are computed again from the saved statistics, and then
//
//   dV += P^T dY      dS = P (dY V^T - dY . Y)      dQ += dS K      dK += dS^T Q
#pragma once

#include <pullback/backend/cpu/attention/logits.hpp>
#include <pullback/backend/cpu/reduce.hpp>

namespace pullback::cpu::inline PULLBACK_ISA::attention {

struct Flow {
  View dy;
  View query, key, value;  // the gradients that are wanted
  OverScores bias;

  bool needs_logits_gradient() const { return query || key || bias; }
};

/// One head's gradients while they add up, in rows of padded width.
template <Wide W>
struct HeadSums {
  Index keys;  // all of them; or one run, if there is just one panel to pass over it
  W *query, *key, *value;
  W* dots;  // dY . Y for each column

  HeadSums(const AttentionPlan& plan, const Extent& extent, const Flow& flow, Room<W>& room)
      : keys(extent.most_cols <= panel_cols ? tile_keys : extent.most_keys),
        query(room.take(flow.query ? extent.most_cols * padded<W>(plan.width) : 0)),
        key(room.take(flow.key ? keys * padded<W>(plan.width) : 0)),
        value(room.take(flow.value ? keys * padded<W>(plan.value_width) : 0)),
        dots(room.take(round_up(extent.most_cols, block_cols))) {}
};

/// A head's columns and its keys are each cut into `parts`. In round r, part i of the columns meets part i - r of the
/// keys, wrapping around. So the cells of one round add to different rows of every gradient, and can run at once.
struct Cell {
  Columns head;
  Index parts, round, part;

  Range cols() const { return Range{0, head.count}.piece(part, parts, block_cols); }
  Range keys() const { return head.all_keys().piece((part - round + parts) % parts, parts, tile_keys); }
  bool is_first() const { return round == 0; }
  bool is_last() const { return round == parts - 1; }
};

template <Unit E>
class Backward {
  using W = Sum<E>;

 public:
  Backward(const Call& call, const Flow& flow, Room<W>& room)
      : call_(call),
        flow_(flow),
        width_(call.plan.width),
        value_width_(call.plan.value_width),
        logits_(call, room),
        by_columns_(room.take(tile_keys * pitch)),
        by_keys_(Wide<E> ? by_columns_ : room.take(tile_keys * pitch)),
        staging_(room.take(3 * block_cols * value_width_)),
        keys_(width_, room),
        values_(value_width_, room),
        key_rows_(tile_keys, width_, room),
        blocks_(panel_of<Block>(room, call.plan)) {}

  PULLBACK_NOINLINE void run(const Cell& cell, const HeadSums<W>& sums) {
    const Range cols = cell.cols(), keys = cell.keys();
    const Index stride = padded<W>(width_);
    const bool goes_by_runs = sums.keys < cell.head.sequence->keys;
    const auto for_key_sums = [&](Range range, const auto& f) {
      const Index first = goes_by_runs ? 0 : range.begin;
      for (const auto& [view, all] : {std::pair{flow_.key, sums.key}, std::pair{flow_.value, sums.value}}) {
        const Index step = view ? padded<W>(view.size(3)) : 0;
        if (view) f(Matrix::of(all + first * step, range.size(), view.size(3), step), cell.head.key_rows(view, range));
      }
    };
    const auto clear = [](const Matrix& rows, const Matrix&) {
      std::memset(rows.data, 0, to_size(rows.rows * rows.row_stride) * sizeof(W));
    };
    const auto write = [](const Matrix& rows, const Matrix& to) { copy(rows, to); };

    if (cell.is_first() && !goes_by_runs) for_key_sums(keys, clear);
    // A head without queries still has gradients to write for its keys.
    for (Index first = cols.begin; first == cols.begin || first < cols.end; first += panel_cols) {
      const Columns panel = cell.head.part(Range{first, first + panel_cols}.within(cols));
      // Sums that no later round needs all use the same memory, which stays in cache.
      W* const query_sums = flow_.query ? sums.query + (cell.parts > 1 ? first * stride : 0) : nullptr;
      if (cell.is_first() && flow_.query) std::fill_n(query_sums, panel.count * stride, 0);
      if (cell.is_first() && flow_.needs_logits_gradient())
        for (Index i = 0; i < panel.blocks(); ++i) find_dots(panel.block(i), sums.dots + first + i * block_cols);
      const bool sees_keys = panel.count > 0 && !panel.keys_seen().within(keys).empty();
      for (Index i = 0; sees_keys && i < panel.blocks(); ++i) pack_block(panel.block(i), blocks_[to_size(i)]);
      for (Index start = keys.begin; start < keys.end; start += sums.keys) {
        const Range range = Range{start, start + sums.keys}.within(keys);
        if (goes_by_runs) for_key_sums(range, clear);
        if (sees_keys) sweep(panel, range, sums, goes_by_runs ? start : 0, query_sums);
        if (goes_by_runs) for_key_sums(range, write);
      }
      if (cell.is_last() && flow_.query) panel.write(query_sums, stride, flow_.query);
    }
    if (cell.is_last() && !goes_by_runs) for_key_sums(keys, write);
  }

 private:
  struct Block {
    RightBuffer<E> queries, queries_t, dy, dy_t;  // as they are, and transposed
    Statistics<W> statistics;

    Block(const AttentionPlan& plan, Room<W>& room)
        : queries(block_cols, plan.width, room),
          queries_t(plan.width, block_cols, room),
          dy(block_cols, plan.value_width, room),
          dy_t(plan.value_width, block_cols, room) {}
  };

  PULLBACK_NOINLINE void find_dots(const Columns& block, W* dots) const {
    const Index width = value_width_, room = block_cols * width;
    const Matrix y = as_plain(block.rows(call_.results.unrounded, logits_.staging), staging_);
    const Matrix dy = as_plain(block.rows(flow_.dy, staging_ + room), staging_ + 2 * room);
    std::fill_n(dots, block_cols, 0);
    for (Index col = 0; col < block.count; ++col) dots[col] = dot(y.row<W>(col), dy.row<W>(col), width);
  }

  /// The keys' sums start with those of `first_key`.
  void sweep(const Columns& panel, Range keys, const HeadSums<W>& sums, Index first_key, W* query_sums) {
    const auto pack = [&](Range run) {
      keys_.pack(panel.key_rows(call_.key, run));
      if (flow_.needs_logits_gradient()) values_.pack(panel.key_rows(call_.value, run));
      if (flow_.query) key_rows_.refer_or_pack(panel.key_rows(call_.key, run), panel.count);
    };
    for_each_tile(panel, keys, pack, [&](const Tile& tile) {
      const Block& block = blocks_[to_size(tile.block)];
      if (!logits_.compute(tile, keys_, block.queries_t)) return;
      if (flow_.needs_logits_gradient()) {
        multiply(tile, values_, block.dy_t, value_width_, logits_.staging, by_columns_);
        differentiate(tile, block.statistics, sums.dots + tile.columns.first);
      } else {
        differentiate(tile, block.statistics, nullptr);
      }
      if (flow_.value) add_to_keys(tile, logits_.values, block.dy, value_width_, sums.value, first_key);
      if (flow_.key) add_to_keys(tile, by_keys_, block.queries, width_, sums.key, first_key);
      if (flow_.query)
        add_weighted(tile, by_columns_, key_rows_, width_, query_sums + tile.block * block_cols * padded<W>(width_));
      if (flow_.bias) add_to_bias(tile);
    });
  }

  void pack_block(const Columns& columns, Block& block) const {
    const auto keep = [&](const Matrix& rows, RightBuffer<E>& to) {
      if (rows.row<W>(0) == logits_.staging) to.pack(rows);
      else to.refer_or_pack(rows, tile_keys);
    };
    const Matrix queries = columns.rows(call_.query, logits_.staging);
    block.queries_t.pack(queries.transposed());
    if (flow_.key) keep(queries, block.queries);
    const Matrix dy = columns.rows(flow_.dy, logits_.staging);
    if (flow_.needs_logits_gradient()) block.dy_t.pack(dy.transposed());
    if (flow_.value) keep(dy, block.dy);
    block.statistics.read(columns, call_.results);
  }

  /// Turns the logits into the values' weights. Given `dots`, also turns dY V^T into the products' gradient, and
  /// leaves the logits' in the spare tile if the bias needs it.
  PULLBACK_NOINLINE PULLBACK_FLATTEN void differentiate(const Tile& tile, const Statistics<W>& statistics,
                                                        const W* dots) const {
    const Index size = tile.keys.size() * pitch, cols = tile.columns.count;
    const Pack<W> scale = call_.plan.scale;
    W *const x = logits_.values, *const by_columns = by_columns_, *const by_keys = by_keys_;
    W* const for_bias = flow_.bias ? logits_.spare : nullptr;
    const W *const kept = logits_.kept, *const derivatives = logits_.derivatives;
    for (Index col = 0; col < cols; col += lanes<W>) {
      const auto probability = statistics.template probabilities<E>(tile.col + col, logits_.factor);
      const Pack<W> dot = dots != nullptr ? load(dots + col) : 0;
      const auto gradient = [&](Index row) -> Pack<W> {
        const Index at = row + col;
        const Pack<W> p = probability(load(x + at));
        store_in_row<E>(x + row, col, kept != nullptr ? p * load(kept + at) : p);
        if (dots == nullptr) return 0;
        const Pack<W> of_logit =
            p * ((kept != nullptr ? load(by_columns + at) * load(kept + at) : load(by_columns + at)) - dot);
        if (for_bias != nullptr) store(for_bias + at, of_logit);
        const Pack<W> of_product = of_logit * (derivatives != nullptr ? load(derivatives + at) : scale);
        if constexpr (!Wide<E>) store_in_row<E>(by_keys + row, col, of_product);
        return of_product;
      };
      for (Index row = 0; row < size; row += 2 * pitch) {
        const Pack<W> first = gradient(row);
        store_two_rows<E>(by_columns + row + col, first, row + pitch < size ? gradient(row + pitch) : 0);
      }
    }
  }

  /// Adds a tile's weighted sums of its block's `rows` to the sums of its keys.
  static void add_to_keys(const Tile& tile, const W* weights, const Right<E>& rows, Index width, W* sums,
                          Index first_key) {
    const Index stride = padded<W>(width);
    multiply(Left<E>::by_keys(weights), rows.from_row(tile.col), tile.columns.count,
             {sums + (tile.keys.begin - first_key) * stride, tile.keys.size(), stride, stride});
  }

  PULLBACK_NOINLINE void add_to_bias(const Tile& tile) const {
    const AttentionSequence& sequence = *tile.columns.sequence;
    const Index keys = tile.keys.size(), cols = tile.columns.count;
    copy(Matrix::of(logits_.spare, keys, cols, pitch).transposed(), Matrix::of(logits_.staging, cols, keys, tile_keys));
    const View& bias = flow_.bias;
    W* const corner = bias.as<W>() + sequence.batch * bias.stride(0) + sequence.first_key + tile.keys.begin;
    tile.columns.for_each([&](Index col, Index head, Index query) {
      W* const to = corner + head * bias.stride(1) + query * bias.stride(2);
      const W* const from = logits_.staging + col * tile_keys;
      for (Index j = 0; j < keys; j += lanes<W>)
        store(to + j, load(to + j, keys - j) + load(from + j, keys - j), keys - j);
    });
  }

  const Call& call_;
  const Flow& flow_;
  Index width_, value_width_;
  Logits<W> logits_;
  W *by_columns_, *by_keys_;  // tiles of the products' gradient, for `Left::by_columns` and `Left::by_keys`
  W* staging_;
  LeftBuffer<E> keys_, values_;
  RightBuffer<E> key_rows_;
  std::array<Block, panel_blocks> blocks_;
};

/// The order in which a call's cells run. It depends on the shapes alone, and so do the sums' bits.
/// Heads that add to the same elements of the bias's gradient form a stream, and take turns. Streams are independent.
class Schedule {
 public:
  Schedule(const AttentionPlan& plan, const Extent& extent, View bias_gradient)
      : plan_(plan),
        sequence_turns_(bias_gradient && plan.batch > 1 && bias_gradient.stride(0) == 0 ? std::ssize(plan.sequences)
                                                                                        : 1),
        head_turns_(bias_gradient && bias_gradient.stride(1) == 0 ? plan.kv_heads : 1),
        streams_(extent.heads / turns()),
        // A cell packs its columns anew, which costs about as much as 8 keys do.
        part_size_(streams_ < 4 ? 256 : 512),
        most_parts_(parts(extent.most_cols, extent.most_keys)) {}

  Index streams() const { return streams_; }
  Index turns() const { return sequence_turns_ * head_turns_; }
  Index most_parts() const { return most_parts_; }

  /// The first cell of a stream's turn.
  Cell start(Index stream, Index turn) const {
    const Index head_streams = plan_.kv_heads / head_turns_;
    const Columns head =
        Columns::of_head(plan_, stream / head_streams + turn / head_turns_, stream % head_streams + turn % head_turns_);
    return {head, parts(head.count, head.sequence->keys), 0, 0};
  }

 private:
  Index parts(Index cols, Index keys) const {
    constexpr Index enough = 64;
    return std::clamp<Index>(std::min(cols, keys) / part_size_, 1, std::max<Index>(enough / streams_, 1));
  }

  const AttentionPlan& plan_;
  Index sequence_turns_, head_turns_, streams_, part_size_, most_parts_;
};

template <Unit E>
void backward(const Call& call, const Flow& flow) {
  using W = Sum<E>;
  const Extent extent(call.plan);
  if (extent.heads == 0) return;
  const Schedule schedule(call.plan, extent, flow.bias);
  const Index streams = schedule.streams(), parts = schedule.most_parts(), cycles = extent.cycles * 5 / 2;
  // Where whole streams keep every thread busy, threads need not meet after each round.
  const Index threads = threads_for(cycles);
  const bool are_alike = std::ssize(call.plan.sequences) == call.plan.batch;
  const bool by_stream = parts == 1 || streams >= 4 * threads || (are_alike && streams % threads == 0);
  const Crew crew(by_stream ? streams : streams * parts, cycles);

  const Index size = Room<W>::template needed_by<HeadSums<W>>(call.plan, extent, flow);
  const PerWorker<W> of_workers(crew, by_stream ? size : 0);
  const Scratch<W> of_streams(by_stream ? 0 : size * streams);
  const auto sums = [&](W* memory) {
    Room<W> room(memory);
    return HeadSums<W>(call.plan, extent, flow, room);
  };
  if (by_stream) {
    const auto run_stream = [&](Backward<E>& kernel, Index stream, int worker) {
      for (Index turn = 0; turn < schedule.turns(); ++turn)
        for (Cell cell = schedule.start(stream, turn); cell.parts > cell.round; ++cell.round)
          for (cell.part = 0; cell.parts > cell.part; ++cell.part) kernel.run(cell, sums(of_workers[worker]));
    };
    return run_tasks<Backward<E>, W>(crew, run_stream, call, flow);
  }
  for (Index turn = 0; turn < schedule.turns(); ++turn) {
    for (Index round = 0; round < parts; ++round) {
      const auto run_cell = [&](Backward<E>& kernel, Index task, int) {
        Cell cell = schedule.start(task / parts, turn);
        cell.round = round, cell.part = task % parts;
        if (cell.parts > cell.round && cell.parts > cell.part)
          kernel.run(cell, sums(of_streams.data() + task / parts * size));
      };
      run_tasks<Backward<E>, W>(crew, run_cell, call, flow);
    }
  }
}

}  // namespace pullback::cpu::inline PULLBACK_ISA::attention
