// Stochastic gradient descent, with optional momentum.
#pragma once

#include <pullback/optim/rule.hpp>

namespace pullback {

struct SgdOptions {
  double lr = 1e-3;
  double momentum = 0;
  double dampening = 0;
  double weight_decay = 0;
  bool nesterov = false;
};

namespace detail {

struct SgdRule {
  static constexpr std::string_view name = "sgd";
  using Options = SgdOptions;

  static void check(const Options& options) {
    require_nonnegative(name, "momentum", options.momentum);
    require_fraction(name, "dampening", options.dampening);
    if (options.nesterov && (options.momentum == 0 || options.dampening != 0))
      fail(name, "nesterov needs momentum and no dampening, but they are ", options.momentum, " and ",
           options.dampening);
  }

  static std::array<Moment, 1> moments(const Options& options) {
    return {{{"momentum_buffer", options.momentum != 0}}};
  }

  template <class W>
  struct Update {
    W lr, decay, momentum, intake;
    bool nesterov;

    PULLBACK_HOST_DEVICE Update(const Options& options, const StepContext& step)
        : lr(static_cast<W>(step.lr)),
          decay(static_cast<W>(step.weight_decay)),
          momentum(static_cast<W>(options.momentum)),
          intake(static_cast<W>(step.count == 1 || options.momentum == 0 ? 1 : 1 - options.dampening)),
          nesterov(options.nesterov) {}

    template <class X>
    PULLBACK_HOST_DEVICE std::array<X, 2> operator()(X value, X gradient, X velocity) const {
      gradient += value * decay;
      velocity = velocity * momentum + gradient * intake;
      return {value - (nesterov ? gradient + velocity * momentum : velocity) * lr, velocity};
    }
  };
};

}  // namespace detail

template <class B = Cpu>
struct Sgd : detail::RuleOptimizer<detail::SgdRule, B> {
  explicit Sgd(const NamedTensors& parameters, const SgdOptions& options = {}, const OptimizerOptions& shared = {})
      : Sgd::RuleOptimizer(parameters, options, shared) {}
};

}  // namespace pullback
