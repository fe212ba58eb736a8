// The settings of a Llama-family model, from a config.json. Optional keys have transformers' defaults.
#pragma once

#include <examples/models/config.hpp>
#include <map>
#include <pullback/nn/attention.hpp>

namespace models {

struct LlamaOptions {
  /// The family's model types, which differ only in their attention's options, and their classes in transformers.
  static inline const std::map<std::string, std::string> family{{"llama", "LlamaForCausalLM"},
                                                                {"mistral", "MistralForCausalLM"},
                                                                {"qwen2", "Qwen2ForCausalLM"},
                                                                {"qwen3", "Qwen3ForCausalLM"}};
  std::string model_type, architecture;

  Index vocabulary = 0, width = 0, layers = 0;
  std::optional<Index> padding_token;
  bool ties_embeddings = false;
  double norm_eps = 0, initial_deviation = 0;

  Index heads = 0;
  pb::nn::MultiHeadAttentionOptions attention;

  Index hidden = 0;
  bool mlp_bias = false;

  explicit LlamaOptions(const Config& config) : model_type(config.text("model_type")) {
    if (!family.contains(model_type))
      config.reject("model_type is ", Config::Json(model_type),
                    ", but the Llama family is llama, mistral, qwen2 and qwen3");
    architecture = family.at(model_type);
    vocabulary = config.integer("vocab_size"), width = config.integer("hidden_size");
    layers = config.integer("num_hidden_layers");
    padding_token = config.token("pad_token_id", {}, vocabulary);
    ties_embeddings = config.flag("tie_word_embeddings", false);
    norm_eps = config.number("rms_norm_eps", 1e-6), initial_deviation = config.number("initializer_range", 0.02);
    hidden = config.integer("intermediate_size");
    mlp_bias = model_type == "llama" && config.flag("mlp_bias", false);
    config.require("hidden_act", "silu");
    read_attention(config);
    config.require_all_read({"is_llama_config", "pretraining_tp"});
  }

  /// Lower bounds, for refusing a model that cannot fit before building it.
  double least_parameters() const {
    const double mixing = 2 * real(*attention.head_width) * real(heads + *attention.kv_heads);
    return real(width) * (real(vocabulary) * (ties_embeddings ? 1 : 2) + real(layers) * (mixing + 3 * real(hidden)));
  }
  double least_saved_per_token() const { return 2 * real(vocabulary) + real(layers) * real(4 * width + 2 * hidden); }

 private:
  void read_attention(const Config& config) {
    heads = config.integer("num_attention_heads");
    attention.kv_heads =
        config.integer("num_key_value_heads", model_type == "llama" ? std::optional(heads) : std::nullopt);
    attention.head_width = config.integer("head_dim", model_type == "qwen3" ? 128 : width / heads);
    config.check_heads(heads, *attention.kv_heads, *attention.head_width);
    attention.rope = config.rope(1e4);
    attention.attention.causal = true;
    config.require("rope_interleaved", false), config.require("attention_dropout", 0);

    if (model_type == "qwen2") attention.output_bias = false;
    else attention.bias = model_type != "mistral" && config.flag("attention_bias", false);
    if (model_type == "qwen3") attention.qk_norm_eps = norm_eps;
    if (model_type == "mistral" && (config.has("sliding_window") || !config.json().contains("sliding_window")))
      attention.attention.window = config.integer("sliding_window", 4096);
    if (model_type.starts_with("qwen")) {
      config.require("use_sliding_window", false), config.require("use_mrope", false);
      config.has("sliding_window"), config.has("max_window_layers");  // which then mean nothing
      if (config.has("layer_types"))
        for (const std::string& type : config.texts("layer_types"))
          if (type != "full_attention")
            config.reject("layer_types may hold only \"full_attention\", not ", Config::Json(type));
    }
  }
};

}  // namespace models
