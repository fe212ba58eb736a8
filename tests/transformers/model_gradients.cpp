// model_gradients FOLDER INPUT.npy RESULTS.safetensors: a model's output, loss and gradients, for check.py to compare.
#include <examples/models/lfm2_moe.hpp>
#include <examples/models/llama.hpp>
#include <examples/models/whisper_encoder.hpp>
#include <iostream>
#include <pullback/io/npy.hpp>

namespace pb = pullback;

namespace {

/// `output_and_loss(model)` runs on a tape.
template <class Model>
pb::NamedTensors results_of(const models::Config& config, const char* folder, const auto& output_and_loss) {
  pb::Rng rng;
  const Model model(typename Model::Options(config), rng);
  model.load(folder);

  pb::Tape tape;
  const auto [output, loss] = output_and_loss(model);
  const pb::Gradients gradients = tape.backward(loss);
  pb::NamedTensors results{{"output", output}, {"loss", loss}};
  for (const auto& [name, parameter] : pb::parameters(model))
    results.push_back({name, gradients[pb::Tensor<>(parameter)]});
  return results;
}

pb::NamedTensors results(const char* folder, const char* input) {
  const auto of_tokens = [&](const auto& model) {
    const auto tokens = pb::load_npy<std::int64_t>(input);
    const pb::Tensor<> logits = model.logits(tokens);
    return std::pair(logits, pb::cross_entropy(pb::slice(logits, 1, 0, -1), pb::slice(tokens, 1, 1)));
  };
  const auto of_audio = [&](const auto& model) {
    const pb::Tensor<> features = model(pb::load_npy(input));
    return std::pair(features, pb::mean(pb::softplus(features)));
  };
  const auto config = models::Config::read(std::filesystem::path(folder) / "config.json");
  const std::string type = config.text("model_type");
  if (type == "whisper") return results_of<models::WhisperEncoder<>>(config, folder, of_audio);
  if (type == "lfm2_moe") return results_of<models::Lfm2Moe<>>(config, folder, of_tokens);
  return results_of<models::Llama<>>(config, folder, of_tokens);
}

}  // namespace

int main(int argc, char** argv) try {
  if (argc != 4) pb::fail("usage", "model_gradients FOLDER INPUT.npy RESULTS.safetensors");
  pb::save_safetensors(argv[3], results(argv[1], argv[2]));
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
