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
      groups_ = Chunks::balanced(groups, std::min<Index>(room / blocks_.size(0), 32));
      plane_ = groups_.length * pitch_;
    }
    const Index steps = pass.batch() * blocks_.count();
    shares_ = Chunks::balanced(steps, ceil_div(steps, ceil_div(8, groups_.count())));
    sums_pitch_ = across_ ? groups_.length : groups_.length * width;
    for (Index phase = 0; phase < stencil.phases(); ++phase) {
      phase_starts_.push_back(taps_.size());
      for (Index i = 0; i < pass.ins(); ++i) {
        for (Index k = phase; k < stencil.kernel(); k += stencil.phases()) {
          const auto [segment, shift] = stencil.tap(k);
          const Index row = i * stencil.kernel() + k;
          taps_.push_back({(segment * pass.ins() + i) * plane_ + shift * (across_ ? pitch_ : 1), row * weight_pitch_,
                           row * sums_pitch_});
        }
      }
    }
    phase_starts_.push_back(taps_.size());
  }

  void run() const {
    if (extras_.has_output) pack_weights();
    const bool has_sums = extras_.weight || extras_.bias;
    const Index sum_rows = has_sums ? weight_rows_ + pass_.ins() : 0, share_size = sum_rows * weight_pitch_;
    const Scratch<W> shares(shares_.count() * share_size);
    const Index work = pass_.batch() * pass_.plan.groups * stencil_.positions * (weight_rows_ + 4) / width;
    const Crew crew(groups_.count() * shares_.count(), has_sums ? 2 * work : work);
    const PerWorker<W> windows(crew, stencil_.segment_count() * pass_.ins() * plane_), spares(crew, plane_);
    const PerWorker<W> sums(crew, sum_rows * sums_pitch_);
    crew.run([&](Index task, int worker) {
      const Index chunk = task % groups_.count(), share = task / groups_.count();
      const Task t{groups_.begin(chunk), groups_.size(chunk), windows[worker], spares[worker], sums[worker]};
      std::fill_n(t.sums, sum_rows * sums_pitch_, W{0});
      for (Index step = shares_.begin(share); step < shares_.end(share); ++step)
        run_step(t, step / blocks_.count(), step % blocks_.count());
      for (Index row = 0; row < sum_rows; ++row) {
        const W* from = t.sums + row * sums_pitch_;
        W* to = shares.data() + share * share_size + row * weight_pitch_ + t.first_group;
        if (across_) std::copy_n(from, t.groups, to);
        else
          for (Index g = 0; g < t.groups; ++g) to[g] = sum_of_lanes(load(from + g * width));
      }
    });
    for (Index row = 0; row < sum_rows; ++row)
      add_shares(shares.data() + row * weight_pitch_, pass_.plan.groups, shares_.count(), share_size);
    if (extras_.weight) each_filter(extras_.weight, shares.data(), [](auto view, auto rows) { copy(rows, view); });
    if (extras_.bias) copy(bias_rows(shares.data(), pass_.ins()), by_plane(extras_.bias));
  }

 private:
  struct Task {
    Index first_group, groups;
    W* window;  // [segment][input], then a plane
    W* spare;   // a plane
    W* sums;    // a register for each line: [output][input][tap], then [input] for the bias
  };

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

  void run_step(const Task& t, Index item, Index block) const {
    const auto plane_of = [&](View signal, Index planes, Index i) {
      return channels_of(signal, item, t.first_group * planes + i, t.groups, planes);
    };
    const Index first = blocks_.begin(block), count = blocks_.size(block), ins = pass_.ins(), outs = pass_.outs();
    for (Index s = 0; s < stencil_.segment_count(); ++s)
      for (Index i = 0; i < ins; ++i)
        stage(plane_of(pass_.in, ins, i), stencil_.input_at(s, first), stencil_.in_step,
              buffer(t.window + (s * ins + i) * plane_, t.groups, count + stencil_.reach));

    for (Index o = 0; o < outs; ++o) {
      const Index first_row = o * ins * stencil_.kernel();
      for (Index phase = 0; phase < stencil_.phases(); ++phase) {
        const std::span taps(taps_.data() + phase_starts_[to_size(phase)],
                             taps_.data() + phase_starts_[to_size(phase + 1)]);
        const Matrix window = buffer(t.window, t.groups, count);
        const auto samples_of = [&](const Matrix& signal) {
          return Samples(signal, stencil_.output_at(phase, first), stencil_.out_step, count);
        };
        if (extras_.has_output) {
          const Samples out = samples_of(plane_of(pass_.out, outs, o));
          const W* weights = weights_.data() + t.first_group;
          filter_into(t, out.part_of(window), taps, weights + first_row * weight_pitch_,
                      weights + (weight_rows_ + o) * weight_pitch_, out.matrix);
        }
        if (extras_.weight) {
          const Matrix plane = plane_of(extras_.x, outs, o);
          const Samples x = samples_of(
              pass_.plan.is_transposed ? reached_part(plane, pass_.plan, stencil_.kernel(), pass_.in.size(2)) : plane);
          add_products(t, x.part_of(window), taps, x.matrix, t.sums + first_row * sums_pitch_);
        }
      }
    }
    // For the bias, each block takes an equal part of dy, a plane's worth at a time.
    const Chunks parts{pass_.in.size(2), ceil_div(pass_.in.size(2), blocks_.count())};
    for (Index i = 0; extras_.bias && i < ins; ++i) {
      for (Index j = parts.begin(block); j < parts.end(block); j += blocks_.size(0)) {
        const Matrix dy = plane_of(pass_.in, ins, i).col_range(j, std::min(blocks_.size(0), parts.end(block) - j));
        (across_ ? add_lines<W, true> : add_lines<W, false>)(readable(t, dy),
                                                             t.sums + (weight_rows_ + i) * sums_pitch_);
      }
    }
  }

  void filter_into(const Task& t, const Matrix& window, std::span<const FilterTap> taps, const W* weights,
                   const W* bias, const Matrix& out) const {
    const Matrix to = is_dense(out) ? out : buffer(t.spare, out.rows, out.cols);
    with_element(to.type, [&]<class S>(S) {
      if constexpr (std::same_as<Work<S>, W>)
        (across_ ? filter<W, true, S> : filter<W, false, S>)(window, taps, weights, bias, to);
    });
    if (!is_dense(out)) copy(to, out);
  }

  void add_products(const Task& t, const Matrix& window, std::span<const FilterTap> taps, const Matrix& x,
                    W* sums) const {
    (across_ ? correlate<W, true> : correlate<W, false>)(window, taps, readable(t, x), sums);
  }

  /// A block as dense W: in place, or in the spare plane.
  Matrix readable(const Task& t, const Matrix& block) const {
    if (block.type == dtype_of<W> && is_dense(block)) return block;
    const Matrix spare = buffer(t.spare, block.rows, block.cols);
    copy(block, spare);
    return spare;
  }

  const Pass& pass_;
  const Stencil& stencil_;
  Extras extras_;
  bool across_;
  Index weight_rows_, weight_pitch_, pitch_ = 0, plane_ = 0, sums_pitch_ = 0;
  Scratch<W> weights_;  // [output][input][tap][group], then the bias as [output][group]
  Chunks groups_{}, blocks_{}, shares_{};
  PoolVector<FilterTap> taps_;  // phase by phase
  PoolVector<std::size_t> phase_starts_;
};

}  // namespace pullback::cpu::inline PULLBACK_ISA::conv
