#include <bench/step.hpp>
#include <examples/models/llama.hpp>

namespace bench::llama {

// The model is SmolLM2-135M.
const Rows rows([] { add_language_model<models::Llama<>>("step/llama", "bench/llama.json", 2, 256); });

}  // namespace bench::llama
