// An optimizer from an elementwise rule.
#pragma once

#include <pullback/optim/optimizer.hpp>

namespace pullback::detail {

/// What a rule is told of one parameter's update.
struct StepContext {
  double lr;
  double weight_decay;  // zero if this parameter is exempt
  Index count;          // 1 for the parameter's first update
};

inline void require_fraction(std::string_view op, std::string_view name, double value) {
  if (!(value >= 0 && value < 1)) fail(op, name, " must be at least 0 and below 1, but is ", value);
}

/// For a term that keeps a divisor from zero, in float too.
inline void require_epsilon(std::string_view op, double eps) {
  if (!(eps >= std::numeric_limits<float>::min())) fail(op, "eps must be positive, also as a float, but is ", eps);
}

/// Adds to a sum of squares. It stops short of infinity, from which it could never decay.
template <class W, class X>
PULLBACK_HOST_DEVICE X add_square(X total, X x, W weight) {
  const X sum = total + x * weight * x, most = std::numeric_limits<W>::max();
  return where(sum < most, sum, most);
}

/// Moves a running mean of squares towards the square of `x`.
template <class W, class X>
PULLBACK_HOST_DEVICE X running_square(X mean, X x, W rate) {
  return add_square(mean - mean * rate, x, rate);
}

/// What is done to each element of a gradient before a rule sees it.
template <class W, class X>
PULLBACK_HOST_DEVICE X conditioned(X gradient, X factor, W limit) {
  const X scaled = gradient * factor, most = limit;
  return where(scaled > most, most, where(scaled < -most, -most, scaled));
}

template <class W, class F>
struct Conditioned {
  static constexpr bool takes_plain_arrays = true;  // lets the CPU's loop leave out its tests for other operands
  W factor, limit;
  F f;

  template <class X, class... Moments>
  PULLBACK_HOST_DEVICE std::array<X, 1 + sizeof...(Moments)> operator()(X value, X gradient, Moments... moments) const {
    return f(value, conditioned(gradient, X(factor), limit), moments...);
  }
};

/// All that one parameter's functor is made from. The pointers are into the memory where the step is decided.
template <class W, class Rule>
struct Recipe {
  using Functor = Conditioned<W, typename Rule::template Update<W>>;

  typename Rule::Options options;
  bool decays;
  W limit;
  const StepVerdict* verdict;
  const double* lr;
  const Index* updates;

  PULLBACK_HOST_DEVICE Functor operator()() const {
    const StepContext context{*lr, decays ? options.weight_decay : 0, *updates + 1};
    return {static_cast<W>(verdict->factor), limit, {options, context}};
  }
};

/// Fills in the views of a TensorUpdate. The gradient stands in for the moments that are not kept.
PULLBACK_NOINLINE inline void connect(const ParameterSlot& slot, const AnyTensor& parameter, const AnyTensor& gradient,
                                      std::span<View> inputs, std::span<View> outputs, View& narrow) {
  if (slot.master.defined()) narrow = parameter.view_for_writing();
  inputs[0] = outputs[0] = (narrow ? slot.master : parameter).view_for_writing();
  inputs[1] = gradient.view();
  for (std::size_t i = 1; i < outputs.size(); ++i) {
    const AnyTensor& moment = slot.moments[i - 1];
    inputs[i + 1] = moment.defined() ? outputs[i] = moment.view_for_writing() : inputs[1];
  }
}

/// A rule has a `name`; `Options` with `lr` and `weight_decay`; `check(options)`; `moments(options)`, an array of
/// Moment; and a functor `Update<W>`, made from the options and a StepContext, that maps a value, its gradient and its
/// moments to the new value and moments. It must ignore a moment that is not kept. A GPU makes the functor itself.
///
/// A rule that is not wholly elementwise also has `accept(options, parameter)`, and `direction(options, gradient,
/// factor, limit, first moment)`, whose row-major result the functor gets as its last moment.
template <class Rule, class B>
class RuleOptimizer : public Optimizer<B> {
 public:
  using Options = typename Rule::Options;

  RuleOptimizer(const NamedTensors& parameters, const Options& options, OptimizerOptions shared);

  /// Takes on more parameters, with options of their own.
  void add_group(const NamedTensors& parameters, const Options& options) {
    require_nonnegative(Rule::name, "weight_decay", options.weight_decay);
    Rule::check(options);
    if constexpr (has_direction)
      for (const NamedTensor& parameter : parameters) Rule::accept(options, parameter);
    groups_.reserve(groups_.size() + 1);  // so that nothing can fail once the slots are added
    this->add_slots(parameters, options.lr, Rule::moments(options));
    groups_.push_back(options);
  }

 private:
  using typename Optimizer<B>::Batch;
  using typename Optimizer<B>::Terms;
  static constexpr bool has_direction = requires { Rule::accept; };
  static constexpr std::size_t moment_count = std::tuple_size_v<decltype(Rule::moments(Options{}))>;
  static_assert(moment_count <= ParameterSlot::most_moments);
  template <class W>
  using Update = TensorUpdate<std::conditional_t<QueuesSteps<B>, Recipe<W, Rule>, typename Recipe<W, Rule>::Functor>,
                              moment_count>;

  void update(const Batch& batch, const Terms& terms) override {
    PoolVector<AnyTensor> directions;
    const Scratch<Update<float>> single_room(std::ssize(batch.slots));
    const Scratch<Update<double>> double_room(std::ssize(batch.slots));
    const auto singles = describe<float>(batch, terms, directions, single_room.data());
    const auto doubles = describe<double>(batch, terms, directions, double_room.data());
    if constexpr (QueuesSteps<B>) {
      const auto first = Fused<StepPlan, B>::template prepare<float>(singles, terms.verdict);
      const auto second = Fused<StepPlan, B>::template prepare<double>(doubles, terms.verdict);
      first.run(), second.run();
    } else if constexpr (HasFused<UpdatePlan, B>) {
      Fused<UpdatePlan, B>::update(singles, doubles);
    } else {
      update_by_primitives<float, B>(singles);
      update_by_primitives<double, B>(doubles);
    }
  }

  /// Puts the updates of the parameters that compute in W in `room`. `directions` keeps alive what they refer to.
  template <Wide W>
  std::span<const Update<W>> describe(const Batch& batch, const Terms& terms,
                                      [[maybe_unused]] PoolVector<AnyTensor>& directions, Update<W>* room) const {
    Update<W>* next = room;
    [[maybe_unused]] const ParameterSlot* last = nullptr;
    for (std::size_t i = 0; i < batch.slots.size(); ++i) {
      const ParameterSlot& slot = *batch.slots[i];
      const AnyTensor &parameter = batch.parameters[i], &gradient = batch.gradients[i];
      if (gradient.dtype() != dtype_of<W>) continue;
      const Options& options = groups_[slot.group];
      const Recipe<W, Rule> recipe{options,
                                   slot.decays,
                                   static_cast<W>(terms.clip_value),
                                   terms.verdict,
                                   terms.rates + slot.group,
                                   slot.updates.view().as<Index>()};
      if constexpr (QueuesSteps<B>) {
        new (next) Update<W>{recipe, {}, {}, {}};
      } else {
        // Neighbours mostly have the same functor, and making one can take longer than a small tensor's update.
        const bool is_same = last != nullptr && last->group == slot.group && last->decays == slot.decays &&
                             only_element<Index>(last->updates) == *recipe.updates;
        new (next) Update<W>{is_same ? next[-1].rule : recipe(), {}, {}, {}};
        last = &slot;
      }
      connect(slot, parameter, gradient, next->inputs, next->outputs, next->narrow);
      if constexpr (has_direction) {
        using X = Operand<W, B>;
        const AnyTensor factor =
            QueuesSteps<B> ? terms.factor : AnyTensor(Tensor<double, B>::full({}, terms.verdict->factor));
        directions.push_back(Rule::direction(options, X(Unchecked{}, gradient),
                                             X(Unchecked{}, factor).copied(dtype_of<W>), recipe.limit,
                                             X(Unchecked{}, slot.moments[0])));
        next->inputs.back() = directions.back().view();
      }
      ++next;
    }
    return {room, next};
  }

  PoolVector<Options> groups_;
};

template <class Rule, class B>
RuleOptimizer<Rule, B>::RuleOptimizer(const NamedTensors& parameters, const Options& options, OptimizerOptions shared)
    : Optimizer<B>(Rule::name, std::move(shared)) {
  add_group(parameters, options);
}

}  // namespace pullback::detail
