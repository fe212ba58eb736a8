// Short depthwise convolutions with a stride of 1, at the speed of memory. One kernel serves both directions:
//
//   out[s] = bias + the sum over k of weight[k] in[s + offset(k)]
//
// Backward, `in` is dy and `out` is dx. The weight's gradient, the sum over s of x[s] dy[s + offset(k)], then takes the
// same elements of dy, so that pass reads each tensor once.
#pragma once

#include <pullback/backend/cuda/backend.hpp>
#include <pullback/backend/cuda/packets.hpp>
#include <pullback/backend/plans/conv1d.hpp>

namespace pullback::cuda::conv {

template <class W>
void bias_gradient(View dy, View dbias) {
  const Layout column = Layout::row_major({dy.size(1), 1});
  sum_into<W>(dy, with_layout(dbias, column));
}

namespace depthwise {

/// A tensor [B,C,L].
template <class S>
struct Lines {
  S* data;
  Index batch_stride, channel_stride, step, length;

  static Lines of(View view) {
    return view ? Lines{view.as<S>(), view.stride(0), view.stride(1), view.stride(2), view.size(2)} : Lines{};
  }
  PULLBACK_DEVICE S* line(Index b, Index c) const { return data + b * batch_stride + c * channel_stride; }
};

/// Tap k reads at `first + k spacing` from the position that is written.
struct Taps {
  Index count, first, spacing;

  Taps(const Conv1dPlan& plan, Index taps)
      : count(taps),
        first(plan.is_transposed ? plan.left : -plan.left),
        spacing(plan.is_transposed ? -plan.dilation : plan.dilation) {}

  PULLBACK_HOST_DEVICE Index offset(Index k) const { return first + k * spacing; }
  PULLBACK_HOST_DEVICE Index least() const { return offset(spacing > 0 ? 0 : count - 1); }
};

template <class S>
struct Arguments {
  Lines<S> in, out, x;  // x lies as `out` does, and is there if the weight's gradient is wanted
  Matrix weight;        // [C,K]
  Row bias;
  Taps taps;
  Index channels, run, runs;  // a task takes `run` positions, of which a line has `runs`
  float* sums;                // [B runs,C,K + 1]: each tap's, and then that of `in` itself

  PULLBACK_DEVICE float weight_at(Index c, Index k) const { return weight.elements.get<float>(weight.at(c, k)); }
  PULLBACK_DEVICE float bias_at(Index c) const { return bias ? bias.get<float>(c) : 0; }
  PULLBACK_DEVICE float& sum_at(Index part, Index c, Index k) const {
    return sums[(part * channels + c) * (taps.count + 1) + k];
  }
};

/// Positions are neighbours in memory. A warp takes a run of one line, and each thread eight positions at a time.
template <class S, bool Sums>
struct AlongLines {
  static constexpr int length = 8, reach = 4, offsets = 2 * reach + 1;
  static constexpr int ways = Sums || sizeof(S) == 4 ? 2 : 4;  // so that a thread has 64 bytes or more in flight
  using Middle = Packet<S, length>;
  using Halo = Packet<S, reach>;

  struct Window {
    Halo before;
    Middle middle;
    Halo after;
    Middle x;

    /// j is from -reach to length + reach - 1.
    PULLBACK_DEVICE float operator[](int j) const {
      return j < 0 ? before[j + reach] : j < length ? middle[j] : after[j - length];
    }
  };

  /// The taps by offset, so that registers are never indexed at run time.
  struct Stencil {
    float weights[offsets], sums[offsets];
    unsigned present;   // a bit for each offset
    float bias, total;  // the total of `in`
  };

  Arguments<S> a;
  std::array<int, offsets> tap_at;  // or -1

  explicit AlongLines(const Arguments<S>& arguments) : a(arguments) {
    tap_at.fill(-1);
    for (int k = 0; k < a.taps.count; ++k) tap_at[to_size(a.taps.offset(k) + reach)] = k;
  }

  /// The positions of the window from `low` to `high` are within the input. The others add nothing, even to infinity.
  template <bool IsAtEdge>
  PULLBACK_DEVICE static void apply(Stencil& stencil, const Window& window, int low, int high, S* out) {
    float totals[length];
    PULLBACK_UNROLL
    for (int j = 0; j < length; ++j) totals[j] = stencil.bias, stencil.total += window[j];
    PULLBACK_UNROLL
    for (int o = 0; o < offsets; ++o) {
      if ((stencil.present >> o & 1) == 0) continue;
      PULLBACK_UNROLL
      for (int j = 0; j < length; ++j) {
        const int at = j + o - reach;
        if (IsAtEdge && (at < low || at >= high)) continue;
        totals[j] += stencil.weights[o] * window[at];
        if constexpr (Sums) stencil.sums[o] += window.x[j] * window[at];
      }
    }
    Middle::store(out, [&](int j) { return totals[j]; });
  }

  PULLBACK_DEVICE void operator()(Index task, const Team& team) const {
    const Division place = divide(task, a.runs), line = divide(place.quotient, a.channels);
    const Index b = line.quotient, c = line.remainder;
    const S *const in = a.in.line(b, c), *const x = a.x.line(b, c);
    S* const out = a.out.line(b, c);
    Stencil stencil{{}, {}, 0, a.bias_at(c), 0};
    PULLBACK_UNROLL
    for (int o = 0; o < offsets; ++o)
      if (const int k = tap_at[to_size(o)]; k >= 0) stencil.weights[o] = a.weight_at(c, k), stencil.present |= 1U << o;

    const auto size = static_cast<int>(a.in.length), begin = static_cast<int>(place.remainder * a.run);
    const auto end = static_cast<int>(std::min(begin + a.run, a.out.length));
    const int apart = team.size * length;
    for (int first = begin + team.lane * length; first < end; first += ways * apart) {
      Window windows[ways];
      PULLBACK_UNROLL
      for (int way = 0; way < ways; ++way) {
        const int s = first + way * apart;
        windows[way] = {Halo::load(in, s - reach, s < end && s > 0 && s <= size),
                        Middle::load(in, s, s < end && s < size),
                        Halo::load(in, s + length, s < end && s + length < size), Middle::load(x, s, Sums && s < end)};
      }
      PULLBACK_UNROLL
      for (int way = 0; way < ways; ++way) {
        const int s = first + way * apart;
        if (s >= end) break;
        // A warp takes one branch as a whole.
        const int warp_first = s - team.lane * length;
        if (warp_first > 0 && warp_first + apart < size) apply<false>(stencil, windows[way], 0, 0, out + s);
        else apply<true>(stencil, windows[way], -s, size - s, out + s);
      }
    }
    if constexpr (Sums) {
      PULLBACK_UNROLL
      for (int o = 0; o < offsets; ++o) {
        if (tap_at[to_size(o)] < 0) continue;
        const float total = team.reduce(stencil.sums[o], Combine{Reduction::Sum});
        if (team.lane == 0) a.sum_at(b * a.runs + place.remainder, c, tap_at[to_size(o)]) = total;
      }
      const float total = team.reduce(stencil.total, Combine{Reduction::Sum});
      if (team.lane == 0) a.sum_at(b * a.runs + place.remainder, c, a.taps.count) = total;
    }
  }
};

/// Channels are neighbours in memory, and so are the taps' positions. A thread takes four channels through a run.
template <class S, bool Sums>
struct AcrossChannels {
  static constexpr int most_taps = 4;
  static constexpr int ways = 16 / sizeof(S);  // positions that a thread has in flight
  using Channels = Packet<S, quad>;

  Arguments<S> a;

  /// The tap with the i-th least offset.
  PULLBACK_DEVICE Index tap(int i) const { return a.taps.spacing > 0 ? i : a.taps.count - 1 - i; }

  PULLBACK_DEVICE void operator()(Index task) const {
    const Division place = divide(task, a.channels / quad), part = divide(place.quotient, a.runs);
    const Index b = part.quotient, c = place.remainder * quad;
    const S *const in = a.in.line(b, c), *const x = a.x.line(b, c);
    S* const out = a.out.line(b, c);
    const auto taps = static_cast<int>(a.taps.count), least = static_cast<int>(a.taps.least());
    float weights[most_taps][quad] = {}, sums[most_taps][quad] = {}, bias[quad], totals[quad] = {};
    PULLBACK_UNROLL
    for (int e = 0; e < most_taps * quad; ++e)
      if (e / quad < taps) weights[e / quad][e % quad] = a.weight_at(c + e % quad, tap(e / quad));
    PULLBACK_UNROLL
    for (int k = 0; k < quad; ++k) bias[k] = a.bias_at(c + k);

    const auto size = static_cast<int>(a.in.length), begin = static_cast<int>(part.remainder * a.run);
    const auto end = static_cast<int>(std::min(begin + a.run, a.out.length));
    for (int first = begin; first < end; first += ways) {
      const auto is_inside = [&](int j) { return first + least + j >= 0 && first + least + j < size; };
      Channels window[ways + most_taps - 1], xs[ways];
      PULLBACK_UNROLL
      for (int j = 0; j < ways + most_taps - 1; ++j)
        window[j] = Channels::load(in, (first + least + j) * a.in.step, j < ways + taps - 1 && is_inside(j));
      PULLBACK_UNROLL
      for (int j = 0; j < ways; ++j) xs[j] = Channels::load(x, (first + j) * a.x.step, Sums && first + j < end);
      PULLBACK_UNROLL
      for (int j = 0; j < ways; ++j) {
        if (first + j >= end) break;
        Channels::store(out + (first + j) * a.out.step, [&](int k) {
          float total = bias[k];
          PULLBACK_UNROLL
          for (int i = 0; i < most_taps; ++i) {
            if (i >= taps || !is_inside(j + i)) continue;
            total += weights[i][k] * window[j + i][k];
            if constexpr (Sums) sums[i][k] += xs[j][k] * window[j + i][k];
            if (Sums && i == -least) totals[k] += window[j + i][k];
          }
          return total;
        });
      }
    }
    PULLBACK_UNROLL
    for (int e = 0; e < most_taps * quad; ++e)
      if (Sums && e / quad < taps) a.sum_at(place.quotient, c + e % quad, tap(e / quad)) = sums[e / quad][e % quad];
    PULLBACK_UNROLL
    for (int k = 0; Sums && k < quad; ++k) a.sum_at(place.quotient, c + k, taps) = totals[k];
  }
};

/// Says whether it ran. If `Sums`, `plan` is that of the input's gradient, and this fills `dweight` too, and
/// `dbias` if it is there.
template <std::same_as<float> W, bool Sums>
bool run(const Conv1dPlan& plan, View in, View weight, View bias, View out, View x = {}, View dweight = {},
         View dbias = {}) {
  const Index batch = out.size(0), channels = out.size(1), length = out.size(2);
  constexpr Index longest = 1 << 29;  // positions are held in 32 bits
  if (plan.stride != 1 || plan.groups != channels || in.size(1) != channels || in.size() == 0 || out.size() == 0 ||
      std::max({length, in.size(2), std::abs(plan.left), weight.size(2) * plan.dilation}) > longest)
    return false;
  const Taps taps(plan, weight.size(2));
  const auto are_in_packets = [&](int axis, Index packet) {
    return is_in_packets(in, in.type, axis, packet) && is_in_packets(out, in.type, axis, packet) &&
           (!Sums || is_in_packets(x, in.type, axis, packet));
  };
  using Along = AlongLines<W, Sums>;
  const bool is_along = are_in_packets(2, Along::length) &&
                        std::max(std::abs(taps.offset(0)), std::abs(taps.offset(taps.count - 1))) <= Along::reach;
  if (!is_along && !(are_in_packets(1, quad) && taps.count <= AcrossChannels<W, Sums>::most_taps && plan.dilation == 1))
    return false;

  // A long run pays for loading the weights and storing the sums, but there must be enough to fill the device.
  const Index run = is_along ? 4096 : std::clamp<Index>(out.size() / quad / (2 * resident_threads) / 8 * 8, 8, 128);
  const Index runs = ceil_div(length, run);
  const Buffer sums({Sums ? batch * runs : 0, channels, 1, taps.count + 1}, dtype_of<W>);
  with_stored(in.type, [&]<class S>(S) {
    const Matrix weights{Elements::of(weight), 0, weight.stride(0), weight.stride(2)};
    const Arguments<S> arguments{
        Lines<S>::of(in), Lines<S>::of(out), Lines<S>::of(x), weights, Row::of(bias), taps, channels, run, runs,
        sums.as<W>()};
    if (is_along) for_each_row(batch * channels * runs, TeamSize::at_least(1), AlongLines<S, Sums>(arguments));
    else for_each(batch * runs * channels / quad, AcrossChannels<S, Sums>{arguments});
  });
  if (!Sums) return true;
  const Layout& all = *sums.view().layout;
  const Layout of_taps{all.shape.with(3, taps.count), all.strides}, of_inputs = all.without(3).without(2);
  sum_into<W>(with_layout(sums.view(), of_taps), dweight);
  // The kernels have added up `in` at the positions of `out`, which are all of them unless it is longer.
  const bool has_totals = in.size(2) <= length && (is_along || (taps.least() <= 0 && -taps.least() < taps.count));
  if (dbias && has_totals) sum_into<W>({sums.view().at(taps.count), dtype_of<W>, &of_inputs}, dbias);
  else if (dbias) bias_gradient<W>(in, dbias);
  return true;
}

}  // namespace depthwise
}  // namespace pullback::cuda::conv
