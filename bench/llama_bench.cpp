#include <bench/step.hpp>
#include <examples/models/llama.hpp>

namespace bench::llama {

/// SmolLM2-135M.
models::LlamaOptions options() {
  return models::LlamaOptions(models::Config::read(PULLBACK_SOURCE_DIR "/bench/llama.json"));
}

const Rows rows([] {
  add_both_types("step/llama", []<class T>(T) {
    return language_step<T>(models::Llama(options(), rng()), options().vocabulary, 2, 256);
  });
});

}  // namespace bench::llama
