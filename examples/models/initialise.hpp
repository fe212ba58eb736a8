// The weights that Hugging Face transformers gives a new model.
#pragma once

#include <pullback/nn/embedding.hpp>

namespace models {

namespace pb = pullback;
namespace nn = pullback::nn;

/// Matrices and kernels are normal, biases and an embedding's padding entry are zero, and norms stay as they are.
template <class B, pb::Module Model>
void initialise(Model& model, double deviation, pb::Rng& rng) {
  for (const auto& [name, parameter] : pb::parameters(model)) {
    const pb::Tensor<float, B> values(parameter);
    if (values.rank() > 1) nn::init::normal(values, rng, 0, deviation);
    else if (name.ends_with("bias")) nn::init::constant(values, 0);
  }
  pb::for_each_part(model, []<class Part>(const std::string& /*name*/, [[maybe_unused]] Part& part) {
    if constexpr (std::same_as<Part, nn::Embedding<float, B>>) {
      if (part.padding_idx) nn::init::constant(pb::select(pb::detach(part.weight), 0, *part.padding_idx), 0);
    }
  });
}

}  // namespace models
