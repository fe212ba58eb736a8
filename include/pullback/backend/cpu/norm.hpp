// RMSNorm and LayerNorm. A row is read from memory once; the further passes over it find it in L1.
#pragma once

#include <pullback/backend/cpu/dense_rows.hpp>
#include <pullback/backend/cpu/reduce.hpp>
#include <pullback/backend/plans/norm.hpp>

namespace pullback::cpu::inline PULLBACK_ISA {
namespace norm_detail {

template <class W>
struct Moments {
  W mean, remainder, rstd;  // the row's true mean is mean + remainder
};

/// For the rare row whose squares overflow or vanish, or whose spread is lost in the rounding of its sum: measures it
/// from its first element, in units of a power of two near its largest.
template <class S>
[[gnu::cold]] PULLBACK_NOINLINE Moments<Work<S>> rescaled_moments(const S* x, Index width, double eps, bool centers) {
  using W = Work<S>;
  const auto at = [x](Index j) { return convert<double>(x[j]); };
  const auto count = static_cast<double>(width);
  double unit = std::numeric_limits<double>::min(), offset = 0, variance = 0;
  for (Index j = 0; j < width; ++j) unit = std::max(unit, std::abs(at(j)));
  unit = std::ldexp(1.0, std::ilogb(unit));
  const double origin = centers ? at(0) / unit : 0;
  for (Index j = 0; centers && j < width; ++j) offset += at(j) / unit - origin;
  offset /= count;
  for (Index j = 0; j < width; ++j) {
    const double centered = at(j) / unit - origin - offset;
    variance += centered * centered;
  }
  const double deviation = std::hypot(unit * std::sqrt(variance / count), std::sqrt(eps));
  const auto mean = static_cast<W>((origin + offset) * unit);
  return {mean, static_cast<W>((origin - mean / unit + offset) * unit), static_cast<W>(1 / deviation)};
}

/// The sum of a row's `terms(j, left)`, given the one `chain` that added them up beside another sum. That would drift
/// on a long row, which is read again.
template <Wide W, class F>
PULLBACK_INLINE W side_sum(Pack<W> chain, Index width, const F& terms) {
  if (width <= longest_sum<W>) [[likely]]
    return sum_of_lanes(chain);
  return sum_over<W>(width, [&](Pack<W> sum, Index j, Index left) { return sum + terms(j, left); });
}

template <bool Centers, class S, class W = Work<S>>
PULLBACK_INLINE Moments<W> moments(const S* x, Index width, W per_element, double eps) {
  using P = Pack<W>;
  W mean = 0;
  if constexpr (Centers)
    mean = sum_over<W>(width, [&](P sum, Index j, Index left) { return sum + load(x + j, left); }) / W(width);
  const auto deviation = [&](Index j, Index left) {
    return Centers ? load(x + j, left, mean) - mean : load(x + j, left);
  };
  P excess = 0;
  const W squares = sum_over<W>(width, [&](P sum, Index j, Index left) {
    const P centered = deviation(j, left);
    if constexpr (Centers) excess += centered;
    return fma(centered, centered, sum);
  });
  W spread = squares * per_element, remainder = 0;
  if constexpr (Centers) {
    const W rough = mean, error = side_sum(excess, width, deviation) * per_element;
    if (2 * error * error > spread) [[unlikely]]  // the next line would cancel
      return rescaled_moments(x, width, eps, Centers);
    spread -= error * error;
    mean = rough + error;
    remainder = error - (mean - rough);
  }
  const W variance = spread + static_cast<W>(eps);
  using Limits = std::numeric_limits<W>;
  if (variance >= Limits::min() / Limits::epsilon() && variance <= Limits::max()) [[likely]]
    return {mean, remainder, 1 / std::sqrt(variance)};
  return rescaled_moments(x, width, eps, Centers);
}

/// One row of the input, read as (x - mean - remainder) rstd.
template <bool Centers, class S, class W = Work<S>>
struct Normalized {
  using P = Pack<W>;

  const S* x;
  W mean, remainder, rstd;

  P operator()(Index j, Index left) const {
    // The difference of the halves cannot overflow, and costs no more.
    if constexpr (Centers) return fma(fma(load(x + j, left), 0.5, mean * W{-0.5}), P(2 * rstd), P(-remainder * rstd));
    else return load(x + j, left) * rstd;
  }

  /// Multiplies a row v by the normalization's Jacobian, which is symmetric and so serves both directions:
  /// rstd (v - mean(v) - n mean(v n)), for this row n. Calls `emit(j, left, product, n)` on each pack.
  template <class Row, class Emit>
  PULLBACK_INLINE void times_jacobian(Index width, W per_element, const Row& v, const Emit& emit) const {
    P total = 0;
    const W dot = sum_over<W>(width, [&](P sum, Index j, Index left) {
      const P value = v(j, left);
      if constexpr (Centers) total += value;
      return fma(value, (*this)(j, left), sum);
    });
    const P slope = -dot * per_element, shift = Centers ? side_sum(total, width, v) * per_element : 0;
    for_each_pack<W>(width, [&](Index j, Index left) {
      const P n = (*this)(j, left), centered = Centers ? v(j, left) - shift : v(j, left);
      emit(j, left, fma(n, slope, centered) * rstd, n);
    });
  }
};

/// A weight or a bias as W, padded to whole packs.
template <class W>
class Coefficients {
 public:
  Coefficients(View view, Index width, W if_absent) : values_(round_up(width, lanes<W>)) {
    for (Index j = 0; j < width; j += lanes<W>) store(values_.data() + j, Pack<W>(if_absent));
    if (view) copy(Matrix{view.data, view.type, 1, width, 0, view.stride(0)}, Matrix::of(data(), 1, width, 0));
  }

  W* data() const { return values_.data(); }

 private:
  Scratch<W> values_;
};

/// What the three kernels share about one call, whose activations hold S.
template <bool Centers, class S, class W = Work<S>>
struct Call {
  DenseRows<S> x;
  Index width;
  W per_element;
  Coefficients<W> weight;
  W *rstd, *mean, *remainder;
  // Each run of rows has its own partial weight gradient. So runs are long, but there are enough to share out.
  Chunks runs;

  Call(const NormViews& arguments, const NormStatistics& statistics)
      : x(arguments.input),
        width(arguments.input.size(-1)),
        per_element(1 / static_cast<W>(width)),
        weight(arguments.weight, width, 1),
        rstd(statistics.rstd.as<W>()),
        mean(statistics.mean.as<W>()),
        remainder(statistics.remainder.as<W>()),
        runs(Chunks::balanced(x.count(), std::max(8192 / width, std::clamp<Index>(x.count() / 16, 4, 128)))) {}

  Normalized<Centers, S> row(Index i) const {
    return {x[i], Centers ? mean[i] : 0, Centers ? remainder[i] : 0, rstd[i]};
  }

  /// Calls `f(run, first_row, end_row)`, which takes about `cycles` for each pack.
  template <class F>
  void for_each_run(Index cycles, const F& f) const {
    Crew(runs.count(), x.count() * (ceil_div(width, lanes<W>) + 3) * cycles).run([&](Index run, int) PULLBACK_FLATTEN {
      f(run, runs.begin(run), runs.end(run));
    });
  }
};

template <bool Centers, class S, class W = Work<S>>
void forward(double eps, const NormViews& arguments, S* output, const NormStatistics& statistics) {
  const Call<Centers, S> call(arguments, statistics);
  const Coefficients<W> biases(arguments.bias, call.width, -W{0});
  call.for_each_run(4, [&](Index, Index first, Index end) {
    const Index width = call.width;
    const W *weight = call.weight.data(), *bias = biases.data();
    for (Index i = first; i < end; ++i) {
      const S* x = call.x[i];
      const auto [mean, remainder, rstd] = moments<Centers>(x, width, call.per_element, eps);
      call.rstd[i] = rstd;
      if constexpr (Centers) call.mean[i] = mean, call.remainder[i] = remainder;
      const Normalized<Centers, S> row{x, mean, remainder, rstd};
      for_each_pack<W>(width, [&, y = output + i * width](Index j, Index left) {
        store(y + j, fma(row(j, left), load(weight + j), load(bias + j)), left);
      });
    }
  });
}

template <bool Centers, class S, class W = Work<S>>
void backward(const NormViews& arguments, const NormStatistics& statistics, View incoming, const NormViews& gradients) {
  using P = Pack<W>;
  const Call<Centers, S> call(arguments, statistics);
  const DenseRows<S> dys(incoming);
  const Index padded = round_up(call.width, 16), room = padded * (gradients.bias ? 2 : gradients.weight ? 1 : 0);
  const Scratch<W> partials(call.runs.count() * room);  // for each run: the weight's gradient, then the bias's
  call.for_each_run(7, [&](Index run, Index first, Index end) {
    const Index width = call.width;
    const W* weight = call.weight.data();
    W *const dweight = partials.data() + run * room, *const dbias = dweight + std::min(padded, room);
    const bool sums_weight = room > 0, sums_bias = room > padded;
    std::fill_n(dweight, room, W{0});
    for (Index i = first; i < end; ++i) {
      const S* dy = dys[i];
      const Normalized<Centers, S> row = call.row(i);
      const auto add_to_partials = [&](Index j, Index left, P n) {
        const P slope = load(dy + j, left);
        if (sums_weight) store(dweight + j, fma(slope, n, load(dweight + j)));
        if (sums_bias) store(dbias + j, slope + load(dbias + j));
      };
      if (!gradients.input) {
        for_each_pack<W>(width, [&](Index j, Index left) { add_to_partials(j, left, row(j, left)); });
        continue;
      }
      row.times_jacobian(
          width, call.per_element, [&](Index j, Index left) { return load(dy + j, left) * load(weight + j); },
          [&, dx = gradients.input.as<S>() + i * width](Index j, Index left, P product, P n) {
            add_to_partials(j, left, n);
            store(dx + j, product, left);
          });
    }
  });
  for (Index run = 1; run < call.runs.count(); ++run)
    combine_row<Reduction::Sum>(partials.data(), partials.data() + run * room, room);
  if (gradients.weight) std::copy_n(partials.data(), call.width, gradients.weight.as<W>());
  if (gradients.bias) std::copy_n(partials.data() + padded, call.width, gradients.bias.as<W>());
}

template <bool Centers, class S, class W = Work<S>>
void tangent(const NormViews& arguments, const NormStatistics& statistics, const NormViews& tangents, S* output) {
  using P = Pack<W>;
  const Call<Centers, S> call(arguments, statistics);
  const DenseRows<S> dxs(tangents.input);
  const Coefficients<W> dweights(tangents.weight, call.width, 0), dbiases(tangents.bias, call.width, 0);
  call.for_each_run(6, [&](Index, Index first, Index end) {
    const Index width = call.width;
    const W *weight = call.weight.data(), *dweight = dweights.data(), *dbias = dbiases.data();
    for (Index i = first; i < end; ++i) {
      const Normalized<Centers, S> row = call.row(i);
      const auto emit = [&, dy = output + i * width](Index j, Index left, P product, P n) {
        store(dy + j, fma(product, load(weight + j), fma(n, load(dweight + j), load(dbias + j))), left);
      };
      if (!tangents.input) for_each_pack<W>(width, [&](Index j, Index left) { emit(j, left, 0, row(j, left)); });
      else
        row.times_jacobian(
            width, call.per_element, [dx = dxs[i]](Index j, Index left) { return load(dx + j, left); }, emit);
    }
  });
}

}  // namespace norm_detail
}  // namespace pullback::cpu::inline PULLBACK_ISA

namespace pullback {

template <bool Centers>
struct Fused<NormPlan<Centers>, Cpu> {
  using Plan = NormPlan<Centers>;

  template <Wide W>
  static void forward(const Plan& plan, const NormViews& arguments, View output, const NormStatistics& statistics) {
    with_storage<W>(output.type, [&]<class S>(S) {
      cpu::norm_detail::forward<Centers>(plan.eps, arguments, output.as<S>(), statistics);
    });
  }

  template <Wide W>
  static void backward(const Plan& /*plan*/, const NormViews& arguments, const NormStatistics& statistics, View dy,
                       const NormViews& gradients) {
    with_storage<W>(arguments.input.type,
                    [&]<class S>(S) { cpu::norm_detail::backward<Centers, S>(arguments, statistics, dy, gradients); });
  }

  template <Wide W>
  static void tangent(const Plan& /*plan*/, const NormViews& arguments, const NormStatistics& statistics,
                      const NormViews& tangents, View output) {
    with_storage<W>(output.type, [&]<class S>(S) {
      cpu::norm_detail::tangent<Centers>(arguments, statistics, tangents, output.as<S>());
    });
  }
};

}  // namespace pullback
