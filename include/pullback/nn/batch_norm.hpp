// Batch normalisation (Ioffe and Szegedy, 2015).
#pragma once

#include <pullback/nn/norms.hpp>

namespace pullback::nn {

struct BatchNormOptions {
  double eps = 1e-5;
  std::optional<double> momentum = 0.1;  // each batch's share of the running statistics; without one, all count equally
  bool weight = true;
  bool bias = true;
};

/// Over each channel of [batch,channels,...]: by the batch's statistics in training, and else by the running ones.
template <Real T = float, class B = Cpu>
struct BatchNorm : Norm<T, B> {
  Buffer<Work<T>, B> running_mean, running_var;  // [channels]
  Buffer<std::int64_t, B> num_batches_tracked;   // []
  std::optional<double> momentum;
  bool training = true;

  BatchNorm() = default;
  explicit BatchNorm(Index channels, const BatchNormOptions& options = {})
      : Norm<T, B>(channels, options),
        running_mean(Values::zeros({channels})),
        running_var(Values::ones({channels})),
        num_batches_tracked(Tensor<std::int64_t, B>::zeros({})),
        momentum(options.momentum) {
    if (momentum && !(*momentum >= 0 && *momentum <= 1)) fail(name, "momentum must be from 0 to 1, but is ", *momentum);
  }

  void visit(auto&& member) {
    Norm<T, B>::visit(member);
    member("running_mean", running_mean), member("running_var", running_var);
    member("num_batches_tracked", num_batches_tracked);
  }

  template <ActivationFor<T, B> X>
  X operator()(const X& x) const {
    this->require_channels(name, x.shape(), running_mean.size());
    const Values wide = cast<Work<T>>(x);
    return cast<typename X::ElementType>(this->scale_channels(training ? by_batch(wide) : by_history(wide)));
  }

 private:
  using Values = Tensor<Work<T>, B>;
  static constexpr std::string_view name = "BatchNorm";

  Values by_history(const Values& x) const {
    const Values rstd = 1 / sqrt(this->per_channel(running_var, x.rank()) + this->eps);
    return (x - this->per_channel(running_mean, x.rank())) * rstd;
  }

  Values by_batch(const Values& x) const {
    if (x.shape().without(1).product() < 2)
      fail(name, "needs two values or more in each channel to train, but the input is ", x.shape());
    const Values by_channel = transpose(x, 0, 1), rows = flatten(by_channel, 1);
    const Values normalized = layer_norm(rows, {.eps = this->eps});
    if (!is_recomputing()) remember(rows);
    return transpose(reshape(normalized, by_channel.shape()), 0, 1);
  }

  void remember(const Values& rows) const {
    const NoGrad statistics_are_constants;
    const Values center = mean(rows, 1), deviations = rows - unsqueeze(center, 1);
    const Values variance = sum(deviations * deviations, 1) / (rows.size(1) - 1);
    num_batches_tracked.assign(num_batches_tracked + 1);
    const double share = momentum ? *momentum : 1 / static_cast<double>(num_batches_tracked.item());
    running_mean.assign(running_mean * (1 - share) + center * share);
    running_var.assign(running_var * (1 - share) + variance * share);
  }
};

}  // namespace pullback::nn
