// Adding each token's expert outputs together.
#pragma once

#include <pullback/backend/cuda/backend.hpp>
#include <pullback/backend/plans/experts.hpp>

namespace pullback {
namespace cuda {

/// Absent weights are ones.
template <class W>
void combine(const CombinePlan& plan, View rows, View weights, View out) {
  const Rows xs(rows), ys(out);
  const auto* const slots = plan.slots.as<std::int32_t>();
  const W* const weight_of = weights.as<W>();
  const Index choices = plan.slots.size(-1), quads = ceil_div(ys.width(), quad);
  for_each(ys.count() * quads, [=] PULLBACK_DEVICE(Index task) {
    const Division place = divide(task, quads);
    const Index token = place.quotient, j = quad * place.remainder;
    Quad<W> total{};
    for (Index i = token * choices; i < (token + 1) * choices; ++i) {
      const Quad<W> x = xs[slots[i]].quad_at<W>(j);
      const W weight = weight_of != nullptr ? weight_of[i] : 1;
      total = quad_of<W>([&](int k) { return total[k] + x[k] * weight; });
    }
    ys[token].set_quad<W>(j, [&](int k) { return total[k]; });
  });
}

template <class W>
void combine_backward(const CombinePlan& plan, View rows, View weights, View d_out, View d_rows, View d_weights) {
  const Rows xs(rows), dys(d_out), dxs(d_rows);
  const auto* const slots = plan.slots.as<std::int32_t>();
  const W* const weight_of = weights.as<W>();
  W* const dweights = d_weights.as<W>();
  const Index choices = plan.slots.size(-1);
  for_each_row(plan.slots.size(), xs.width(), [=] PULLBACK_DEVICE(Index i, const Team& team) {
    const Row x = xs[slots[i]], dx = dxs[slots[i]], dy = dys[i / choices];
    const W dot = sum_row<W>(team, x.width, [&](Index j) {
      const Quad<W> g = dy.quad_at<W>(j), values = x.quad_at<W>(j);
      if (dx) dx.set_quad<W>(j, [&](int k) { return g[k] * weight_of[i]; });
      return quad_of<W>([&](int k) { return g[k] * values[k]; });
    });
    if (dweights != nullptr && team.lane == 0) dweights[i] = dot;
  });
}

}  // namespace cuda

template <>
struct Fused<CombinePlan, Cuda> {
  template <Wide W>
  static constexpr auto forward = cuda::combine<W>;
  template <Wide W>
  static constexpr auto backward = cuda::combine_backward<W>;
};

}  // namespace pullback
