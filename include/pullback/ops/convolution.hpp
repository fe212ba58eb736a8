// What conv1d and conv_transpose1d share: padding, the checks, the result and its derivative rules.
#pragma once

#include <pullback/autodiff/primitives.hpp>
#include <pullback/backend/plans/conv1d.hpp>

namespace pullback {

/// The zeros that a convolution adds to the ends of its input, or what a transposed one cuts from its output.
struct Padding {
  enum class Rule : std::uint8_t { Given, Same, Causal };

  constexpr Padding(Index both = 0) : left(both), right(both) {}
  constexpr Padding(Index on_left, Index on_right) : left(on_left), right(on_right) {}

  /// The length changes only by the stride. The kernel is centred, with any odd element of padding on the right.
  static const Padding same;
  /// The length changes only by the stride, and no output depends on a later input.
  static const Padding causal;

  Index left = 0, right = 0;
  Rule rule = Rule::Given;

 private:
  constexpr explicit Padding(Rule named) : rule(named) {}
};

inline constexpr Padding Padding::same{Rule::Same};
inline constexpr Padding Padding::causal{Rule::Causal};

template <Real T, class B = Cpu>
struct Conv1dBackward {
  std::optional<Tensor<T, B>> input{};
  std::optional<Tensor<Work<T>, B>> weight{}, bias{};
  auto by_input() { return std::tie(input, weight, bias); }
};

struct Conv1dWanted {
  bool input = true, weight = true, bias = true;
};

namespace detail {

/// A checked call.
struct Convolution {
  Conv1dPlan plan;
  Shape output_shape;
};

/// Checks what both ops ask of their options and ranks, and gives the length that the dilated kernel spans.
template <class Op>
Index checked_span(const Op& op, const Shape& x, const Shape& weight) {
  static constexpr Index most = std::numeric_limits<std::int32_t>::max();  // so that a product of two cannot overflow
  const auto require = [](std::string_view what, Index value, Index least) {
    if (value < least || value > most) fail(Op::name, what, " must be from ", least, " to ", most, ", but is ", value);
  };
  require("the stride", op.stride, 1);
  require("the dilation", op.dilation, 1);
  require("the number of groups", op.groups, 1);
  require("the padding", op.padding.left, 0);
  require("the padding", op.padding.right, 0);
  if (x.size() != 3) fail(Op::name, "the input must be [batch,channels,length], but is ", x);
  if (weight.size() != 3) fail(Op::name, "the weight must be ", Op::weight_axes, ", but is ", weight);
  require("the kernel size", weight[2], 1);
  if (weight[0] % op.groups != 0)
    fail(Op::name, "the first axis of weight ", weight, " does not divide into ", op.groups, " groups");
  checked_size(Op::name, {weight[1], op.groups});
  return (weight[2] - 1) * op.dilation + 1;
}

inline void check_channels(std::string_view op, const Shape& x, const Shape& weight, const AnyTensor& bias, Index ins,
                           Index outs) {
  if (x[1] != ins) fail(op, "weight ", weight, " needs ", ins, " input channels, but input is ", x);
  if (bias.defined() && bias.shape() != Shape{outs})
    fail(op, "weight ", weight, " needs a bias of [", outs, "], but it is ", bias.shape());
}

/// A signal [B,C,L] as [B, groups, C / groups, L].
template <RealOperand X>
X by_group(const X& signal, Index groups) {
  return reshape(signal, {signal.size(0), groups, signal.size(1) / groups, signal.size(2)});
}

/// The matrices of tap k, as [groups, first axis / groups, second axis].
template <RealOperand X>
X tap_by_group(const X& weight, Index k, Index groups) {
  return reshape(select(weight, 2, k), {groups, weight.size(0) / groups, weight.size(1)});
}

/// matmul, which for one input channel is faster as a broadcast product.
template <RealOperand X>
X mix_channels(const X& tap, const X& signal) {
  return tap.size(-1) == 1 ? tap * signal : matmul(tap, signal);
}

template <RealOperand X>
X add_channel_bias(const X& y, const X& bias) {
  return bias.defined() ? y + unsqueeze(bias, 1) : y;
}

/// A new signal that lies channels-last if `like` does.
template <RealOperand X>
X signal_like(const X& like, const Shape& shape) {
  const Dims order = is_channels_last(like.layout()) ? Dims{0, 2, 1} : Dims{0, 1, 2};
  return X(Unchecked{}, OperandOf<X>::empty(Layout::ordered(shape, order), like.dtype()));
}

template <RealOperand X>
X convolve(const Convolution& call, const X& x, const X& weight, const X& bias) {
  X y = signal_like(x, call.output_shape);
  Fused<Conv1dPlan, typename X::BackendType>::template forward<typename X::WorkType>(call.plan, x.view(), weight.view(),
                                                                                     bias.view(), y.view());
  return y;
}

template <class X>
struct ConvolutionPartResult;

/// A convolution ties together an input, a weight and an output, and any two of them give the third, or its gradient.
/// This op gives one, from the next two in that cycle. Its derivatives are its siblings, so all run on the kernels.
struct ConvolutionPart {
  static constexpr std::string_view name = "convolution";
  static constexpr bool closed = true;
  static constexpr std::size_t input = 0, weight = 1, output = 2;

  Conv1dPlan plan;
  std::array<Shape, 3> shapes;
  std::size_t part = output;

  ConvolutionPart next() const { return {plan, shapes, (part + 1) % 3}; }

  template <class X>
  ConvolutionPartResult<X> forward(const X& a, const X& b) const {
    using Kernel = Fused<Conv1dPlan, typename X::BackendType>;
    using W = typename X::WorkType;
    if (part == output) return {convolve({plan, shapes[output]}, a, b, X()), *this, a, b};
    const X y = part == input ? signal_like(b, shapes[input]) : X::zeros(shapes[weight]);
    // The argument whose gradient is asked for gives only its shape.
    if (part == input) Kernel::template backward<W>(plan, y.view(), a.view(), b.view(), y.view(), {}, {});
    else Kernel::template backward<W>(plan, b.view(), y.view(), a.view(), {}, y.view(), {});
    return {y, *this, a, b};
  }
};

template <class X>
struct ConvolutionPartResult {
  using Wanted = BinaryWanted;

  X output;
  ConvolutionPart op;
  Saved<X> first, second;

  BinaryBackward<X> backward(const X& dy, Wanted wanted = {}) const {
    BinaryBackward<X> gradients;
    if (wanted.first) gradients.first = record(op.next(), second.get(ConvolutionPart::name), dy);
    if (wanted.second) gradients.second = record(op.next().next(), dy, first.get(ConvolutionPart::name));
    return gradients;
  }

  X tangent(const X& da, const X& db) const {
    X from_a = da.defined() ? record(op, da, second.get(ConvolutionPart::name)) : X();
    return add_defined(std::move(from_a), db.defined() ? record(op, first.get(ConvolutionPart::name), db) : X());
  }
};

/// For `define`: the kernels' result, in a form that can be differentiated again. It is undefined where the backend
/// has no kernels, or a second opinion on them is asked for.
template <RealOperand X>
X convolve_in_parts([[maybe_unused]] const Convolution& call, [[maybe_unused]] const X& x,
                    [[maybe_unused]] const X& weight) {
  if constexpr (HasFused<Conv1dPlan, typename X::BackendType>) {
    const ConvolutionPart op{call.plan, {x.shape(), weight.shape(), call.output_shape}};
    if (!using_definitions) return conform<X>(record(op, conform<WorkTensor<X>>(x), conform<WorkTensor<X>>(weight)));
  }
  return {};
}

}  // namespace detail

/// The result of Conv1d or ConvTranspose1d. It saves the arguments, and nothing else.
template <class Op, Real T, class B = Cpu>
class ConvolutionOutput {
  using X = Weight<T, B>;
  static constexpr bool is_fused = HasFused<Conv1dPlan, B>;

 public:
  using Wanted = Conv1dWanted;

  Tensor<T, B> output;

  ConvolutionOutput(const Op& op, const X& x, const X& weight, const X& bias)
      : op_(op), call_(op.check(x.shape(), weight.shape(), bias)), x_(x), weight_(weight), bias_(bias) {
    require_untracked(Op::name, x, weight, bias);
    if constexpr (is_fused) output = {Unchecked{}, detail::convolve(call_, x, weight, bias)};
    else output = output_by_definition<Tensor<T, B>>(op, x, weight, bias);
  }

  Conv1dBackward<T, B> backward(const Tensor<T, B>& dy, Wanted wanted = {}) const {
    const X &x = x_.get(Op::name), &weight = weight_.get(Op::name), &bias = bias_.get(Op::name);
    require_untracked(Op::name, dy, x, weight, bias);
    if (dy.shape() != call_.output_shape)
      fail(Op::name, "the output is ", call_.output_shape, ", but its gradient is ", dy.shape());
    if constexpr (is_fused) {
      using Sums = Tensor<Work<T>, B>;
      Conv1dBackward<T, B> gradients;
      if (wanted.input) gradients.input.emplace(Unchecked{}, detail::signal_like(x, x.shape()));
      if (wanted.weight) gradients.weight = Sums::empty(weight.shape());
      if (wanted.bias && bias.defined()) gradients.bias = Sums::empty(bias.shape());
      const auto view = [](const auto& gradient) { return gradient ? gradient->view() : View{}; };
      Fused<Conv1dPlan, B>::template backward<Work<T>>(call_.plan, x.view(), weight.view(), dy.view(),
                                                       view(gradients.input), view(gradients.weight),
                                                       view(gradients.bias));
      return gradients;
    } else {
      return backward_by_definition<Conv1dBackward<T, B>>(op_, dy, {wanted.input, wanted.weight, wanted.bias}, x,
                                                          weight, bias);
    }
  }

  Tensor<T, B> tangent(const X& dx, const X& dweight, const X& dbias) const
    requires is_fused
  {
    const X &x = x_.get(Op::name), &weight = weight_.get(Op::name);
    require_untracked(Op::name, dx, dweight, dbias, x, weight, bias_.get(Op::name));
    const auto require_shape = [](const X& given, const Shape& shape) {
      if (given.defined() && given.shape() != shape)
        fail(Op::name, "an argument of shape ", shape, " cannot have a tangent of shape ", given.shape());
    };
    require_shape(dx, x.shape());
    require_shape(dweight, weight.shape());
    require_shape(dbias, {call_.output_shape[1]});
    if (!dx.defined() && !dweight.defined())
      return {Unchecked{}, expand(unsqueeze(retype(dbias, dtype_of<T>), 1), call_.output_shape)};
    X from_input = dx.defined() ? detail::convolve(call_, dx, weight, dbias) : X();
    const X from_weight = dweight.defined() ? detail::convolve(call_, x, dweight, dx.defined() ? X() : dbias) : X();
    return {Unchecked{}, add_defined(std::move(from_input), from_weight)};
  }

 private:
  Op op_;
  detail::Convolution call_;
  Saved<X> x_, weight_, bias_;
};

namespace detail {

/// Records either op. An input [C,L] is a batch of one.
template <class Op, Real T, class B>
Tensor<T, B> record_convolution(const Op& op, const Tensor<T, B>& x, const Weight<T, B>& weight,
                                const Weight<T, B>& bias) {
  return x.rank() == 2 ? squeeze(record(op, unsqueeze(x, 0), weight, bias), 0) : record(op, x, weight, bias);
}

}  // namespace detail
}  // namespace pullback
