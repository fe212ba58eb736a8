// Llama (Meta) and its close relatives, as Hugging Face transformers defines them. Members carry its names.
#pragma once

#include <examples/models/language_model.hpp>
#include <examples/models/llama_options.hpp>
#include <pullback/io/safetensors.hpp>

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
struct Llama : LanguageModel<LlamaLayer<B>, B> {
  using Options = LlamaOptions;

  Llama(const Options& o, pb::Rng& rng) : Llama::LanguageModel(o, "model.norm", rng) {
    for (Index i = 0; i < o.layers; ++i) this->layers.emplace_back(o, rng);
    this->finish(o, rng);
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
