#include <bench/step.hpp>
#include <examples/models/llama.hpp>

namespace bench::llama {

/// SmolLM2-135M.
models::LlamaOptions options() {
  return models::LlamaOptions(models::Config({{"model_type", "llama"},
                                              {"vocab_size", 49152},
                                              {"hidden_size", 576},
                                              {"intermediate_size", 1536},
                                              {"num_hidden_layers", 30},
                                              {"num_attention_heads", 9},
                                              {"num_key_value_heads", 3},
                                              {"rms_norm_eps", 1e-5},
                                              {"rope_theta", 1e5},
                                              {"tie_word_embeddings", true}},
                                             "step/llama"));
}

const Rows rows([] {
  add_both_types("step/llama", []<class T>(T) {
    return language_step<T>(models::Llama(options(), rng()), options().vocabulary, 2, 256);
  });
});

}  // namespace bench::llama
