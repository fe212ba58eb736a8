// One row of a norm, which a team shares. Its further passes over the row find it in cache.
#pragma once

#include <cmath>
#include <pullback/backend/cuda/backend.hpp>
#include <pullback/backend/plans/norm.hpp>

namespace pullback::cuda::norm {

template <class W>
struct Moments {
  W mean, remainder, variance;  // the remainder is what rounding took from the mean
};

/// Those of `scaled(x)`, computed in W.
template <class W, class Scaled>
PULLBACK_DEVICE Moments<W> moments(const Team& team, const Row& x, bool centers, const Scaled& scaled) {
  const auto mean_of = [&](const auto& f) {
    const auto terms = [&](Index j) {
      const Quad<W> values = x.quad_at<W>(j);
      return quad_of<W>([&](int k) { return f(scaled(values[k])); });
    };
    return sum_row<W>(team, x.width, terms) / static_cast<W>(x.width);
  };
  const W rough = centers ? mean_of([](W value) { return value; }) : 0;
  const W error = centers ? mean_of([rough](W value) { return value - rough; }) : 0;
  const W mean = rough + error, remainder = (rough - mean) + error;
  return {mean, remainder, mean_of([&](W value) { return (value - mean - remainder) * (value - mean - remainder); })};
}

/// Whether no square that matters to this variance can have overflowed or vanished.
template <class W>
PULLBACK_DEVICE bool is_exact_variance(W variance) {
  using Limits = std::numeric_limits<W>;
  return variance >= Limits::min() / Limits::epsilon() && variance <= Limits::max();
}

/// Where they can, the row is measured in this power of two instead.
template <class W>
PULLBACK_DEVICE W unit_near(W largest) {
  return std::ldexp(W{1}, std::ilogb(largest));
}

template <class W>
PULLBACK_DEVICE W rstd_in_units(W unit, W variance, W root_eps) {
  return 1 / std::hypot(unit * std::sqrt(variance), root_eps);
}

/// One row of the input, read as (x - mean) rstd.
template <class W>
struct Normalized {
  Row x;
  W mean, remainder, rstd;

  /// Measures the row.
  PULLBACK_DEVICE static Normalized of(const Team& team, const Row& x, bool centers, double eps) {
    const Moments<W> plain = moments<W>(team, x, centers, [](W value) { return value; });
    const W variance = plain.variance + static_cast<W>(eps);
    if (is_exact_variance(variance)) return {x, plain.mean, plain.remainder, 1 / std::sqrt(variance)};
    const W largest = reduce_row(team, x.width, Reduction::Max, std::numeric_limits<W>::min(), [&](Index j) {
      const Quad<W> values = x.quad_at<W>(j);
      return quad_of<W>([&](int k) { return std::abs(values[k]); });
    });
    const W unit = unit_near(largest);
    const Moments<W> scaled = moments<W>(team, x, centers, [unit](W value) { return value / unit; });
    return {x, scaled.mean * unit, scaled.remainder * unit,
            rstd_in_units(unit, scaled.variance, static_cast<W>(std::sqrt(eps)))};
  }

  PULLBACK_DEVICE Quad<W> operator()(Index j) const {
    const Quad<W> values = x.quad_at<W>(j);
    // The difference of the halves cannot overflow.
    return quad_of<W>(
        [&](int k) { return mean == 0 ? values[k] * rstd : (values[k] / 2 - mean / 2 - remainder / 2) * (2 * rstd); });
  }

  /// Multiplies a row v by the normalization's Jacobian, which is symmetric and so serves both directions:
  /// rstd (v - mean(v) - n mean(v n)), for this row n. Calls `emit(j, product, n)` on each quad.
  template <class V, class Emit>
  PULLBACK_DEVICE void times_jacobian(const Team& team, bool centers, const V& v, const Emit& emit) const {
    const auto width = static_cast<W>(x.width);
    const auto products = [&](Index j) {
      const Quad<W> values = v(j), n = (*this)(j);
      return quad_of<W>([&](int k) { return values[k] * n[k]; });
    };
    const W slope = sum_row<W>(team, x.width, products) / width;
    const W shift = centers ? sum_row<W>(team, x.width, v) / width : 0;
    for_each_quad(team, x.width, [&](Index j) {
      const Quad<W> values = v(j), n = (*this)(j);
      emit(j, quad_of<W>([&](int k) { return (values[k] - shift - n[k] * slope) * rstd; }), n);
    });
  }
};

}  // namespace pullback::cuda::norm
