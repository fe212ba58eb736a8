// The normalization behind GroupNorm and BatchNorm, whose weight and bias have one value for each channel.
#pragma once

#include <pullback/backend/plans/channel_norm.hpp>
#include <pullback/ops/norm.hpp>

namespace pullback::detail {

template <class X>
struct ChannelNormResult;

template <class X>
struct ChannelNormBackward {
  std::optional<X> input{}, weight{}, bias{};
  auto by_input() { return std::tie(input, weight, bias); }
};

/// For x [B,C,L], and a weight and a bias [C] or undefined.
struct ChannelNorm {
  static constexpr std::string_view name = "channel_norm";
  ChannelNormPlan plan;
  AnyTensor given{};             // the plan's `moments`, if it is frozen
  AnyTensor* moments = nullptr;  // if set, `forward` leaves here any that a kernel has found

  template <Wide W, class B>
  Tensor<W, B> define(const Tensor<W, B>& x, const Tensor<W, B>& weight, const Tensor<W, B>& bias) const {
    const auto normalize = [&](const Tensor<W, B>& sets, Index count) {
      return reshape(layer_norm(reshape(sets, {count, count > 0 ? x.size() / count : 0}), {.eps = plan.eps}),
                     sets.shape());
    };
    const Index count = plan.sets(x.shape());
    const auto given_column = [&](Index j) { return slice(Tensor<W, B>(given), 1, j, j + 1); };
    Tensor<W, B> y = plan.is_frozen    ? (x - given_column(0)) * given_column(2)
                     : plan.groups > 0 ? normalize(x, count)
                                       : transpose(normalize(transpose(x, 0, 1), count), 0, 1);
    if (weight.defined()) y = y * unsqueeze(weight, 1);
    return bias.defined() ? y + unsqueeze(bias, 1) : y;
  }

  template <class X>
  ChannelNormResult<X> forward(const X& x, const X& weight, const X& bias) const {
    ChannelNormResult<X> result{{}, {plan, given}, x, weight, bias, {}};
    if constexpr (HasFused<ChannelNormPlan, typename X::BackendType>) {
      const X y = X::empty(x.shape(), x.dtype());
      const AnyTensor found = plan.is_frozen ? given : WorkTensor<X>::empty({plan.sets(x.shape()), 4});
      if (x.size() > 0 && Fused<ChannelNormPlan, typename X::BackendType>::template forward<typename X::WorkType>(
                              plan, {x.view(), weight.view(), bias.view()}, y.view(), found.view())) {
        result.output = y, result.moments = found;
        if (moments != nullptr) *moments = found;
        return result;
      }
    }
    result.output = retype(output_by_definition<X>(*this, x, weight, bias), x.dtype());
    return result;
  }
};

template <class X>
struct ChannelNormResult {
  using Wanted = NormWanted;

  X output;
  ChannelNorm op;
  X x, weight, bias;
  AnyTensor moments;  // undefined unless a kernel gave the output

  ChannelNormBackward<X> backward(const X& dy, Wanted wanted = {}) const {
    if constexpr (HasFused<ChannelNormPlan, typename X::BackendType>) {
      if (moments.defined()) {
        ChannelNormBackward<X> gradients;
        NormViews to{};
        const auto per_channel = [&] { return WorkTensor<X>::empty({x.size(1)}); };
        if (wanted.input) to.input = gradients.input.emplace(X::empty(x.shape(), x.dtype())).view();
        if (wanted.weight && weight.defined()) to.weight = gradients.weight.emplace(per_channel()).view();
        if (wanted.bias && bias.defined()) to.bias = gradients.bias.emplace(per_channel()).view();
        Fused<ChannelNormPlan, typename X::BackendType>::template backward<typename X::WorkType>(
            op.plan, {x.view(), weight.view(), bias.view()}, moments.view(), dy.view(), to);
        return gradients;
      }
    }
    return backward_by_definition<ChannelNormBackward<X>>(op, dy, {wanted.input, wanted.weight, wanted.bias}, x, weight,
                                                          bias);
  }
};

/// For x [B,C,...].
template <RealOperand X>
X channel_norm(const ChannelNorm& op, const X& x, const OperandOf<X>& weight, const OperandOf<X>& bias) {
  const std::string_view layer = op.plan.groups > 0 ? "GroupNorm" : "BatchNorm";
  check_eps(layer, op.plan.eps);
  for (const AnyTensor* given : {&weight, &bias})
    if (given->defined() && given->shape() != Shape{x.size(1)})
      fail(layer, "input ", x.shape(), " needs a weight and a bias of [", x.size(1), "], but one is ", given->shape());
  const OperandOf<X> rows = reshape(x, {x.size(0), x.size(1), x.shape().without(0).without(0).product()});
  return X(Unchecked{}, reshape(record(op, rows, weight, bias), x.shape()));
}

}  // namespace pullback::detail
