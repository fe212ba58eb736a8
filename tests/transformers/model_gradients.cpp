// model_gradients FOLDER INPUT.npy RESULTS.safetensors: a model's output, loss and gradients, for check.py to compare.
#include <examples/models/lfm2_moe.hpp>
#include <iostream>
#include <pullback/io/npy.hpp>

namespace pb = pullback;

namespace {

template <class Model>
pb::NamedTensors language_results(const models::Config& config, const char* folder, const char* input) {
  pb::Rng rng;
  const Model model(typename Model::Options(config), rng);
  model.load(folder);
  const auto tokens = pb::load_npy<std::int64_t>(input);

  pb::Tape tape;
  const pb::Tensor<> logits = model.logits(tokens);
  const pb::Tensor<> loss = pb::cross_entropy(pb::slice(logits, 1, 0, -1), pb::slice(tokens, 1, 1));
  const pb::Gradients gradients = tape.backward(loss);
  pb::NamedTensors results{{"output", logits}, {"loss", loss}};
  for (const auto& [name, parameter] : pb::parameters(model))
    results.push_back({name, gradients[pb::Tensor<>(parameter)]});
  return results;
}

}  // namespace

int main(int argc, char** argv) try {
  if (argc != 4) pb::fail("usage", "model_gradients FOLDER INPUT.npy RESULTS.safetensors");
  const auto config = models::Config::read(std::filesystem::path(argv[1]) / "config.json");
  pb::save_safetensors(argv[3], language_results<models::Lfm2Moe<>>(config, argv[1], argv[2]));
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
