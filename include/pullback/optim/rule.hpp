// An optimizer from an elementwise rule.
#pragma once

#include <pullback/optim/optimizer.hpp>

namespace pullback::detail {

/// What a rule is told of one parameter's update.
struct StepContext {
  double lr;
  double weight_decay;  // zero if this parameter is exempt
  Index count;          // 1 for the parameter's first update
  const Shape& shape;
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

template <class W, class F>
struct Conditioned {
  Conditioning<W> conditioning;
  F f;

  template <class X, class... Moments>
  PULLBACK_HOST_DEVICE std::array<X, 1 + sizeof...(Moments)> operator()(X value, X gradient, Moments... moments) const {
    return f(value, conditioning(gradient), moments...);
  }
};

/// A rule has a `name`; `Options` with `lr` and `weight_decay`; `check(options)`; `moments(options)`, an array of
/// Moment; and a functor `Update<W>`, made from the options and a StepContext, that maps a value, its gradient and its
/// moments to the new value and moments. It must ignore a moment that is not kept.
///
/// A rule that is not wholly elementwise also has `accept(options, parameter)`, and `direction(options, conditioning,
/// gradient, first moment)`, whose row-major result the functor gets as its last moment.
template <class Rule, class B>
class RuleOptimizer : public Optimizer<B> {
 public:
  using Options = typename Rule::Options;

  RuleOptimizer(const NamedTensors& parameters, const Options& options, OptimizerOptions shared)
      : Optimizer<B>(Rule::name, std::move(shared)) {
    add_group(parameters, options);
  }

  /// Takes on more parameters, with options of their own.
  void add_group(const NamedTensors& parameters, const Options& options) {
    require_nonnegative(Rule::name, "weight_decay", options.weight_decay);
    Rule::check(options);
    if constexpr (has_direction)
      for (const NamedTensor& parameter : parameters) Rule::accept(options, parameter);
    this->add_slots(parameters, options.lr, Rule::moments(options));
    groups_.push_back(options);
  }

 private:
  using Pending = typename Optimizer<B>::Pending;
  static constexpr bool has_direction = requires { Rule::accept; };
  static constexpr std::size_t moment_count = std::tuple_size_v<decltype(Rule::moments(Options{}))>;
  template <class W>
  using Update = TensorUpdate<Conditioned<W, typename Rule::template Update<W>>, moment_count>;

  void update(std::span<const Pending> work, Conditioning<double> conditioning) override {
    PoolVector<AnyTensor> directions;
    const auto singles = describe<float>(work, conditioning, directions);
    const auto doubles = describe<double>(work, conditioning, directions);
    if (!singles.empty()) run_updates<float, B>(std::span(singles));
    if (!doubles.empty()) run_updates<double, B>(std::span(doubles));
  }

  /// The updates of the parameters that compute in W. `directions` keeps alive what they refer to.
  template <Wide W>
  PoolVector<Update<W>> describe(std::span<const Pending> work, Conditioning<double> exact,
                                 [[maybe_unused]] PoolVector<AnyTensor>& directions) const {
    const Conditioning<W> conditioning{static_cast<W>(exact.factor), static_cast<W>(exact.limit)};
    PoolVector<Update<W>> updates;
    updates.reserve(work.size());
    for (const auto& [slot, parameter, gradient, lr, count] : work) {
      if (gradient.dtype() != dtype_of<W>) continue;
      const Options& options = groups_[slot->group];
      const StepContext context{lr, slot->decays ? options.weight_decay : 0, count, parameter.shape()};
      Update<W> update{{conditioning, {options, context}}, {}, {}, {}};
      update.inputs.fill(gradient.view());  // also stands in for the moments that are not kept
      if (slot->master.defined()) update.narrow = parameter.view_for_writing();
      update.inputs[0] = update.outputs[0] = (update.narrow ? slot->master : parameter).view_for_writing();
      for (std::size_t i = 0; i < moment_count; ++i)
        if (const AnyTensor& moment = slot->moments[i]; moment.defined())
          update.inputs[2 + i] = update.outputs[1 + i] = moment.view_for_writing();
      if constexpr (has_direction) {
        using X = Operand<W, B>;
        directions.push_back(
            Rule::direction(options, conditioning, X(Unchecked{}, gradient), X(Unchecked{}, slot->moments[0])));
        update.inputs.back() = directions.back().view();
      }
      updates.push_back(update);
    }
    return updates;
  }

  std::vector<Options> groups_;
};

}  // namespace pullback::detail
