// Running an op's definition: for its value, its gradients or its tangent. These serve the modes and the backends that
// have no faster rule. All of them are recorded on the levels that are running, so they can be differentiated again.
#pragma once

#include <pullback/autodiff/operation.hpp>
#include <pullback/autodiff/sweep.hpp>
#include <pullback/autodiff/tape.hpp>

namespace pullback {

// Defined with the primitives, whose own rules need this file.
template <RealOperand X>
OperandOf<X> retype(const X& x, DType type);
template <AnyOperand X>
X alias(const X& x);

namespace detail {

/// `x`, which has X's Work type and backend, as an X: rounded or widened if X names an element type.
template <RealOperand X>
X conform(AnyTensor x) {
  if constexpr (TypedTensor<X>) {
    constexpr DType type = dtype_of<typename X::ElementType>;
    if (x.defined() && x.dtype() != type) x = retype(OperandOf<X>(Unchecked{}, std::move(x)), type);
  }
  return X(Unchecked{}, std::move(x));
}

/// A real input in its Work type and under an identity of its own, which keeps two uses of one tensor apart.
template <class X>
Widened<X> widen(const X& x) {
  if constexpr (RealOperand<X>) return x.defined() ? conform<WorkTensor<X>>(alias<OperandOf<X>>(x)) : WorkTensor<X>();
  else return x;
}

/// Calls `f(i, x)` for each real input x, which is the i-th such.
template <class F, class... Inputs>
void for_each_real(const F& f, const Inputs&... inputs) {
  std::size_t i = 0;
  const auto visit = [&]<class X>([[maybe_unused]] const X& x) {
    if constexpr (RealOperand<X>) f(i++, x);
    if constexpr (RealOperands<X>)
      for (const auto& each : x) f(i++, each);
  };
  (visit(inputs), ...);
}

template <class Op, class... Inputs>
using DefinedType = OperandOf<decltype(std::declval<const Op&>().define(std::declval<const Widened<Inputs>&>()...))>;

template <class... Inputs>
using PerRealInput = std::array<AnyTensor, real_count<Inputs...>>;

/// The gradients, in their Work type, of the real inputs that are `wanted` and present.
template <class Op, class... Inputs>
PULLBACK_NOINLINE PerRealInput<Inputs...> replay_gradients(const Op& op, const AnyTensor& dy,
                                                           const std::array<bool, real_count<Inputs...>>& wanted,
                                                           const Inputs&... inputs) {
  using Y = DefinedType<Op, Inputs...>;
  return [&](const Widened<Inputs>&... own) {
    Tape tape(Tape::Tracks::WatchedOnly);
    for_each_real([&](std::size_t i, const auto& x) { wanted[i] && x.defined() ? tape.watch(x) : void(); }, own...);
    const Y y = op.define(own...);
    const Gradients all = tape.tracks(y) ? tape.backward(y, Y(Unchecked{}, dy)) : Gradients();
    PerRealInput<Inputs...> gradients;
    const auto collect = [&]<class X>(std::size_t i, const X& x) {
      if (wanted[i] && x.defined()) gradients[i] = all.contains(x) ? all[x] : X::zeros(x.shape());
    };
    for_each_real(collect, own...);
    return gradients;
  }(widen(inputs)...);
}

/// Undefined if the tangent is zero.
template <class Op, class... Inputs>
PULLBACK_NOINLINE AnyTensor replay_tangent(const Op& op, const PerRealInput<Inputs...>& tangents,
                                           const Inputs&... inputs) {
  return [&](const Widened<Inputs>&... own) {
    const Sweep sweep;
    for_each_real([&]<class X>(std::size_t i, const X& x) { sweep.attach(Op::name, x, conform<X>(tangents[i])); },
                  own...);
    return sweep.take_tangent(op.define(own...));
  }(widen(inputs)...);
}

}  // namespace detail

/// The op's output, as a Y, by its definition. For a `forward` whose backend has no fused kernel.
template <RealOperand Y, class Op, class... Inputs>
Y output_by_definition(const Op& op, const Inputs&... inputs) {
  return detail::conform<Y>(op.define(detail::widen(inputs)...));
}

/// The op's Backward struct, by its definition. `wanted` has a flag for each real input.
template <class Backward, class Op, class... Inputs>
Backward backward_by_definition(const Op& op, const AnyTensor& dy,
                                const std::array<bool, detail::real_count<Inputs...>>& wanted,
                                const Inputs&... inputs) {
  const auto gradients = detail::replay_gradients(op, dy, wanted, inputs...);
  Backward backward;
  std::size_t i = 0;
  const auto fill = [&]<class X>(std::optional<X>& field) {
    if (const AnyTensor& gradient = gradients[i++]; gradient.defined()) field = detail::conform<X>(gradient);
  };
  std::apply([&](auto&... fields) { (fill(fields), ...); }, backward.by_input());
  return backward;
}

}  // namespace pullback
