// The pages on files and fine-tuning.
#include <examples/models/llama.hpp>
#include <examples/models/whisper_encoder.hpp>
#include <pullback/io/npy.hpp>
#include <pullback/io/training_state.hpp>
#include <tests/docs/surroundings.hpp>

namespace testing::manual {

TEST_CASE("files: safetensors") {
  const Bigrams model;
  Sandbox sandbox;
#include <snippets/files.safetensors.inc>
  sandbox.printed();
  CHECK(same(weight, model.head.weight));
  CHECK(pb::load_safetensors("model.safetensors").metadata().at("note") == "after epoch 3");

  pb::save_safetensors("tuned/", {{"head.weight", X::zeros({10, 64})}, {"pooler.weight", X::zeros({1})}});
  const pb::NamedTensors wider{{"head.weight", X::zeros({12, 64})}, {"head.bias", X::zeros({12})}};
  CHECK(quoted("files", error_of([&] { pb::load_safetensors("tuned").load_into(wider); })));
}

TEST_CASE("files: .npy") {
  const X features = random({2, 3});
  Sandbox sandbox;
  pb::save_npy("tokens.npy", pb::Tensor<std::int64_t>::from({2}, {7, 8}));
#include <snippets/files.npy.inc>
  sandbox.printed();
  CHECK(near(tokens, {7, 8}));
  CHECK(same(pb::load_npy<float>("features.npy"), features));
}

TEST_CASE("files: training state") {
  Sandbox sandbox;
  sandbox.printed();
  std::vector<float> losses;
  for (const bool resuming : {false, true}) {
    Bigrams model;
    pb::AdamW optimizer(pb::parameters(model));
    pb::Batcher batcher(4, {});
    pb::LossHistory history;
    double best = resuming ? 0 : 1.5;
    const double lr = 1e-3;
#include <snippets/files.training-state.inc>
    CHECK(best == 1.5);
    losses.push_back(loss_of(model));
  }
  CHECK(losses[0] == losses[1]);
}

TEST_CASE("files: the batcher") {
  const X inputs = X::ones({70, 2}), labels = pb::arange(70);
  float total = 0;
  const auto train_on = [&](const X& /*batch*/, const X& its_labels) { total += pb::sum(its_labels).item(); };
#include <snippets/files.batcher.inc>
  CHECK(total == 10 * pb::sum(labels).item());
}

TEST_CASE("files: loss history") {
  const pb::Index step = 3;
  const X loss = X::full({}, 2);
  const double held_out = 2.5;
  Sandbox sandbox;
#include <snippets/files.loss-history.inc>
  CHECK(std::ranges::count(sandbox.printed(), '\n') >= 12);
  CHECK(sandbox.folder.read("loss.csv") == "step,loss,validation\n3,2,2.5\n");
}

/// Writes a Hugging Face folder, and gives the model that is in it.
template <class Model, class Options>
Model saved_in(const ScratchFolder& folder, const std::string& config, const std::string& prefix) {
  const Model model(Options(models::Config::read(folder.write("config.json", config))), rng);
  pb::NamedTensors tensors = pb::state(model);
  for (pb::NamedTensor& tensor : tensors) tensor.name.insert(0, prefix);
  pb::save_safetensors(folder.path(), tensors);
  return model;
}

TEST_CASE("fine-tuning: the models") {
  const ScratchFolder folder, whisper_folder;
  const auto llama = saved_in<models::Llama<>, models::LlamaOptions>(folder, R"({"model_type": "llama",
      "vocab_size": 4, "hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2})",
                                                                     "");
  const auto listener = saved_in<models::WhisperEncoder<>, models::WhisperEncoderOptions>(whisper_folder, R"({
      "model_type": "whisper", "num_mel_bins": 5, "max_source_positions": 3, "d_model": 8, "encoder_layers": 1,
      "encoder_attention_heads": 2, "encoder_ffn_dim": 8})",
                                                                                          "encoder.");
  const Ids tokens = Ids::from({1, 2}, {3, 1});
  const X mel = random({1, 5, 6});
  const std::filesystem::path &smol = folder.path(), &whisper = whisper_folder.path();
#include <snippets/fine-tuning.the-models.inc>
  CHECK(same(logits, llama.logits<pb::bfloat16>(tokens)));
  CHECK(same(features, listener(mel)));
  CHECK(features.shape() == Shape{1, 3, 8});
}

}  // namespace testing::manual
