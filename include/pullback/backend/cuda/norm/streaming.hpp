// RMSNorm over dense rows, at the speed of memory. A team holds a row in registers, and loads the next while it works.
// The backward pass sums the weight's gradient on its way, so each pass reads each element once.
#pragma once

#include <pullback/backend/cuda/norm/normalized.hpp>
#include <pullback/backend/cuda/packets.hpp>

namespace pullback::cuda::norm::streaming {

inline constexpr int per_thread = 16;  // elements of a row

/// A thread's share of a row: every `team.size`-th packet.
template <class S>
struct Share {
  using Part = Packet<S, 16 / sizeof(S)>;
  static constexpr int length = Part::length, parts = per_thread / length;

  Part packets[parts];

  /// The column of element k.
  PULLBACK_DEVICE static int column(const Team& team, int k) {
    return (k / length * team.size + team.lane) * length + k % length;
  }

  /// Zeros past the row's end, or if it is not there.
  PULLBACK_DEVICE static Share load(const Team& team, const S* rows, Index i, int width, bool is_there) {
    Share share;
    PULLBACK_UNROLL
    for (int part = 0; part < parts; ++part) {
      const int j = column(team, part * length);
      share.packets[part] = Part::load(rows, i * width + j, is_there && j < width);
    }
    return share;
  }

  template <class To, class F>
  PULLBACK_DEVICE static void store(const Team& team, To* row, int width, const F& f) {
    PULLBACK_UNROLL
    for (int part = 0; part < parts; ++part)
      if (const int j = column(team, part * length); j < width)
        Packet<To, length>::store(row + j, [&](int k) { return f(part * length + k); });
  }

  PULLBACK_DEVICE float operator[](int k) const { return packets[k / length][k % length]; }
};

/// What both passes share. Team t takes rows t, t + teams, and so on.
template <class S>
struct Sweep {
  const S* x;
  Row weight;
  float* rstd;
  Index rows, teams;
  int width;

  Sweep(const NormViews& arguments, const NormStatistics& statistics, Index team_count)
      : x(arguments.input.as<S>()),
        weight(Row::of(arguments.weight)),
        rstd(statistics.rstd.as<float>()),
        rows(statistics.rstd.size()),
        teams(team_count),
        width(static_cast<int>(arguments.input.size(-1))) {}

  PULLBACK_DEVICE Share<S> load(const Team& team, const S* from, Index i) const {
    return Share<S>::load(team, from, i, width, i < rows);
  }

  PULLBACK_DEVICE void load_weights(const Team& team, float (&w)[per_thread]) const {
    PULLBACK_UNROLL
    for (int first = 0; first < per_thread; first += quad) {
      const int j = Share<S>::column(team, first);
      const Quad<float> values = j < width ? weight.quad_or(j, 1.0F) : Quad<float>{};
      PULLBACK_UNROLL
      for (int k = 0; k < quad; ++k) w[first + k] = values[k];
    }
  }

  /// The mean of `term(k)` over the row.
  template <class Term>
  PULLBACK_DEVICE float mean(const Team& team, const Term& term) const {
    float total = 0;
    PULLBACK_UNROLL
    for (int k = 0; k < per_thread; ++k) total += term(k);
    return team.reduce(total, Combine{Reduction::Sum}) / static_cast<float>(width);
  }
};

template <class S>
struct Forward {
  static constexpr bool is_lean = sizeof(S) == 2;

  Sweep<S> sweep;
  S* y;
  float eps, root_eps;

  PULLBACK_DEVICE float rstd_of(const Team& team, const Share<S>& x) const {
    const float variance = sweep.mean(team, [&](int k) { return x[k] * x[k]; }) + eps;
    if (is_exact_variance(variance)) return 1 / std::sqrt(variance);
    float largest = std::numeric_limits<float>::min();
    PULLBACK_UNROLL
    for (int k = 0; k < per_thread; ++k) largest = Combine{Reduction::Max}(largest, std::abs(x[k]));
    const float unit = unit_near(team.reduce(largest, Combine{Reduction::Max})), scale = 1 / unit;
    return rstd_in_units(unit, sweep.mean(team, [&](int k) { return (x[k] * scale) * (x[k] * scale); }), root_eps);
  }

  PULLBACK_DEVICE void operator()(Index first, const Team& team) const {
    Share<S> next = sweep.load(team, sweep.x, first);
    float w[per_thread];
    sweep.load_weights(team, w);
    for (Index i = first; i < sweep.rows; i += sweep.teams) {
      const Share<S> x = next;
      next = sweep.load(team, sweep.x, i + sweep.teams);
      const float rstd = rstd_of(team, x);
      if (team.lane == 0) sweep.rstd[i] = rstd;
      Share<S>::store(team, y + i * sweep.width, sweep.width, [&](int k) { return x[k] * rstd * w[k]; });
    }
  }
};

template <class S>
struct Backward {
  Sweep<S> sweep;
  const S* dy;
  S* dx;
  float* dweights;  // [teams,H]

  PULLBACK_DEVICE void operator()(Index first, const Team& team) const {
    Share<S> next_x = sweep.load(team, sweep.x, first), next_g = sweep.load(team, dy, first);
    float next_rstd = sweep.rstd[first], w[per_thread], dw[per_thread] = {};
    sweep.load_weights(team, w);
    for (Index i = first; i < sweep.rows; i += sweep.teams) {
      const Share<S> x = next_x, g = next_g;
      const float rstd = next_rstd;
      next_x = sweep.load(team, sweep.x, i + sweep.teams), next_g = sweep.load(team, dy, i + sweep.teams);
      if (i + sweep.teams < sweep.rows) next_rstd = sweep.rstd[i + sweep.teams];
      const float slope = sweep.mean(team, [&](int k) {
        const float term = g[k] * (x[k] * rstd);
        dw[k] += term;
        return term * w[k];
      });
      Share<S>::store(team, dx + i * sweep.width, sweep.width,
                      [&](int k) { return (g[k] * w[k] - x[k] * rstd * slope) * rstd; });
    }
    if (dweights != nullptr)
      Share<S>::store(team, dweights + first * sweep.width, sweep.width, [&](int k) { return dw[k]; });
  }
};

/// Narrower rows would leave most of a warp idle.
inline bool suits(View view, DType type) {
  return view && view.size(-1) >= 128 && view.size(-1) <= per_thread * TeamSize::most && view.layout->is_row_major() &&
         is_in_packets(view, type, view.rank() - 1, 16 / size_of(type));
}

inline TeamSize team_for(View x) { return TeamSize::at_least(ceil_div(x.size(-1), per_thread)); }

/// Says whether it ran.
template <std::same_as<float> W>
bool forward(double eps, const NormViews& arguments, View y, const NormStatistics& statistics) {
  const View x = arguments.input;
  if (statistics.mean || arguments.bias || !suits(x, x.type) || !suits(y, x.type)) return false;
  // Several rows for each team pay for loading the weights, once there are enough teams to fill the device.
  const Index rows = statistics.rstd.size(),
              teams = std::clamp(4 * resident_threads / team_for(x).threads, ceil_div(rows, 8), rows);
  with_stored(x.type, [&]<class S>(S) {
    for_each_row(
        teams, team_for(x),
        Forward<S>{{arguments, statistics, teams}, y.as<S>(), static_cast<W>(eps), static_cast<W>(std::sqrt(eps))});
  });
  return true;
}

/// Fills the gradients of the input and the weight, and says whether it did.
template <std::same_as<float> W>
bool backward(const NormViews& arguments, const NormStatistics& statistics, View dy, const NormViews& gradients) {
  const View x = arguments.input;
  if (statistics.mean || !suits(x, x.type) || !suits(dy, x.type) || !suits(gradients.input, x.type)) return false;
  // Each team leaves a row of sums, so there are only as many as run at once.
  const Index teams = std::min(statistics.rstd.size(), resident_threads / team_for(x).threads);
  const Buffer partials({gradients.weight ? teams : 0, x.size(-1)}, dtype_of<W>);
  with_stored(x.type, [&]<class S>(S) {
    for_each_row(teams, team_for(x),
                 Backward<S>{{arguments, statistics, teams},
                             dy.as<S>(),
                             gradients.input.as<S>(),
                             gradients.weight ? partials.as<W>() : nullptr});
  });
  if (gradients.weight) sum_into<W>(partials.view(), gradients.weight);
  return true;
}

}  // namespace pullback::cuda::norm::streaming
