// A safetensors file; or, if the input starts with a space, an index beside two good shards.
#include <pullback/io/safetensors.hpp>
#include <tests/fuzz/support.hpp>

namespace fuzz {
namespace {

const pb::NamedTensors& model() {
  static const pb::NamedTensors tensors = [] {
    const auto tied = pb::Tensor<>::ones({2, 3});
    return pb::NamedTensors{{"a", tied},
                            {"b", tied},
                            {"c", pb::transpose(pb::Tensor<pb::half>::ones({2, 2}))},
                            {"d", pb::Tensor<std::int32_t>::ones({})},
                            {"e", pb::Tensor<bool>::ones({3})}};
  }();
  return tensors;
}

/// Writes the shards on first use.
const std::string& good_index() {
  static const std::string index = [] {
    pb::save_safetensors(folder() / "s", model(), {{"k", "v"}}, {.max_shard_bytes = 24});
    return folder().read("s.index.json");
  }();
  return index;
}

template <class... T>
void read_as(const pb::Safetensors& file, const std::string& name) {
  (accepted([&] { require(file.get<T>(name).shape() == file.shape(name), "a tensor has its header's shape"); }), ...);
}

}  // namespace

std::vector<std::string> seeds() {
  pb::save_safetensors(folder() / "x", model(), {{"format", "pt"}});
  std::vector all{folder().read("x"), input_for(folder().read("x")), ' ' + good_index()};
  for (const pb::io::StoredType& type : pb::io::stored_types) {
    const pb::io::Json entry{{"dtype", type.name}, {"shape", {2, 2}}, {"data_offsets", {0, type.bits / 2}}};
    all.push_back(pb::io::Json{{"c", entry}}.dump() + '\0' + std::string(pb::to_size(type.bits / 2), '\1'));
  }
  return all;
}

void exercise(std::string_view input) {
  good_index();
  accepted([&] {
    const pb::Safetensors file = pb::load_safetensors(
        input.starts_with(' ') ? folder().write("x.index.json", input) : folder().write("x", safetensors_from(input)));
    for (const std::string& name : file.names())
      read_as<float, double, pb::bfloat16, pb::half, std::int32_t, std::int64_t, bool>(file, name);

    const auto writes = [] {
      std::uint64_t total = 0;
      for (const auto& [name, x] : model()) total += x.version();
      return total;
    };
    const std::uint64_t before = writes();
    if (!accepted([&] { file.load_into(model(), {.allow_missing = true}); }))
      require(writes() == before, "a refused load changes nothing");
  });
}

}  // namespace fuzz
