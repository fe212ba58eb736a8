// LFM2-MoE (Liquid AI), as Lfm2MoeForCausalLM in Hugging Face transformers defines it. Members carry its names.
#pragma once

#include <examples/models/language_model.hpp>
#include <examples/models/lfm2_moe_options.hpp>
#include <pullback/io/safetensors.hpp>

namespace models {

/// A causal depthwise convolution between two gates.
template <class B>
struct ShortConv {
  nn::Conv1d<float, B> conv;
  nn::Linear<float, B> in_proj, out_proj;

  ShortConv(const Lfm2MoeOptions& o, pb::Rng& rng)
      : conv(o.width, o.width, o.kernel, rng, {.padding = pb::Padding::causal, .groups = o.width, .bias = o.conv_bias}),
        in_proj(o.width, 3 * o.width, rng, {.bias = o.conv_bias}),
        out_proj(o.width, o.width, rng, {.bias = o.conv_bias}) {}

  void visit(auto&& member) { member("conv", conv), member("in_proj", in_proj), member("out_proj", out_proj); }

  template <pb::RealOperand X>
  X operator()(const X& x) const {
    const auto [gate_in, gate_out, signal] = pb::chunk<3>(in_proj(x), -1);
    return out_proj(gate_out * pb::transpose(conv(pb::transpose(gate_in * signal))));
  }
};

template <class B>
struct Lfm2MoeLayer {
  std::optional<nn::MultiHeadAttention<float, B>> self_attn;  // one of these two mixes positions,
  std::optional<ShortConv<B>> conv;
  std::optional<nn::SwiGlu<float, B>> dense;  // and one of these two mixes features
  std::optional<nn::Moe<float, B>> sparse;
  nn::RmsNorm<float, B> operator_norm, ffn_norm;

  Lfm2MoeLayer(const Lfm2MoeOptions& o, Index index, pb::Rng& rng)
      : operator_norm(o.width, {.eps = o.norm_eps}), ffn_norm(o.width, {.eps = o.norm_eps}) {
    if (o.attends[pb::to_size(index)]) {
      self_attn = {o.width, o.heads, rng,
                   nn::MultiHeadAttentionOptions{
                       .kv_heads = o.kv_heads,
                       .head_width = o.head_width,
                       .bias = false,
                       .qk_norm_eps = o.norm_eps,
                       .rope = o.rope,
                       .attention = pb::Attention{.causal = true},
                       .names = nn::AttentionNames{
                           .output = "out_proj", .query_norm = "q_layernorm", .key_norm = "k_layernorm"}}};
    } else {
      conv = {o, rng};
    }
    if (index < o.dense_layers)
      dense = {o.width, o.dense_hidden, rng,
               nn::SwiGluOptions{.names = nn::SwiGluNames{.gate = "w1", .up = "w3", .down = "w2"}}};
    else
      sparse = {o.width, o.expert_hidden, o.experts, rng,
                nn::MoeOptions{.routing = o.routing, .expert_bias = o.expert_bias}};
  }

  void visit(auto&& member) {
    member("self_attn", self_attn), member("conv", conv), member("feed_forward", dense), member("feed_forward", sparse);
    member("operator_norm", operator_norm), member("ffn_norm", ffn_norm);
  }

  template <pb::RealOperand X>
  X operator()(X x) const {
    x = x + (self_attn ? (*self_attn)(operator_norm(x)) : (*conv)(operator_norm(x)));
    return x + (dense ? (*dense)(ffn_norm(x)) : (*sparse)(ffn_norm(x)));
  }
};

template <class B = pb::Cpu>
struct Lfm2Moe : LanguageModel<Lfm2MoeLayer<B>, B> {
  using Options = Lfm2MoeOptions;

  Lfm2Moe(const Options& o, pb::Rng& rng) : Lfm2Moe::LanguageModel(o, "model.embedding_norm", rng) {
    for (Index i = 0; i < o.layers(); ++i) this->layers.emplace_back(o, i, rng);
    this->finish(o, rng);
  }

  /// The tensors as transformers stores them: each expert's three matrices apart, here as views of the stacked ones.
  pb::NamedTensors checkpoint() const {
    pb::NamedTensors stored;
    for (const auto& [name, tensor] : pb::state(*this)) {
      const bool is_gate_up = name.ends_with("experts.gate_up_proj");
      if (!is_gate_up && !name.ends_with("experts.down_proj")) {
        stored.push_back({name, tensor});
        continue;
      }
      for (Index e = 0; e < tensor.size(0); ++e) {
        const std::string expert = name.substr(0, name.rfind('.') + 1) + std::to_string(e);
        const auto matrix = pb::select(pb::detach(pb::Tensor<float, B>(tensor)), 0, e);
        if (is_gate_up) {
          const auto [gate, up] = pb::chunk<2>(matrix, 0);
          stored.insert(stored.end(), {{expert + ".w1.weight", gate}, {expert + ".w3.weight", up}});
        } else {
          stored.push_back({expert + ".w2.weight", matrix});
        }
      }
    }
    return stored;
  }

  /// Reads the weights of a Hugging Face folder, whose experts may be stored apart or stacked.
  void load(const std::filesystem::path& folder) const {
    const pb::Safetensors file = pb::load_safetensors(folder);
    const bool is_stacked =
        std::ranges::any_of(file.names(), [](const std::string& name) { return name.ends_with("gate_up_proj"); });
    file.load_into<B>(is_stacked ? pb::state(*this) : checkpoint());
  }
};

}  // namespace models
