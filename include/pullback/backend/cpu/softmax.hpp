// Softmax along rows, and the cross-entropy that is built on it.
#pragma once

#include <pullback/backend/cpu/backend.hpp>
#include <pullback/backend/plans/softmax.hpp>

namespace pullback {
namespace cpu::inline PULLBACK_ISA::softmax_detail {

/// to[j] = f(pack at j of each row)
template <Wide W, class F, class... Sources>
PULLBACK_INLINE void map_row(W* to, Index width, const F& f, const Sources*... from) {
  for (Index j = 0; j < width; j += lanes<W>) store(to + j, f(load(from + j, width - j)...), width - j);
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
    Pack<W> total = 0;
    for (Index j = 0; j < width; j += lanes<W>) {
      const Pack<W> e = exp_nonpositive(load(x + j, width - j, lowest) - greatest);
      if (exponentials != nullptr) store(exponentials + j, e, width - j);
      total += e;
    }
    sum = sum_of_lanes(total);
  }
};

/// Calls `f(row, buffers)` for each row, with three buffers of a row's width.
template <Wide W, class F>
void for_each_row(const Rows& rows, const F& f) {
  const Index width = rows.width();
  const Chunks chunks = Chunks::balanced(rows.count(), 4096 / width);
  const Crew crew(chunks.count(), rows.count() * (width + 40));
  const PerWorker<W> first(crew, width), second(crew, width), third(crew, width);
  crew.run([&](Index chunk, int worker) {
    for (Index i = chunks.begin(chunk); i < chunks.end(chunk); ++i)
      f(i, std::array{first[worker], second[worker], third[worker]});
  });
}

template <Wide W>
void softmax(const SoftmaxPlan& plan, View in, View out) {
  using Gives = SoftmaxPlan::Gives;
  const Rows xs(in, plan.axis), ys(out, plan.axis);
  const Index width = xs.width();
  for_each_row<W>(xs, [&](Index i, std::array<W*, 3> buffers) {
    const W* x = xs.read(i, buffers[0]);
    W* const y = ys.target(i, buffers[1]);
    const Normaliser<W> n(x, width, plan.gives == Gives::Probabilities ? y : nullptr);
    if (plan.gives == Gives::Probabilities) {
      map_row(y, width, [scale = 1 / n.sum](Pack<W> e) { return e * scale; }, y);
    } else if (plan.gives == Gives::LogProbabilities) {
      map_row(y, width, [&, log_sum = std::log(n.sum)](Pack<W> value) { return value - n.greatest - log_sum; }, x);
    } else {
      *y = std::isinf(n.greatest) ? reduce_row<Reduction::Max>(x, width) : n.greatest + std::log(n.sum);
    }
    ys.write(i, y);
  });
}

template <Wide W>
void softmax_backward(const SoftmaxPlan& plan, View out, View d_out, View d_in) {
  const Rows ys(out, plan.axis), dys(d_out, plan.axis), dxs(d_in, plan.axis);
  const Index width = ys.width();
  for_each_row<W>(ys, [&](Index i, std::array<W*, 3> buffers) PULLBACK_FLATTEN {
    const W *y = ys.read(i, buffers[0]), *dy = dys.read(i, buffers[1]);
    W* const dx = dxs.target(i, buffers[2]);
    if (plan.gives == SoftmaxPlan::Gives::Probabilities) {
      map_row(dx, width, [mean = dot(y, dy, width)](Pack<W> p, Pack<W> g) { return p * (g - mean); }, y, dy);
    } else {
      const W total = reduce_row<Reduction::Sum>(dy, width);
      map_row(dx, width, [total](Pack<W> log_p, Pack<W> g) { return g - exp_nonpositive(log_p) * total; }, y, dy);
    }
    dxs.write(i, dx);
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
        fail("cross_entropy", "target ", targets_[i], " at position ", i, " is not one of the ", classes,
             " classes, nor the ignored ", plan.ignore_index);
    is_weighted_ = static_cast<bool>(weights);
    if (is_weighted_) copy_to_array(weights, weights_.data());
    else if (is_smoothed()) std::fill_n(weights_.data(), classes, W{1});
    if (is_smoothed()) spread_mass_ = spread() * reduce_row<Reduction::Sum>(weights_.data(), classes);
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
  for_each_row<W>(xs, [&](Index i, std::array<W*, 3> buffers) {
    W& loss = losses.as<W>()[i] = 0;
    W* const saved = statistics.as<W>() + 2 * i;
    saved[0] = saved[1] = 0;
    if (labels.is_ignored(i)) return;
    const W* x = xs.read(i, buffers[0]);
    const Normaliser<W> n(x, width, nullptr);
    saved[0] = n.greatest;
    saved[1] = n.sum;
    loss = labels.mass(i) * std::log(n.sum) + labels.hot(i) * (n.greatest - x[labels.target(i)]);
    if (!labels.is_smoothed()) return;
    map_row(buffers[1], width, [&](Pack<W> value) { return n.greatest - value; }, x);
    loss += labels.spread() * dot(buffers[1], labels.weights(), width);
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
  for_each_row<W>(xs, [&](Index i, std::array<W*, 3> buffers) PULLBACK_FLATTEN {
    W* const dx = dxs.target(i, buffers[1]);
    if (labels.is_ignored(i)) {
      std::fill_n(dx, width, W{0});
    } else {
      const W greatest = statistics.as<W>()[2 * i], scale = dy[i] * labels.mass(i) / statistics.as<W>()[2 * i + 1];
      map_row(dx, width, [=](Pack<W> x) { return exp_nonpositive(x - greatest) * scale; }, xs.read(i, buffers[0]));
      if (labels.is_smoothed())
        map_row(
            dx, width, [s = -dy[i] * labels.spread()](Pack<W> g, Pack<W> w) { return fma(w, s, g); }, dx,
            labels.weights());
      dx[labels.target(i)] -= dy[i] * labels.hot(i);
    }
    dxs.write(i, dx);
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
