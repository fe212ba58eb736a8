#include <examples/models/lfm2_moe.hpp>
#include <tests/support/bare_backend.hpp>
#include <tests/support/heap_count.hpp>
#include <tests/support/reference.hpp>

namespace testing::lfm2_moe {

models::Config small_config() {
  return models::Config::read(PULLBACK_SOURCE_DIR "/tests/examples/small_lfm2_moe.json");
}

TEST_CASE_TEMPLATE("LFM2-MoE's loss and gradients agree with transformers, by kernels and by definitions", B, pb::Cpu,
                   Bare) {
  using Floats = pb::Tensor<float, B>;
  const ReferenceCase c = ReferenceCase::load("lfm2_moe").front();
  const auto quarter_of = [&](const std::string& name) {
    return Floats::from(c.tensor(name).shape(), c.tensor(name).to_vector()) / 4;
  };
  const models::Lfm2Moe<B> model(models::Lfm2MoeOptions(small_config()), rng());
  for (const auto& [name, tensor] : pb::state(model)) Floats(tensor).assign(quarter_of(name));
  const auto tokens = pb::Tensor<std::int32_t, B>::from({2, 21}, c.numbers("tokens"));

  pb::Tape tape;
  const auto loss = 100 * pb::cross_entropy(model.logits(pb::slice(tokens, 1, 0, -1)), pb::slice(tokens, 1, 1),
                                            {.reduction = pb::LossReduction::Sum});
  const pb::Gradients gradients = tape.backward(loss, quarter_of("dy"));
  pb::NamedTensors parameters = pb::parameters(model);
  std::ranges::sort(parameters, {}, &pb::NamedTensor::name);
  Outcome outcome{loss};
  for (const pb::NamedTensor& parameter : parameters) outcome.push_back(*gradients.find(parameter));
  c.check_results(outcome, 1e-4);
}

/// The calls to operator new in a few steps that follow a few others.
std::size_t allocations_once_warm(const pb::NamedTensors& parameters, const std::function<pb::Tensor<>()>& loss) {
  pb::AdamW optimizer(parameters, {}, {.clip_norm = 1});
  std::size_t before = 0;
  for (int step = 0; step < 8; ++step) {
    if (step == 4) before = heap_allocations();
    pb::Tape tape;
    optimizer.step(tape.backward(loss()));
  }
  return heap_allocations() - before;
}

TEST_CASE("a warmed-up training step makes no heap allocation" * doctest::skip(!counts_heap)) {
  const models::Lfm2MoeOptions options(models::Config::read(PULLBACK_SOURCE_DIR "/examples/models/hybrid.json"));
  const models::Lfm2Moe hybrid(options, rng());
  const auto tokens = pb::cast<std::int32_t>(pb::uniform({8, 128}, rng(), 0, 256));
  CHECK(allocations_once_warm(pb::parameters(hybrid),
                              [&] { return pb::cross_entropy(hybrid.logits(tokens), tokens); }) == 0);

  const std::vector<pb::nn::Linear<>> mlp{{16, 64, rng()}, {64, 64, rng()}, {64, 4, rng()}};
  const auto x = pb::normal({32, 16}, rng()), y = pb::normal({32, 4}, rng());
  const auto loss = [&] { return pb::mse_loss(mlp[2](pb::tanh(mlp[1](pb::tanh(mlp[0](x))))), y); };
  CHECK(allocations_once_warm(pb::parameters(mlp), loss) == 0);
  CHECK(allocations_once_warm(pb::parameters(mlp), [&] { return loss() * loss().to_vector().front(); }) ==
        4);  // it does count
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
