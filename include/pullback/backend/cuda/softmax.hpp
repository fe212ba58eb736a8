// Softmax along rows, and the cross-entropy that is built on it.
#pragma once

#include <cmath>
#include <pullback/backend/cuda/backend.hpp>
#include <pullback/backend/plans/softmax.hpp>

namespace pullback {
namespace cuda::softmax {

using Gives = SoftmaxPlan::Gives;

/// The greatest value of a row, and the sum of e^(x - greatest). They stay apart, as a large first would swallow the
/// logarithm of the second.
template <class W>
struct Normaliser {
  W greatest, sum;

  PULLBACK_DEVICE static Normaliser of(const Team& team, const Row& x) {
    const W greatest = reduce_row(team, x.width, Reduction::Max, -std::numeric_limits<W>::infinity(),
                                  [&](Index j) { return x.quad_at<W>(j); });
    return {greatest, sum_row<W>(team, x.width, [&](Index j) {
              const Quad<W> values = x.quad_at<W>(j);
              return quad_of<W>([&](int k) { return std::exp(values[k] - greatest); });
            })};
  }
};

template <class W>
void forward(const SoftmaxPlan& plan, View in, View out) {
  const Rows xs(in, plan.axis), ys(out, plan.axis);
  const Gives gives = plan.gives;
  for_each_row(xs.count(), xs.width(), [=] PULLBACK_DEVICE(Index i, const Team& team) {
    const Row x = xs[i], y = ys[i];
    const auto n = Normaliser<W>::of(team, x);
    const W log_sum = std::log(n.sum), scale = 1 / n.sum;
    if (gives == Gives::LogSumExp) {
      if (team.lane == 0)
        y.set(0, std::abs(n.greatest) > std::numeric_limits<W>::max() ? n.greatest : n.greatest + log_sum);
      return;
    }
    for_each_quad(team, x.width, [&](Index j) {
      const Quad<W> values = x.quad_at<W>(j);
      y.set_quad<W>(j, [&](int k) {
        return gives == Gives::Probabilities ? std::exp(values[k] - n.greatest) * scale
                                             : values[k] - n.greatest - log_sum;
      });
    });
  });
}

template <class W>
void backward(const SoftmaxPlan& plan, View out, View d_out, View d_in) {
  const Rows ys(out, plan.axis), dys(d_out, plan.axis), dxs(d_in, plan.axis);
  const bool is_log = plan.gives == Gives::LogProbabilities;
  for_each_row(ys.count(), ys.width(), [=] PULLBACK_DEVICE(Index i, const Team& team) {
    const Row y = ys[i], dy = dys[i], dx = dxs[i];
    const W total = sum_row<W>(team, y.width, [&](Index j) {
      const Quad<W> p = y.quad_at<W>(j), g = dy.quad_at<W>(j);
      return quad_of<W>([&](int k) { return is_log ? g[k] : p[k] * g[k]; });
    });
    for_each_quad(team, y.width, [&](Index j) {
      const Quad<W> p = y.quad_at<W>(j), g = dy.quad_at<W>(j);
      dx.set_quad<W>(j, [&](int k) { return is_log ? g[k] - std::exp(p[k]) * total : p[k] * (g[k] - total); });
    });
  });
}

/// Each row's target distribution: `hot` on its class, and `spread` times the class weights on all.
template <class W>
struct Labels {
  Flat targets;
  Row weights;
  W kept, spread;
  IdCheck check;

  Labels(const CrossEntropyPlan& plan, View ids, View class_weights, Index classes)
      : targets(ids),
        weights(Row::of(class_weights)),
        kept(static_cast<W>(1 - plan.smoothing)),
        spread(static_cast<W>(plan.smoothing / static_cast<double>(classes))),
        check{Rule{Rule::Kind::Target, 0, classes, plan.ignore_index}.of("cross_entropy")} {}

  /// Negative for a row that is ignored, as one with a bad target is too.
  PULLBACK_DEVICE Index target(Index i, bool reports) const {
    const auto id = targets.get<Index>(i);
    return id != check.rule.detail && (reports ? check.accepts(id, i) : check.is_in_range(id)) ? id : -1;
  }
  PULLBACK_DEVICE W hot(Index target) const { return weights ? kept * weights.get<W>(target) : kept; }

  PULLBACK_DEVICE W mass(const Team& team, Index target) const {
    if (spread == 0) return hot(target);
    return hot(target) + spread * sum_row<W>(team, check.rule.end, [&](Index j) { return weights.quad_or(j, W{1}); });
  }
};

template <class W>
void cross_entropy(const CrossEntropyPlan& plan, View logits, View targets, View weights, View losses,
                   View statistics) {
  const Rows xs(logits);
  const Labels<W> labels(plan, targets, weights, xs.width());
  W* const loss_of = losses.as<W>();
  auto* const saved = statistics.as<Normaliser<W>>();
  for_each_row(xs.count(), xs.width(), [=] PULLBACK_DEVICE(Index i, const Team& team) {
    const Index target = labels.target(i, team.lane == 0);
    const Row x = xs[i];
    Normaliser<W> n{};
    W loss = 0;
    if (target >= 0) {
      n = Normaliser<W>::of(team, x);
      loss = labels.mass(team, target) * std::log(n.sum) + labels.hot(target) * (n.greatest - x.get<W>(target));
    }
    if (target >= 0 && labels.spread > 0) {
      loss += labels.spread * sum_row<W>(team, x.width, [&](Index j) {
                const Quad<W> values = x.quad_at<W>(j), w = labels.weights.quad_or(j, W{1});
                return quad_of<W>([&](int k) { return (n.greatest - values[k]) * w[k]; });
              });
    }
    if (team.lane == 0) loss_of[i] = loss, saved[i] = n;
  });
  IdCheck::settle();
}

template <class W>
void cross_entropy_backward(const CrossEntropyPlan& plan, View logits, View targets, View weights, View statistics,
                            View d_losses, View d_logits) {
  const Rows xs(logits), dxs(d_logits);
  const Labels<W> labels(plan, targets, weights, xs.width());
  const Flat dys(d_losses);
  const auto* const saved = statistics.as<Normaliser<W>>();
  for_each_row(xs.count(), xs.width(), [=] PULLBACK_DEVICE(Index i, const Team& team) {
    const Index target = labels.target(i, false);
    const Row x = xs[i], dx = dxs[i];
    if (target < 0) return for_each_quad(team, x.width, [&](Index j) { dx.set_quad<W>(j, [](int) { return W{0}; }); });
    const Normaliser<W> n = saved[i];
    const W dy = dys.get<W>(i), scale = labels.mass(team, target) / n.sum, hot = labels.hot(target);
    for_each_quad(team, x.width, [&](Index j) {
      const Quad<W> values = x.quad_at<W>(j), w = labels.weights.quad_or(j, W{1});
      dx.set_quad<W>(j, [&](int k) {
        return dy * (std::exp(values[k] - n.greatest) * scale - labels.spread * w[k] - (j + k == target ? hot : 0));
      });
    });
  });
}

}  // namespace cuda::softmax

template <>
struct Fused<SoftmaxPlan, Cuda> {
  template <Wide W>
  static constexpr auto forward = cuda::softmax::forward<W>;
  template <Wide W>
  static constexpr auto backward = cuda::softmax::backward<W>;
};

template <>
struct Fused<CrossEntropyPlan, Cuda> {
  template <Wide W>
  static constexpr auto forward = cuda::softmax::cross_entropy<W>;
  template <Wide W>
  static constexpr auto backward = cuda::softmax::cross_entropy_backward<W>;
};

}  // namespace pullback
