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
PULLBACK_NOINLINE Widened<X> widen(const X& x) {
  if constexpr (RealOperand<X>) return x.defined() ? conform<WorkTensor<X>>(alias<OperandOf<X>>(x)) : WorkTensor<X>();
  else return x;
}

/// The inputs that can have gradients, in order.
template <class... Inputs>
auto list_real(const Inputs&... inputs) {
  if constexpr ((RealOperands<Inputs> || ...)) {
    PoolVector<const AnyTensor*> list;
    const auto add = [&]<class X>([[maybe_unused]] const X& many) {
      if constexpr (RealOperands<X>)
        for (const AnyTensor& x : many) list.push_back(&x);
    };
    (add(inputs), ...);
    return list;
  } else {
    std::array<const AnyTensor*, real_count<Inputs...>> list{};
    std::size_t count = 0;
    const auto add = [&]<class X>([[maybe_unused]] const X& x) {
      if constexpr (RealOperand<X>) list[count++] = &x;
    };
    (add(inputs), ...);
    return list;
  }
}

/// A call of an op's definition on widened inputs, with its types forgotten.
struct BoundDefinition {
  InputList inputs;                   // the real ones
  const GradientRules* const* rules;  // of each, and then of the output
  AnyTensor (*run)(const void* call);
  const void* call;
};

/// What a definition is replayed for. It gives the output, or else works on one tensor for each real input.
struct Purpose {
  AnyTensor (*serve)(const Purpose&, const BoundDefinition&);
  AnyTensor* each = nullptr;
  const bool* wanted = nullptr;
  const AnyTensor* dy = nullptr;
};

template <class Op, class... Inputs>
using DefinedType = OperandOf<decltype(std::declval<const Op&>().define(std::declval<const Widened<Inputs>&>()...))>;

template <class Y, class... Xs>
std::array<const GradientRules*, sizeof...(Xs) + 1> rules_of_all(TypeList<Xs...> /*real inputs*/) {
  return {rules_of<Xs>()..., rules_of<Y>()};
}

/// All that is compiled for each op, whatever the purpose.
template <class Op, class... Inputs>
PULLBACK_NOINLINE AnyTensor replay(const Purpose& purpose, const Op& op, const Inputs&... inputs) {
  return [&](const Widened<Inputs>&... own) {
    const auto call = [&]() -> AnyTensor { return op.define(own...); };
    const auto run = [](const void* erased) { return (*static_cast<decltype(call)*>(erased))(); };
    const auto real = list_real(own...);
    const auto rules = rules_of_all<DefinedType<Op, Inputs...>>(RealInputs<Inputs...>{});
    return purpose.serve(purpose, {real, rules.data(), run, &call});
  }(widen(inputs)...);
}

/// Gives the output.
inline Purpose for_output() {
  const auto serve = [](const Purpose& /*purpose*/, const BoundDefinition& definition) {
    return definition.run(definition.call);
  };
  return {serve};
}

/// Sets the gradients, in their Work type, of the real inputs that are `wanted` and present.
inline Purpose for_gradients(const AnyTensor& dy, const bool* wanted, AnyTensor* gradients) {
  const auto serve = [](const Purpose& purpose, const BoundDefinition& definition) {
    const InputList inputs = definition.inputs;
    Tape tape(Tape::Tracks::WatchedOnly);
    for (std::size_t i = 0; i < inputs.size(); ++i)
      if (purpose.wanted[i] && inputs[i]->defined()) tape.watch_any(*inputs[i]);
    const AnyTensor y = definition.run(definition.call);
    const Gradients all = tape.tracks(y) ? tape.run(y, *purpose.dy, definition.rules[inputs.size()], {}) : Gradients();
    for (std::size_t i = 0; i < inputs.size(); ++i) {
      if (!purpose.wanted[i] || !inputs[i]->defined()) continue;
      const AnyTensor* gradient = all.find(*inputs[i]);
      purpose.each[i] = gradient != nullptr ? *gradient : definition.rules[i]->zeros(inputs[i]->shape());
    }
    return AnyTensor();
  };
  return {serve, gradients, wanted, &dy};
}

/// Gives the output's tangent, which is undefined if it is zero.
inline Purpose for_tangent(AnyTensor* tangents) {
  const auto serve = [](const Purpose& purpose, const BoundDefinition& definition) {
    const Sweep sweep;
    for (std::size_t i = 0; i < definition.inputs.size(); ++i) {
      if (purpose.each[i].defined())
        sweep.attach("jvp", *definition.inputs[i],
                     definition.rules[i]->retype(purpose.each[i], definition.inputs[i]->dtype()));
    }
    return sweep.take_tangent(definition.run(definition.call));
  };
  return {serve, tangents};
}

}  // namespace detail

/// The op's output, as a Y, by its definition. For a `forward` whose backend has no fused kernel.
template <RealOperand Y, class Op, class... Inputs>
Y output_by_definition(const Op& op, const Inputs&... inputs) {
  return detail::conform<Y>(detail::replay(detail::for_output(), op, inputs...));
}

/// The op's Backward struct, by its definition. `wanted` has a flag for each real input.
template <class Backward, class Op, class... Inputs>
Backward backward_by_definition(const Op& op, const AnyTensor& dy,
                                const std::array<bool, detail::real_count<Inputs...>>& wanted,
                                const Inputs&... inputs) {
  std::array<AnyTensor, detail::real_count<Inputs...>> gradients;
  detail::replay(detail::for_gradients(dy, wanted.data(), gradients.data()), op, inputs...);
  Backward backward;
  std::size_t i = 0;
  const auto fill = [&]<class X>(std::optional<X>& field) {
    if (const AnyTensor& gradient = gradients[i++]; gradient.defined()) field = detail::conform<X>(gradient);
  };
  std::apply([&](auto&... fields) { (fill(fields), ...); }, backward.by_input());
  return backward;
}

}  // namespace pullback
