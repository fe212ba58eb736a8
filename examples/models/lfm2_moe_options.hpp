// The settings of an LFM2-MoE model, from a config.json. Optional keys have transformers' defaults.
#pragma once

#include <examples/models/config.hpp>
#include <pullback/ops/routing.hpp>

namespace models {

struct Lfm2MoeOptions {
  static constexpr const char* model_type = "lfm2_moe";
  static constexpr const char* architecture = "Lfm2MoeForCausalLM";

  Index vocabulary = 0, width = 0;
  std::optional<Index> padding_token;
  bool ties_embeddings = true;
  std::vector<bool> attends;  // for each layer: attention, or else a convolution
  double norm_eps = 0, initial_deviation = 0;

  Index kernel = 0;
  bool conv_bias = false;

  Index heads = 0, kv_heads = 0, head_width = 0;
  pb::Rope rope;

  Index dense_layers = 0, dense_hidden = 0;  // the first layers have one feed-forward block, the rest have experts
  Index experts = 0, expert_hidden = 0;
  bool expert_bias = true;
  pb::RouteOptions routing;

  explicit Lfm2MoeOptions(const Config& config) {
    config.require("model_type", model_type);
    vocabulary = config.integer("vocab_size"), width = config.integer("hidden_size");
    padding_token = config.token("pad_token_id", 0, vocabulary);
    ties_embeddings = config.flag("tie_embedding", config.flag("tie_word_embeddings", true));
    for (const std::string& type : config.texts("layer_types")) {
      if (type != "conv" && type != "full_attention")
        config.reject(R"(layer_types may hold "conv" and "full_attention", but not )", Config::Json(type).dump());
      attends.push_back(type == "full_attention");
    }
    if (config.integer("num_hidden_layers") != layers())
      config.reject("num_hidden_layers is ", config.integer("num_hidden_layers"), ", but layer_types lists ", layers());
    norm_eps = config.number("norm_eps", 1e-5), initial_deviation = config.number("initializer_range", 0.02);

    kernel = config.integer("conv_L_cache", 3), conv_bias = config.flag("conv_bias", false);

    heads = config.integer("num_attention_heads"), kv_heads = config.integer("num_key_value_heads");
    head_width = config.integer("head_dim", width / heads);
    config.check_heads(heads, kv_heads, head_width);
    rope = config.rope(1e6);

    dense_layers = std::min(config.integer("num_dense_layers", 2, 0), layers());
    dense_hidden = config.integer("intermediate_size");
    experts = config.integer("num_experts"), expert_hidden = config.integer("moe_intermediate_size");
    expert_bias = config.flag("use_expert_bias", true);
    routing = {.top_k = config.integer("num_experts_per_tok", 4),
               .scoring = pb::Scoring::Sigmoid,
               .renormalize = config.flag("norm_topk_prob", true),
               .epsilon = 1e-6,
               .scale = config.number("routed_scaling_factor", 1)};
    if (routing.top_k > experts)
      config.reject("num_experts_per_tok is ", routing.top_k, ", but num_experts is ", experts);
    config.require_all_read();
  }

  Index layers() const { return std::ssize(attends); }

  /// Lower bounds, for refusing a model that cannot fit before building it.
  double least_parameters() const {
    const double mixing = 2 * real(std::min(width, heads * head_width)) * real(layers());
    return real(width) * (real(vocabulary) + mixing + 3 * hidden_features(experts));
  }
  double least_saved_per_token() const {
    return 2 * real(vocabulary) + 8 * real(width) * real(layers()) + 2 * hidden_features(routing.top_k);
  }

 private:
  /// Over all layers, counting this many experts of each.
  double hidden_features(Index counted) const {
    return real(dense_layers * dense_hidden) + real(layers() - dense_layers) * real(counted * expert_hidden);
  }
};

}  // namespace models
