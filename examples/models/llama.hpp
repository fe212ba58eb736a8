// Llama (Meta) and its close relatives, as Hugging Face transformers defines them. Members carry its names.
#pragma once

#include <examples/models/initialise.hpp>
#include <examples/models/llama_options.hpp>
#include <pullback/io/safetensors.hpp>
#include <pullback/pullback.hpp>

namespace models {

template <class B>
struct LlamaLayer {
  nn::MultiHeadAttention<float, B> self_attn;
  nn::SwiGlu<float, B> mlp;
  nn::RmsNorm<float, B> input_layernorm, post_attention_layernorm;

  LlamaLayer(const LlamaOptions& o, pb::Rng& rng)
      : self_attn(o.width, o.heads, rng, o.attention),
        mlp(o.width, o.hidden, rng, {.bias = o.mlp_bias}),
        input_layernorm(o.width, {.eps = o.norm_eps}),
        post_attention_layernorm(o.width, {.eps = o.norm_eps}) {}

  void visit(auto&& member) {
    member("self_attn", self_attn), member("mlp", mlp);
    member("input_layernorm", input_layernorm), member("post_attention_layernorm", post_attention_layernorm);
  }

  template <pb::RealOperand X>
  X operator()(X x) const {
    x = x + self_attn(input_layernorm(x));
    return x + mlp(post_attention_layernorm(x));
  }
};

template <class B = pb::Cpu>
struct Llama {
  using Options = LlamaOptions;

  nn::Embedding<float, B> embed_tokens;
  std::vector<LlamaLayer<B>> layers;
  nn::RmsNorm<float, B> norm;
  nn::Linear<float, B> lm_head;

  Llama(const Options& o, pb::Rng& rng)
      : embed_tokens(o.vocabulary, o.width, rng, {.padding_idx = o.padding_token}), norm(o.width, {.eps = o.norm_eps}) {
    for (Index i = 0; i < o.layers; ++i) layers.emplace_back(o, rng);
    if (o.ties_embeddings) lm_head = nn::Linear(embed_tokens.weight);
    else lm_head = {o.width, o.vocabulary, rng, nn::LinearOptions{.bias = false}};
    initialise<B>(*this, o.initial_deviation, rng);
  }

  void visit(auto&& member) {
    member("model.embed_tokens", embed_tokens), member("model.layers", layers), member("model.norm", norm);
    member("lm_head", lm_head);
  }

  /// Tokens [batch,length] to the features [batch,length,width] that `lm_head` reads, computed in `Activation`.
  template <pb::Real Activation = float, pb::IndexOperand Tokens>
  pb::Tensor<Activation, B> features(const Tokens& tokens) const {
    pb::Tensor<Activation, B> x = embed_tokens.template lookup<Activation>(tokens);
    for (const LlamaLayer<B>& layer : layers) x = layer(x);
    return norm(x);
  }

  template <pb::Real Activation = float, pb::IndexOperand Tokens>
  pb::Tensor<Activation, B> logits(const Tokens& tokens) const {
    return lm_head(features<Activation>(tokens));
  }

  /// The tensors as transformers stores them.
  pb::NamedTensors checkpoint() const { return pb::state(*this); }

  /// Reads the weights of a Hugging Face folder. Early ones also hold the rotary rates, which the config determines.
  void load(const std::filesystem::path& folder) const {
    const auto is_rate = [](std::string_view name) { return name.ends_with("rotary_emb.inv_freq"); };
    pb::load_safetensors(folder).load_into<B>(checkpoint(), {.ignore = is_rate});
  }
};

}  // namespace models
