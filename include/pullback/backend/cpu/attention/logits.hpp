// A tile's logits, with every option applied. All passes share this code, so that they see the very same bits.
#pragma once

#include <pullback/backend/cpu/attention/factors.hpp>
#include <pullback/backend/cpu/random.hpp>
#include <pullback/backend/cpu/simd_maths.hpp>

namespace pullback::cpu::inline PULLBACK_ISA::attention {

/// A view, perhaps absent, broadcast to the scores.
class OverScores : public View {
 public:
  OverScores(const AttentionPlan& plan, View view) : View(view) {
    if (!view) return;
    broadcast_ = view.layout->broadcast(plan.scores());
    layout = &broadcast_;
  }
  OverScores(const OverScores&) = delete;
  OverScores& operator=(const OverScores&) = delete;

 private:
  Layout broadcast_;
};

struct Call {
  const AttentionPlan& plan;
  View query, key, value;
  OverScores bias, mask;
  AttentionResults results;

  Call(const AttentionPlan& of, const AttentionOperands& in, View allowed, const AttentionResults& out)
      : plan(of), query(in.query), key(in.key), value(in.value), bias(of, in.bias), mask(of, allowed), results(out) {}
};

/// What is taken from a column's logits before exp: their maximum, unless all are hidden.
template <Wide W>
PULLBACK_INLINE Pack<W> shift_for(Pack<W> row_max) {
  return select(row_max == -infinity<W>, 0, row_max);
}

template <Wide W>
PULLBACK_INLINE Pack<W> inverse_of(Pack<W> row_sum) {
  return select(row_sum == 0, 0, 1 / row_sum);
}

/// A rounded product. A plain one could be fused with a later subtraction, and then miss the maximum that it gave.
template <Wide W>
PULLBACK_INLINE Pack<W> scaled(Pack<W> x, Pack<W> factor) {
  return fma(x, factor, 0);
}

/// exp(value factor - shift), as exactly as a unit needs it.
template <Unit E>
PULLBACK_INLINE Pack<Sum<E>> power_of(Pack<Sum<E>> value, Pack<Sum<E>> factor, Pack<Sum<E>> shift) {
  if constexpr (Wide<E>) return exp_nonpositive(scaled(value, factor) - shift);
  else return coarse_exp_nonpositive(scaled(value, factor) - shift);
}

/// A block's saved statistics, from which its probabilities follow. Those past its last column are zero.
template <Wide W>
struct Statistics {
  std::array<W, block_cols> row_max, row_sum;

  void read(const Columns& block, const AttentionResults& from) {
    row_max.fill(0), row_sum.fill(0);
    block.for_each([&](Index col, Index head, Index query) {
      row_max[to_size(col)] = from.row_max.as<W>()[block.row_number(head, query)];
      row_sum[to_size(col)] = from.row_sum.as<W>()[block.row_number(head, query)];
    });
  }

  /// A function from a pack of `Logits::values`, of the columns from `col` on, to their probabilities.
  template <Unit E>
  auto probabilities(Index col, Pack<W> factor) const {
    return [factor, shift = shift_for(load(row_max.data() + col)), inverse = inverse_of(load(row_sum.data() + col))](
               Pack<W> value) { return power_of<E>(value, factor, shift) * inverse; };
  }
};

template <Wide W>
class Logits {
 public:
  // Tiles [keys, pitch].
  W* values;       // times `factor`, the logits; -infinity where hidden
  W* derivatives;  // of the logits by the products; null where that is just the scale
  W* kept;         // dropout's factors; null if there is none
  W* spare;        // for `read`; free between calls
  W* staging;      // room for a block's rows of any argument; free between calls
  W factor;

  Logits(const Call& call, Room<W>& room)
      : values(room.take(tile_keys * pitch)),
        derivatives(call.plan.softcap > 0 ? room.take(tile_keys * pitch) : nullptr),
        kept(call.plan.dropout > 0 ? room.take(tile_keys * pitch) : nullptr),
        spare(room.take(tile_keys * pitch)),
        staging(room.take(block_cols * std::max({tile_keys, call.plan.width, call.plan.value_width}))),
        factor(static_cast<W>(call.plan.scale)),
        call_(call),
        is_plain_(factor >= std::numeric_limits<W>::min() && call.plan.softcap == 0 && call.plan.slopes.empty() &&
                  !call.bias),
        masks_keys_(call.mask && (call.plan.queries == 1 || call.mask.stride(2) == 0) &&
                    (call.plan.group == 1 || call.mask.stride(1) == 0)) {
    if (!is_plain_) factor = 1;
  }

  /// Fills the tiles, from the packed keys and the block's transposed queries. False if the mask hides everything.
  template <Unit E>
  bool compute(const Tile& tile, const Left<E>& keys, const Right<E>& queries) const {
    if (call_.mask && !read_mask(tile)) return false;
    multiply(tile, keys, queries, call_.plan.width, staging, values);
    apply_options(tile);
    return true;
  }

  /// A tile of a view over the scores.
  const W* read(const Tile& tile, View view) const {
    const Index first_key = tile.columns.sequence->first_key;
    pack_right(tile.columns.rows(view, {first_key + tile.keys.begin, first_key + tile.keys.end}, staging).transposed(),
               spare, pitch);
    return spare;
  }

 private:
  /// Calls `f(offset)` for each pack of a tile.
  template <class F>
  static void for_each_pack(const Tile& tile, const F& f) {
    const Index cols = tile.columns.count, end = tile.keys.size() * pitch;
    for (Index row = 0; row < end; row += pitch)
      for (Index col = 0; col < cols; col += lanes<W>) f(row + col);
  }

  /// Calls `f(row)` for each row of a tile that a mask over the keys hides.
  template <class F>
  void for_each_hidden_key(const Tile& tile, const F& f) const {
    const View& mask = call_.mask;
    const AttentionSequence& sequence = *tile.columns.sequence;
    const Index step = mask.stride(3), rows = tile.keys.size();
    const bool* const allowed = mask.as<bool>() + sequence.batch * mask.stride(0) +
                                tile.columns.kv_head * mask.stride(1) + (sequence.first_key + tile.keys.begin) * step;
    for (Index row = 0; row < rows; ++row)
      if (!allowed[row * step]) f(row);
  }

  PULLBACK_NOINLINE bool read_mask(const Tile& tile) const {
    if (masks_keys_) {
      Index hidden = 0;
      for_each_hidden_key(tile, [&](Index) { ++hidden; });
      return hidden < tile.keys.size();
    }
    const W* mask = read(tile, call_.mask);
    Pack<W> any = 0;
    for_each_pack(tile, [&](Index at) { any = max(any, load(mask + at)); });
    return max_of_lanes(any) > 0;
  }

  PULLBACK_NOINLINE PULLBACK_FLATTEN void apply_options(const Tile& tile) const {
    const AttentionPlan& plan = call_.plan;
    W* const x = values;
    const Pack<W> scale = plan.scale;
    if (plan.softcap > 0) {
      const Pack<W> cap = plan.softcap, inward = plan.scale / plan.softcap;
      for_each_pack(tile, [=, to = derivatives](Index at) {
        const Pack<W> t = tanh(load(x + at) * inward);
        store(x + at, t * cap);
        store(to + at, (1 - t * t) * scale);
      });
    } else if (!is_plain_) {
      for_each_pack(tile, [=](Index at) { store(x + at, load(x + at) * scale); });
    }
    if (!plan.slopes.empty()) add_slopes(tile);
    if (masks_keys_)
      for_each_hidden_key(tile, [=, cols = tile.columns.count](Index row) {
        for (Index col = 0; col < cols; col += lanes<W>) store(x + row * pitch + col, Pack<W>(-infinity<W>));
      });
    else if (call_.mask)
      for_each_pack(tile, [=, mask = spare](Index at) {
        store(x + at, select(load(mask + at) == 0, -infinity<W>, load(x + at)));
      });
    if (call_.bias) {
      // The mask hides even a bias that is NaN.
      for_each_pack(tile, [=, bias = read(tile, call_.bias)](Index at) {
        const Pack<W> logit = load(x + at);
        store(x + at, select(logit == -infinity<W>, logit, logit + load(bias + at)));
      });
    }
    hide_out_of_reach(tile);
    if (kept != nullptr) draw_dropout(tile);
  }

  void add_slopes(const Tile& tile) const {
    const AttentionSequence& sequence = *tile.columns.sequence;
    std::array<W, block_cols> slopes{}, distances{};
    tile.columns.for_each([&](Index col, Index head, Index query) {
      slopes[to_size(col)] = static_cast<W>(-call_.plan.slopes[to_size(head)]);
      distances[to_size(col)] = static_cast<W>(sequence.position(query - sequence.first_query) - tile.keys.begin);
    });
    for (Index col = 0; col < tile.columns.count; col += lanes<W>) {
      const Pack<W> slope = load(slopes.data() + col);
      Pack<W> distance = load(distances.data() + col);
      for (W *x = values + col, *end = x + tile.keys.size() * pitch; x != end; x += pitch, distance -= 1)
        store(x, fma(abs(distance), slope, load(x)));
    }
  }

  void hide_out_of_reach(const Tile& tile) const {
    // Row r is seen by the columns of `first_row`, moved along by r groups.
    const Range first_row = tile.columns.reach_of({tile.keys.begin, tile.keys.begin + 1});
    const Index rows = tile.keys.size(), cols = tile.columns.count, group = call_.plan.group;
    const Pack<W> step = group;
    for (Index col = 0; col < cols; col += lanes<W>) {
      W* const x = values + col;
      // The first columns do not see the last keys, nor the last columns the first keys.
      Index edge = first_row.begin + (rows - 1) * group - col;
      Pack<W> lane = Pack<W>::ramp(static_cast<W>(-edge));
      for (Index row = rows - 1; row >= 0 && edge > 0; --row, edge -= group, lane += step)
        store(x + row * pitch, select(lane < 0, -infinity<W>, load(x + row * pitch)));
      edge = first_row.end - col;
      lane = Pack<W>::ramp(static_cast<W>(-edge));
      for (Index row = 0; row < rows && edge < std::min(lanes<W>, cols - col); ++row, edge += group, lane -= step)
        store(x + row * pitch, select(lane < 0, load(x + row * pitch), -infinity<W>));
    }
  }

  PULLBACK_NOINLINE void draw_dropout(const Tile& tile) const {
    const AttentionPlan& plan = call_.plan;
    const Index keys = tile.keys.size(), first_key = tile.columns.sequence->first_key + tile.keys.begin;
    auto* const draws = reinterpret_cast<float*>(staging);
    tile.columns.for_each([&](Index col, Index head, Index query) {
      random_uniform(plan.dropout_key, tile.columns.row_number(head, query) * plan.keys + first_key, keys,
                     draws + col * keys);
    });
    pack_right(Matrix::of(draws, tile.columns.count, keys, keys).transposed(), kept, pitch);
    for_each_pack(tile, [to = kept, share = Pack<W>(plan.dropout), scale = Pack<W>(plan.kept_scale)](Index at) {
      store(to + at, select(load(to + at) < share, 0, scale));
    });
  }

  const Call& call_;
  bool is_plain_;    // the logits are a positive multiple of the products, so scaling can wait until exp
  bool masks_keys_;  // the mask is the same for all of a head's columns, as one for padding is
};

}  // namespace pullback::cpu::inline PULLBACK_ISA::attention
