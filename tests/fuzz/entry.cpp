// libFuzzer's entry points, for every target.
#include <tests/fuzz/support.hpp>

extern "C" int LLVMFuzzerInitialize(int* /*argc*/, char*** /*argv*/) {
  pb::set_num_threads(1);
  if (const char* corpus = std::getenv("PULLBACK_FUZZ_SEED_INTO"))
    for (int i = 0; const std::string& seed : fuzz::seeds())
      pb::save_text(std::filesystem::path(corpus) / ("seed-" + std::to_string(i++)), seed);
  return 0;
}

extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  fuzz::exercise({reinterpret_cast<const char*>(data), size});
  return 0;
}
