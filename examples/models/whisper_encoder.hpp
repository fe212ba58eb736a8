// The audio encoder of Whisper (OpenAI), as WhisperEncoder in Hugging Face transformers defines it. Members carry its
// names.
#pragma once

#include <examples/models/config.hpp>
#include <examples/models/initialise.hpp>
#include <pullback/io/safetensors.hpp>
#include <pullback/pullback.hpp>

namespace models {

/// From a config.json. Optional keys have transformers' defaults.
struct WhisperEncoderOptions {
  Index mel_bins = 0, positions = 0, width = 0, layers = 0, heads = 0, hidden = 0;
  double initial_deviation = 0;

  explicit WhisperEncoderOptions(const Config& config) {
    config.require("model_type", "whisper");
    mel_bins = config.integer("num_mel_bins", 80), positions = config.integer("max_source_positions", 1500);
    width = config.integer("d_model"), layers = config.integer("encoder_layers");
    heads = config.integer("encoder_attention_heads"), hidden = config.integer("encoder_ffn_dim");
    initial_deviation = config.number("init_std", 0.02);
    if (width % heads != 0 || width % 2 != 0 || width < 4)
      config.reject("d_model must be even, from 4, and a multiple of encoder_attention_heads, but is ", width);
    config.require("activation_function", "gelu"), config.require("apply_spec_augment", false);
    for (const char* key : {"dropout", "attention_dropout", "activation_dropout", "encoder_layerdrop"})
      config.require(key, 0);
    // The settings of the decoder, of generation, of the classifier, and of the augmentation that is off.
    config.require_all_read({"begin_suppress_tokens",
                             "classifier_proj_size",
                             "decoder_attention_heads",
                             "decoder_ffn_dim",
                             "decoder_layerdrop",
                             "decoder_layers",
                             "decoder_start_token_id",
                             "forced_decoder_ids",
                             "is_encoder_decoder",
                             "mask_feature_length",
                             "mask_feature_min_masks",
                             "mask_feature_prob",
                             "mask_time_length",
                             "mask_time_min_masks",
                             "mask_time_prob",
                             "max_length",
                             "max_target_positions",
                             "median_filter_width",
                             "num_hidden_layers",
                             "pad_token_id",
                             "scale_embedding",
                             "suppress_tokens",
                             "tie_word_embeddings",
                             "use_weighted_layer_sum",
                             "vocab_size"});
  }
};

template <class B>
struct WhisperEncoderLayer {
  nn::MultiHeadAttention<float, B> self_attn;
  nn::Linear<float, B> fc1, fc2;
  nn::LayerNorm<float, B> self_attn_layer_norm, final_layer_norm;

  WhisperEncoderLayer(const WhisperEncoderOptions& o, pb::Rng& rng)
      : self_attn(o.width, o.heads, rng, {.key_bias = false, .names = nn::AttentionNames{.output = "out_proj"}}),
        fc1(o.width, o.hidden, rng),
        fc2(o.hidden, o.width, rng),
        self_attn_layer_norm(o.width),
        final_layer_norm(o.width) {}

  void visit(auto&& member) {
    member("self_attn", self_attn), member("fc1", fc1), member("fc2", fc2);
    member("self_attn_layer_norm", self_attn_layer_norm), member("final_layer_norm", final_layer_norm);
  }

  template <pb::RealOperand X>
  X operator()(X x) const {
    x = x + self_attn(self_attn_layer_norm(x));
    return x + fc2(pb::gelu(fc1(final_layer_norm(x))));
  }
};

template <class B = pb::Cpu>
struct WhisperEncoder {
  using Options = WhisperEncoderOptions;

  nn::Conv1d<float, B> conv1, conv2;
  nn::Buffer<float, B> embed_positions;  // [positions,width]
  std::vector<WhisperEncoderLayer<B>> layers;
  nn::LayerNorm<float, B> layer_norm;

  WhisperEncoder(const Options& o, pb::Rng& rng)
      : conv1(o.mel_bins, o.width, 3, rng, {.padding = 1}),
        conv2(o.width, o.width, 3, rng, {.stride = 2, .padding = 1}),
        embed_positions(sinusoids(o.positions, o.width)),
        layer_norm(o.width) {
    for (Index i = 0; i < o.layers; ++i) layers.emplace_back(o, rng);
    initialise<B>(*this, o.initial_deviation, rng);
  }

  void visit(auto&& member) {
    member("conv1", conv1), member("conv2", conv2), member("embed_positions.weight", embed_positions);
    member("layers", layers), member("layer_norm", layer_norm);
  }

  /// Log-mel spectrograms [batch,mel_bins,frames] to features [batch,frames / 2,width], computed in their type.
  template <pb::Real Activation>
  pb::Tensor<Activation, B> operator()(const pb::Tensor<Activation, B>& mel) const {
    if (mel.rank() != 3 || mel.size(2) > 2 * embed_positions.size(0))
      pb::fail("WhisperEncoder", "the input must be [batch,mel_bins,frames] with at most ", 2 * embed_positions.size(0),
               " frames, but is ", mel.shape());
    pb::Tensor<Activation, B> x = pb::contiguous(pb::transpose(pb::gelu(conv2(pb::gelu(conv1(mel))))));
    x = x + pb::slice(embed_positions, 0, 0, x.size(1));
    for (const WhisperEncoderLayer<B>& layer : layers) x = layer(x);
    return layer_norm(x);
  }

  /// Reads the encoder's weights from the Hugging Face folder of a whole Whisper, with its output layer or without.
  void load(const std::filesystem::path& folder) const {
    const pb::Safetensors file = pb::load_safetensors(folder);
    file.load_into<B>(pb::state(*this),
                      {.prefix = file.contains("encoder.conv1.weight") ? "encoder." : "model.encoder."});
  }

 private:
  /// Sines and then cosines, at rates that fall evenly in logarithm from 1 to 1/10,000 for each position.
  static pb::Tensor<float, B> sinusoids(Index positions, Index width) {
    const auto rates = pb::exp(pb::linspace<double, B>(0, -std::log(1e4), width / 2));
    const auto angles = pb::unsqueeze(pb::arange<double, B>(positions), 1) * rates;
    return pb::cast<float>(pb::concat({pb::sin(angles), pb::cos(angles)}, 1));
  }
};

}  // namespace models
