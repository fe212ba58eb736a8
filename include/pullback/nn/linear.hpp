// The fully connected layer.
#pragma once

#include <pullback/nn/lora.hpp>

namespace pullback::nn {

struct LinearOptions {
  bool bias = true;
};

template <Real T = float, class B = Cpu>
struct Linear {
  Tensor<T, B> weight;  // [out,in]
  Tensor<T, B> bias;    // [out], or undefined
  std::optional<Lora<Work<T>, B>> lora;

  Linear() = default;
  Linear(Index in, Index out, Rng& rng, const LinearOptions& options = {})
      : weight(default_parameter<T, B>({out, in}, in, rng)),
        bias(options.bias ? default_parameter<T, B>({out}, in, rng) : Tensor<T, B>()) {}

  /// A layer on these very tensors: `Linear(embedding.weight)` is a tied output layer.
  explicit Linear(Tensor<T, B> shared_weight, Tensor<T, B> shared_bias = {})
      : weight(std::move(shared_weight)), bias(std::move(shared_bias)) {}

  void visit(auto&& member) { member("weight", weight), member("bias", bias), member("", lora); }
  void visit_adaptable(auto&& f) { f("weight", weight, lora); }

  /// [...,in] to [...,out]
  template <ActivationFor<T, B> X>
  X operator()(const X& x) const {
    const X y = linear(x, weight, bias);
    return lora ? y + (*lora)(x, [](const X& rows, const Weight<T, B>& factor) { return linear(rows, factor); }) : y;
  }
};

}  // namespace pullback::nn
