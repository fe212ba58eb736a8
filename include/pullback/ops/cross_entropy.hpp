// Cross-entropy between logits and class ids.
#pragma once

#include <pullback/ops/softmax.hpp>

namespace pullback {

enum class LossReduction : std::uint8_t { Mean, Sum, None };

struct CrossEntropy {
  Index ignore_index = -100;  // a target that adds nothing to the loss, nor to the count that the mean divides by
  double smoothing = 0;       // the share of each target that is spread over all classes
  LossReduction reduction = LossReduction::Mean;
};

namespace detail {

template <class X>
struct RowLossesResult;

/// The loss of each row. The targets and the class weights are constants.
struct RowLosses {
  static constexpr std::string_view name = "cross_entropy";
  CrossEntropyPlan plan;

  void check(std::string_view op, const Shape& logits, const AnyTensor& targets, const AnyTensor& class_weights) const {
    if (logits.empty() || logits[-1] == 0 || logits.without(-1) != targets.shape())
      fail(op, "logits [...,classes] need targets [...], but they are ", logits, " and ", targets.shape());
    if (class_weights.defined() && class_weights.shape() != Shape{logits[-1]})
      fail(op, "logits ", logits, " need [", logits[-1], "] class weights, but they are ", class_weights.shape());
    if (!(plan.smoothing >= 0 && plan.smoothing <= 1))
      fail(op, "smoothing must be from 0 to 1, but is ", plan.smoothing);
    if (pullback::is_tracked(op, class_weights))
      fail(op, "class weights have no gradient, but a tape tracks these; detach them");
  }

  template <Wide W, class B>
  Tensor<W, B> define(const Tensor<W, B>& logits, const Tensor<std::int64_t, B>& targets,
                      const AnyTensor& class_weights) const {
    const Tensor<bool, B> is_live = unsqueeze(targets != plan.ignore_index, -1);
    Tensor<W, B> terms = log_softmax(where(is_live, logits, 0));
    if (class_weights.defined()) terms = terms * Tensor<W, B>(class_weights);
    Tensor<W, B> losses = (plan.smoothing - 1) * gather(terms, -1, where(is_live, unsqueeze(targets, -1), 0));
    if (plan.smoothing > 0) losses = losses - plan.smoothing * mean(terms, -1, keep_dims);
    return squeeze(where(is_live, losses, 0), -1);
  }

  template <class X>
  RowLossesResult<X> forward(const X& logits, const TensorLike<std::int64_t, X>& targets,
                             const AnyTensor& class_weights) const {
    RowLossesResult<X> result{{}, *this, logits, targets, class_weights, {}};
    if constexpr (HasFused<CrossEntropyPlan, typename X::BackendType>) {
      result.output = WorkTensor<X>::empty(targets.shape());
      result.statistics = WorkTensor<X>::empty({targets.size(), 2});
      Fused<CrossEntropyPlan, typename X::BackendType>::template forward<typename X::WorkType>(
          plan, logits.view(), targets.view(), class_weights.view(), result.output.view(), result.statistics.view());
    } else {
      result.output = output_by_definition<WorkTensor<X>>(*this, logits, targets, class_weights);
    }
    return result;
  }
};

template <class X>
struct RowLossesResult {
  WorkTensor<X> output;
  RowLosses op;
  X logits;
  TensorLike<std::int64_t, X> targets;
  AnyTensor class_weights;
  WorkTensor<X> statistics;

  UnaryBackward<X> backward(const WorkTensor<X>& dy) const {
    if constexpr (HasFused<CrossEntropyPlan, typename X::BackendType>) {
      const X dx = X::empty(logits.shape(), logits.dtype());
      Fused<CrossEntropyPlan, typename X::BackendType>::template backward<typename X::WorkType>(
          op.plan, logits.view(), targets.view(), class_weights.view(), statistics.view(), dy.view(), dx.view());
      return {dx};
    } else {
      return backward_by_definition<UnaryBackward<X>>(op, dy, {true}, logits, targets, class_weights);
    }
  }
};

/// Each target's class weight, or 1 without class weights; 0 where it is ignored.
template <Wide W, class B>
Tensor<W, B> target_weights(const Tensor<std::int64_t, B>& targets, const Tensor<W, B>& class_weights,
                            Index ignore_index) {
  const Tensor<bool, B> is_live = targets != ignore_index;
  if (!class_weights.defined()) return cast<W>(is_live);
  return where(is_live, reshape(index_select(class_weights, 0, flatten(where(is_live, targets, 0))), targets.shape()),
               0);
}

/// A mean over no live target is 0, with a gradient of 0.
template <Wide W, class B>
Tensor<W, B> reduce_row_losses(const Tensor<W, B>& losses, const Tensor<std::int64_t, B>& targets,
                               const Tensor<W, B>& class_weights, const CrossEntropy& options) {
  if (options.reduction == LossReduction::None) return losses;
  if (options.reduction == LossReduction::Sum) return sum(losses);
  const Tensor<W, B> count = sum(target_weights(targets, class_weights, options.ignore_index));
  return sum(losses) / where(count == 0, 1, count);
}

}  // namespace detail

/// For logits [...,C], with the classes last, targets [...] and optional class weights [C].
template <RealOperand X, IndexOperand I>
WorkTensor<X> cross_entropy(const X& logits, const I& targets, const OperandOf<X>& class_weights,
                            const CrossEntropy& options = {}) {
  const detail::RowLosses op{{options.ignore_index, options.smoothing}};
  op.check(detail::RowLosses::name, logits.shape(), targets, class_weights);
  const auto ids = cast<std::int64_t>(targets);
  const WorkTensor<X> weights = class_weights.defined() ? cast<typename X::WorkType>(class_weights) : WorkTensor<X>();
  const WorkTensor<X> losses =
      record(op, detail::lift<OperandOf<X>>(logits), ids, static_cast<const AnyTensor&>(weights));
  return detail::reduce_row_losses(losses, ids, weights, options);
}

template <RealOperand X, IndexOperand I>
WorkTensor<X> cross_entropy(const X& logits, const I& targets, const CrossEntropy& options = {}) {
  return cross_entropy(logits, targets, OperandOf<X>(), options);
}

}  // namespace pullback
