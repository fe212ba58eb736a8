// copy_file FROM TO [MAX_SHARD_BYTES]: reads a .npy file or safetensors and writes it again, for files.py.
#include <iostream>
#include <pullback/io/npy.hpp>
#include <pullback/io/safetensors.hpp>

namespace pb = pullback;

int main(int argc, char** argv) try {
  const std::vector<std::string> arguments(argv + 1, argv + argc);
  const std::string &from = arguments.at(0), &to = arguments.at(1);
  // Each tensor keeps its type if the library has it, and the other integers become int64.
  if (from.ends_with(".npy")) {
    const pb::DType type = pb::io::open_npy(from).array.type->native.value_or(pb::DType::Int64);
    pb::with_element(type, [&]<class T>(T) { pb::save_npy(to, pb::load_npy<T>(from)); });
    return 0;
  }
  const pb::Safetensors file = pb::load_safetensors(from);
  pb::NamedTensors tensors;
  for (const std::string& name : file.names())
    pb::with_element(file.dtype(name).value_or(pb::DType::Int64),
                     [&]<class T>(T) { tensors.push_back({name, file.get<T>(name)}); });
  pb::SaveOptions options;
  if (arguments.size() > 2) options.max_shard_bytes = std::stoll(arguments[2]);
  pb::save_safetensors(to, tensors, file.metadata(), options);
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
