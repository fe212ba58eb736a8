// One-dimensional convolution: dense, grouped and depthwise.
#pragma once

#include <pullback/ops/convolution.hpp>

namespace pullback {

struct Conv1d;

template <Real T, class B = Cpu>
using Conv1dOutput = ConvolutionOutput<Conv1d, T, B>;

/// y[b,o,j] = bias[o] + the sum over o's group of inputs i and over k of w[o,i,k] x[b,i, j stride + k dilation - left].
struct Conv1d {
  static constexpr std::string_view name = "conv1d", weight_axes = "[out,in/groups,kernel]";

  Index stride = 1;
  Padding padding = 0;
  Index dilation = 1;
  Index groups = 1;

  detail::Convolution check(const Shape& x, const Shape& weight, const AnyTensor& bias) const {
    const Index span = detail::checked_span(*this, x, weight), length = x[2];
    detail::check_channels(name, x, weight, bias, weight[1] * groups, weight[0]);
    Index left = padding.rule == Padding::Rule::Causal ? span - 1 : padding.left, outputs = ceil_div(length, stride);
    if (padding.rule == Padding::Rule::Same) left = std::max<Index>((outputs - 1) * stride + span - length, 0) / 2;
    if (padding.rule == Padding::Rule::Given) {
      const Index padded = length + padding.left + padding.right;
      if (padded < span)
        fail(name, "weight ", weight, " with dilation ", dilation, " spans ", span, " positions, but input ", x,
             " has only ", padded, " with its padding");
      outputs = (padded - span) / stride + 1;
    }
    checked_size(name, {x[0], weight[0], outputs});
    return {{stride, dilation, groups, left, false}, {x[0], weight[0], outputs}};
  }

  template <RealOperand X>
  X define(const X& x, const X& weight, const X& bias) const {
    const auto [plan, shape] = check(x.shape(), weight.shape(), bias);
    if (const X y = detail::convolve_in_parts({plan, shape}, x, weight); y.defined())
      return detail::add_channel_bias(y, bias);
    const Index extent = shape[2] > 0 ? (shape[2] - 1) * stride + 1 : 0, kernel = weight.size(2);
    const Index right = std::max<Index>(extent + (kernel - 1) * dilation - plan.left - x.size(2), 0);
    const X padded = detail::by_group(pad(x, 2, plan.left, right), groups);
    X y;
    for (Index k = 0; k < kernel; ++k) {
      const X samples = slice(padded, 3, k * dilation, k * dilation + extent, stride);
      y = add_defined(y, detail::mix_channels(detail::tap_by_group(weight, k, groups), samples));
    }
    return detail::add_channel_bias(reshape(y, shape), bias);
  }

  /// x [B,Cin,L], weight [Cout,Cin/groups,K] and an optional bias [Cout].
  template <Real T, class B>
  Conv1dOutput<T, B> forward(const Tensor<T, B>& x, const Weight<T, B>& weight, const Weight<T, B>& bias = {}) const {
    return {*this, x, weight, bias};
  }
};

template <Real T, class B>
Tensor<T, B> conv1d(const Tensor<T, B>& x, const Weight<T, B>& weight, const Weight<T, B>& bias,
                    const Conv1d& op = {}) {
  return detail::record_convolution(op, x, weight, bias);
}

template <Real T, class B>
Tensor<T, B> conv1d(const Tensor<T, B>& x, const Weight<T, B>& weight, const Conv1d& op = {}) {
  return conv1d(x, weight, Weight<T, B>(), op);
}

}  // namespace pullback
