// Text as the bytes that a language model learns.
#pragma once

#include <algorithm>
#include <filesystem>
#include <pullback/autodiff/primitives.hpp>
#include <pullback/io/file.hpp>
#include <vector>

namespace support {

namespace pb = pullback;

/// A file's bytes. Text loses the marks that only say which editor saved it: a byte-order mark, and CR in line ends.
inline std::string read_text(const std::filesystem::path& path) {
  const pb::io::InputFile file("data", path);
  if (file.size() > pb::Index{4} << 30)
    pb::fail(path.string(), "the data is held in memory, and may have at most 4 GB, but has ", file.size(), " bytes");
  std::string text = file.text(0, file.size());
  if (text.starts_with("\xFF\xFE") || text.starts_with("\xFE\xFF"))
    pb::fail(path.string(), "this is UTF-16; save it as UTF-8");
  if (text.find('\0') != std::string::npos) return text;  // not text, so every byte counts

  std::size_t kept = 0;
  char previous = 0;
  for (const char byte : std::string_view(text).substr(text.starts_with("\xEF\xBB\xBF") ? 3 : 0))
    if (std::exchange(previous, byte) != '\r' || byte != '\n') text[kept++] = byte == '\r' ? '\n' : byte;
  text.resize(kept);
  return text;
}

/// The project's own headers and docs.
inline std::string own_text() {
  std::vector<std::filesystem::path> paths;
  for (const char* folder : {"docs", "include"})
    for (const auto& entry :
         std::filesystem::recursive_directory_iterator(std::filesystem::path(PULLBACK_SOURCE_DIR) / folder))
      if (entry.path().extension() == ".hpp" || entry.path().extension() == ".md") paths.push_back(entry.path());
  // By name and not by folder, so that the last tenth is like the rest.
  std::ranges::sort(paths, {}, [](const auto& path) { return std::pair(path.filename(), path); });
  std::string text;
  for (const std::filesystem::path& path : paths) text += read_text(path);
  return text;
}

/// A row of `length` bytes of `text` from each of `starts`.
template <class B>
pb::Tensor<std::int32_t, B> windows(std::string_view text, std::span<const pb::Index> starts, pb::Index length) {
  pb::PoolVector<std::int32_t> bytes;
  bytes.reserve(starts.size() * pb::to_size(length));
  for (const pb::Index start : starts)
    for (const char byte : text.substr(pb::to_size(start), pb::to_size(length)))
      bytes.push_back(static_cast<unsigned char>(byte));
  return pb::Tensor<std::int32_t, B>::from({std::ssize(starts), length}, bytes);
}

}  // namespace support
