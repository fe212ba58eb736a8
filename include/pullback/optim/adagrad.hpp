// Adagrad (Duchi, Hazan and Singer, 2011).
#pragma once

#include <pullback/optim/rule.hpp>

namespace pullback {

struct AdagradOptions {
  double lr = 1e-2;
  double lr_decay = 0;
  double weight_decay = 0;
  double initial_accumulator_value = 0;
  double eps = 1e-10;
};

namespace detail {

struct AdagradRule {
  static constexpr std::string_view name = "adagrad";
  using Options = AdagradOptions;

  static void check(const Options& options) {
    require_nonnegative(name, "lr_decay", options.lr_decay);
    require_nonnegative(name, "initial_accumulator_value", options.initial_accumulator_value);
    require_epsilon(name, options.eps);
  }

  static std::array<Moment, 1> moments(const Options& options) {
    return {{{.name = "sum", .initial = options.initial_accumulator_value}}};
  }

  template <class W>
  struct Update {
    W lr, decay, eps;

    PULLBACK_HOST_DEVICE Update(const Options& options, const StepContext& step)
        : lr(static_cast<W>(step.lr / (1 + static_cast<double>(step.count - 1) * options.lr_decay))),
          decay(static_cast<W>(step.weight_decay)),
          eps(static_cast<W>(options.eps)) {}

    template <class X>
    PULLBACK_HOST_DEVICE std::array<X, 2> operator()(X value, X gradient, X squares) const {
      gradient += value * decay;
      squares = add_square(squares, gradient, W{1});
      return {value - gradient * lr / (pullback::sqrt(squares) + eps), squares};
    }
  };
};

}  // namespace detail

template <class B = Cpu>
struct Adagrad : detail::RuleOptimizer<detail::AdagradRule, B> {
  explicit Adagrad(const NamedTensors& parameters, const AdagradOptions& options = {},
                   const OptimizerOptions& shared = {})
      : Adagrad::RuleOptimizer(parameters, options, shared) {}
};

}  // namespace pullback
