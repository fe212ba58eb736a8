// What the fuzz targets share. Any input must load or throw a pb::Error; anything else is a finding.
#pragma once

#include <iostream>
#include <pullback/io/stored_array.hpp>
#include <tests/support/files.hpp>

namespace pb = pullback;

namespace fuzz {

/// Each target defines these two: valid inputs to start from, and what to do with one input.
std::vector<std::string> seeds();
void exercise(std::string_view input);

inline const testing::ScratchFolder& folder() {
  static const testing::ScratchFolder scratch;
  return scratch;
}

/// Whether `f` ran without a pb::Error.
inline bool accepted(const std::function<void()>& f) {
  try {
    return f(), true;
  } catch (const pb::Error&) {
    return false;
  }
}

inline void require(bool holds, const char* property) {
  if (holds) return;
  std::cerr << "broken: " << property << '\n';
  std::abort();
}

/// Few mutations would keep a safetensors header's length right. So an input that starts with a brace is a header, a
/// zero byte and the data, and its length is supplied here. Any other input is the file as it is.
inline std::string safetensors_from(std::string_view input) {
  if (!input.starts_with('{')) return std::string(input);
  const std::size_t end = std::min(input.find('\0'), input.size());
  return pb::io::to_little_endian(end, 8) + std::string(input).erase(end, 1);
}

/// The input that `safetensors_from` turns into `file`.
inline std::string input_for(const std::string& file) {
  return file.substr(8).insert(pb::io::from_little_endian(file.substr(0, 8)), 1, '\0');
}

}  // namespace fuzz
