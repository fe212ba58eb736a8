// The folder that a run writes to, which no other run may overwrite.
#pragma once

#include <fcntl.h>
#include <sys/file.h>

#include <filesystem>
#include <pullback/io/file.hpp>

namespace support {

/// Creates the folder and holds a lock on it for as long as it lives. Claim it before training, so that a fault in it
/// costs no work.
class OutputFolder {
 public:
  using Path = std::filesystem::path;
  static constexpr const char* state_file = "training.state";

  /// Unless this run `continues` the one there, the folder must hold no results.
  explicit OutputFolder(const Path& path, bool continues = false) : path_(path), lock_(open_folder(path)) {
    if (::flock(lock_.number(), LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK)
      pullback::fail(path.string(), "another run is writing to this folder");
    if (continues) return;
    for (const std::filesystem::directory_entry& entry : std::filesystem::directory_iterator(path)) {
      const Path name = entry.path().filename();
      if (name == state_file || name == "config.json" || name == "loss.csv" || name.extension() == ".safetensors")
        pullback::fail(path.string(), "this folder already holds ", name.string(),
                       " from another run; choose another --out",
                       std::filesystem::exists(path / state_file) ? ", or add --resume" : "");
    }
  }

  const Path& path() const { return path_; }
  Path operator/(const Path& name) const { return path_ / name; }

 private:
  static pullback::io::Descriptor open_folder(const Path& path) {
    std::error_code error;
    std::filesystem::create_directories(path, error);
    if (!error && ::access(path.c_str(), W_OK) != 0) error.assign(errno, std::generic_category());
    if (error) pullback::fail(path.string(), "cannot write to this folder: ", error.message());
    return {"--out", path, O_RDONLY | O_DIRECTORY};
  }

  Path path_;
  pullback::io::Descriptor lock_;
};

}  // namespace support
