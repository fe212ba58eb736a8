// Convolution and its transpose, where neither cuDNN nor the depthwise kernels take it. Narrow groups have a thread for
// each result. Wide groups lay the input out once for each tap, which makes them dense products.
#pragma once

#include <pullback/backend/cuda/conv1d/dense.hpp>
#include <pullback/backend/cuda/conv1d/depthwise.hpp>

namespace pullback {
namespace cuda::conv {

/// A tensor [B,C,L].
struct Signal {
  Elements elements;
  Index channels, length, batch_stride, channel_stride, step;

  explicit Signal(View view)
      : elements(Elements::of(view)),
        channels(view.size(1)),
        length(view.size(2)),
        batch_stride(view.stride(0)),
        channel_stride(view.stride(1)),
        step(view.stride(2)) {}

  PULLBACK_DEVICE Row line(Index b, Index c) const {
    return {elements, b * batch_stride + c * channel_stride, step, length};
  }
};

/// Splits a number into three digits, the last of which runs fastest, or the middle one if `swaps`.
PULLBACK_DEVICE inline std::array<Index, 3> digits(Index i, Index middle, Index last, bool swaps) {
  const Division fast = divide(i, swaps ? middle : last), slow = divide(fast.quotient, swaps ? last : middle);
  return {slow.quotient, swaps ? fast.remainder : slow.remainder, swaps ? slow.remainder : fast.remainder};
}

/// One direction of the map, which each group takes from `ins` channels to `outs`.
struct Pass {
  Conv1dPlan plan;
  Signal x;
  Index batch, outs, ins, taps;

  Pass(const Conv1dPlan& direction, View in, const Shape& weight)
      : plan(direction), x(in), batch(in.size(0)), outs(weight[0] / plan.groups), ins(weight[1]), taps(weight[2]) {
    if (plan.is_transposed) std::swap(outs, ins);
  }

  /// Whether products have enough rows and columns to pay for the copy of the input.
  bool is_wide() const { return outs >= 8 && ins >= 8; }

  /// A weight, or its gradient, as [groups,outs,ins,taps].
  Layout by_group(View weight) const {
    const Index first = weight.stride(0), second = weight.stride(1);
    return {{plan.groups, outs, ins, taps},
            plan.is_transposed ? Dims{ins * first, second, first, weight.stride(2)}
                               : Dims{outs * first, first, second, weight.stride(2)}};
  }

  /// The output, or its gradient, as [B,groups,outs,L].
  Layout output_by_group(View y) const {
    return {{batch, plan.groups, outs, y.size(2)}, {y.stride(0), outs * y.stride(1), y.stride(1), y.stride(2)}};
  }

  /// The position of the input that tap k brings to output t, or -1 if there is none.
  PULLBACK_DEVICE Index source(Index t, Index k) const {
    Index at = plan.is_transposed ? t + plan.left - k * plan.dilation : t * plan.stride + k * plan.dilation - plan.left;
    if (plan.is_transposed && plan.stride > 1 && at > 0) {
      const Division split = divide(at, plan.stride);
      at = split.remainder == 0 ? split.quotient : -1;
    }
    return at >= 0 && at < x.length ? at : -1;
  }
};

/// [B, groups, ins taps, length]: what each tap brings to each output.
template <class W>
Buffer unfold(const Pass& pass, Index length) {
  Buffer unfolded({pass.batch, pass.plan.groups, pass.ins * pass.taps, length}, pass.x.elements.type);
  const Elements to = Elements::of(unfolded.view());
  for_each(unfolded.view().size(), [=] PULLBACK_DEVICE(Index i) {
    const std::array<Index, 3> place = digits(i, pass.taps, length, false);
    const Division line = divide(place[0], pass.x.channels);
    const Index at = pass.source(place[2], place[1]);
    to.set(i, at < 0 ? W{0} : pass.x.line(line.quotient, line.remainder).get<W>(at));
  });
  return unfolded;
}

template <class W>
void forward_wide(const Pass& pass, View weight, View bias, View y) {
  const DType type = pass.x.elements.type;
  const Layout taps = pass.by_group(weight), out = pass.output_by_group(y);
  const Buffer packed(taps.shape, type), unfolded = unfold<W>(pass, y.size(2));
  copy(with_layout(weight, taps), packed.view());
  const Layout matrices = Layout::row_major({pass.plan.groups, pass.outs, pass.ins * pass.taps});
  const Index step = bias ? bias.stride(0) : 0;
  const Layout column{{pass.plan.groups, pass.outs, 1}, {pass.outs * step, step, 0}};
  matmul<W>(with_layout(packed.view(), matrices), unfolded.view(), bias ? with_layout(bias, column) : bias,
            with_layout(y, out), type);
}

template <class W>
void forward(const Conv1dPlan& plan, View x, View weight, View bias, View y) {
  if (y.size() == 0) return;
  if constexpr (std::same_as<W, float>)
    if (depthwise::run<W, false>(plan, x, weight, bias, y)) return;
  const Pass pass(plan, x, weight.shape());
  if (pass.is_wide()) {
    if (!dense::forward(plan, x, weight, bias, y)) forward_wide<W>(pass, weight, bias, y);
    return;
  }
  const Dims steps = pass.by_group(weight).strides;
  const Index group_step = steps[0], out_step = steps[1], in_step = steps[2], tap_step = steps[3];
  const Elements weights = Elements::of(weight);
  const Row biases = Row::of(bias);
  const Signal out(y);
  const bool channels_run_fastest = is_channels_last(*y.layout);
  for_each(y.size(), [=] PULLBACK_DEVICE(Index i) {
    const auto [b, channel, t] = digits(i, out.channels, out.length, channels_run_fastest);
    const auto [group, o] = divide(channel, pass.outs);
    W total = biases ? biases.get<W>(channel) : 0;
    for (Index k = 0; k < pass.taps; ++k) {
      const Index at = pass.source(t, k), first = group * group_step + o * out_step + k * tap_step;
      for (Index c = 0; at >= 0 && c < pass.ins; ++c)
        total += weights.get<W>(first + c * in_step) * pass.x.line(b, group * pass.ins + c).get<W>(at);
    }
    out.line(b, channel).set(t, total);
  });
}

/// Sums over every `parts`-th position of each batch row, as [B,parts,groups,outs,ins,taps] in the order of the
/// threads.
template <class W>
Layout narrow_partials(const Pass& pass, View dy, Index parts, W* sums) {
  const Signal g(dy);
  const bool channels_run_fastest = is_channels_last(*dy.layout);
  for_each(pass.batch * pass.ins * pass.taps * g.channels * parts, [=] PULLBACK_DEVICE(Index i) {
    const auto [rest, channel, part] = digits(i, g.channels, parts, channels_run_fastest);
    const auto [b, c, k] = digits(rest, pass.ins, pass.taps, false);
    const Row gradient = g.line(b, channel), x = pass.x.line(b, divide(channel, pass.outs).quotient * pass.ins + c);
    W total = 0;
    for (Index t = part; t < g.length; t += parts)
      if (const Index at = pass.source(t, k); at >= 0) total += gradient.get<W>(t) * x.get<W>(at);
    sums[i] = total;
  });
  return Layout::ordered({pass.batch, parts, pass.plan.groups, pass.outs, pass.ins, pass.taps},
                         channels_run_fastest ? Dims{0, 4, 5, 1, 2, 3} : Dims{0, 4, 5, 2, 3, 1});
}

template <class W>
void weight_gradient(const Pass& pass, View x, View dy, View dweight) {
  if (dy.size() == 0 || dweight.size() == 0) return fill_with(W{0}, dweight);
  if (pass.is_wide() && dense::weight_gradient(pass.plan, x, dy, dweight)) return;
  const Index parts = pass.is_wide() ? 1 : ceil_div(dy.size(2), most_per_thread);
  const Buffer partials({pass.batch * parts, pass.plan.groups, pass.outs, pass.ins * pass.taps}, dtype_of<W>);
  const Layout taps = pass.by_group(dweight);
  Layout sums = Layout::row_major(taps.shape.inserted(0, pass.batch));
  if (pass.is_wide()) {
    const Buffer unfolded = unfold<W>(pass, dy.size(2));
    const Layout gradient = pass.output_by_group(dy), by_position = transposed(*unfolded.view().layout);
    matmul<W>(with_layout(dy, gradient), with_layout(unfolded.view(), by_position), {}, partials.view(),
              pass.x.elements.type);
  } else {
    sums = narrow_partials(pass, dy, parts, partials.as<W>());
  }
  sum_into<W>(with_layout(partials.view(), sums), with_layout(dweight, taps));
}

template <class W>
void backward(const Conv1dPlan& plan, View x, View weight, View dy, View dx, View dweight, View dbias) {
  if constexpr (std::same_as<W, float>)
    if (dx && dweight && depthwise::run<W, true>(plan.transposed(), dy, weight, {}, dx, x, dweight, dbias)) return;
  if (dbias) bias_gradient<W>(dy, dbias);
  if (dx) forward<W>(plan.transposed(), dy, weight, {}, dx);
  if (dweight) weight_gradient<W>(Pass(plan, x, weight.shape()), x, dy, dweight);
}

}  // namespace cuda::conv

template <>
struct Fused<Conv1dPlan, Cuda> {
  template <Wide W>
  static constexpr auto forward = cuda::conv::forward<W>;
  template <Wide W>
  static constexpr auto backward = cuda::conv::backward<W>;
};

}  // namespace pullback
