// Depthwise convolution, and any other whose groups are too narrow to fill the micro-kernel's tile.
#pragma once

#include <pullback/backend/cpu/conv1d/filter.hpp>
#include <pullback/backend/cpu/conv1d/stencil.hpp>

namespace pullback::cpu::inline PULLBACK_ISA::conv {

/// What a backward pass computes from its window of dy besides dx, while that is in the cache.
struct Extras {
  View x;             // the forward input, of the shape of the pass's output
  View weight, bias;  // optional gradients
  bool has_output = true;
};

/// The i-th input or output of every group makes a plane [groups, L]. A step stages a block of each input plane and
/// filters them into each output plane. A task is a share of the steps of a range of groups.
template <Wide W>
class Depthwise {
  static constexpr Index width = lanes<W>;
  static constexpr Index window_elements = 16384 / sizeof(W);  // the window and a block of x share L1

 public:
  Depthwise(const Pass& pass, const Stencil& stencil, const Extras& extras)
      : pass_(pass),
        stencil_(stencil),
        extras_(extras),
        across_(pass.runs_across(pass.plan.groups, stencil.positions, width)),
        weight_rows_(pass.outs() * pass.ins() * stencil.kernel()),
        weight_pitch_((ceil_div(pass.plan.groups, width) | 1) * width),
        weights_((weight_rows_ + pass.outs()) * weight_pitch_) {
    const Index groups = pass.plan.groups, room = window_elements / (stencil.segment_count() * pass.ins());
    if (across_) {
      groups_ = Chunks::balanced(groups, stencil.reach > 8 ? 4 * width : 16 * width, width);
      blocks_ = Chunks::balanced(stencil.positions, std::max(room / groups_.length, 16 + 4 * stencil.reach), 8);
      pitch_ = (groups_.length / width | 1) * width;
      plane_ = (blocks_.length + stencil.reach) * pitch_;
    } else {
      blocks_ = Chunks::balanced(stencil.positions, std::max(room, 8 * width + stencil.reach), 8 * width);
      pitch_ = round_up(blocks_.size(0) + stencil.reach, width) + 2 * width;
      // A short kernel waits on memory, which smaller steps overlap better.
      const Index most = std::max<Index>(room / pitch_, 32);
      groups_ = Chunks::balanced(groups, std::min(room / blocks_.size(0) / (stencil.kernel() > 8 ? 1 : 2), most));
      plane_ = groups_.length * pitch_;
    }
    const Index steps = pass.batch() * blocks_.count(), tasks = std::clamp<Index>(cycles() / 100'000, 8, 256);
    shares_ = Chunks::balanced(steps, ceil_div(steps, ceil_div(tasks, groups_.count())));
    sums_pitch_ = across_ ? groups_.length : groups_.length * width;
    for (Index phase = 0; phase < stencil.phases(); ++phase) list_taps(phase);
  }

  void run() const {
    pack_weights();
    const bool has_sums = extras_.weight || extras_.bias;
    const Index sum_rows = has_sums ? weight_rows_ + pass_.ins() : 0, share_size = sum_rows * weight_pitch_;
    const Scratch<W> shares(shares_.count() * share_size);
    const Crew crew(groups_.count() * shares_.count(), has_sums ? 2 * cycles() : cycles());
    const PerWorker<W> windows(crew, stencil_.segment_count() * pass_.ins() * plane_), spares(crew, 2 * plane_);
    const PerWorker<W> sums(crew, sum_rows * sums_pitch_);
    crew.run([&](Index task, int worker) {
      const Index chunk = task % groups_.count(), share = task / groups_.count();
      const Buffers t{windows[worker], spares[worker], sums[worker]};
      std::fill_n(t.sums, sum_rows * sums_pitch_, W{0});
      for (Index step = shares_.begin(share); step < shares_.end(share); ++step) {
        Prefetcher ahead;
        if (step + 1 < shares_.end(share)) prefetch(place_of(chunk, step + 1), ahead);
        else if (chunk + 1 < groups_.count()) prefetch(place_of(chunk + 1, shares_.begin(share)), ahead);
        run_step(place_of(chunk, step), t, ahead);
      }
      for (Index row = 0; row < sum_rows; ++row) {
        const W* from = t.sums + row * sums_pitch_;
        W* to = shares.data() + share * share_size + row * weight_pitch_ + groups_.begin(chunk);
        if (across_) std::copy_n(from, groups_.size(chunk), to);
        else
          for (Index g = 0; g < groups_.size(chunk); ++g) to[g] = sum_of_lanes(load(from + g * width));
      }
    });
    for (Index row = 0; row < sum_rows; ++row)
      add_shares(shares.data() + row * weight_pitch_, pass_.plan.groups, shares_.count(), share_size);
    if (extras_.weight) each_filter(extras_.weight, shares.data(), [](auto view, auto rows) { copy(rows, view); });
    if (extras_.bias) copy(bias_rows(shares.data(), pass_.ins()), by_plane(extras_.bias));
  }

 private:
  struct Place {
    Index item, first_group, groups, first, count;  // the last two are positions
  };
  struct Buffers {
    W* window;  // [segment][input], then a plane
    W* spare;   // two planes
    W* sums;    // a register for each line: [output][input][tap], then [input] for the bias
  };

  Index cycles() const { return pass_.batch() * pass_.plan.groups * stencil_.positions * (weight_rows_ + 4) / width; }

  /// Lists a phase's taps of all the inputs, chain by chain.
  void list_taps(Index phase) {
    const Index first = std::ssize(taps_), next_register = across_ ? pitch_ : width;
    for (Index i = 0; i < pass_.ins(); ++i) {
      for (Index k = phase; k < stencil_.kernel(); k += stencil_.phases()) {
        const auto [segment, shift] = stencil_.tap(k);
        const Index row = i * stencil_.kernel() + k;
        taps_.push_back({(segment * pass_.ins() + i) * plane_ + shift * (across_ ? pitch_ : 1), row * weight_pitch_,
                         row * sums_pitch_});
      }
    }
    const std::span taps(taps_.begin() + first, taps_.end());
    std::ranges::sort(taps, {},
                      [=](const FilterTap& tap) { return std::pair(tap.window % next_register, tap.window); });
    for (std::size_t head = 0, i = 1; i < taps.size(); ++i) {
      if (taps[head].chain < FilterTap::longest_chain && taps[i].window == taps[i - 1].window + next_register)
        ++taps[head].chain;
      else head = i;
    }
    phase_starts_.push_back(taps_.size());
  }

  /// Calls `f` with the [taps, groups] of each output and input: in a view like the weight, and in packed rows.
  template <class F>
  void each_filter(View w, W* rows, const F& f) const {
    const auto [group_stride, out_stride, in_stride] = pass_.strides_of(w);
    const Index kernel = stencil_.kernel(), groups = pass_.plan.groups;
    for (Index o = 0; o < pass_.outs(); ++o)
      for (Index i = 0; i < pass_.ins(); ++i, rows += kernel * weight_pitch_)
        f(Matrix{w.at(o * out_stride + i * in_stride), w.type, kernel, groups, w.stride(2), group_stride},
          Matrix::of(rows, kernel, groups, weight_pitch_));
  }
  Matrix bias_rows(W* rows, Index planes) const {
    return Matrix::of(rows + weight_rows_ * weight_pitch_, planes, pass_.plan.groups, weight_pitch_);
  }
  Matrix by_plane(View bias) const {
    const Index planes = bias.size() / pass_.plan.groups;
    return {bias.data, bias.type, planes, pass_.plan.groups, bias.stride(0), planes * bias.stride(0)};
  }

  void pack_weights() const {
    std::fill_n(weights_.data(), (weight_rows_ + pass_.outs()) * weight_pitch_, W{0});
    each_filter(pass_.weight, weights_.data(), [](auto view, auto rows) { copy(view, rows); });
    if (pass_.bias) copy(by_plane(pass_.bias), bias_rows(weights_.data(), pass_.outs()));
  }

  Matrix buffer(const W* data, Index groups, Index positions) const {
    return across_ ? Matrix::of(data, positions, groups, pitch_).transposed()
                   : Matrix::of(data, groups, positions, pitch_);
  }
  bool is_dense(const Matrix& m) const { return (across_ ? m.transposed() : m).has_dense_rows(); }

  Place place_of(Index chunk, Index step) const {
    const Index block = step % blocks_.count();
    return {step / blocks_.count(), groups_.begin(chunk), groups_.size(chunk), blocks_.begin(block),
            blocks_.size(block)};
  }
  Matrix plane_of(const Place& at, View signal, Index planes, Index i) const {
    return channels_of(signal, at.item, at.first_group * planes + i, at.groups, planes);
  }

  void prefetch(const Place& at, Prefetcher& ahead) const {
    if (!pass_.needs_prefetching()) return;
    const auto all = [&](View signal, Index planes) {
      return channels_of(signal, at.item, at.first_group * planes, at.groups * planes);
    };
    ahead.add(stencil_.inputs_of(all(pass_.in, pass_.ins()), at.first, at.count));
    if (extras_.weight) ahead.add(stencil_.outputs_of(all(extras_.x, pass_.outs()), at.first, at.count));
    if (extras_.has_output) ahead.add(stencil_.outputs_of(all(pass_.out, pass_.outs()), at.first, at.count));
    ahead.spread_over(pass_.outs() * stencil_.phases() * at.groups * at.count / (width * filter_registers));
  }

  void run_step(const Place& at, const Buffers& t, Prefetcher& ahead) const {
    const Index ins = pass_.ins();
    // Lanes past the end of x meet the window too, so it must hold no stale NaN there.
    const Index cols = at.count + stencil_.reach + (extras_.weight && !across_ ? width : 0);
    for (Index s = 0; s < stencil_.segment_count(); ++s)
      for (Index i = 0; i < ins; ++i)
        stage(plane_of(at, pass_.in, ins, i), stencil_.input_at(s, at.first), stencil_.in_step,
              buffer(t.window + (s * ins + i) * plane_, at.groups, cols));
    for (Index o = 0; o < pass_.outs(); ++o)
      for (Index phase = 0; phase < stencil_.phases(); ++phase) filter_plane(at, t, o, phase, ahead);
    for (Index i = 0; extras_.bias && i < ins; ++i) add_to_bias(at, t, i);
  }

  void filter_plane(const Place& at, const Buffers& t, Index o, Index phase, Prefetcher& ahead) const {
    const Index first = stencil_.output_at(phase, at.first), step = stencil_.out_step;
    const Samples out(plane_of(at, pass_.out, pass_.outs(), o), first, step, at.count);
    const Index first_row = o * pass_.ins() * stencil_.kernel(), cols = out.matrix.cols;
    const W* weights = weights_.data() + at.first_group;
    Filter<W> f{
        .window = out.part_of(buffer(t.window, at.groups, at.count)),
        .taps = {taps_.data() + phase_starts_[to_size(phase)], taps_.data() + phase_starts_[to_size(phase + 1)]},
        .weights = weights + first_row * weight_pitch_,
        .bias = weights + (weight_rows_ + o) * weight_pitch_,
        .out = out.matrix,
        .x = {},
        .sums = extras_.weight ? t.sums + first_row * sums_pitch_ : nullptr,
        .ahead = &ahead};
    bool in_place = is_dense(out.matrix);
    if (extras_.weight) {
      Matrix x = plane_of(at, extras_.x, pass_.outs(), o);
      if (pass_.plan.is_transposed) x = reached_part(x, pass_.plan, stencil_.kernel(), pass_.in.size(2));
      f.x = Samples(x, first, step, at.count).matrix;
      in_place = in_place && is_dense(f.x) && f.x.cols == cols;
      if (!in_place) stage(x, first + out.skipped * step, step, f.x = buffer(t.spare + plane_, at.groups, cols));
    }
    if (!in_place) f.out = buffer(t.spare, at.groups, cols);
    if (!extras_.has_output) f.out.data = nullptr;
    across_ ? filter<W, true>(f) : filter<W, false>(f);
    if (!in_place && extras_.has_output) copy(f.out, out.matrix);
  }

  /// Each block adds the part of dy that lies beside it, and the last one the rest. It is usually in the window.
  void add_to_bias(const Place& at, const Buffers& t, Index i) const {
    const auto add = [&](const Matrix& block) {
      (across_ ? add_lines<W, true> : add_lines<W, false>)(block, t.sums + (weight_rows_ + i) * sums_pitch_);
    };
    const bool is_last = at.first + at.count == stencil_.positions;
    const Matrix dy = clipped(plane_of(at, pass_.in, pass_.ins(), i), at.first * stencil_.in_step,
                              is_last ? pass_.in.size(2) : at.count * stencil_.in_step);
    const Index column = -stencil_.segments[0];
    if (stencil_.in_step == 1 && column >= 0 && column + dy.cols <= at.count + stencil_.reach)
      return add(buffer(t.window + i * plane_, at.groups, column + dy.cols).col_range(column, dy.cols));
    for (Index j = 0; j < dy.cols; j += blocks_.size(0)) {
      const Matrix part = clipped(dy, j, blocks_.size(0)), spare = buffer(t.spare, part.rows, part.cols);
      copy(part, spare);
      add(spare);
    }
  }

  const Pass& pass_;
  const Stencil& stencil_;
  Extras extras_;
  bool across_;
  Index weight_rows_, weight_pitch_, pitch_ = 0, plane_ = 0, sums_pitch_ = 0;
  Scratch<W> weights_;  // [output][input][tap][group], then the bias as [output][group]
  Chunks groups_{}, blocks_{}, shares_{};
  PoolVector<FilterTap> taps_;  // phase by phase
  PoolVector<std::size_t> phase_starts_{0};
};

}  // namespace pullback::cpu::inline PULLBACK_ISA::conv
