// The one function that connects any op to the open tapes and forward-mode sweeps.
#pragma once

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
  bool is_tracked() const {
    return std::apply([](const auto&... kept) { return (static_cast<int>(tracks(open(kept))) | ...) != 0; }, inputs_);
  }

  void replay(const AnyTensor& dy, const Outflow& to) const {
    std::array<bool, real_count<Inputs...>> wanted{};
    for (std::size_t i = 0; i < wanted.size(); ++i) wanted[i] = to.wants(i);
    const auto run = [&](const auto&... kept) {
      auto gradients = replay_gradients(op_, dy, wanted, open(kept)...);
      const auto send = [&]<class X>(std::size_t i, const X& /*input*/) {
        if (wanted[i]) to.add(i, OperandOf<X>(Unchecked{}, std::move(gradients[i])));
      };
      for_each_real(send, open(kept)...);
    };
    std::apply(run, inputs_);
  }

 private:
  template <class X>
  struct Kept {
    using Type = X;
  };
  template <std::derived_from<AnyTensor> X>
  struct Kept<X> {
    using Type = Saved<X>;
  };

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

template <class Op, class... Inputs>
class OpNode final : public Node {
  using Result = ResultOf<Op, Inputs...>;
  using Output = OutputOf<Op, Inputs...>;

 public:
  OpNode(Result&& result, const Op& op, const Inputs&... inputs) : result_(std::move(result)), call_(op, inputs...) {}

  void backward(AnyTensor incoming, const Outflow& to) const override {
    Output dy = conform<Output>(std::move(incoming));
    if constexpr (!Closed<Op>) {
      if (call_.is_tracked() || detail::is_tracked(Op::name, dy)) return call_.replay(dy, to);
    }
    // An op with one input and a sparse gradient, such as a slice, adds to the sum in place.
    if constexpr (requires { result_.add_gradient_to(dy, View{}); }) {
      if (const View total = detail::is_tracked(Op::name, dy) ? View{} : to.total<Output>(0))
        return result_.add_gradient_to(dy, total);
    }
    auto gradients = ask(std::move(dy), to, std::make_index_sequence<real_count<Inputs...>>{});
    std::size_t next = 0;
    std::apply([&](auto&... fields) { (send(fields, next, to), ...); }, gradients.by_input());
  }

  void copy_handles() const override { [[maybe_unused]] const std::pair copies(result_, call_); }

 private:
  /// A `backward` that takes dy by value may reuse its memory.
  template <std::size_t... I>
  auto ask(Output&& dy, [[maybe_unused]] const Outflow& to, std::index_sequence<I...> /*inputs*/) const {
    if constexpr (requires { typename Result::Wanted; })
      return result_.backward(std::move(dy), typename Result::Wanted{to.wants(I)...});
    else return result_.backward(std::move(dy));
  }

  template <class Field>
  static void send(Field& field, std::size_t& next, const Outflow& to) {
    if constexpr (std::ranges::range<Field>) {
      for (auto& each : field) send(each, next, to);
    } else if (const std::size_t input = next++; to.wants(input)) {
      if (!field) to.missing(input);
      to.add(input, OperandOf<typename Field::value_type>(std::move(*field)));
    }
  }

  Result result_;
  [[no_unique_address]] std::conditional_t<Closed<Op>, NoCall, Call<Op, Inputs...>> call_;
};

template <class... Inputs>
auto list_real(const Inputs&... inputs) {
  if constexpr ((RealOperands<Inputs> || ...)) {
    PoolVector<const AnyTensor*> list;
    for_each_real([&](std::size_t, const AnyTensor& x) { list.push_back(&x); }, inputs...);
    return list;
  } else {
    std::array<const AnyTensor*, real_count<Inputs...>> list{};
    for_each_real([&](std::size_t i, const AnyTensor& x) { list[i] = &x; }, inputs...);
    return list;
  }
}

/// The first running level from `level` inwards that tracks an input.
PULLBACK_NOINLINE inline Level* next_tracking(Level* level, InputList inputs) {
  for (; level != nullptr; level = level->inner())
    for (const AnyTensor* x : inputs)
      if (!level->is_paused() && x->defined() && level->tracks(*x)) return level;
  return nullptr;
}

PULLBACK_NOINLINE inline Level* first_tracking(std::string_view op, InputList inputs) {
  for (const AnyTensor* x : inputs) {
    if (!x->defined()) continue;
    require_reachable(op, *x);
    x->note_read();  // a kernel may never look at it
  }
  return next_tracking(thread_levels.outermost, inputs);
}

[[gnu::cold]] PULLBACK_NOINLINE inline void report(const Observation& observation, std::string_view op,
                                                   InputList inputs, const AnyTensor& output,
                                                   const GradientRules* rules) {
  ForwardEvent event{op, inputs, output, rules};
  for (Level* level = thread_levels.outermost; (level = next_tracking(level, inputs)) != nullptr;
       level = level->inner()) {
    if (level->mode() != Level::Mode::Reverse) continue;
    const std::span<const Step> steps = static_cast<const Tape*>(level)->steps();
    event.place = std::ssize(steps) - 1;
    event.node = steps.back().node;
  }
  observation.report(event);
}

/// An input that was passed straight through needs an identity of its own as the output.
PULLBACK_NOINLINE inline void separate(AnyTensor& output, InputList inputs) {
  for (const AnyTensor* input : inputs)
    if (input->shared_body().get() == output.shared_body().get()) output = output.aliased(output.layout());
}

template <class X>
X tangent_like(const Sweep& sweep, const X& x) {
  if constexpr (RealOperands<X>) {
    X tangents;
    tangents.reserve(x.size());
    for (const auto& each : x) tangents.push_back(tangent_like(sweep, each));
    return tangents;
  } else {
    return conform<X>(sweep.tangent_of(x));
  }
}

template <class Op, class... Inputs>
PULLBACK_NOINLINE AnyTensor tangent_for(const Sweep& sweep, const Op& op, const ResultOf<Op, Inputs...>& result,
                                        const Inputs&... inputs) {
  // Only the levels further out see how this tangent is computed.
  const Pause this_and_inner(sweep.serial());
  const auto by_rule = [&]([[maybe_unused]] const auto&... real) -> AnyTensor {
    if constexpr (HasTangent<Op, Inputs...>) return result.tangent(tangent_like(sweep, real)...);
    else return {};
  };
  if constexpr (!Closed<Op>) {
    PerRealInput<Inputs...> tangents;
    bool has_rule = HasTangent<Op, Inputs...>;
    const auto collect = [&](std::size_t i, const AnyTensor& x) {
      tangents[i] = sweep.tangent_of(x);
      has_rule = has_rule && !pullback::is_tracked(Op::name, x, tangents[i]);
    };
    for_each_real(collect, inputs...);
    if (!has_rule) return replay_tangent(op, tangents, inputs...);
  }
  return std::apply(by_rule, real_inputs(inputs...));
}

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
  using Result = ResultOf<Op, Inputs...>;
  const auto real = detail::list_real(inputs...);
  detail::Level* level = detail::first_tracking(Op::name, real);
  const detail::Observation observation(Closed<Op> || !detail::using_definitions);
  Result result = [&] {
    const detail::Pause not_inside_an_op;
    return op.forward(inputs...);
  }();
  Output output = std::move(result.output);
  if constexpr (!Closed<Op>) {
    if (detail::using_definitions)  // after `forward`, which checks the arguments
      return Output(Unchecked{}, retype(op.define(detail::widen(inputs)...), output.dtype()));
  }
  if (level != nullptr) detail::separate(output, real);

  while (level != nullptr) {
    detail::Level* const next = detail::next_tracking(level->inner(), real);
    if (level->mode() == detail::Level::Mode::Reverse) {
      constexpr bool never_skip = requires { requires Op::never_skip; };
      // NOLINTBEGIN(bugprone-use-after-move): only the last level takes the result itself
      static_cast<Tape*>(level)->append<detail::OpNode<Op, Inputs...>>(
          Op::name, never_skip, real, output, next == nullptr ? std::move(result) : Result(result), op, inputs...);
      // NOLINTEND(bugprone-use-after-move)
    } else {
      const auto& sweep = *static_cast<detail::Sweep*>(level);
      sweep.attach(Op::name, output, detail::tangent_for(sweep, op, result, inputs...));
    }
    level = next;
  }
  if (observation) [[unlikely]]
    detail::report(observation, Op::name, real, output,
                   detail::gradient_rules<typename Output::WorkType, typename Output::BackendType>());
  return output;
}

}  // namespace pullback
