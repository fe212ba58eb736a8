// Convolution layers, over [batch,channels,length].
#pragma once

#include <pullback/nn/layer.hpp>
#include <pullback/ops/conv1d.hpp>
#include <pullback/ops/conv_transpose1d.hpp>

namespace pullback::nn {

struct Conv1dOptions {
  Index stride = 1;
  Padding padding = 0;
  Index dilation = 1;
  Index groups = 1;
  bool bias = true;
};

struct ConvTranspose1dOptions {
  Index stride = 1;
  Padding padding = 0;
  Index output_padding = 0;
  Index dilation = 1;
  Index groups = 1;
  bool bias = true;
};

/// What both convolution layers have.
template <class Op, Real T, class B>
struct Convolution {
  Tensor<T, B> weight;
  Tensor<T, B> bias;  // [out], or undefined
  Op op;

  Convolution() = default;

  void visit(auto&& member) { member("weight", weight), member("bias", bias); }

 protected:
  /// The weight is `ungrouped` with its second axis divided among the groups.
  Convolution(const Op& options, const Shape& ungrouped, std::optional<Index> biases, Rng& rng) : op(options) {
    checked_size(Op::name, ungrouped);
    if (op.groups < 1 || ungrouped[0] % op.groups != 0 || ungrouped[1] % op.groups != 0)
      fail(Op::name, ungrouped[0], " and ", ungrouped[1], " channels do not both divide into ", op.groups, " groups");
    const Shape shape = ungrouped.with(1, ungrouped[1] / op.groups);
    weight = default_parameter<T, B>(shape, init::fan_in(shape), rng);
    if (biases) bias = default_parameter<T, B>({*biases}, init::fan_in(shape), rng);
  }
};

/// What a causal Conv1d carries from one chunk of a signal to the next. A default one stands before the first chunk.
template <Real T = float, class B = Cpu>
struct ConvState : CarriedState {
  Operand<Work<T>, B> pending;  // the inputs from the start of the next output's window on
  Index gap = 0;                // the inputs still to come before that start, if the stride leaps over some
};

/// The weight is [out,in/groups,kernel].
template <Real T = float, class B = Cpu>
struct Conv1d : Convolution<pullback::Conv1d, T, B> {
  Conv1d() = default;
  Conv1d(Index in, Index out, Index kernel, Rng& rng, const Conv1dOptions& options = {})
      : Conv1d::Convolution({options.stride, options.padding, options.dilation, options.groups}, {out, in, kernel},
                            options.bias ? std::optional(out) : std::nullopt, rng) {}

  template <ActivationFor<T, B> X>
  X operator()(const X& x) const {
    return conv1d(x, this->weight, this->bias, this->op);
  }

  /// The outputs that the next chunk `x` completes. The layer pads on the left only, as `Padding::causal` does.
  template <ActivationFor<T, B> X>
  X operator()(const X& x, ConvState<T, B>& state) const {
    const X signal = continued(x, state);
    pullback::Conv1d unpadded = this->op;
    // A signal too short for one window is cut to nothing, for which causal padding gives no outputs.
    const bool has_window = signal.size(-1) >= span();
    unpadded.padding = has_window ? Padding(0) : Padding::causal;
    const X y = conv1d(has_window ? signal : slice(signal, -1, 0, 0), this->weight, this->bias, unpadded);
    const Index consumed = y.size(-1) * unpadded.stride;
    state.pending = copy(slice(signal, -1, consumed));
    state.gap = std::max<Index>(state.gap - x.size(-1), 0) + std::max<Index>(consumed - signal.size(-1), 0);
    return y;
  }

 private:
  static constexpr std::string_view name = pullback::Conv1d::name;

  Index span() const { return (this->weight.size(2) - 1) * this->op.dilation + 1; }

  template <class X>
  X continued(const X& x, const ConvState<T, B>& state) const {
    state.require_current(name);
    const Padding& padding = this->op.padding;
    if (padding.rule == Padding::Rule::Same || padding.right != 0)
      fail(name, "only a layer that pads on the left alone can run in chunks, as with Padding::causal");
    if (!state.pending.defined())
      return pad(x, -1, padding.rule == Padding::Rule::Causal ? span() - 1 : padding.left, 0);
    if (state.pending.dtype() != x.dtype() || state.pending.shape().without(-1) != x.shape().without(-1))
      fail(name, "the state holds ", state.pending.dtype(), state.pending.shape(), ", which ", x.dtype(), x.shape(),
           " cannot continue");
    return concat({X(Unchecked{}, state.pending), slice(x, -1, state.gap)}, -1);
  }
};

/// The weight is [in,out/groups,kernel].
template <Real T = float, class B = Cpu>
struct ConvTranspose1d : Convolution<pullback::ConvTranspose1d, T, B> {
  ConvTranspose1d() = default;
  ConvTranspose1d(Index in, Index out, Index kernel, Rng& rng, const ConvTranspose1dOptions& options = {})
      : ConvTranspose1d::Convolution(
            {options.stride, options.padding, options.output_padding, options.dilation, options.groups},
            {in, out, kernel}, options.bias ? std::optional(out) : std::nullopt, rng) {}

  template <ActivationFor<T, B> X>
  X operator()(const X& x) const {
    return conv_transpose1d(x, this->weight, this->bias, this->op);
  }
};

}  // namespace pullback::nn
