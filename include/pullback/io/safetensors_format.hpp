// The safetensors format: 8 bytes that give the header's length, a JSON header, and the tensors' bytes without gaps.
// A sharded checkpoint is several such files and a JSON index that says which file holds each tensor.
#pragma once

#include <functional>
#include <map>
#include <pullback/io/json.hpp>
#include <pullback/io/stored_array.hpp>
#include <pullback/nn/parameters.hpp>

namespace pullback {

using Metadata = std::map<std::string, std::string, std::less<>>;

namespace io {

/// The format's own limit. At about 150 bytes for each tensor, it allows over 600,000 in a file.
inline constexpr Index most_header_bytes = 100'000'000;
inline constexpr const char* metadata_key = "__metadata__";

struct Contents {
  std::map<std::string, StoredArray, std::less<>> arrays;
  Metadata metadata;
};

/// The entry of one tensor, in a file whose data starts at `data_start`.
inline StoredArray parse_entry(const std::shared_ptr<const InputFile>& file, const std::string& name, const Json& entry,
                               Index data_start) {
  StoredArray array{.file = file, .what = detail::join({"tensor ", std::quoted(name)}), .shape = {}};
  const auto numbers = [&](const char* key) {
    const Json& list = member_of(entry, key);
    if (!list.is_array() || !std::ranges::all_of(list, &Json::is_number_unsigned))
      file->reject(array.what, " needs a list of whole numbers from 0 as its ", key);
    return list.get<std::vector<std::uint64_t>>();
  };

  const Json& type_name = member_of(entry, "dtype");
  if (!type_name.is_string()) file->reject(array.what, " needs a string as its dtype");
  const auto type = std::ranges::find(stored_types, type_name.get_ref<const std::string&>(), &StoredType::name);
  if (type == stored_types.end()) file->reject(array.what, " has the unknown dtype ", type_name);
  array.type = &*type;
  array.shape = checked_shape(*file, array.what, numbers("shape"));

  const std::vector<std::uint64_t> offsets = numbers("data_offsets");
  if (offsets.size() != 2 || offsets[0] > offsets[1]) file->reject(array.what, " needs two data_offsets, in order");
  if (std::cmp_greater(offsets[1], file->size() - data_start))
    file->reject(array.what, " ends at byte ", offsets[1], " of the data, but the file is cut off after ",
                 file->size() - data_start);
  if (array.shape.product() * type->bits % 8 != 0) file->reject(array.what, " does not fill a whole number of bytes");
  if (std::cmp_not_equal(offsets[1] - offsets[0], array.bytes()))
    file->reject(array.what, ", ", type->name, " of shape ", array.shape, ", needs ", array.bytes(),
                 " bytes, but its offsets span ", offsets[1] - offsets[0]);
  array.offset = data_start + static_cast<Index>(offsets[0]);
  return array;
}

/// Every byte of the data belongs to exactly one tensor.
inline void check_coverage(const InputFile& file, const Contents& contents, Index data_start) {
  std::vector<const StoredArray*> arrays;
  arrays.reserve(contents.arrays.size());
  for (const auto& [name, array] : contents.arrays) arrays.push_back(&array);
  std::ranges::sort(arrays, {}, [](const StoredArray* array) { return std::pair(array->offset, array->bytes()); });
  Index end = data_start;
  for (std::size_t i = 0; i < arrays.size(); ++i) {
    if (arrays[i]->offset < end) file.reject(arrays[i]->what, " overlaps ", arrays[i - 1]->what);
    if (arrays[i]->offset > end) file.reject(arrays[i]->offset - end, " unused bytes lie before ", arrays[i]->what);
    end += arrays[i]->bytes();
  }
  if (end != file.size()) file.reject(file.size() - end, " unused bytes lie after the last tensor");
}

inline Contents read_header(std::string_view op, const Path& path) {
  const auto file = std::make_shared<const InputFile>(op, path);
  const std::string start = file->text(0, std::min<Index>(file->size(), 11));
  if (start == "version htt") file->reject("this is a Git LFS pointer, not the file itself; run git lfs pull");
  if (start.size() < 10 || start[8] != '{') file->reject("this is not a safetensors file");
  const std::uint64_t length = from_little_endian(start.substr(0, 8));
  if (length > most_header_bytes)
    file->reject("the header claims ", length, " bytes, but the format allows ", most_header_bytes);
  const Index data_start = 8 + static_cast<Index>(length);
  if (data_start > file->size()) file->reject("the file is cut off inside its header of ", length, " bytes");

  Contents contents;
  for (const auto& [name, entry] : parse_object(*file, file->text(8, data_start - 8)).get<Json::object_t>()) {
    if (name != metadata_key) {
      contents.arrays.emplace(name, parse_entry(file, name, entry, data_start));
    } else if (!entry.is_null()) {
      if (!entry.is_object() || !std::ranges::all_of(entry, &Json::is_string))
        file->reject("the metadata must map strings to strings");
      entry.get_to(contents.metadata);
    }
  }
  check_coverage(*file, contents, data_start);
  return contents;
}

/// Writes one file. `tensors` have distinct names, and `type_of` gives the type that each is stored as.
template <class B>
void write_file(std::string_view op, const Path& path, NamedTensors tensors, const Metadata& metadata,
                const std::function<DType(const AnyTensor&)>& type_of) {
  // With the widest elements first, every tensor is aligned although there are no gaps.
  std::ranges::sort(tensors, {},
                    [&](const NamedTensor& x) { return std::pair(-size_of(type_of(x)), std::string_view(x.name)); });
  Json entries = Json::object();
  if (!metadata.empty()) entries[metadata_key] = metadata;
  for (Index end = 0; const auto& [name, x] : tensors) {
    const Index begin = std::exchange(end, end + x.size() * size_of(type_of(x)));
    entries[name] = {{"dtype", stored_type(type_of(x)).name},
                     {"shape", std::vector(x.shape().begin(), x.shape().end())},
                     {"data_offsets", {begin, end}}};
  }
  std::string header = to_text(op, entries);
  header.resize(to_size(round_up(8 + std::ssize(header), 64) - 8), ' ');
  if (std::ssize(header) > most_header_bytes)
    fail(op, "the header would take ", header.size(), " bytes, but the format allows ", most_header_bytes);

  AtomicFile file(op, path);
  file.write(to_little_endian(header.size(), 8) + header);
  for (const NamedTensor& x : tensors) write_elements<B>(file, x, type_of(x));
  file.commit();
}

/// The name of the shard that holds each tensor.
using WeightMap = std::map<std::string, std::string>;

inline Path index_of(const Path& path) { return path.string() + ".index.json"; }

inline WeightMap read_index(std::string_view op, const Path& path) {
  const InputFile file(op, path);
  if (file.size() > most_header_bytes) file.reject("an index may take ", most_header_bytes, " bytes at most");
  const Json index = parse_object(file, file.text(0, file.size()));
  const Json& map = member_of(index, "weight_map");
  if (!map.is_object() || !std::ranges::all_of(map, &Json::is_string))
    file.reject("an index needs a weight_map from names of tensors to names of files");
  for (const Json& shard : map)
    if (shard.get_ref<const std::string&>().find_first_of("/\0", 0, 2) != std::string::npos)
      file.reject("the shard ", shard, " is not a file beside the index");
  return map.get<WeightMap>();
}

inline void write_index(std::string_view op, const Path& path, const WeightMap& map, Index total_bytes) {
  AtomicFile file(op, path);
  file.write(to_text(op, {{"metadata", {{"total_size", total_bytes}}}, {"weight_map", map}}, 2) + '\n');
  file.commit();
}

/// All the shards of an index as one, with the union of their metadata.
inline Contents read_shards(std::string_view op, const Path& index) {
  std::map<std::string, Contents> shards;
  Contents all;
  for (const auto& [name, shard_name] : read_index(op, index)) {
    const auto [shard, is_new] = shards.try_emplace(shard_name);
    if (is_new) shard->second = read_header(op, index.parent_path() / shard_name);
    auto array = shard->second.arrays.extract(name);
    if (!array) fail(op, index, " puts ", std::quoted(name), " in ", std::quoted(shard_name), ", which lacks it");
    all.arrays.insert(std::move(array));
  }
  for (auto& [shard_name, shard] : shards) {
    if (!shard.arrays.empty())
      fail(op, index, " does not put ", shard.arrays.begin()->second.what, " in ", std::quoted(shard_name),
           ", which holds it");
    all.metadata.merge(shard.metadata);
  }
  return all;
}

}  // namespace io
}  // namespace pullback
