// The transpose of conv1d, which upsamples by its stride.
#pragma once

#include <pullback/ops/convolution.hpp>

namespace pullback {

struct ConvTranspose1d;

template <Real T, class B = Cpu>
using ConvTranspose1dOutput = ConvolutionOutput<ConvTranspose1d, T, B>;
template <Real T, class B = Cpu>
using ConvTranspose1dBackward = Conv1dBackward<T, B>;

/// Adds w[i,o,k] x[b,i,j] to y[b,o, j stride + k dilation - left], which starts as bias[o].
struct ConvTranspose1d {
  static constexpr std::string_view name = "conv_transpose1d", weight_axes = "[in,out/groups,kernel]";

  Index stride = 1;
  Padding padding = 0;
  Index output_padding = 0;  // more outputs on the right
  Index dilation = 1;
  Index groups = 1;

  detail::Convolution check(const Shape& x, const Shape& weight, const AnyTensor& bias) const {
    const Index span = detail::checked_span(*this, x, weight), channels = weight[1] * groups;
    detail::check_channels(name, x, weight, bias, weight[0], channels);
    if (output_padding < 0 || output_padding >= std::max(stride, dilation))
      fail(name, "the output padding must be at least 0 and less than the stride ", stride, " or the dilation ",
           dilation, ", but is ", output_padding);
    Index outputs = checked_size(name, {x[2], stride}) + output_padding;
    const Index left = padding.rule == Padding::Rule::Same ? std::max<Index>(span - stride, 0) / 2 : padding.left;
    if (padding.rule == Padding::Rule::Given) {
      outputs += span - stride - padding.left - padding.right;
      if (outputs < 0)
        fail(name, "input ", x, " and weight ", weight, " give ", outputs + padding.left + padding.right,
             " positions, fewer than the padding of ", padding.left, " and ", padding.right, " cuts off");
    }
    checked_size(name, {x[0], channels, outputs});
    return {{stride, dilation, groups, left, true}, {x[0], channels, outputs}};
  }

  template <RealOperand X>
  X define(const X& x, const X& weight, const X& bias) const {
    const auto [plan, shape] = check(x.shape(), weight.shape(), bias);
    if (const X y = detail::convolve_in_parts({plan, shape}, x, weight); y.defined())
      return detail::add_channel_bias(y, bias);
    const Index length = x.size(2), kernel = weight.size(2);
    const Index uncut = std::max(length * stride + (kernel - 1) * dilation, plan.left + shape[2]);
    const X grouped = detail::by_group(x, groups);
    X y;
    for (Index k = 0; k < kernel; ++k) {
      const X mixed = detail::mix_channels(transpose(detail::tap_by_group(weight, k, groups)), grouped);
      y = add_defined(y, detail::linear_map_like(detail::Spread{{3, k * dilation, length, stride}, uncut}, mixed));
    }
    return detail::add_channel_bias(reshape(slice(y, 3, plan.left, plan.left + shape[2]), shape), bias);
  }

  /// x [B,Cin,L], weight [Cin,Cout/groups,K] and an optional bias [Cout].
  template <Real T, class B>
  ConvTranspose1dOutput<T, B> forward(const Tensor<T, B>& x, const Weight<T, B>& weight,
                                      const Weight<T, B>& bias = {}) const {
    return {*this, x, weight, bias};
  }
};

template <Real T, class B>
Tensor<T, B> conv_transpose1d(const Tensor<T, B>& x, const Weight<T, B>& weight, const Weight<T, B>& bias,
                              const ConvTranspose1d& op = {}) {
  return detail::record_convolution(op, x, weight, bias);
}

template <Real T, class B>
Tensor<T, B> conv_transpose1d(const Tensor<T, B>& x, const Weight<T, B>& weight, const ConvTranspose1d& op = {}) {
  return conv_transpose1d(x, weight, Weight<T, B>(), op);
}

}  // namespace pullback
