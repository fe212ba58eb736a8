#include <examples/models/lfm2_moe.hpp>
#include <tests/support/reference.hpp>

namespace testing::lfm2_moe {

models::Config small_config() {
  return models::Config::read(PULLBACK_SOURCE_DIR "/tests/examples/small_lfm2_moe.json");
}

TEST_CASE("LFM2-MoE's loss and gradients agree with transformers") {
  const ReferenceCase c = ReferenceCase::load("lfm2_moe").front();
  const models::Lfm2Moe model(models::Lfm2MoeOptions(small_config()), rng());
  for (const auto& [name, tensor] : pb::state(model)) pb::Tensor<>(tensor).assign(pb::cast<float>(c.tensor(name) / 4));
  const auto tokens = pb::Tensor<std::int32_t>::from({2, 21}, c.numbers("tokens"));

  pb::Tape tape;
  const auto loss = 100 * pb::cross_entropy(model.logits(pb::slice(tokens, 1, 0, -1)), pb::slice(tokens, 1, 1),
                                            {.reduction = pb::LossReduction::Sum});
  const pb::Gradients gradients = tape.backward(loss, pb::cast<float>(c.tensor("dy") / 4));
  pb::NamedTensors parameters = pb::parameters(model);
  std::ranges::sort(parameters, {}, &pb::NamedTensor::name);
  Outcome outcome{loss};
  for (const pb::NamedTensor& parameter : parameters) outcome.push_back(*gradients.find(parameter));
  c.check_results(outcome, 1e-4);
}

TEST_CASE("a config that LFM2-MoE cannot follow is refused, naming the key") {
  const auto with = [](const std::string& key, const models::Config::Json& value) {
    models::Config::Json json = small_config().json();
    json[key] = value;
    return models::Lfm2MoeOptions(models::Config(json, "config"));
  };
  CHECK_FAILS_WITH("model_type is \"llama\"", with("model_type", "llama"));
  CHECK_FAILS_WITH("hidden_size is missing", with("hidden_size", nullptr));
  CHECK_FAILS_WITH("hidden_size must be a whole number from 1", with("hidden_size", "24"));
  CHECK_FAILS_WITH("hidden_size must be a whole number from 1", with("hidden_size", -24));
  CHECK_FAILS_WITH("hidden_size must be a whole number from 1", with("hidden_size", ~std::uint64_t{0}));
  CHECK_FAILS_WITH("num_hidden_layers is 2, but layer_types lists 3", with("num_hidden_layers", 2));
  CHECK_FAILS_WITH("but not \"mamba\"", with("layer_types", {"conv", "mamba", "conv"}));
  CHECK_FAILS_WITH("must divide num_attention_heads", with("num_key_value_heads", 3));
  CHECK_FAILS_WITH("num_experts_per_tok is 6", with("num_experts_per_tok", 6));
  CHECK_FAILS_WITH("pad_token_id is 256", with("pad_token_id", 256));
  CHECK_FAILS_WITH("rope_type is \"yarn\"", with("rope_parameters", {{"rope_type", "yarn"}}));
  CHECK_FAILS_WITH("\"sliding_window\" is not implemented", with("sliding_window", 64));
}

}  // namespace testing::lfm2_moe
