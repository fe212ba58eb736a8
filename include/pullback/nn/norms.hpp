// Normalisation layers.
#pragma once

#include <pullback/nn/layer.hpp>
#include <pullback/ops/channel_norm.hpp>

namespace pullback::nn {

struct RmsNormOptions {
  double eps = 1e-6;
  bool weight = true;
  bool bias = false;
};

struct NormOptions {
  double eps = 1e-5;
  bool weight = true;
  bool bias = true;
};

/// What every normalisation layer has. The weight starts at one and the bias at zero.
template <Real T, class B>
struct Norm {
  Tensor<T, B> weight, bias;  // [features], or undefined
  double eps = 0;

  Norm() = default;
  template <class Options>
  Norm(Index features, const Options& options) : eps(options.eps), features_(features) {
    if (options.weight) weight = parameter(Tensor<T, B>::ones({features}));
    if (options.bias) bias = parameter(Tensor<T, B>::zeros({features}));
  }

  void visit(auto&& member) { member("weight", weight), member("bias", bias); }

 protected:
  static void require_channels(std::string_view layer, const Shape& shape, Index channels) {
    if (shape.size() < 2 || shape[1] != channels)
      fail(layer, "the input must be [batch,", channels, ",...], but is ", shape);
  }

  /// The ops know the width only from a weight or a bias.
  void require_width(std::string_view layer, const Shape& shape) const {
    if (features_ && !weight.defined() && !bias.defined() && (shape.empty() || shape[-1] != *features_))
      fail(layer, "the input must be [...,", *features_, "], but is ", shape);
  }

 private:
  std::optional<Index> features_;
};

/// Over the last axis.
template <Real T = float, class B = Cpu>
struct RmsNorm : Norm<T, B> {
  RmsNorm() = default;
  explicit RmsNorm(Index width, const RmsNormOptions& options = {}) : Norm<T, B>(width, options) {}

  template <ActivationFor<T, B> X>
  X operator()(const X& x) const {
    this->require_width("RmsNorm", x.shape());
    return rms_norm(x, this->weight, this->bias, {.eps = this->eps});
  }
};

/// Over the last axis.
template <Real T = float, class B = Cpu>
struct LayerNorm : Norm<T, B> {
  LayerNorm() = default;
  explicit LayerNorm(Index width, const NormOptions& options = {}) : Norm<T, B>(width, options) {}

  template <ActivationFor<T, B> X>
  X operator()(const X& x) const {
    this->require_width("LayerNorm", x.shape());
    return layer_norm(x, this->weight, this->bias, {.eps = this->eps});
  }
};

/// Over each group of channels of each example in [batch,channels,...].
template <Real T = float, class B = Cpu>
struct GroupNorm : Norm<T, B> {
  Index groups = 1, channels = 0;

  GroupNorm() = default;
  GroupNorm(Index group_count, Index channel_count, const NormOptions& options = {})
      : Norm<T, B>(channel_count, options), groups(group_count), channels(channel_count) {
    if (groups < 1 || channels % groups != 0) fail("GroupNorm", channels, " channels do not make ", groups, " groups");
  }

  template <ActivationFor<T, B> X>
  X operator()(const X& x) const {
    this->require_channels("GroupNorm", x.shape(), channels);
    return detail::channel_norm({{this->eps, groups}}, x, this->weight, this->bias);
  }
};

}  // namespace pullback::nn
