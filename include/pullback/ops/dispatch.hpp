// Sending tokens to their experts, and adding the experts' outputs together again. No token is dropped.
#pragma once

#include <pullback/backend/plans/experts.hpp>
#include <pullback/ops/routing.hpp>

namespace pullback {
namespace detail {

/// The assignments in `ids` [...,k], for tokens x [...,H], grouped by expert.
template <class B>
RowGroups<B> group_assignments(std::string_view op, const Shape& x, const Tensor<std::int32_t, B>& ids,
                               const Shape& weights, Index experts) {
  if (x.empty() || ids.rank() == 0 || ids.shape().without(-1) != x.without(-1) || ids.size(-1) == 0)
    fail(op, "the input must be [...,width] and the ids [...,k] with k from 1, but they are ", x, " and ", ids.shape());
  if (weights != ids.shape())
    fail(op, "the routing weights must have the shape of the ids ", ids.shape(), ", but are ", weights);
  return {flatten(ids), experts, 0, op};
}

/// x [...,H] as a matrix.
template <AnyOperand X>
X as_rows(const X& x) {
  return x.rank() == 2 ? x : reshape(x, {x.shape().without(-1).product(), x.size(-1)});
}

template <class X>
struct CombineResult;

template <class B>
struct Combine {
  static constexpr std::string_view name = "combine";
  Tensor<std::int32_t, B> slots;  // [...,k]

  template <class X>
  X define(const X& rows, const X& weights) const {
    const X chosen = reshape(index_select(rows, 0, flatten(slots)), slots.shape().appended(rows.size(1)));
    return sum(chosen * unsqueeze(weights, -1), -2);
  }

  /// The weights are dense, and of the Work type.
  template <class X>
  CombineResult<X> forward(const X& rows, const X& weights) const {
    if constexpr (HasFused<CombinePlan, B>) {
      const X y = X::empty(slots.shape().with(-1, rows.size(1)), rows.dtype());
      Fused<CombinePlan, B>::template forward<typename X::WorkType>({slots.view()}, rows.view(), weights.view(),
                                                                    y.view());
      return {y, *this, rows, weights};
    } else {
      return {retype(output_by_definition<X>(*this, rows, weights), rows.dtype()), *this, rows, weights};
    }
  }
};

template <class X>
struct CombineResult {
  using Wanted = BinaryWanted;
  using W = typename X::WorkType;
  using B = typename X::BackendType;
  using Op = Combine<B>;

  X output;
  Op op;
  Saved<X> saved_rows, saved_weights;

  BinaryBackward<X> backward(const X& dy, Wanted wanted = {}) const {
    const X &rows = saved_rows.get(Op::name), &weights = saved_weights.get(Op::name);
    if constexpr (HasFused<CombinePlan, B>) {
      const auto like = [](const X& x, bool is_wanted) { return is_wanted ? X::empty(x.shape(), x.dtype()) : X(); };
      const X drows = like(rows, wanted.first), dweights = like(weights, wanted.second);
      Fused<CombinePlan, B>::template backward<W>({op.slots.view()}, rows.view(), weights.view(), dy.view(),
                                                  drows.view(), dweights.view());
      return {drows, dweights};
    } else {
      return backward_by_definition<BinaryBackward<X>>(op, dy, {wanted.first, wanted.second}, rows, weights);
    }
  }

  X tangent(const X& drows, const X& dweights) const {
    const X &rows = saved_rows.get(Op::name), &weights = saved_weights.get(Op::name);
    return add_defined(drows.defined() ? op.forward(drows, weights).output : X(),
                       dweights.defined() ? op.forward(rows, dweights.copied(dtype_of<W>)).output : X());
  }
};

struct Quotient {
  std::int32_t divisor;
  PULLBACK_HOST_DEVICE std::int32_t operator()(std::int32_t x) const { return x / divisor; }
};

}  // namespace detail

/// T tokens as M = T k rows, one for each choice of an expert, sorted by expert and then by token.
template <Real T, class B = Cpu>
class Dispatched {
 public:
  using Ids = Tensor<std::int32_t, B>;

  RowGroups<B> groups;  // where each expert's rows lie, for `grouped_linear`
  Tensor<T, B> rows;    // [M,H]
  Ids ids;              // [M]: each row's expert, for `expert_projection`

  Dispatched(const Tensor<T, B>& x, const Ids& choices, const Weight<T, B>& weights, Index experts)
      : groups(detail::group_assignments("dispatch", x.shape(), choices, weights.shape(), experts)),
        weights_(contiguous(cast<Work<T>>(weights))) {
    const Ids order = groups.order();
    groups = groups.sorted();
    rows =
        index_select(detail::as_rows(x), 0, map(detail::Quotient{static_cast<std::int32_t>(choices.size(-1))}, order));
    ids = index_select(flatten(choices), 0, order);
    slots_ = reshape(RowGroups<B>(order, order.size()).order(), choices.shape());  // sorting a permutation inverts it
  }

  /// [...,N]: each token's rows of `outputs` [M,N], times their routing weights, added together.
  template <Real U>
    requires std::same_as<Work<U>, Work<T>>
  Tensor<U, B> combine(const Tensor<U, B>& outputs) const {
    using X = Operand<Work<T>, B>;
    if (outputs.rank() != 2 || outputs.size(0) != slots_.size())
      fail("combine", slots_.size(), " rows were dispatched, but the outputs are ", outputs.shape());
    return {Unchecked{}, record(detail::Combine<B>{slots_}, X(outputs), X(weights_))};
  }

 private:
  Tensor<Work<T>, B> weights_;
  Ids slots_;  // [...,k]: the row of each choice
};

/// For tokens x [...,H], and their `ids` and `weights` [...,k] among `experts`.
template <Real T, class B>
Dispatched<T, B> dispatch(const Tensor<T, B>& x, const Tensor<std::int32_t, B>& ids, const Weight<T, B>& weights,
                          Index experts) {
  return {x, ids, weights, experts};
}
template <Real T, class B>
Dispatched<T, B> dispatch(const Tensor<T, B>& x, const Routing<Work<T>, B>& routing) {
  return {x, routing.ids, routing.weights, routing.scores.size(-1)};
}

template <Real U, Real T, class B>
  requires std::same_as<Work<U>, Work<T>>
Tensor<U, B> combine(const Tensor<U, B>& outputs, const Dispatched<T, B>& dispatched) {
  return dispatched.combine(outputs);
}

}  // namespace pullback
