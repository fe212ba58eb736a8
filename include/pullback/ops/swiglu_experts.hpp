// A whole block of SwiGLU experts: dispatch, three projections and combine, with the rows sorted once.
#pragma once

#include <pullback/backend/plans/experts.hpp>
#include <pullback/ops/activations.hpp>
#include <pullback/ops/dispatch.hpp>

namespace pullback {
namespace detail {

template <class X>
struct SwiGluExpertsBackward {
  std::optional<X> input{}, weights{}, gate_up{}, down{};
  auto by_input() { return std::tie(input, weights, gate_up, down); }
};

template <class X>
struct SwiGluExpertsResult;

/// Takes tokens [T,H], and ids and dense weights of the Work type [T,k]. The caller has checked the shapes.
template <class B>
struct SwiGluExperts {
  static constexpr std::string_view name = "swiglu_experts";
  using Ids = Tensor<std::int32_t, B>;
  RowGroups<B> groups;  // of the ids

  template <class X>
  X define(const X& x, const Ids& ids, const X& weights, const X& gate_up, const X& down) const {
    const auto sent = dispatch(x, ids, weights, groups.count());
    const auto [gate, up] = chunk<2>(grouped_linear(sent.rows, sent.groups, gate_up), -1);
    return combine(grouped_linear(swiglu(gate, up), sent.groups, down), sent);
  }

  template <class X>
  SwiGluExpertsResult<X> forward(const X& x, const Ids& ids, const X& weights, const X& gate_up, const X& down) const {
    X y, hidden;
    if constexpr (HasFused<SwiGluExpertsPlan, B>) {
      y = X::empty(x.shape(), x.dtype());
      hidden = X::empty({ids.size(), gate_up.size(1)}, x.dtype());
      Fused<SwiGluExpertsPlan, B>::template forward<typename X::WorkType>(
          {groups.view()}, {x.view(), weights.view(), gate_up.view(), down.view()}, hidden.view(), y.view());
    } else {
      y = retype(output_by_definition<X>(*this, x, ids, weights, gate_up, down), x.dtype());
    }
    return {y, *this, ids, {x, weights, gate_up, down}, hidden};
  }
};

template <class X>
struct SwiGluExpertsResult {
  using Wanted = std::array<bool, 4>;
  using W = typename X::WorkType;
  using B = typename X::BackendType;
  using Op = SwiGluExperts<B>;

  X output;
  Op op;
  Saved<typename Op::Ids> ids;
  std::array<Saved<X>, 4> inputs;
  X hidden;

  SwiGluExpertsBackward<X> backward(const X& dy, Wanted wanted = {true, true, true, true}) const {
    const auto input = [&](std::size_t i) -> const X& { return inputs[i].get(Op::name); };
    if constexpr (HasFused<SwiGluExpertsPlan, B>) {
      std::array<X, 4> to;
      for (std::size_t i = 0; i < to.size(); ++i)
        if (wanted[i]) to[i] = X::empty(input(i).shape(), i == 0 ? hidden.dtype() : dtype_of<W>);
      Fused<SwiGluExpertsPlan, B>::template backward<W>(
          {op.groups.view()}, {input(0).view(), input(1).view(), input(2).view(), input(3).view()}, hidden.view(),
          dy.view(), {to[0].view(), to[1].view(), to[2].view(), to[3].view()});
      return {to[0], to[1], to[2], to[3]};
    } else {
      return backward_by_definition<SwiGluExpertsBackward<X>>(op, dy, wanted, input(0), ids.get(Op::name), input(1),
                                                              input(2), input(3));
    }
  }
};

template <Wide W, class B>
Operand<W, B> swiglu_experts(const Operand<W, B>& x, const Tensor<std::int32_t, B>& ids, const Operand<W, B>& weights,
                             const Operand<W, B>& gate_up, const Operand<W, B>& down) {
  constexpr std::string_view name = SwiGluExperts<B>::name;
  if (x.rank() == 0 || down.rank() != 3 || down.size(1) != x.size(-1) ||
      gate_up.shape() != Shape{down.size(0), 2 * down.size(2), down.size(1)})
    fail(name, "needs input [...,H], gate_up [experts,2I,H] and down [experts,H,I], but they are ", x.shape(), ", ",
         gate_up.shape(), " and ", down.shape());
  const SwiGluExperts<B> op{group_assignments(name, x.shape(), ids, weights.shape(), down.size(0))};
  const Operand<W, B> dense = as_rows(contiguous(cast<W>(weights)));
  const Operand<W, B> y = record(op, as_rows(x), as_rows(ids), dense, gate_up, down);
  return x.rank() == 2 ? y : reshape(y, x.shape());
}

}  // namespace detail

/// For each token of x [...,H], the sum over its experts e = ids[...,j] of
///   weights[...,j] down[e] (silu(gate[e] x) * up[e] x),
/// where gate_up [E,2I,H] holds each expert's gate above its up projection, and down is [E,H,I].
template <Real T, class B>
Tensor<T, B> swiglu_experts(const Tensor<T, B>& x, const Tensor<std::int32_t, B>& ids, const Weight<T, B>& weights,
                            const Weight<T, B>& gate_up, const Weight<T, B>& down) {
  return {Unchecked{}, detail::swiglu_experts<Work<T>, B>(x, ids, weights, gate_up, down)};
}

template <Real T, class B>
Tensor<T, B> swiglu_experts(const Tensor<T, B>& x, const Routing<Work<T>, B>& routing, const Weight<T, B>& gate_up,
                            const Weight<T, B>& down) {
  if (down.rank() == 3 && routing.scores.size(-1) != down.size(0))
    fail("swiglu_experts", "the routing is over ", routing.scores.size(-1), " experts, but down is ", down.shape());
  return swiglu_experts(x, routing.ids, routing.weights, gate_up, down);
}

}  // namespace pullback
