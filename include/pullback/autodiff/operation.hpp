// The contract between an op and the tape. docs/writing-an-op.md walks through it.
#pragma once

#include <optional>
#include <pullback/core/tensor.hpp>
#include <tuple>

namespace pullback {

/// Any number of operands as one input, as `concat` takes them.
template <Element W, class B = Cpu>
using Operands = PoolVector<Operand<W, B>>;

namespace detail {

template <class X>
concept RealOperands = std::ranges::range<X> && RealOperand<std::ranges::range_value_t<X>>;

template <class... Xs>
struct TypeList {
  template <class... Ys>
  TypeList<Xs..., Ys...> operator|(TypeList<Ys...> /*more*/) const;
};

/// The types of the inputs that can have gradients, in order.
template <class... Inputs>
using RealInputs =
    decltype((TypeList<>{} | ... |
              std::conditional_t<RealOperand<Inputs> || RealOperands<Inputs>, TypeList<Inputs>, TypeList<>>{}));

template <class... Inputs>
inline constexpr std::size_t real_count = (std::size_t{RealOperand<Inputs> || RealOperands<Inputs>} + ... + 0);

/// What `define` is given for an input: real tensors arrive in their Work type.
template <class X>
struct WidenedType {
  using Type = X;
};
template <RealOperand X>
struct WidenedType<X> {
  using Type = WorkTensor<X>;
};
template <class X>
using Widened = typename WidenedType<X>::Type;

template <class Result, class List>
inline constexpr bool has_tangent = false;
template <class Result, class... Tangents>
inline constexpr bool has_tangent<Result, TypeList<Tangents...>> =
    requires(const Result& result, const Tangents&... tangents) { result.tangent(tangents...); };

}  // namespace detail

template <class Op, class... Inputs>
using ResultOf = decltype(std::declval<const Op&>().forward(std::declval<const Inputs&>()...));
template <class Op, class... Inputs>
using OutputOf = decltype(ResultOf<Op, Inputs...>::output);

/// An op's `forward` gives a result that holds its `output` and has `backward(dy)`. The Backward struct that this
/// returns lists, in `by_input()`, one optional gradient for each real input in order. If the result names a `Wanted`
/// aggregate, its leading members are flags in that same order, and `backward` takes one as a second argument.
template <class Op, class... Inputs>
concept HasBackward = requires(const Op& op, const ResultOf<Op, Inputs...>& result) {
  { op.name } -> std::convertible_to<std::string_view>;
  requires std::is_trivially_destructible_v<decltype(Op::name)>;  // a tape keeps a view of it, and not the op
  requires RealOperand<OutputOf<Op, Inputs...>>;
  requires std::tuple_size_v<decltype(result.backward(result.output).by_input())> == detail::real_count<Inputs...>;
};

/// `result.tangent(...)` takes a tangent for each real input, undefined where it is zero, and gives the output's.
template <class Op, class... Inputs>
concept HasTangent = detail::has_tangent<ResultOf<Op, Inputs...>, detail::RealInputs<Inputs...>>;

/// `define` is the op written in recording ops. Real inputs reach it in their Work type; absent ones are undefined.
template <class Op, class... Inputs>
concept HasDefinition = requires(const Op& op, const detail::Widened<Inputs>&... inputs) {
  { op.define(inputs...) } -> RealOperand;
};

/// A closed op writes its `backward` and `tangent` in recording ops, so that they can be differentiated in turn.
template <class Op>
concept Closed = Op::closed;

/// Any other op gets its higher derivatives from `define`, and its tangent too unless it has a rule for that.
/// Only a closed op can take `Operands`, and then as its only real input.
template <class Op, class... Inputs>
concept Operation = HasBackward<Op, Inputs...> &&
                    ((Closed<Op> && HasTangent<Op, Inputs...>) || (!Closed<Op> && HasDefinition<Op, Inputs...>)) &&
                    (!(detail::RealOperands<Inputs> || ...) || (Closed<Op> && detail::real_count<Inputs...> == 1));

/// Ready-made Backward structs for ops whose inputs need no names of their own.
template <class X>
struct UnaryBackward {
  std::optional<X> input{};
  auto by_input() { return std::tie(input); }
};

template <class X>
struct BinaryBackward {
  std::optional<X> first{}, second{};
  auto by_input() { return std::tie(first, second); }
};

struct BinaryWanted {
  bool first = true, second = true;
};

}  // namespace pullback
