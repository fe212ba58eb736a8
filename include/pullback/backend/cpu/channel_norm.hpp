// GroupNorm and BatchNorm. Each direction takes two sums over a set of values, and then maps it affinely.
#pragma once

#include <atomic>
#include <pullback/backend/cpu/norm.hpp>
#include <pullback/backend/plans/channel_norm.hpp>

namespace pullback::cpu::inline PULLBACK_ISA::channel_detail {

/// Of u and of u (x - center), where u is dy in the backward pass, and x - center in the forward one.
struct Sums {
  double plain = 0, product = 0;

  void operator+=(Sums more) { plain += more.plain, product += more.product; }
};

/// of_dy dy + of_x (x - center) + constant
template <class X>
struct Affine {
  X of_dy, of_x, center, constant;
};

template <Wide W>
struct Moments {
  W mean, remainder, rstd, variance;

  /// From the sums around `rough`, which is near the mean. False if they overflowed, vanished or cancelled.
  bool measure(W rough, Sums sums, double count, double eps) {
    const double error = sums.plain / count, spread = std::max(sums.product / count - error * error, 0.0);
    mean = static_cast<W>(rough + error);
    remainder = static_cast<W>(error - (double{mean} - rough));
    rstd = static_cast<W>(1 / std::sqrt(spread + eps));
    variance = static_cast<W>(spread);
    return rstd > 0x1p-30 && rstd < 0x1p30 && error * error <= spread + eps;
  }

  Affine<W> forward(W weight, W bias) const { return {0, rstd * weight, mean, bias - remainder * rstd * weight}; }

  /// The sums of dy and of dy times the normalized x: the gradients of the bias and the weight.
  Sums normalized(Sums sums) const { return {sums.plain, rstd * (sums.product - remainder * sums.plain)}; }

  /// `weighted` adds up those over the set's `count` values, each times its weight.
  Affine<W> backward(W weight, Sums weighted, double count) const {
    const double slope = -weighted.product / count * rstd * rstd;
    return {rstd * weight, static_cast<W>(slope), mean,
            static_cast<W>(-weighted.plain / count * rstd - slope * remainder)};
  }
};

/// What one direction reads and writes, in rows of `width`.
template <bool IsBackward, class S, class W = Work<S>>
struct Pass {
  using P = Pack<W>;

  DenseRows<S> xs, dys;
  Index width;
  S* out;            // y, or dx if that is wanted
  bool only_scales;  // dx under given moments, which an infinite x must not reach

  Pass(View x, View dy, View result, bool is_frozen = false)
      : xs(x), dys(dy), width(x.size(-1)), out(result.as<S>()), only_scales(is_frozen) {}

  /// A pack's terms of the two sums.
  static std::array<P, 2> terms(const S* x, const S* dy, Index j, Index left, P center) {
    const P centered = load(x + j, left, center) - center;
    return {IsBackward ? load(dy + j, left) : centered, centered};
  }

  PULLBACK_INLINE Sums row_sums(Index i, W center) const {
    return width <= longest_sum<W> ? run_sums(xs[i], dy_row(i), width, center) : long_row_sums(i, center);
  }

  /// Each column's sums over all rows. `centers` is padded to whole packs.
  PULLBACK_NOINLINE void column_sums(const W* centers, Sums* totals) const {
    // Runs are short, which bounds the rounding error; and each is read in bands of few rows, which the caches stream.
    constexpr Index band = 8;
    const Chunks runs = Chunks::balanced(xs.count(), 128, band);
    const Index padded = round_up(width, 16);
    const Scratch<W> partials(runs.count() * 2 * padded);
    Crew(runs.count(), xs.count() * padded / 4).run([&](Index run, int) PULLBACK_FLATTEN {
      W *const plains = partials.data() + run * 2 * padded, *const products = plains + padded;
      std::fill_n(plains, 2 * padded, W{0});
      const Index x_stride = xs.stride(), dy_stride = dys.stride();
      for (Index first = runs.begin(run); first < runs.end(run); first += band) {
        const Index rows = std::min(band, runs.end(run) - first);
        for_each_pack<W>(width, [&, x = xs[first], dy = dy_row(first)](Index j, Index left) {
          P plain = load(plains + j), product = load(products + j);
          for (Index i = 0; i < rows; ++i) {
            const auto [u, centered] = terms(x + i * x_stride, dy + i * dy_stride, j, left, load(centers + j));
            plain += u, product = fma(u, centered, product);
          }
          store(plains + j, plain), store(products + j, product);
        });
      }
    });
    std::fill_n(totals, width, Sums{});
    for (const W* run = partials.data(); run != partials.data() + runs.count() * 2 * padded; run += 2 * padded)
      for (Index j = 0; j < width; ++j) totals[j] += {run[j], run[padded + j]};
  }

  /// Writes row i. `map_at(j)` gives the map for the pack at j.
  template <class MapAt>
  PULLBACK_INLINE void write(Index i, const MapAt& map_at) const {
    const S *const x = xs[i], *const dy = dy_row(i);
    S* const to = out + i * width;
    if (IsBackward && only_scales)
      return for_each_pack<W>(width,
                              [&](Index j, Index left) { store(to + j, load(dy + j, left) * map_at(j).of_dy, left); });
    for_each_pack<W>(width, [&](Index j, Index left) {
      const Affine<P> map = map_at(j);
      const P rest = IsBackward ? fma(load(dy + j, left), map.of_dy, map.constant) : map.constant;
      store(to + j, fma(load(x + j, left) - map.center, map.of_x, rest), left);
    });
  }

  PULLBACK_NOINLINE PULLBACK_FLATTEN void write_row(Index i, Affine<W> map) const {
    write(i, [&](Index) { return Affine<P>{map.of_dy, map.of_x, map.center, map.constant}; });
  }

  /// Writes all rows, with `map_of(j)` for column j.
  template <class MapOf>
  void write_columns(const MapOf& map_of) const {
    const Index padded = round_up(width, 16);
    const Scratch<W> parts(4 * padded);
    for (Index j = 0; j < padded; ++j) {
      const auto [of_dy, of_x, center, constant] = j < width ? map_of(j) : Affine<W>{};
      parts[j] = of_dy, parts[padded + j] = of_x, parts[2 * padded + j] = center, parts[3 * padded + j] = constant;
    }
    for_each_row(xs.count(), width / 2, [this, padded, first = parts.data()](Index i) {
      write(i, [=](Index j) {
        const W* const at = first + j;
        return Affine<P>{load(at), load(at + padded), load(at + 2 * padded), load(at + 3 * padded)};
      });
    });
  }

 private:
  const S* dy_row(Index i) const { return IsBackward ? dys[i] : nullptr; }

  PULLBACK_NOINLINE PULLBACK_FLATTEN static Sums run_sums(const S* x, const S* dy, Index count, W center) {
    P plain = 0, other = 0;  // two chains
    const W product = sum_over<W>(count, [&](P sum, Index j, Index left) {
      const auto [u, centered] = terms(x, dy, j, left, center);
      plain = std::exchange(other, plain + u);
      return fma(u, centered, sum);
    });
    return {sum_of_lanes(plain + other), product};
  }

  PULLBACK_NOINLINE Sums long_row_sums(Index i, W center) const {
    Sums total;
    for (Index j = 0; j < width; j += longest_sum<W>)
      total += run_sums(xs[i] + j, IsBackward ? dys[i] + j : nullptr, std::min(longest_sum<W>, width - j), center);
    return total;
  }
};

/// The rows [B C, L] that make up each set. One task takes a whole set, so that its later passes find it in the cache.
struct Sets {
  Index count, rows, channels, length;
  bool are_groups;

  Sets(const ChannelNormPlan& plan, const Shape& shape)
      : count(plan.sets(shape)),
        rows(shape[0] * shape[1] / count),
        channels(shape[1]),
        length(shape[2]),
        are_groups(plan.groups > 0) {}

  double size() const { return static_cast<double>(rows * length); }

  /// Calls `f(set, each_row)`, where `each_row(g)` calls `g(row, channel)`.
  template <class F>
  void run(const F& f) const {
    for_each_row(count, rows * (length / 2 + 50), [&](Index set) {
      f(set, [&](const auto& g) {
        const Index first = set * rows % channels;
        for (Index r = 0; r < rows; ++r)
          g(are_groups ? set * rows + r : r * channels + set, are_groups ? first + r : set);
      });
    });
  }
};

/// For BatchNorm on [B,C,1], whose sets are better seen as the columns of [B,C].
inline bool is_by_columns(const ChannelNormPlan& plan, View x) { return plan.groups == 0 && x.size(2) == 1; }

template <class S, class W>
bool measure_columns(const Pass<false, S>& pass, double eps, Moments<W>* moments) {
  const auto rows = static_cast<double>(pass.xs.count());
  const norm_detail::Coefficients<W> rough({}, pass.width, 0);
  const Scratch<Sums> sums(pass.width);
  pass.column_sums(rough.data(), sums.data());
  for (Index c = 0; c < pass.width; ++c) rough.data()[c] = static_cast<W>(sums[c].plain / rows);
  pass.column_sums(rough.data(), sums.data());
  for (Index c = 0; c < pass.width; ++c)
    if (!moments[c].measure(rough.data()[c], sums[c], rows, eps)) return false;
  return true;
}

template <class S, class W = Work<S>>
bool forward(const ChannelNormPlan& plan, const NormViews& arguments, View output, Moments<W>* moments) {
  const View x = arguments.input;
  if (plan.groups > 0 && x.size(2) < 4) return false;  // the definition runs along a whole group
  const Sets sets(plan, x.shape());
  const norm_detail::Coefficients<W> weights(arguments.weight, sets.channels, 1),
      biases(arguments.bias, sets.channels, 0);
  const auto map_of = [&](Index set, Index c) { return moments[set].forward(weights.data()[c], biases.data()[c]); };
  std::atomic<bool> is_sound = true;
  if (is_by_columns(plan, x)) {
    const Layout matrix = x.layout->without(2);
    const Pass<false, S> pass({x.data, x.type, &matrix}, {}, output);
    if (!plan.is_frozen && !measure_columns(pass, plan.eps, moments)) return false;
    pass.write_columns([&](Index c) { return map_of(c, c); });
    return true;
  }
  const Pass<false, S> pass(x, {}, output);
  sets.run([&](Index set, const auto& each_row) {
    if (!plan.is_frozen) {
      double total = 0;
      each_row([&](Index row, Index) { total += reduce_row<Reduction::Sum>(pass.xs[row], sets.length); });
      const auto rough = static_cast<W>(total / sets.size());
      Sums sums;
      each_row([&](Index row, Index) { sums += pass.row_sums(row, rough); });
      if (!moments[set].measure(rough, sums, sets.size(), plan.eps)) is_sound = false;
    }
    each_row([&](Index row, Index c) { pass.write_row(row, map_of(set, c)); });
  });
  return is_sound;
}

template <class S, class W = Work<S>>
void backward(const ChannelNormPlan& plan, const NormViews& arguments, const Moments<W>* moments, View dy,
              const NormViews& gradients) {
  const View x = arguments.input;
  const Sets sets(plan, x.shape());
  const norm_detail::Coefficients<W> weights(arguments.weight, sets.channels, 1);
  const auto weighted = [&](Sums sums, Index c) {
    return Sums{weights.data()[c] * sums.plain, weights.data()[c] * sums.product};
  };
  const Index parts = is_by_columns(plan, x) ? 1 : x.size(0);
  const Scratch<Sums> shares(parts * sets.channels);  // of the bias's and the weight's gradients
  if (is_by_columns(plan, x)) {
    const Layout x_matrix = x.layout->without(2), dy_matrix = dy.layout->without(2);
    const Pass<true, S> pass({x.data, x.type, &x_matrix}, {dy.data, dy.type, &dy_matrix}, gradients.input,
                             plan.is_frozen);
    const norm_detail::Coefficients<W> means({}, sets.count, 0);
    for (Index c = 0; c < sets.count; ++c) means.data()[c] = moments[c].mean;
    pass.column_sums(means.data(), shares.data());
    for (Index c = 0; c < sets.count; ++c) shares[c] = moments[c].normalized(shares[c]);
    if (gradients.input)
      pass.write_columns(
          [&](Index c) { return moments[c].backward(weights.data()[c], weighted(shares[c], c), sets.size()); });
  } else {
    const Pass<true, S> pass(x, dy, gradients.input, plan.is_frozen);
    sets.run([&](Index set, const auto& each_row) {
      const Moments<W> own = moments[set];
      Sums total;
      each_row([&](Index row, Index c) {
        total += weighted(shares[row] = own.normalized(pass.row_sums(row, own.mean)), c);
      });
      if (gradients.input)
        each_row([&](Index row, Index c) { pass.write_row(row, own.backward(weights.data()[c], total, sets.size())); });
    });
  }
  for (Index c = 0; c < sets.channels; ++c) {
    Sums total;
    for (Index part = 0; part < parts; ++part) total += shares[part * sets.channels + c];
    if (gradients.weight) gradients.weight.as<W>()[c] = static_cast<W>(total.product);
    if (gradients.bias) gradients.bias.as<W>()[c] = static_cast<W>(total.plain);
  }
}

}  // namespace pullback::cpu::inline PULLBACK_ISA::channel_detail

namespace pullback {

template <>
struct Fused<ChannelNormPlan, Cpu> {
  template <Wide W>
  using Moments = cpu::channel_detail::Moments<W>;

  template <Wide W>
  static bool forward(const ChannelNormPlan& plan, const NormViews& arguments, View output, View moments) {
    bool is_sound = false;
    with_storage<W>(output.type, [&]<class S>(S) {
      is_sound = cpu::channel_detail::forward<S>(plan, arguments, output, moments.as<Moments<W>>());
    });
    return is_sound;
  }

  template <Wide W>
  static void backward(const ChannelNormPlan& plan, const NormViews& arguments, View moments, View dy,
                       const NormViews& gradients) {
    with_storage<W>(arguments.input.type, [&]<class S>(S) {
      cpu::channel_detail::backward<S>(plan, arguments, moments.as<Moments<W>>(), dy, gradients);
    });
  }
};

}  // namespace pullback
