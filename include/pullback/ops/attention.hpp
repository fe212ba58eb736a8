// Scaled dot-product attention. docs/attention.md describes the options.
#pragma once

#include <cfloat>
#include <pullback/backend/plans/attention.hpp>
#include <pullback/ops/attention/definition.hpp>
#include <pullback/ops/attention/options.hpp>

namespace pullback {

template <RealOperand X>
class AttentionResult;

template <AnyOperand X>
using AttentionMask = TensorLike<bool, X>;

/// A mask as an argument: a tensor of bool, or an optional one.
template <AnyOperand X>
using OptionalMask = Operand<bool, typename X::BackendType>;

/// A mask in the place of the bias. `std::nullopt` could be either, and counts as the bias.
template <class M, class X>
concept MaskFor = std::convertible_to<M, OptionalMask<X>> && !std::convertible_to<M, OperandOf<X>>;

struct Attention {
  static constexpr std::string_view name = detail::attention_name;

  bool causal = false;                     // the last query aligns with the last key
  Index window = 0;                        // a query sees keys fewer than this many positions away; 0 for any
  std::optional<double> scale{};           // 1 / sqrt(D) by default
  double softcap = 0;                      // scores become softcap tanh(score / softcap); 0 for no cap
  OptionList<double> slopes{};             // ALiBi: head h's scores fall by slopes[h] for each position of distance
  double dropout = 0;                      // the share of the probabilities that is dropped
  std::optional<RandomKey> dropout_key{};  // `rng.draw()`
  OptionList<Index> lengths{};             // of packed sequences, which lie end to end and fill each batch row in turn
  OptionList<Index> key_lengths{};         // of their keys, if those differ

  /// q [B,H,Lq,D], k [B,Hkv,Lk,D] and v [B,Hkv,Lk,Dv]. The bias and the mask broadcast to [B,H,Lq,Lk].
  template <RealOperand X>
  AttentionResult<X> forward(const X& q, const X& k, const X& v, const OperandOf<X>& bias = {},
                             const OptionalMask<X>& mask = {}) const {
    return AttentionResult<X>(*this, q, k, v, bias, {Unchecked{}, mask});
  }
  template <RealOperand X, MaskFor<X> M>
  AttentionResult<X> forward(const X& q, const X& k, const X& v, const M& mask) const {
    return forward(q, k, v, {}, mask);
  }

  template <Wide W, class B>
  Tensor<W, B> define(const Tensor<W, B>& q, const Tensor<W, B>& k, const Tensor<W, B>& v, const Tensor<W, B>& bias,
                      const Tensor<bool, B>& mask) const {
    const AttentionPlan plan = check(q, k, v, bias, mask);
    const detail::AttentionDefinition<W, B> definition(plan);
    return definition.output(definition.softmax(q, k, bias, mask).probabilities, v);
  }

  PULLBACK_NOINLINE AttentionPlan check(const AnyTensor& q, const AnyTensor& k, const AnyTensor& v,
                                        const AnyTensor& bias, const AnyTensor& mask) const {
    AttentionPlan plan = detail::attention_sizes(q, k, v, bias, mask);
    const auto is_finite = [most = q.dtype() == DType::Float64 ? DBL_MAX : FLT_MAX](double x) {
      return std::abs(x) <= most;
    };
    if (window < 0) fail(name, "the window cannot be negative, but is ", window);
    if (scale && !is_finite(*scale)) fail(name, "the scale must be finite, but is ", *scale);
    if (softcap < 0 || !is_finite(softcap)) fail(name, "the softcap must be finite and not negative, but is ", softcap);
    if (!slopes.empty() && std::ssize(slopes) != plan.heads())
      fail(name, "needs a slope for each of the ", plan.heads(), " query heads, but got ", slopes.size());
    for (const double slope : slopes)
      if (!is_finite(slope)) fail(name, "the slopes must be finite, but one is ", slope);
    if (!(dropout >= 0 && dropout <= 1)) fail(name, "dropout must be from 0 to 1, but is ", dropout);
    if (dropout > 0 && !dropout_key) fail(name, "a dropout of ", dropout, " needs `.dropout_key = rng.draw()`");

    plan.sequences = detail::attention_sequences(plan, lengths, key_lengths.empty() ? lengths : key_lengths);
    const Index farthest = plan.queries + plan.keys;
    plan.most_distance = window > 0 ? std::min(window - 1, farthest) : farthest;
    plan.least_distance = causal ? 0 : -plan.most_distance;
    plan.scale = scale.value_or(1 / std::sqrt(static_cast<double>(std::max<Index>(plan.width, 1))));
    if (softcap > 0 && !is_finite(std::max(std::abs(plan.scale), 1.0) / softcap))
      fail(name, "a softcap of ", softcap, " is too small to divide ", q.dtype(), " scores by");
    plan.softcap = softcap;
    plan.slopes = slopes;
    plan.dropout = static_cast<float>(dropout);
    plan.kept_scale = dropout < 1 ? 1 / (1 - dropout) : 0;
    plan.dropout_key = dropout_key.value_or(RandomKey{});
    return plan;
  }
};

struct AttentionWanted {
  bool query = true, key = true, value = true, bias = true;
  bool weights = false;
};

template <RealOperand X>
struct AttentionGradients {
  std::optional<X> query{}, key{}, value{};
  std::optional<WorkTensor<X>> bias{};
  std::optional<WorkTensor<X>> weights{};  // [B,H,Lq,Lk]: with respect to the probabilities, before dropout

  auto by_input() { return std::tie(query, key, value, bias); }
};

template <RealOperand X>
class AttentionResult {
  using W = typename X::WorkType;
  using B = typename X::BackendType;
  using Any = OperandOf<X>;
  using Definition = detail::AttentionDefinition<W, B>;
  static constexpr std::string_view name = Attention::name;

 public:
  using Wanted = AttentionWanted;

  X output;  // [B,H,Lq,Dv], laid out in memory like the query
  // [B,H,Lq]: each query's greatest logit, and its sum of exp(logit - row_max); -infinity and 0 if it sees no key.
  // One log-sum-exp would lose the sum beside a large logit.
  WorkTensor<X> row_max, row_sum;

  AttentionResult(const Attention& op, const X& q, const X& k, const X& v, const Any& bias,
                  const AttentionMask<X>& mask)
      : op_(op), plan_(op.check(q, k, v, bias, mask)), query_(q), key_(k), value_(v), bias_(bias), mask_(mask) {
    require_untracked(name, q, k, v, bias);
    const Shape rows = q.shape().without(-1);
    if constexpr (HasFused<AttentionPlan, B>) {
      output = empty_like(q, rows.appended(plan_.value_width));
      row_max = WorkTensor<X>::empty(rows), row_sum = WorkTensor<X>::empty(rows);
      unrounded_ = is_narrow(q.dtype()) ? Any::empty(output.shape(), dtype_of<W>) : Any(output);
      row_max_ = row_max, row_sum_ = row_sum;
      Fused<AttentionPlan, B>::template forward<W>(plan_, operands(), mask.view(), results(output.view()));
    } else {
      const typename Definition::Softmax all = softmax();
      output = detail::conform<X>(Definition(plan_).output(all.probabilities, detail::widen(v)));
      row_max = reshape(all.row_max, rows), row_sum = reshape(all.row_sum, rows);
    }
  }

  /// The gradients of q, k and v are laid out in memory like them.
  AttentionGradients<X> backward(const X& dy, Wanted wanted = {}) const {
    const X &q = query_.get(name), &k = key_.get(name), &v = value_.get(name);
    const Any& bias = bias_.get(name);
    const AttentionMask<X>& mask = mask_.get(name);
    require_untracked(name, dy, q, k, v, bias);
    if (const Shape shape = q.shape().with(-1, plan_.value_width); dy.shape() != shape)
      fail(name, "dy must have the output's shape ", shape, ", but is ", dy.shape());

    AttentionGradients<X> gradients;
    if constexpr (HasFused<AttentionPlan, B>) {
      AttentionOperands to;
      if (wanted.query) to.query = gradients.query.emplace(empty_like(q, q.shape())).view();
      if (wanted.key) to.key = gradients.key.emplace(empty_like(k, k.shape())).view();
      if (wanted.value) to.value = gradients.value.emplace(empty_like(v, v.shape())).view();
      if (wanted.bias && bias.defined()) to.bias = gradients.bias.emplace(WorkTensor<X>::zeros(bias.shape())).view();
      Fused<AttentionPlan, B>::template backward<W>(plan_, operands(), mask.view(), results(), dy.view(), to);
    } else {
      gradients = backward_by_definition<AttentionGradients<X>>(
          op_, dy, {wanted.query, wanted.key, wanted.value, wanted.bias}, q, k, v, bias, mask);
    }
    if (wanted.weights) gradients.weights = Definition(plan_).weights_gradient(detail::widen(dy), detail::widen(v));
    return gradients;
  }

  /// The output's tangent. An undefined argument stands for zero.
  X tangent(const X& dq, const X& dk, const X& dv, const Any& dbias = {}) const
    requires HasFused<AttentionPlan, B>
  {
    require_untracked(name, dq, dk, dv, dbias, query_.get(name), key_.get(name), value_.get(name), bias_.get(name));
    const AttentionOperands at = operands(), along{dq.view(), dk.view(), dv.view(), dbias.view()};
    for (const View AttentionOperands::* input :
         {&AttentionOperands::query, &AttentionOperands::key, &AttentionOperands::value, &AttentionOperands::bias})
      if (along.*input && !(at.*input && (along.*input).shape() == (at.*input).shape()))
        fail(name, "a tangent must have its input's shape, but one is ", (along.*input).shape());
    const X& q = query_.get(name);
    X dy = empty_like(q, q.shape().with(-1, plan_.value_width));
    Fused<AttentionPlan, B>::template tangent<W>(plan_, at, mask_.get(name).view(), results(), along, dy.view());
    return dy;
  }

  /// [B,H,Lq,Lk], before dropout. They are computed anew, as the forward pass never holds them.
  WorkTensor<X> probabilities() const { return softmax().probabilities; }

 private:
  static X empty_like(const X& x, const Shape& shape) {
    const Layout layout =
        x.layout().repeats() ? Layout::row_major(shape) : Layout::ordered(shape, x.layout().memory_order());
    return X(Unchecked{}, Any::empty(layout, x.dtype()));
  }

  typename Definition::Softmax softmax() const {
    const NoGrad saved_tensors_are_constants;
    return Definition(plan_).softmax(detail::widen(query_.get(name)), detail::widen(key_.get(name)),
                                     detail::widen(bias_.get(name)), mask_.get(name));
  }

  AttentionOperands operands() const {
    return {query_.get(name).view(), key_.get(name).view(), value_.get(name).view(), bias_.get(name).view()};
  }
  AttentionResults results(View written = {}) const {
    return {written, row_max_.get(name).view(), row_sum_.get(name).view(), unrounded_.get(name).view()};
  }

  Attention op_;
  AttentionPlan plan_;
  Saved<X> query_, key_, value_;
  Saved<Any> bias_, unrounded_;
  Saved<AttentionMask<X>> mask_;
  Saved<WorkTensor<X>> row_max_, row_sum_;
};

template <Real T = float, class B = Cpu>
using AttentionOutput = AttentionResult<Tensor<T, B>>;
template <Real T = float, class B = Cpu>
using AttentionBackward = AttentionGradients<Tensor<T, B>>;

/// softmax(q k^T scale + bias) v, over the keys where the mask is true. See `Attention::forward` for the shapes.
template <RealOperand X>
X attention(const X& q, const X& k, const X& v, const OperandOf<X>& bias, const OptionalMask<X>& mask,
            const Attention& op = {}) {
  return X(Unchecked{}, record<Attention, OperandOf<X>, OperandOf<X>, OperandOf<X>>(
                            op, q, k, v, bias, AttentionMask<X>(Unchecked{}, mask)));
}
template <RealOperand X>
X attention(const X& q, const X& k, const X& v, const OperandOf<X>& bias, const Attention& op = {}) {
  return attention(q, k, v, bias, AttentionMask<X>(), op);
}
template <RealOperand X, MaskFor<X> M>
X attention(const X& q, const X& k, const X& v, const M& mask, const Attention& op = {}) {
  return attention(q, k, v, OperandOf<X>(), mask, op);
}
template <RealOperand X>
X attention(const X& q, const X& k, const X& v, const Attention& op = {}) {
  return attention(q, k, v, OperandOf<X>(), AttentionMask<X>(), op);
}

/// The probabilities [B,H,Lq,Lk] that `attention` weights the values by, before dropout. Gradients flow through them.
template <RealOperand X>
WorkTensor<X> attention_probabilities(const X& q, const X& k, const OperandOf<X>& bias, const OptionalMask<X>& mask,
                                      const Attention& op = {}) {
  const AttentionPlan plan = op.check(q, k, k, bias, mask);
  const detail::AttentionDefinition<typename X::WorkType, typename X::BackendType> definition(plan);
  return definition.softmax(detail::widen(q), detail::widen(k), detail::widen(bias), {Unchecked{}, mask}).probabilities;
}
template <RealOperand X>
WorkTensor<X> attention_probabilities(const X& q, const X& k, const Attention& op = {}) {
  return attention_probabilities(q, k, OperandOf<X>(), AttentionMask<X>(), op);
}

}  // namespace pullback
