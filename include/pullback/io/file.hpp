// Files that any thread can read at any offset, and files that are replaced whole or not at all.
#pragma once

#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <filesystem>
#include <pullback/core/error.hpp>
#include <string>
#include <system_error>
#include <utility>

namespace pullback {
namespace io {

using Path = std::filesystem::path;

[[noreturn]] inline void fail_with_errno(std::string_view op, std::string_view action, const Path& path) {
  const std::string reason = std::generic_category().message(errno);
  fail(op, "cannot ", action, " ", path, ": ", reason);
}

inline bool is_folder(const Path& path) {
  std::error_code unreadable;
  return std::filesystem::is_directory(path, unreadable);
}

inline bool is_present(const Path& path) { return ::access(path.c_str(), F_OK) == 0; }

class Descriptor {
 public:
  Descriptor() = default;
  Descriptor(std::string_view op, const Path& path, int flags)
      : number_(::open(path.c_str(), flags | O_CLOEXEC, 0666)) {
    if (number_ < 0) fail_with_errno(op, "open", path);
  }
  Descriptor(Descriptor&& other) noexcept : number_(std::exchange(other.number_, -1)) {}
  Descriptor& operator=(Descriptor other) noexcept {
    std::swap(number_, other.number_);
    return *this;
  }
  ~Descriptor() {
    if (number_ >= 0) ::close(number_);
  }

  int number() const { return number_; }

 private:
  int number_ = -1;
};

/// It stays open, so it goes on reading the same contents after a save has replaced the file at its path.
class InputFile {
 public:
  /// `op` starts every error message about this file, and must outlive it.
  InputFile(std::string_view op, Path path)
      : op_(op), path_(std::move(path)), descriptor_(op, path_, O_RDONLY | O_NONBLOCK) {  // a pipe would wait here
    struct stat status{};
    if (::fstat(descriptor_.number(), &status) != 0) fail_with_errno(op_, "read", path_);
    if (!S_ISREG(status.st_mode)) reject("this is not a regular file");
    size_ = status.st_size;
  }

  const Path& path() const { return path_; }
  Index size() const { return size_; }

  void read(Index offset, Index bytes, void* into) const {
    for (Index done = 0; done < bytes;) {
      const Index got =
          ::pread(descriptor_.number(), static_cast<char*>(into) + done, to_size(bytes - done), offset + done);
      if (got == 0) reject("the file is cut off at byte ", offset + done);
      if (got < 0 && errno != EINTR) fail_with_errno(op_, "read", path_);
      if (got > 0) done += got;
    }
  }

  std::string text(Index offset, Index bytes) const {
    std::string text(to_size(bytes), '\0');
    read(offset, bytes, text.data());
    return text;
  }

  /// Throws an error about the contents.
  template <class... Parts>
  [[noreturn]] void reject(const Parts&... parts) const {
    fail(op_, path_, ": ", parts...);
  }

 private:
  std::string_view op_;
  Path path_;
  Descriptor descriptor_;
  Index size_ = 0;
};

/// Makes the creation, renaming or removal of `path` survive a power cut.
inline void sync_folder_of(std::string_view op, const Path& path) {
  const Path folder = path.has_parent_path() ? path.parent_path() : ".";
  const Descriptor descriptor(op, folder, O_RDONLY | O_DIRECTORY);
  if (::fsync(descriptor.number()) != 0 && errno != EINVAL) fail_with_errno(op, "write to", folder);
}

/// Writes PATH.partial, which `commit` renames to PATH. The name is fixed so that the next save reuses what a killed
/// one left behind; a lock on it makes simultaneous saves take turns.
class AtomicFile {
 public:
  AtomicFile(std::string_view op, Path path) : op_(op), path_(std::move(path)), partial_(path_.string() + ".partial") {
    struct stat old{};
    const bool replaces = ::stat(path_.c_str(), &old) == 0;
    if (replaces && !S_ISREG(old.st_mode)) fail(op_, "cannot write ", path_, ", which is not a regular file");
    do {
      descriptor_ = Descriptor(op_, partial_, O_WRONLY | O_CREAT | O_NOFOLLOW);
    } while (!lock());
    if (::ftruncate(descriptor_.number(), 0) != 0) fail_with_errno(op_, "write", partial_);
    if (replaces) ::fchmod(descriptor_.number(), (old.st_mode & 0777) | S_IWUSR);
  }
  AtomicFile(const AtomicFile&) = delete;
  AtomicFile& operator=(const AtomicFile&) = delete;
  ~AtomicFile() {
    if (!committed_) ::unlink(partial_.c_str());
  }

  void write(const void* data, Index bytes) {
    for (Index done = 0; done < bytes;) {
      const Index put =
          ::write(descriptor_.number(), static_cast<const char*>(data) + done, to_size(std::min(bytes - done, batch)));
      if (put < 0 && errno != EINTR) fail_with_errno(op_, "write", path_);
      if (put < 0) continue;
      done += put;
      written_ += put;
      start_flushing();
    }
  }
  void write(std::string_view text) { write(text.data(), std::ssize(text)); }

  void commit() {
    if (::fsync(descriptor_.number()) != 0 || ::rename(partial_.c_str(), path_.c_str()) != 0)
      fail_with_errno(op_, "write", path_);
    committed_ = true;
    sync_folder_of(op_, path_);
  }

 private:
  static constexpr Index batch = Index{8} << 20;

  /// False if the wait was interrupted, or if the save that held the lock has renamed the file meanwhile.
  bool lock() const {
    if (::flock(descriptor_.number(), LOCK_EX) != 0 && errno == EINTR) return false;
    struct stat opened{}, named{};
    if (::fstat(descriptor_.number(), &opened) != 0) fail_with_errno(op_, "write", partial_);
    return ::stat(partial_.c_str(), &named) == 0 && opened.st_ino == named.st_ino;
  }

  /// Lets the disk work while the rest is written, so that `commit` has little left to wait for.
  void start_flushing() {
    if (written_ - flushed_ < batch) return;
    const Index end = written_ / batch * batch;
#ifdef __linux__
    ::sync_file_range(descriptor_.number(), flushed_, end - flushed_, SYNC_FILE_RANGE_WRITE);
#endif
    flushed_ = end;
  }

  std::string_view op_;
  Path path_, partial_;
  Descriptor descriptor_;
  Index written_ = 0, flushed_ = 0;
  bool committed_ = false;
};

}  // namespace io

/// Replaces the file with `text`, atomically and durably.
inline void save_text(const std::filesystem::path& path, std::string_view text) {
  io::AtomicFile file("save_text", path);
  file.write(text);
  file.commit();
}

}  // namespace pullback
