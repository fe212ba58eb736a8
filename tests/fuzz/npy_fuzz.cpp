// A .npy file, read as every type. What loads as int32 must also round-trip.
#include <pullback/io/npy.hpp>
#include <tests/fuzz/support.hpp>

namespace fuzz {
namespace {

template <class T>
void read_as(const std::filesystem::path& path) {
  pb::Tensor<T> x;
  if (!accepted([&] { x = pb::load_npy<T>(path); }) || !std::same_as<T, std::int32_t>) return;
  pb::save_npy(folder() / "again", x);
  const pb::Tensor<T> again = pb::load_npy<T>(folder() / "again");
  require(again.shape() == x.shape() && again.to_vector() == x.to_vector(), "an array round-trips");
}

template <class... T>
void read_as_each(const std::filesystem::path& path) {
  (read_as<T>(path), ...);
}

}  // namespace

std::vector<std::string> seeds() {
  std::vector<std::string> all;
  for (const pb::io::StoredType& type : pb::io::stored_types) {
    if (type.kind == 0) continue;
    for (const int version : {1, 2}) {
      const std::string header = "{'descr': '" + ((version == 1 ? "<" : ">") + pb::io::npy_code(type)) +
                                 "', 'fortran_order': " + (version == 1 ? "False" : "True") + ", 'shape': (2, 3), }\n";
      all.push_back(std::string(pb::io::npy_magic) + static_cast<char>(version) + '\0' +
                    pb::io::to_little_endian(header.size(), pb::to_size(2L * version)) + header +
                    std::string(pb::to_size(6 * type.bytes()), '\1'));
    }
  }
  return all;
}

void exercise(std::string_view input) {
  const std::filesystem::path path = folder().write("x", input);
  if (accepted([&] { pb::io::open_npy(path); }))
    read_as_each<float, double, pb::bfloat16, pb::half, std::int32_t, std::int64_t, bool>(path);
}

}  // namespace fuzz
