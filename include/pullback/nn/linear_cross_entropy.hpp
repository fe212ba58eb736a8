// An output layer and its cross-entropy in one, for vocabularies whose logits would not fit in memory.
#pragma once

#include <pullback/ops/creation.hpp>
#include <pullback/ops/cross_entropy.hpp>
#include <pullback/transforms/checkpoint.hpp>

namespace pullback {
namespace detail {

/// About 8 MB of logits at a time, in float, and never so few classes that their product runs slowly.
inline Index classes_per_block(Index rows) {
  return round_up(std::max<Index>((Index{1} << 21) / std::max<Index>(rows, 1), 256), 64);
}

/// What the loss needs of one block of classes, for each row: [the greatest logit g, which is a constant; the sum of
/// e^(logit - g); the target's logit or 0; the sum of g - logit]. A large g would swallow anything added to it.
template <Wide W, class B>
Tensor<W, B> summarise_logits(const Operand<W, B>& x, const Operand<W, B>& weight, const Operand<W, B>& bias,
                              const Tensor<std::int64_t, B>& targets, bool needs_sum) {
  const Matmul unrounded{false, true, matmul_kernel<Operand<W, B>>(x.dtype()), dtype_of<W>};
  const Tensor<W, B> logits(Unchecked{}, record(unrounded, x, weight, bias));
  const Tensor<bool, B> is_here = targets >= 0 && targets < weight.size(0);
  const Tensor<W, B> picked = where(is_here, gather(logits, 1, where(is_here, targets, 0)), 0);
  const Tensor<W, B> greatest = maximum(max(detach(logits), 1, keep_dims), std::numeric_limits<W>::lowest());
  const Tensor<W, B> odds = sum(map(ExpOfDifference{}, logits, greatest), 1, keep_dims);
  return concat({greatest, odds, picked, needs_sum ? sum(greatest - logits, 1, keep_dims) : greatest}, 1);
}

}  // namespace detail

/// cross_entropy(linear(x, weight, bias), targets), computed a block of classes at a time. Backward computes each
/// block's logits again, so it takes four matrix products in place of three.
template <RealOperand X, IndexOperand I>
WorkTensor<X> linear_cross_entropy(const X& x, const OperandOf<X>& weight, const OperandOf<X>& bias, const I& targets,
                                   const CrossEntropy& options = {}) {
  using W = typename X::WorkType;
  using B = typename X::BackendType;
  constexpr std::string_view op = "linear_cross_entropy";
  if (x.rank() == 0 || weight.rank() != 2 || weight.size(1) != x.size(-1) ||
      (bias.defined() && bias.shape() != Shape{weight.size(0)}))
    fail(op, "needs input [...,H], weight [classes,H] and an optional bias [classes], but they are ", x.shape(), ", ",
         weight.shape(), " and ", bias.defined() ? bias.shape() : Shape());
  const Index classes = weight.size(0), rows = targets.size();
  detail::RowLosses{{options.ignore_index, options.smoothing}}.check(op, x.shape().with(-1, classes), targets, {});

  const Tensor<std::int64_t, B> ids = reshape(cast<std::int64_t>(targets), {rows, 1});
  const Tensor<bool, B> is_live = ids != options.ignore_index;
  // Nothing below would notice a target that no block holds, so look each one up, in a table that takes no memory.
  const auto every_class = expand(Tensor<bool, B>::ones({}), {classes});
  detail::Gather{detail::Positions::of_slices(op, 0, flatten(where(is_live, ids, 0)), {classes})}.compute(
      OperandOf<Tensor<bool, B>>(every_class));

  const OperandOf<X> inputs = where(is_live, reshape(x, {rows, x.size(-1)}), 0);
  PoolVector<Tensor<W, B>> blocks;
  const Index step = detail::classes_per_block(rows);
  for (Index first = 0; first < classes; first += step) {
    const auto part = [&](const OperandOf<X>& all) { return all.defined() ? slice(all, 0, first, first + step) : all; };
    blocks.push_back(checkpoint(detail::summarise_logits<W, B>, inputs, part(weight), part(bias), ids - first,
                                options.smoothing > 0));
  }
  const auto [greatest, odds, picked, gaps] = chunk<4>(stack(blocks, -1), 1);  // each [rows,1,blocks]
  const Tensor<W, B> top = max(detach(greatest), -1), below = unsqueeze(top, -1) - detach(greatest);
  Tensor<W, B> losses = log(sum(odds * exp(-below), -1)) + (1 - options.smoothing) * (top - sum(picked, -1));
  if (options.smoothing > 0) {
    const Tensor<W, B> widths = cast<W>(minimum(classes - step * arange<Index, B>(std::ssize(blocks)), step));
    losses = losses + options.smoothing / static_cast<double>(classes) * sum(gaps + widths * below, -1);
  }
  return detail::reduce_row_losses(reshape(where(is_live, losses, 0), targets.shape()), ids, Tensor<W, B>(), options);
}

template <RealOperand X, IndexOperand I>
WorkTensor<X> linear_cross_entropy(const X& x, const OperandOf<X>& weight, const I& targets,
                                   const CrossEntropy& options = {}) {
  return linear_cross_entropy(x, weight, OperandOf<X>(), targets, options);
}

}  // namespace pullback
