// The Llama family and the Whisper encoder.
#include <examples/models/llama.hpp>
#include <examples/models/whisper_encoder.hpp>
#include <fstream>
#include <tests/support/files.hpp>
#include <tests/support/reference.hpp>

namespace testing::pretrained {

using Json = models::Config::Json;

Json example(const std::string& name) {
  return Json::parse(std::ifstream(PULLBACK_SOURCE_DIR "/tests/examples/" + name));
}

template <class Options>
Options options_with(Json json, const std::string& key = "_", const Json& value = {}) {
  json[key] = value;
  return Options(models::Config(json, "config"));
}

/// Gives the parameters the script's values, and checks the output and their gradients.
void check_model(const ReferenceCase& c, pb::NamedTensors parameters, const std::function<pb::Tensor<>()>& output) {
  std::ranges::sort(parameters, {}, &pb::NamedTensor::name);
  for (const auto& [name, tensor] : parameters) pb::Tensor<>(tensor).assign(pb::cast<float>(c.tensor(name) / 4));
  pb::Tape tape;
  const pb::Tensor<> y = output() * 100;  // so that every gradient has a norm above 1
  const pb::Gradients gradients = tape.backward(y, pb::cast<float>(c.tensor("dy")));
  Outcome outcome{y};
  for (const pb::NamedTensor& parameter : parameters)
    outcome.push_back(gradients[pb::Tensor<>(parameter.tensor)] / 4);  // the script divides its leaves by 4
  c.check_results(outcome, 1e-4);
}

TEST_CASE("the Llama family's logits and gradients agree with transformers") {
  const std::vector<ReferenceCase> cases = ReferenceCase::load("transformer_models");
  for (std::size_t i = 0; const Json& config : example("small_llamas.json")) {
    const ReferenceCase& c = cases.at(i++);
    const models::Llama model(options_with<models::LlamaOptions>(config), rng());
    const auto tokens = pb::Tensor<std::int32_t>::from({2, 20}, c.numbers("tokens"));
    check_model(c, pb::parameters(model), [&] { return model.logits(tokens); });
  }
}

TEST_CASE("the Whisper encoder's features and gradients agree with transformers") {
  const ReferenceCase c = ReferenceCase::load("transformer_models").back();
  const auto options = options_with<models::WhisperEncoderOptions>(example("small_whisper.json"));
  const models::WhisperEncoder model(options, rng());
  const auto mel = pb::cast<float>(c.tensor("mel"));
  check_model(c, pb::parameters(model), [&] { return model(mel); });
  CHECK(close(model(pb::cast<pb::bfloat16>(mel)), model(mel), 0.03));
  CHECK(model(pb::slice(mel, 2, 0, 7)).shape() == pb::Shape{2, 4, 12});
  CHECK_FAILS_WITH("at most 18 frames, but is [2,5,19]", model(pb::Tensor<>::zeros({2, 5, 19})));

  const ScratchFolder folder;
  for (const std::string prefix : {"", "model."}) {
    pb::NamedTensors whole{{prefix + "decoder.layer_norm.weight", mel}};
    for (const auto& [name, tensor] : pb::state(model)) whole.push_back({(prefix + "encoder.").append(name), tensor});
    pb::save_safetensors(folder.path(), whole);
    const models::WhisperEncoder loaded(options, rng());
    loaded.load(folder.path());
    CHECK(same(loaded(mel), model(mel)));
  }
}

TEST_CASE("a feature that Llama or Whisper lacks here is refused, naming the key") {
  const auto llama = [](std::size_t which, const std::string& key, const Json& value) {
    return options_with<models::LlamaOptions>(example("small_llamas.json")[which], key, value);
  };
  CHECK_FAILS_WITH("model_type is \"gemma\"", llama(0, "model_type", "gemma"));
  CHECK_FAILS_WITH("hidden_act is \"gelu\"", llama(0, "hidden_act", "gelu"));
  CHECK_FAILS_WITH("attention_dropout is 0.1", llama(0, "attention_dropout", 0.1));
  CHECK_FAILS_WITH("rope_type is \"dynamic\"", llama(0, "rope_scaling", {{"type", "dynamic"}, {"factor", 2}}));
  CHECK_FAILS_WITH("keep one", llama(0, "rope_parameters", {{"rope_theta", 5}}));
  CHECK_FAILS_WITH("\"sliding_window\" is not implemented", llama(0, "sliding_window", 8));
  CHECK_FAILS_WITH("\"partial_rotary_factor\" is not implemented", llama(0, "partial_rotary_factor", 0.5));
  CHECK_FAILS_WITH("\"quantization_config\" is not implemented", llama(0, "quantization_config", {{"bits", 4}}));
  CHECK_FAILS_WITH("use_sliding_window is true", llama(3, "use_sliding_window", true));
  CHECK_FAILS_WITH("not \"sliding_attention\"", llama(4, "layer_types", Json::array({"sliding_attention"})));
  CHECK(llama(2, "sliding_window", nullptr).attention.attention.window == 0);

  const auto whisper = [](const std::string& key, const Json& value) {
    return options_with<models::WhisperEncoderOptions>(example("small_whisper.json"), key, value);
  };
  CHECK_FAILS_WITH("encoder_layerdrop is 0.1", whisper("encoder_layerdrop", 0.1));
  CHECK_FAILS_WITH("apply_spec_augment is true", whisper("apply_spec_augment", true));
  CHECK_FAILS_WITH("d_model must be", whisper("d_model", 16));
}

}  // namespace testing::pretrained
