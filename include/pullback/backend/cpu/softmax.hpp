// Softmax along rows, and the cross-entropy that is built on it.
#pragma once

#include <pullback/backend/cpu/backend.hpp>
#include <pullback/backend/cpu/dense_rows.hpp>
#include <pullback/backend/plans/ids.hpp>
#include <pullback/backend/plans/softmax.hpp>

namespace pullback {
namespace cpu::inline PULLBACK_ISA::softmax_detail {

/// to[j] = f(pack at j of each row)
template <Wide W, class F, class... Sources>
PULLBACK_INLINE void map_row(W* to, Index width, const F& f, const Sources*... from) {
  for_each_pack<W>(width, [&](Index j, Index left) { store(to + j, f(load(from + j, left)...), left); });
}

template <Wide W>
PULLBACK_INLINE W row_sum(const W* x, Index width) {
  return sum_of_runs<W>(width, [=](Index first, Index count) { return reduce_row<Reduction::Sum>(x + first, count); });
}

template <Wide W>
PULLBACK_INLINE W row_dot(const W* a, const W* b, Index width) {
  return sum_of_runs<W>(width, [=](Index first, Index count) { return dot(a + first, b + first, count); });
}

/// The greatest value of a row, and the sum of e^(x - greatest). They stay apart, as a large first would swallow the
/// logarithm of the second.
template <Wide W>
struct Normaliser {
  W greatest, sum;

  /// Keeps each e^(x - greatest) in `exponentials`, unless that is null. A NaN reaches the sum.
  PULLBACK_FLATTEN Normaliser(const W* x, Index width, W* exponentials) {
    const Pack<W> lowest = -infinity<W>;
    Pack<W> even = lowest, odd = lowest;  // two chains, to hide the latency of max
    for (Index j = 0; j < width; j += lanes<W>) {
      even = max(even, load(x + j, width - j, lowest));
      std::swap(even, odd);
    }
    greatest = max_of_lanes(max(even, odd));
    sum = sum_of_runs<W>(width, [&](Index first, Index count) {
      Pack<W> total = 0;
      for (Index j = first; j < first + count; j += lanes<W>) {
        const Pack<W> e = exp_nonpositive(load(x + j, width - j, lowest) - greatest);
        if (exponentials != nullptr) store(exponentials + j, e, width - j);
        total += e;
      }
      return sum_of_lanes(total);
    });
  }
};

/// Calls `f(i, first, second, result)` with row i of each as an array of W. `second` may be absent, and then its array
/// is scratch. Rows of another type or stride are converted several at a time.
template <Wide W, class F>
void map_rows(const Rows& first, const Rows& second, const Rows& result, const F& f) {
  const Index width = first.width();
  const Chunks chunks = Chunks::balanced(first.count(), 2048 / width);
  const Crew crew(chunks.count(), first.count() * (width + 40));
  const Index step =
      first.are_evenly_spaced() && second.are_evenly_spaced() && result.are_evenly_spaced() ? chunks.length : 1;
  const Index room = round_up(step * width, 16);
  const PerWorker<W> buffers(crew, 3 * room);
  crew.run([&](Index chunk, int worker) {
    W* const buffer = buffers[worker];
    for (Index begin = chunks.begin(chunk); begin < chunks.end(chunk); begin += step) {
      const Index count = std::min(step, chunks.end(chunk) - begin);
      const Matrix a = as_plain(first.range(begin, count), buffer), target = result.range(begin, count);
      const Matrix b = second.count() > 0 ? as_plain(second.range(begin, count), buffer + room)
                                          : Matrix::of(buffer + room, count, width, 0);
      const Matrix to = result.holds<W>() ? target : Matrix::of(buffer + 2 * room, count, target.cols, target.cols);
      for (Index i = 0; i < count; ++i) f(begin + i, a.row<W>(i), b.row<W>(i), to.row<W>(i));
      if (to.data != target.data) copy(to, target);
    }
  });
}

template <Wide W>
void softmax(const SoftmaxPlan& plan, View in, View out) {
  using Gives = SoftmaxPlan::Gives;
  const Rows xs(in, plan.axis), ys(out, plan.axis);
  const Index width = xs.width();
  map_rows<W>(xs, Rows(View{}), ys, [&](Index, const W* x, W*, W* y) {
    const Normaliser<W> n(x, width, plan.gives == Gives::Probabilities ? y : nullptr);
    if (plan.gives == Gives::Probabilities) {
      map_row(y, width, [scale = 1 / n.sum](Pack<W> e) { return e * scale; }, y);
    } else if (plan.gives == Gives::LogProbabilities) {
      map_row(y, width, [&, log_sum = std::log(n.sum)](Pack<W> value) { return value - n.greatest - log_sum; }, x);
    } else {
      *y = std::isinf(n.greatest) ? reduce_row<Reduction::Max>(x, width) : n.greatest + std::log(n.sum);
    }
  });
}

template <Wide W>
void softmax_backward(const SoftmaxPlan& plan, View out, View d_out, View d_in) {
  const Rows ys(out, plan.axis), dys(d_out, plan.axis), dxs(d_in, plan.axis);
  const Index width = ys.width();
  map_rows<W>(ys, dys, dxs, [&](Index, const W* y, const W* dy, W* dx) PULLBACK_FLATTEN {
    if (plan.gives == SoftmaxPlan::Gives::Probabilities) {
      map_row(dx, width, [mean = row_dot(y, dy, width)](Pack<W> p, Pack<W> g) { return p * (g - mean); }, y, dy);
    } else {
      const W total = row_sum(dy, width);
      map_row(dx, width, [total](Pack<W> log_p, Pack<W> g) { return g - exp_nonpositive(log_p) * total; }, y, dy);
    }
  });
}

/// Each row's target distribution: `hot(i)` on its class, and `spread()` times the class weights on all.
template <Wide W>
class Labels {
 public:
  Labels(const CrossEntropyPlan& plan, View targets, View weights, Index classes)
      : plan_(plan), classes_(classes), targets_(targets.size()), weights_(weights || is_smoothed() ? classes : 0) {
    copy_to_array(targets, targets_.data());
    for (Index i = 0, count = targets.size(); i < count; ++i)
      if (!is_ignored(i) && (targets_[i] < 0 || targets_[i] >= classes))
        detail::fail_target("cross_entropy", targets_[i], i, classes, plan.ignore_index);
    is_weighted_ = static_cast<bool>(weights);
    if (is_weighted_) copy_to_array(weights, weights_.data());
    else if (is_smoothed()) std::fill_n(weights_.data(), classes, W{1});
    if (is_smoothed()) spread_mass_ = spread() * row_sum(weights_.data(), classes);
  }

  bool is_ignored(Index i) const { return targets_[i] == plan_.ignore_index; }
  bool is_smoothed() const { return plan_.smoothing > 0; }
  Index target(Index i) const { return targets_[i]; }
  W hot(Index i) const { return static_cast<W>(1 - plan_.smoothing) * (is_weighted_ ? weights_[target(i)] : 1); }
  W spread() const { return static_cast<W>(plan_.smoothing / static_cast<double>(classes_)); }
  W mass(Index i) const { return hot(i) + spread_mass_; }
  const W* weights() const { return weights_.data(); }

 private:
  CrossEntropyPlan plan_;
  Index classes_;
  Scratch<Index> targets_;
  Scratch<W> weights_;
  bool is_weighted_ = false;
  W spread_mass_ = 0;
};

template <Wide W>
void cross_entropy(const CrossEntropyPlan& plan, View logits, View targets, View weights, View losses,
                   View statistics) {
  const Rows xs(logits);
  const Index width = xs.width();
  const Labels<W> labels(plan, targets, weights, width);
  const Layout column = Layout::row_major({xs.count(), 1});
  const Rows results({losses.data, losses.type, &column});
  map_rows<W>(xs, Rows(View{}), results, [&](Index i, const W* x, W* spare, W* result) {
    W& loss = *result = 0;
    W* const saved = statistics.as<W>() + 2 * i;
    saved[0] = saved[1] = 0;
    if (labels.is_ignored(i)) return;
    const Normaliser<W> n(x, width, nullptr);
    saved[0] = n.greatest;
    saved[1] = n.sum;
    loss = labels.mass(i) * std::log(n.sum) + labels.hot(i) * (n.greatest - x[labels.target(i)]);
    if (!labels.is_smoothed()) return;
    map_row(spare, width, [&](Pack<W> value) { return n.greatest - value; }, x);
    loss += labels.spread() * row_dot(spare, labels.weights(), width);
  });
}

template <Wide W>
void cross_entropy_backward(const CrossEntropyPlan& plan, View logits, View targets, View weights, View statistics,
                            View d_losses, View d_logits) {
  const Rows xs(logits), dxs(d_logits);
  const Index width = xs.width();
  const Labels<W> labels(plan, targets, weights, width);
  const Scratch<W> dy(xs.count());
  copy_to_array(d_losses, dy.data());
  map_rows<W>(xs, Rows(View{}), dxs, [&](Index i, const W* row, W*, W* dx) PULLBACK_FLATTEN {
    if (labels.is_ignored(i)) {
      std::fill_n(dx, width, W{0});
    } else {
      const W greatest = statistics.as<W>()[2 * i], scale = dy[i] * labels.mass(i) / statistics.as<W>()[2 * i + 1];
      map_row(dx, width, [=](Pack<W> x) { return exp_nonpositive(x - greatest) * scale; }, row);
      if (labels.is_smoothed())
        map_row(
            dx, width, [s = -dy[i] * labels.spread()](Pack<W> g, Pack<W> w) { return fma(w, s, g); }, dx,
            labels.weights());
      dx[labels.target(i)] -= dy[i] * labels.hot(i);
    }
  });
}

}  // namespace cpu::inline PULLBACK_ISA::softmax_detail

template <>
struct Fused<SoftmaxPlan, Cpu> {
  template <Wide W>
  static constexpr auto forward = cpu::softmax_detail::softmax<W>;
  template <Wide W>
  static constexpr auto backward = cpu::softmax_detail::softmax_backward<W>;
};

template <>
struct Fused<CrossEntropyPlan, Cpu> {
  template <Wide W>
  static constexpr auto forward = cpu::softmax_detail::cross_entropy<W>;
  template <Wide W>
  static constexpr auto backward = cpu::softmax_detail::cross_entropy_backward<W>;
};

}  // namespace pullback
