// RMSProp (Tieleman and Hinton, 2012), and its centred form (Graves, 2013).
#pragma once

#include <pullback/optim/rule.hpp>

namespace pullback {

struct RmsPropOptions {
  double lr = 1e-2;
  double alpha = 0.99;
  double eps = 1e-8;
  double weight_decay = 0;
  double momentum = 0;
  bool centered = false;
};

namespace detail {

struct RmsPropRule {
  static constexpr std::string_view name = "rms_prop";
  using Options = RmsPropOptions;

  static void check(const Options& options) {
    require_fraction(name, "alpha", options.alpha);
    require_epsilon(name, options.eps);
    require_nonnegative(name, "momentum", options.momentum);
  }

  static std::array<Moment, 3> moments(const Options& options) {
    return {{{"square_avg"}, {"grad_avg", options.centered}, {"momentum_buffer", options.momentum != 0}}};
  }

  template <class W>
  struct Update {
    W lr, decay, rate, eps, momentum;
    bool centered;

    PULLBACK_HOST_DEVICE Update(const Options& options, const StepContext& step)
        : lr(static_cast<W>(step.lr)),
          decay(static_cast<W>(step.weight_decay)),
          rate(static_cast<W>(1 - options.alpha)),
          eps(static_cast<W>(options.eps)),
          momentum(static_cast<W>(options.momentum)),
          centered(options.centered) {}

    template <class X>
    PULLBACK_HOST_DEVICE std::array<X, 4> operator()(X value, X gradient, X square, X mean, X velocity) const {
      gradient += value * decay;
      square = running_square(square, gradient, rate);
      mean += (gradient - mean) * rate;
      const X variance = centered ? maximum(square - mean * mean, X(0)) : square;  // rounding can make it negative
      velocity = velocity * momentum + gradient / (pullback::sqrt(variance) + eps);
      return {value - velocity * lr, square, mean, velocity};
    }
  };
};

}  // namespace detail

template <class B = Cpu>
struct RmsProp : detail::RuleOptimizer<detail::RmsPropRule, B> {
  explicit RmsProp(const NamedTensors& parameters, const RmsPropOptions& options = {},
                   const OptimizerOptions& shared = {})
      : RmsProp::RuleOptimizer(parameters, options, shared) {}
};

}  // namespace pullback
