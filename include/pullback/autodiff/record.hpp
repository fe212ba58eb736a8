// The one function that connects any op to the open tapes and forward-mode sweeps.
#pragma once

#include <pullback/autodiff/recorder.hpp>
#include <pullback/autodiff/replay.hpp>

namespace pullback {
namespace detail {

PULLBACK_SHARED inline constinit thread_local bool using_definitions = false;

/// What an op that is not closed keeps, besides its result, so that its definition can be replayed.
template <class Op, class... Inputs>
class Call {
 public:
  Call(Op op, const Inputs&... inputs) : op_(std::move(op)), inputs_(inputs...) {}

  /// Also checks that no input has been written to, so that an op need not do that itself.
  bool is_tracked() const { return is_tracked(std::index_sequence_for<Inputs...>{}); }

  AnyTensor replay(const Purpose& purpose) const { return replay(purpose, std::index_sequence_for<Inputs...>{}); }

 private:
  template <class X>
  struct Kept {
    using Type = X;
  };
  template <std::derived_from<AnyTensor> X>
  struct Kept<X> {
    using Type = Saved<X>;
  };

  template <std::size_t... I>
  bool is_tracked(std::index_sequence<I...> /*inputs*/) const {
    return (static_cast<int>(tracks(open(std::get<I>(inputs_)))) | ...) != 0;
  }
  template <std::size_t... I>
  AnyTensor replay(const Purpose& purpose, std::index_sequence<I...> /*inputs*/) const {
    return detail::replay(purpose, op_, open(std::get<I>(inputs_))...);
  }

  template <class X>
  static const X& open(const Saved<X>& saved) {
    return saved.get(Op::name);
  }
  template <class X>
  static const X& open(const X& other) {
    return other;  // NOLINT(bugprone-return-const-ref-from-parameter): it is a member
  }
  template <class X>
  static bool tracks([[maybe_unused]] const X& x) {
    if constexpr (RealOperand<X>) return detail::is_tracked(Op::name, x);
    else return false;
  }

  Op op_;
  std::tuple<typename Kept<Inputs>::Type...> inputs_;
};

struct NoCall {
  template <class... Ignored>
  explicit NoCall(const Ignored&... /*arguments*/) {}
};

/// The tangent of the real input at `place`, as an X.
template <class X>
X take_tangent(std::span<AnyTensor> tangents, [[maybe_unused]] std::size_t place) {
  if constexpr (RealOperands<X>) {
    X all;
    for (std::size_t i = 0; i < tangents.size(); ++i) all.push_back(take_tangent<typename X::value_type>(tangents, i));
    return all;
  } else {
    return conform<X>(std::move(tangents[place]));
  }
}

template <class Op, class Result, class Kept, class Reals, class Places>
class OpNode;

/// The op's result, and its Call unless it is closed. Its real inputs are Xs, at the places I.
template <class Op, class Result, class Kept, class... Xs, std::size_t... I>
class OpNode<Op, Result, Kept, TypeList<Xs...>, std::index_sequence<I...>> final : public AnyOpNode {
  using Output = decltype(Result::output);

 public:
  template <class... Inputs>
  OpNode(Result&& result, const Op& op, const Inputs&... inputs) : result_(std::move(result)), call_(op, inputs...) {}

  void backward(AnyTensor incoming, const Outflow& to) const override {
    Output dy = conform<Output>(std::move(incoming));
    if constexpr (!Closed<Op>) {
      if (call_.is_tracked() || detail::is_tracked(Op::name, dy)) {
        const std::array<bool, sizeof...(I)> wanted{to.wants(I)...};
        std::array<AnyTensor, sizeof...(I)> gradients;
        call_.replay(for_gradients(dy, wanted.data(), gradients.data()));
        return (to.send(I, &gradients[I], rules_of<Xs>()), ...);
      }
    }
    // An op with one input and a sparse gradient, such as a slice, adds to the sum in place.
    if constexpr (requires { result_.add_gradient_to(dy, View{}); }) {
      if (const View total = detail::is_tracked(Op::name, dy) ? View{} : to.total(0, rules_of<Output>()))
        return result_.add_gradient_to(dy, total);
    }
    // A `backward` that takes dy by value may reuse its memory.
    if constexpr (requires { typename Result::Wanted; })
      send(result_.backward(std::move(dy), typename Result::Wanted{to.wants(I)...}).by_input(), to);
    else send(result_.backward(std::move(dy)).by_input(), to);
  }

  AnyTensor tangent(std::span<AnyTensor> tangents) const override {
    if constexpr (has_tangent<Result, TypeList<Xs...>>) {
      bool has_rule = true;
      if constexpr (!Closed<Op>) has_rule = !call_.is_tracked() && !pullback::is_tracked(Op::name, tangents[I]...);
      if (has_rule) return result_.tangent(take_tangent<Xs>(tangents, I)...);
    }
    if constexpr (!Closed<Op>) return call_.replay(for_tangent(tangents.data()));
    else return {};
  }

  Node* copy_to(Arena& arena) const override { return new (arena.allocate(sizeof(OpNode))) OpNode(*this); }

 private:
  template <class Fields>
  static void send(const Fields& fields, const Outflow& to) {
    (to.send(I, std::get<I>(fields)), ...);
  }

  Result result_;
  [[no_unique_address]] Kept call_;
};

template <class Op, class... Inputs>
using NodeOf = OpNode<Op, ResultOf<Op, Inputs...>, std::conditional_t<Closed<Op>, NoCall, Call<Op, Inputs...>>,
                      RealInputs<Inputs...>, std::make_index_sequence<real_count<Inputs...>>>;

}  // namespace detail

/// For the length of a scope, ops run their `define` in place of their kernels: a second opinion on a kernel.
class UseDefinitions {
 public:
  UseDefinitions() = default;
  UseDefinitions(const UseDefinitions&) = delete;
  UseDefinitions& operator=(const UseDefinitions&) = delete;
  ~UseDefinitions() { detail::using_definitions = before_; }

 private:
  bool before_ = std::exchange(detail::using_definitions, true);
};

/// Runs `op`, records it on each open tape that tracks an input, and carries any tangents through it.
template <class Op, class... Inputs>
  requires Operation<Op, Inputs...>
PULLBACK_NOINLINE OutputOf<Op, Inputs...> record(const Op& op, const Inputs&... inputs) {
  using Output = OutputOf<Op, Inputs...>;
  using Node = detail::NodeOf<Op, Inputs...>;
  static_assert(alignof(Node) <= detail::Arena::alignment);
  const auto real = detail::list_real(inputs...);
  detail::Recorder recorder(op.name, real, Closed<Op> || !detail::using_definitions);
  auto result = op.forward(inputs...);
  recorder.resume();
  Output output = std::move(result.output);
  if constexpr (!Closed<Op>) {
    if (detail::using_definitions)  // after `forward`, which checks the arguments
      return Output(Unchecked{}, retype(output_by_definition<OperandOf<Output>>(op, inputs...), output.dtype()));
  }
  Node* node =
      recorder.needs_node() ? new (recorder.room(sizeof(Node))) Node(std::move(result), op, inputs...) : nullptr;
  recorder.finish(node, output, detail::rules_of<Output>(), requires { requires Op::never_skip; });
  return output;
}

}  // namespace pullback
