// Adam (Kingma and Ba, 2015) and AdamW (Loshchilov and Hutter, 2019).
#pragma once

#include <pullback/optim/rule.hpp>

namespace pullback {

template <bool DecouplesDecay>
struct BasicAdamOptions {
  double lr = 1e-3;
  std::array<double, 2> betas{0.9, 0.999};
  double eps = 1e-8;
  double weight_decay = DecouplesDecay ? 1e-2 : 0;
  bool amsgrad = false;
};

using AdamOptions = BasicAdamOptions<false>;
using AdamWOptions = BasicAdamOptions<true>;

namespace detail {

/// 1 - beta^count. The power is under e^(-count (1 - beta)), so past 38 it is lost in rounding, and slow to underflow.
PULLBACK_HOST_DEVICE inline double filled_share(double beta, Index count) {
  const auto steps = static_cast<double>(count);
  return steps * (1 - beta) > 38 ? 1 : 1 - std::pow(beta, steps);
}

template <bool DecouplesDecay>
struct AdamRule {
  static constexpr std::string_view name = DecouplesDecay ? "adamw" : "adam";
  using Options = BasicAdamOptions<DecouplesDecay>;

  static void check(const Options& options) {
    for (const double beta : options.betas) require_fraction(name, "each of betas", beta);
    require_epsilon(name, options.eps);
  }

  static std::array<Moment, 3> moments(const Options& options) {
    return {{{"exp_avg"}, {"exp_avg_sq"}, {"max_exp_avg_sq", options.amsgrad}}};
  }

  template <class W>
  struct Update {
    W decay, mean_rate, square_rate, step_size, root_correction, eps;
    bool amsgrad;

    PULLBACK_HOST_DEVICE Update(const Options& options, const StepContext& step)
        : decay(static_cast<W>(DecouplesDecay ? step.lr * step.weight_decay : step.weight_decay)),
          mean_rate(static_cast<W>(1 - options.betas[0])),
          square_rate(static_cast<W>(1 - options.betas[1])),
          step_size(static_cast<W>(step.lr / filled_share(options.betas[0], step.count))),
          root_correction(static_cast<W>(1 / std::sqrt(filled_share(options.betas[1], step.count)))),
          eps(static_cast<W>(options.eps)),
          amsgrad(options.amsgrad) {}

    template <class X>
    PULLBACK_HOST_DEVICE std::array<X, 4> operator()(X value, X gradient, X mean, X square, X peak) const {
      if constexpr (DecouplesDecay) value -= value * decay;
      else gradient += value * decay;
      mean += (gradient - mean) * mean_rate;
      square = running_square(square, gradient, square_rate);
      peak = amsgrad ? maximum(peak, square) : square;
      return {value - mean * step_size / (pullback::sqrt(peak) * root_correction + eps), mean, square, peak};
    }
  };
};

}  // namespace detail

/// Weight decay is added to the gradient, as an L2 penalty.
template <class B = Cpu>
struct Adam : detail::RuleOptimizer<detail::AdamRule<false>, B> {
  explicit Adam(const NamedTensors& parameters, const AdamOptions& options = {}, const OptimizerOptions& shared = {})
      : Adam::RuleOptimizer(parameters, options, shared) {}
};

/// Weight decay shrinks the parameter directly.
template <class B = Cpu>
struct AdamW : detail::RuleOptimizer<detail::AdamRule<true>, B> {
  explicit AdamW(const NamedTensors& parameters, const AdamWOptions& options = {}, const OptimizerOptions& shared = {})
      : AdamW::RuleOptimizer(parameters, options, shared) {}
};

}  // namespace pullback
