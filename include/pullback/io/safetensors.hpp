// Saving and loading named tensors as safetensors: one file, or shards with an index.
#pragma once

#include <functional>
#include <pullback/io/safetensors_format.hpp>
#include <set>

namespace pullback {

struct SaveOptions {
  /// If the tensors take more than this, they are spread over shards. A tensor is never split.
  Index max_shard_bytes = std::numeric_limits<Index>::max();
  /// The type to store floating-point tensors as, instead of their own.
  std::optional<DType> real_type = {};
};

struct LoadOptions {
  /// What the file's names have before the model's, as in "model.encoder.". Names without it are passed over.
  std::string prefix = {};
  bool allow_missing = false;
  bool allow_unexpected = false;
  /// If false, a stored type that is not the target's own is an error.
  bool convert = true;
  /// Picks names in the file that are not to count as unexpected.
  std::function<bool(std::string_view)> ignore = {};
};

/// What the options allowed, by names as the file spells them.
struct LoadReport {
  std::vector<std::string> missing, unexpected;
};

namespace io {

inline constexpr const char* folder_file = "model.safetensors";

/// Each tensor with all the names that it is tied under, in order of first appearance.
struct Tie {
  AnyTensor tensor;
  std::vector<std::string> names;
};

template <class B>
std::vector<Tie> ties_of(std::string_view op, const NamedTensors& tensors) {
  std::vector<Tie> ties;
  std::unordered_map<TensorId, std::size_t> places;
  std::unordered_set<std::string_view> names;
  for (const auto& [name, x] : tensors) {
    if (!names.insert(name).second) fail(op, "two tensors are named ", std::quoted(name));
    check_backend<B>(op, name, x);
    const auto [place, is_new] = places.try_emplace(x.id(), ties.size());
    if (is_new) ties.push_back({x, {}});
    ties[place->second].names.push_back(name);
  }
  return ties;
}

/// The shards that an earlier save to `path` left. A damaged index must not stop a save, and owns no other files.
inline std::set<std::string> shards_at(std::string_view op, const Path& path) {
  std::set<std::string> shards;
  if (!is_present(index_of(path))) return shards;
  try {
    for (const auto& [name, shard] : read_index(op, index_of(path)))
      if (shard.starts_with(path.stem().string() + "-") && shard.ends_with(path.extension().string()))
        shards.insert(shard);
  } catch (const Error&) {
    return {};
  }
  return shards;
}

/// Hugging Face's names, with a mark where the checkpoint that is being replaced still needs the plain one.
inline std::string shard_name(const Path& path, std::size_t shard, std::size_t count,
                              const std::set<std::string>& taken) {
  std::string stem = detail::join(
      {path.stem().string(), std::setfill('0'), "-", std::setw(5), shard + 1, "-of-", std::setw(5), count});
  while (taken.contains(stem + path.extension().string())) stem += "b";
  return stem + path.extension().string();
}

inline void remove_file(std::string_view op, const Path& path) {
  if (::unlink(path.c_str()) == 0) sync_folder_of(op, path);
  else if (errno != ENOENT) fail_with_errno(op, "remove", path);
}

/// Readers prefer the single file to an index, so at every moment they find one whole checkpoint, the old or the new.
template <class B>
void save(std::string_view op, const Path& path, const NamedTensors& tensors, const Metadata& metadata,
          const SaveOptions& options) {
  if (options.max_shard_bytes < 1) fail(op, "max_shard_bytes must be positive, but is ", options.max_shard_bytes);
  if (options.real_type && !is_real(*options.real_type)) fail(op, "real_type cannot be ", *options.real_type);
  const auto type_of = [&](const AnyTensor& x) {
    return is_real(x.dtype()) ? options.real_type.value_or(x.dtype()) : x.dtype();
  };

  std::vector<NamedTensors> shards(1);
  Index total = 0, filled = 0;
  for (const auto& [x, names] : ties_of<B>(op, tensors)) {
    if (names[0] == metadata_key) fail(op, "the format reserves the name ", metadata_key);
    const Index bytes = x.size() * size_of(type_of(x));
    if (filled > 0 && bytes > options.max_shard_bytes - filled) shards.emplace_back(), filled = 0;
    shards.back().push_back({names[0], x});
    filled += bytes, total += bytes;
  }

  const std::set<std::string> old_shards = shards_at(op, path);
  if (shards.size() == 1) {
    write_file<B>(op, path, shards[0], metadata, type_of);
    remove_file(op, index_of(path));
  } else {
    WeightMap map;
    try {
      for (std::size_t i = 0; i < shards.size(); ++i) {
        const std::string name = shard_name(path, i, shards.size(), old_shards);
        write_file<B>(op, path.parent_path() / name, shards[i], metadata, type_of);
        for (const NamedTensor& x : shards[i]) map[x.name] = name;
      }
    } catch (...) {
      for (const auto& [tensor, name] : map) ::unlink((path.parent_path() / name).c_str());
      throw;
    }
    write_index(op, index_of(path), map, total);
    remove_file(op, path);
  }
  for (const std::string& name : old_shards) remove_file(op, path.parent_path() / name);
}

}  // namespace io

/// Saves atomically and durably. A tied tensor is stored once, under its first name. If `path` is a folder, or ends
/// in a slash, it gets the weights of a Hugging Face model. `B` is the backend of any tensors that are not on the CPU.
template <class B = Cpu>
void save_safetensors(const std::filesystem::path& path, const NamedTensors& tensors, Metadata metadata = {},
                      const SaveOptions& options = {}) {
  constexpr std::string_view op = "save_safetensors";
  if (path.has_filename() && !io::is_folder(path)) return io::save<B>(op, path, tensors, metadata, options);
  std::error_code error;
  std::filesystem::create_directories(path, error);
  if (error) fail(op, "cannot create ", path, ": ", error.message());
  metadata.try_emplace("format", "pt");  // transformers looks for this
  io::save<B>(op, path / io::folder_file, tensors, metadata, options);
}

/// An open checkpoint, whose headers have been checked. Tensors are read when they are asked for.
class Safetensors {
 public:
  /// `op` starts every error message, and must outlive this.
  Safetensors(std::string_view op, const std::filesystem::path& path)
      : op_(op), path_(io::is_folder(path) ? path / io::folder_file : path) {
    if (!io::is_present(path_) && io::is_present(io::index_of(path_))) path_ = io::index_of(path_);
    contents_ = path_.string().ends_with(".index.json") ? io::read_shards(op_, path_) : io::read_header(op_, path_);
  }

  /// In sorted order.
  std::vector<std::string> names() const {
    std::vector<std::string> names;
    names.reserve(contents_.arrays.size());
    for (const auto& [name, array] : contents_.arrays) names.push_back(name);
    return names;
  }
  bool contains(std::string_view name) const { return contents_.arrays.contains(name); }
  const Shape& shape(std::string_view name) const { return array(name).shape; }
  /// The type in the file, if the library has it.
  std::optional<DType> dtype(std::string_view name) const { return array(name).type->native; }
  const Metadata& metadata() const { return contents_.metadata; }

  /// A new tensor, converted to T. Throws for a value that T cannot hold.
  template <Element T = float, class B = Cpu>
  Tensor<T, B> get(std::string_view name) const {
    return io::read_tensor<T, B>(array(name));
  }

  /// Overwrites `targets` in place, converting to their types. Unless all fit, it changes nothing, and throws an
  /// error that lists every misfit. A tied tensor may be stored under any of its names.
  template <class B = Cpu>
  LoadReport load_into(const NamedTensors& targets, const LoadOptions& options = {}) const {
    const Match match = matched(io::ties_of<B>(op_, targets), options);
    for (const auto& [array, target] : match.pairs) io::read_into<B>(*array, target);
    return match.report;
  }

 private:
  struct Match {
    std::vector<std::pair<const io::StoredArray*, AnyTensor>> pairs;
    LoadReport report;
  };

  const io::StoredArray& array(std::string_view name) const {
    const auto found = contents_.arrays.find(name);
    if (found == contents_.arrays.end()) fail(op_, path_, " has no tensor ", std::quoted(name));
    return found->second;
  }

  /// The stored array for each target. Throws unless reading them all will succeed.
  Match matched(const std::vector<io::Tie>& ties, const LoadOptions& options) const {
    Match match;
    std::string faults;
    const auto fault = [&](const auto&... parts) { faults += detail::join({"\n  ", parts...}); };
    std::unordered_set<const io::StoredArray*> used;
    for (const auto& [target, names] : ties) {
      const io::StoredArray* first = nullptr;
      for (const std::string& name : names) {
        if (!contains(options.prefix + name)) continue;
        const io::StoredArray& stored = array(options.prefix + name);
        used.insert(&stored);
        if (stored.shape != target.shape())
          fault("wrong shape: ", stored.what, " is ", stored.shape, " in the file, but should be ", target.shape());
        else if (!stored.type->is_readable() || (!options.convert && stored.type->native != target.dtype()))
          fault("wrong type: ", stored.what, " is ", stored.type->name, " in the file, but should be ", target.dtype());
        else if (first != nullptr && !are_equal(*first, stored, target.dtype()))
          fault("tied, but different in the file: ", first->what, " and ", stored.what);
        if (first == nullptr) first = &stored;
      }
      if (first != nullptr) match.pairs.emplace_back(first, target);
      else match.report.missing.push_back(options.prefix + names[0]);
    }
    for (const auto& [name, stored] : contents_.arrays)
      if (name.starts_with(options.prefix) && !used.contains(&stored) && !(options.ignore && options.ignore(name)))
        match.report.unexpected.push_back(name);

    if (!options.allow_missing)
      for (const std::string& name : match.report.missing) fault("missing: ", std::quoted(name));
    if (!options.allow_unexpected)
      for (const std::string& name : match.report.unexpected) fault("unexpected: ", std::quoted(name));
    if (!faults.empty()) fail(op_, path_, " does not fit, so nothing was loaded:", faults);
    for (const auto& [stored, target] : match.pairs) {
      io::Untyped<Cpu>(Unchecked{}, target).require_writable(op_);
      stored->check_fits(target.dtype());
    }
    return match;
  }

  static bool are_equal(const io::StoredArray& a, const io::StoredArray& b, DType type) {
    if (a.shape != b.shape) return false;
    const Index bytes = a.shape.product() * size_of(type);
    const Scratch<std::byte> first(bytes), second(bytes);
    a.read(type, first.data());
    b.read(type, second.data());
    return std::memcmp(first.data(), second.data(), to_size(bytes)) == 0;
  }

  std::string_view op_;
  io::Path path_;
  io::Contents contents_;
};

/// Opens a file, an index of shards, or a Hugging Face folder that holds either.
inline Safetensors load_safetensors(const std::filesystem::path& path) { return {"load_safetensors", path}; }

}  // namespace pullback
