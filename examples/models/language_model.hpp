// What the causal language models share: an embedding, a stack of layers, a last norm and an output layer.
#pragma once

#include <examples/models/initialise.hpp>
#include <pullback/pullback.hpp>

namespace models {

/// A model derives from this, fills `layers`, and then calls `finish`.
template <class Layer, class B>
struct LanguageModel {
  nn::Embedding<float, B> embed_tokens;
  std::vector<Layer> layers;
  nn::RmsNorm<float, B> norm;
  nn::Linear<float, B> lm_head;

  void visit(auto&& member) {
    member("model.embed_tokens", embed_tokens), member("model.layers", layers), member(norm_name_, norm);
    member("lm_head", lm_head);
  }

  /// Tokens [batch,length] to the features [batch,length,width] that `lm_head` reads, computed in `Activation`.
  template <pb::Real Activation = float, pb::IndexOperand Tokens>
  pb::Tensor<Activation, B> features(const Tokens& tokens) const {
    pb::Tensor<Activation, B> x = embed_tokens.template lookup<Activation>(tokens);
    for (const Layer& layer : layers) x = layer(x);
    return norm(x);
  }

  template <pb::Real Activation = float, pb::IndexOperand Tokens>
  pb::Tensor<Activation, B> logits(const Tokens& tokens) const {
    return lm_head(features<Activation>(tokens));
  }

  /// The mean loss of each token of [batch,length] but the first, given those before it.
  template <pb::Real Activation = float, pb::IndexOperand Tokens>
  pb::Tensor<float, B> next_token_loss(const Tokens& tokens) const {
    return pb::cross_entropy(logits<Activation>(pb::slice(tokens, 1, 0, -1)), pb::slice(tokens, 1, 1));
  }

 protected:
  /// `norm_name` is what the last norm is saved as.
  LanguageModel(const auto& o, std::string_view norm_name, pb::Rng& rng)
      : embed_tokens(o.vocabulary, o.width, rng, {.padding_idx = o.padding_token}),
        norm(o.width, {.eps = o.norm_eps}),
        norm_name_(norm_name) {}

  /// Adds the output layer, and gives all the weights their first values.
  void finish(const auto& o, pb::Rng& rng) {
    if (o.ties_embeddings) lm_head = nn::Linear(embed_tokens.weight);
    else lm_head = {o.width, o.vocabulary, rng, nn::LinearOptions{.bias = false}};
    initialise<B>(*this, o.initial_deviation, rng);
  }

 private:
  std::string_view norm_name_;
};

}  // namespace models
