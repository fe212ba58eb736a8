// Saving and loading 256 MB. Loads come from the page cache, and saves include the wait for the disk.
#include <bench/support.hpp>
#include <pullback/io/npy.hpp>
#include <pullback/io/safetensors.hpp>
#include <tests/support/files.hpp>

namespace bench::files {

template <class T>
pb::NamedTensors weights() {
  pb::NamedTensors tensors;
  for (int i = 0; i < 64; ++i) tensors.push_back({std::to_string(i), pb::Tensor<T>::ones({1024, 1024})});
  return tensors;
}

/// Times `use(path)` on a file that `save(path)` wrote.
template <class Save, class Use>
Run on_file(const Save& save, const Use& use) {
  const auto folder = std::make_shared<testing::ScratchFolder>();
  save(*folder / "x");
  return [=] { use(*folder / "x"); };
}

const Rows rows([] {
  add("save_safetensors/weights/f32", [] {
    const auto save = [tensors = weights<float>()](const auto& path) { pb::save_safetensors(path, tensors); };
    return on_file(save, save);
  });
  // Into a float model, from a file of the row's type.
  add_both_types("load_safetensors/weights", []<class T>(T) {
    return on_file([](const auto& path) { pb::save_safetensors(path, weights<T>()); },
                   [model = weights<float>()](const auto& path) { pb::load_safetensors(path).load_into(model); });
  });
  add("load_npy/array/f32", [] {
    return on_file([](const auto& path) { pb::save_npy(path, pb::Tensor<>::ones({Index{64} << 20})); },
                   [](const auto& path) { pb::release_memory(), pb::load_npy(path); });
  });
  add("load_npy/int64_as_int32", [] {
    return on_file([](const auto& path) { pb::save_npy(path, pb::Tensor<std::int64_t>::ones({Index{32} << 20})); },
                   [](const auto& path) { pb::release_memory(), pb::load_npy<std::int32_t>(path); });
  });
});

}  // namespace bench::files
