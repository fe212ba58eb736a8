// A Hugging Face config.json. Every key must be read or known to be harmless, so that no feature is silently ignored.
#pragma once

#include <filesystem>
#include <nlohmann/json.hpp>
#include <optional>
#include <pullback/io/file.hpp>
#include <pullback/ops/rope.hpp>
#include <set>
#include <string>

namespace models {

namespace pb = pullback;
using pb::Index;

/// Sizes from a config multiply as doubles, which cannot overflow.
inline double real(Index count) { return static_cast<double>(count); }

class Config {
 public:
  using Json = nlohmann::ordered_json;

  /// `source` starts every error message.
  Config(Json json, std::string source) : json_(std::move(json)), source_(std::move(source)) {
    if (!json_.is_object()) reject("must be a JSON object, but is ", json_.type_name());
  }

  static Config read(const std::filesystem::path& path) {
    const pb::io::InputFile file("config", path);
    if (file.size() > 1 << 20) file.reject("a config has at most 1 MB, but this has ", file.size(), " bytes");
    const auto limit_depth = [&](int depth, Json::parse_event_t, const Json&) {
      if (depth > 32) file.reject("a config nests at most 32 deep");
      return true;
    };
    try {
      return {Json::parse(file.text(0, file.size()), limit_depth), path.string()};
    } catch (const Json::exception& fault) {
      file.reject("not JSON in UTF-8: ", fault.what());
    }
  }

  const Json& json() const { return json_; }

  /// The text of a config.json that tells transformers which class to build, for weights in float.
  std::string for_saving(std::string_view model_type, std::string_view architecture) const {
    Json json = json_;
    json["model_type"] = model_type, json["architectures"] = {architecture}, json["dtype"] = "float32";
    json.erase("torch_dtype");
    return json.dump(2) + '\n';
  }

  /// Whether the key is there, and not null.
  bool has(const std::string& key) const {
    known_.insert(key);
    return json_.contains(key) && !json_[key].is_null();
  }

  /// A whole number from `least`. Without a fallback, the key must be there.
  Index integer(const std::string& key, std::optional<Index> fallback = {}, Index least = 1) const {
    constexpr Index most = Index{1} << 30;
    const auto fits = [&](const Json& value) { return value.is_number_integer() && value >= least && value <= most; };
    return get<Index>(key, fallback, fits, pb::detail::join({"a whole number from ", least, " to 2^30"}));
  }
  double number(const std::string& key, std::optional<double> fallback = {}) const {
    return get<double>(
        key, fallback, [](const Json& value) { return value.is_number() && value >= 0; }, "a number from 0");
  }
  bool flag(const std::string& key, std::optional<bool> fallback = {}) const {
    return get<bool>(key, fallback, [](const Json& value) { return value.is_boolean(); }, "true or false");
  }
  std::string text(const std::string& key, std::optional<std::string> fallback = {}) const {
    return get<std::string>(key, std::move(fallback), [](const Json& value) { return value.is_string(); }, "a string");
  }
  std::vector<std::string> texts(const std::string& key) const {
    const auto fits = [](const Json& list) {
      return list.is_array() && std::ranges::all_of(list, [](const Json& each) { return each.is_string(); });
    };
    return get<std::vector<std::string>>(key, {}, fits, "a list of strings");
  }

  /// A token id that may be null. `fallback` is for a key that is not there at all.
  std::optional<Index> token(const std::string& key, std::optional<Index> fallback, Index vocabulary) const {
    if (!has(key)) return json_.contains(key) ? std::nullopt : fallback;
    if (integer(key, {}, 0) >= vocabulary)
      reject(key, " is ", json_[key].dump(), ", but there are ", vocabulary, " tokens");
    return integer(key, {}, 0);
  }

  /// For a feature of which only one setting is implemented.
  void require(const std::string& key, const Json& implemented) const {
    if (has(key) && json_[key] != implemented)
      reject(key, " is ", json_[key].dump(), ", but only ", implemented.dump(), " is implemented");
  }

  /// Rotary positions, in the spelling of transformers 5 or of 4. `theta` is the default base.
  pb::Rope rope(double theta) const {
    pb::Rope rope{.theta = number("rope_theta", theta)};
    if (has("rope_scaling") && has("rope_parameters") && json_["rope_scaling"] != json_["rope_parameters"])
      reject("rope_scaling and rope_parameters are two names for one setting, but differ; keep one");
    for (const char* key : {"rope_scaling", "rope_parameters"}) {
      if (!has(key)) continue;
      const Config part(json_[key], source_ + ": " + key);
      const std::string type = part.text("rope_type", part.text("type", "default"));
      if (type == "linear") {
        rope.scaling = {part.number("factor")};
      } else if (type == "llama3") {
        rope.scaling = {part.number("factor"), part.integer("original_max_position_embeddings"),
                        part.number("low_freq_factor"), part.number("high_freq_factor")};
      } else if (type != "default") {
        part.reject("rope_type is ", Json(type).dump(), ", but only default, linear and llama3 are implemented");
      }
      rope.theta = part.number("rope_theta", rope.theta);
      part.require_all_read();
    }
    if (rope.theta <= 0) reject("rope_theta must be positive");
    return rope;
  }

  /// For grouped-query attention with rotary positions.
  void check_heads(Index heads, Index kv_heads, Index head_width) const {
    if (heads % kv_heads != 0) reject("num_key_value_heads, ", kv_heads, ", must divide num_attention_heads, ", heads);
    if (head_width == 0 || head_width % 2 != 0)
      reject("rotary positions need heads of an even width, but head_dim or hidden_size gives ", head_width);
  }

  /// Call last. `harmless` are further keys that do not change what this model computes.
  void require_all_read(const std::set<std::string>& harmless = {}) const {
    static const std::set<std::string> bookkeeping{"architectures",
                                                   "bos_token_id",
                                                   "dtype",
                                                   "eos_token_id",
                                                   "max_position_embeddings",
                                                   "output_attentions",
                                                   "output_hidden_states",
                                                   "return_dict",
                                                   "torch_dtype",
                                                   "transformers.js_config",
                                                   "transformers_version",
                                                   "use_cache"};
    for (const auto& [key, value] : json_.items())
      if (!known_.contains(key) && !bookkeeping.contains(key) && !harmless.contains(key) && !key.starts_with('_') &&
          !value.is_null())
        reject("the key ", Json(key).dump(), " is not implemented for this model; remove it if it changes nothing");
  }

  template <class... Parts>
  [[noreturn]] void reject(const Parts&... parts) const {
    pb::fail(source_, parts...);
  }

 private:
  template <class T, class Fits>
  T get(const std::string& key, std::optional<T> fallback, const Fits& fits, std::string_view kind) const {
    if (!has(key)) {
      if (!fallback) reject(key, " is missing");
      return *std::move(fallback);
    }
    if (!fits(json_[key])) reject(key, " must be ", kind, ", but is ", json_[key].dump());
    return json_[key].get<T>();
  }

  Json json_;
  std::string source_;
  mutable std::set<std::string> known_;
};

}  // namespace models
