// JSON under the stricter rules that file headers need.
#pragma once

#include <iomanip>
#include <nlohmann/json.hpp>
#include <pullback/io/file.hpp>
#include <unordered_set>
#include <vector>

namespace pullback::io {

using Json = nlohmann::json;

/// Rejects what the parser would let pass: a repeated key, of which it keeps the last, and endless nesting.
class JsonRules final : public nlohmann::json_sax<Json> {
 public:
  explicit JsonRules(const InputFile& file) : file_(&file) {}

  bool start_object(std::size_t /*size*/) override {
    if (keys_.size() == most_levels) file_->reject("the JSON is nested more than ", most_levels, " levels deep");
    keys_.emplace_back();
    return true;
  }
  bool key(std::string& name) override {
    if (!keys_.back().insert(name).second) file_->reject("the name ", std::quoted(name), " appears twice");
    return true;
  }
  bool end_object() override {
    keys_.pop_back();
    return true;
  }
  bool start_array(std::size_t size) override { return start_object(size); }
  bool end_array() override { return end_object(); }
  bool parse_error(std::size_t /*position*/, const std::string& /*token*/, const Json::exception& error) override {
    file_->reject("the JSON is malformed: ", std::string_view(error.what()).substr(0, 300));
  }

  bool null() override { return true; }
  bool boolean(bool /*value*/) override { return true; }
  bool number_integer(Json::number_integer_t /*value*/) override { return true; }
  bool number_unsigned(Json::number_unsigned_t /*value*/) override { return true; }
  bool number_float(Json::number_float_t /*value*/, const std::string& /*text*/) override { return true; }
  bool string(std::string& /*value*/) override { return true; }
  bool binary(Json::binary_t& /*value*/) override { return true; }

 private:
  static constexpr std::size_t most_levels = 32;

  const InputFile* file_;
  std::vector<std::unordered_set<std::string>> keys_;  // of each open object or array
};

/// The JSON object in `text`, which is from `file`.
inline Json parse_object(const InputFile& file, const std::string& text) {
  if (text.find('\0') != std::string::npos) file.reject("the JSON holds a zero byte");  // the parser would stop there
  JsonRules rules(file);
  Json::sax_parse(text, &rules);
  Json object = Json::parse(text);
  if (!object.is_object()) file.reject("the JSON is not an object");
  return object;
}

/// The member `key` of `value`, or null if there is none.
inline const Json& member_of(const Json& value, const char* key) {
  static const Json absent;
  const auto found = value.find(key);
  return found == value.end() ? absent : *found;
}

inline std::string to_text(std::string_view op, const Json& value, int indent = -1) {
  try {
    return value.dump(indent);
  } catch (const Json::exception& error) {
    fail(op, "names and metadata must be UTF-8: ", error.what());
  }
}

}  // namespace pullback::io
