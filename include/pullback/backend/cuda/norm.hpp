// RMSNorm and LayerNorm, in any layout. A team takes each row.
#pragma once

#include <pullback/backend/cuda/norm/streaming.hpp>

namespace pullback {
namespace cuda::norm {

/// What the kernels share about one call.
template <class W>
struct Call {
  Rows x;
  Row weight;
  W *rstd, *mean, *remainder;  // the last two are null unless the norm centers

  Call(const NormViews& arguments, const NormStatistics& statistics)
      : x(arguments.input),
        weight(Row::of(arguments.weight)),
        rstd(statistics.rstd.as<W>()),
        mean(statistics.mean.as<W>()),
        remainder(statistics.remainder.as<W>()) {}

  PULLBACK_DEVICE bool centers() const { return mean != nullptr; }
  PULLBACK_DEVICE Normalized<W> row(Index i) const {
    return {x[i], centers() ? mean[i] : 0, centers() ? remainder[i] : 0, rstd[i]};
  }
};

template <class W>
void forward(double eps, const NormViews& arguments, View output, const NormStatistics& statistics) {
  if constexpr (std::same_as<W, float>)
    if (streaming::forward<W>(eps, arguments, output, statistics)) return;
  const Call<W> call(arguments, statistics);
  const Rows ys(output);
  const Row bias = Row::of(arguments.bias);
  for_each_row(ys.count(), ys.width(), [=] PULLBACK_DEVICE(Index i, const Team& team) {
    const auto row = Normalized<W>::of(team, call.x[i], call.centers(), eps);
    if (team.lane == 0) call.rstd[i] = row.rstd;
    if (team.lane == 0 && call.centers()) call.mean[i] = row.mean, call.remainder[i] = row.remainder;
    const Row y = ys[i];
    for_each_quad(team, y.width, [&](Index j) {
      const Quad<W> n = row(j), w = call.weight.quad_or(j, W{1}), b = bias.quad_or(j, -W{0});
      y.set_quad<W>(j, [&](int k) { return n[k] * w[k] + b[k]; });
    });
  });
}

template <class W>
void weight_gradient(const Call<W>& call, const Rows& dys, View dweight) {
  const Index parts = ceil_div(dys.count(), most_per_thread), quads = ceil_div(dys.width(), quad);
  const Buffer partials({parts, dys.width()}, dtype_of<W>);
  const Rows sums(partials.view());
  for_each(parts * quads, [=] PULLBACK_DEVICE(Index task) {
    const Division place = divide(task, quads);
    const Index j = quad * place.remainder;
    Quad<W> total{};
    for (Index i = place.quotient; i < dys.count(); i += parts) {
      const Quad<W> dy = dys[i].quad_at<W>(j), n = call.row(i)(j);
      total = quad_of<W>([&](int k) { return total[k] + dy[k] * n[k]; });
    }
    sums[place.quotient].set_quad<W>(j, [&](int k) { return total[k]; });
  });
  sum_into<W>(partials.view(), dweight);
}

template <class W>
void backward(const NormViews& arguments, const NormStatistics& statistics, View incoming, const NormViews& gradients) {
  if (gradients.bias) sum_into<W>(incoming, gradients.bias);
  if constexpr (std::same_as<W, float>)
    if (streaming::backward<W>(arguments, statistics, incoming, gradients)) return;
  const Call<W> call(arguments, statistics);
  const Rows dys(incoming), dxs(gradients.input);
  for_each_row(gradients.input ? dys.count() : 0, dys.width(), [=] PULLBACK_DEVICE(Index i, const Team& team) {
    const Row dy = dys[i], dx = dxs[i];
    const auto weighted = [&](Index j) {
      const Quad<W> g = dy.quad_at<W>(j), w = call.weight.quad_or(j, W{1});
      return quad_of<W>([&](int k) { return g[k] * w[k]; });
    };
    call.row(i).times_jacobian(team, call.centers(), weighted, [&](Index j, Quad<W> product, Quad<W> /*n*/) {
      dx.set_quad<W>(j, [&](int k) { return product[k]; });
    });
  });
  if (gradients.weight) weight_gradient(call, dys, gradients.weight);
}

template <class W>
void tangent(const NormViews& arguments, const NormStatistics& statistics, const NormViews& tangents, View output) {
  const Call<W> call(arguments, statistics);
  const Rows dxs(tangents.input), dys(output);
  const Row dweight = Row::of(tangents.weight), dbias = Row::of(tangents.bias);
  for_each_row(dys.count(), dys.width(), [=] PULLBACK_DEVICE(Index i, const Team& team) {
    const Row dx = dxs[i], dy = dys[i];
    const auto direction = [&](Index j) { return dx.quad_or(j, W{0}); };
    call.row(i).times_jacobian(team, call.centers(), direction, [&](Index j, Quad<W> product, Quad<W> n) {
      const Quad<W> w = call.weight.quad_or(j, W{1}), dw = dweight.quad_or(j, W{0}), db = dbias.quad_or(j, W{0});
      dy.set_quad<W>(j, [&](int k) { return product[k] * w[k] + n[k] * dw[k] + db[k]; });
    });
  });
}

}  // namespace cuda::norm

template <bool Centers>
struct Fused<NormPlan<Centers>, Cuda> {
  using Plan = NormPlan<Centers>;

  template <Wide W>
  static void forward(const Plan& plan, const NormViews& arguments, View output, const NormStatistics& statistics) {
    cuda::norm::forward<W>(plan.eps, arguments, output, statistics);
  }
  template <Wide W>
  static void backward(const Plan& /*plan*/, const NormViews& arguments, const NormStatistics& statistics, View dy,
                       const NormViews& gradients) {
    cuda::norm::backward<W>(arguments, statistics, dy, gradients);
  }
  template <Wide W>
  static void tangent(const Plan& /*plan*/, const NormViews& arguments, const NormStatistics& statistics,
                      const NormViews& tangents, View output) {
    cuda::norm::tangent<W>(arguments, statistics, tangents, output);
  }
};

}  // namespace pullback
