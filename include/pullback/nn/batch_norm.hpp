// Batch normalisation (Ioffe and Szegedy, 2015).
#pragma once

#include <pullback/nn/norms.hpp>
#include <pullback/ops/statistics.hpp>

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
    return training ? by_batch(x) : by_history(x);
  }

 private:
  using Values = Tensor<Work<T>, B>;
  static constexpr std::string_view name = "BatchNorm";

  template <class X>
  X by_history(const X& x) const {
    if (is_tracked(name, running_mean, running_var))
      fail(name, "the running statistics have no gradient, but a tape tracks them");
    const Values center = running_mean, spread = running_var;
    const Values moments = stack({center, Values::zeros(center.shape()), Values(rsqrt(spread + this->eps)), spread}, 1);
    return detail::channel_norm({{this->eps, 0, true}, moments}, x, this->weight, this->bias);
  }

  template <class X>
  X by_batch(const X& x) const {
    const Index count = x.shape().without(1).product();
    if (count < 2) fail(name, "needs two values or more in each channel to train, but the input is ", x.shape());
    Values moments;
    X y = detail::channel_norm({{this->eps, 0}, {}, &moments}, x, this->weight, this->bias);
    if (is_recomputing()) return y;
    const NoGrad statistics_are_constants;
    const double unbias = static_cast<double>(count) / static_cast<double>(count - 1);
    if (moments.defined()) {
      remember(select(moments, 1, 0), select(moments, 1, 3) * unbias);
    } else {
      const Values rows = flatten(transpose(cast<Work<T>>(x), 0, 1), 1);
      remember(mean(rows, 1), variance(rows, 1));
    }
    return y;
  }

  void remember(const Values& center, const Values& spread) const {
    num_batches_tracked.assign(num_batches_tracked + 1);
    const double share = momentum ? *momentum : 1 / static_cast<double>(num_batches_tracked.item());
    running_mean.assign(running_mean * (1 - share) + center * share);
    running_var.assign(running_var * (1 - share) + spread * share);
  }
};

}  // namespace pullback::nn
