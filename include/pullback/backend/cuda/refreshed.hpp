// Numbers from the host that a graph must not freeze. Kernels read them from memory, which each replay writes first.
#pragma once

#include <pullback/backend/cuda/buffer.hpp>

namespace pullback::cuda {

/// Values that `fill(T*)` makes: at once, or in a graph before each replay. A graph keeps a copy of `fill`.
template <class T>
class Refreshed {
 public:
  template <class Fill>
  Refreshed(std::size_t count, const Fill& fill) {
    if (is_capturing()) {
      const std::size_t offset = current_capture->reserve(count * sizeof(T));
      current_capture->refills.push_back({offset, [fill](std::byte* to) { fill(reinterpret_cast<T*>(to)); }});
      data_ = reinterpret_cast<T*>(current_capture->refilled->data + offset);
    } else {
      const Scratch<T> values(static_cast<Index>(count));
      fill(values.data());
      data_ = table_.emplace(std::span<const T>(values.data(), count)).data();
    }
  }

  const T* data() const { return data_; }

 private:
  std::optional<Table<T>> table_;
  const T* data_ = nullptr;
};

/// A random key as a kernel's argument. In a graph, it is the one that its generator gives for this replay.
class LiveKey {
 public:
  LiveKey() = default;
  explicit LiveKey(RandomKey key) : key_(key) {
    if (!is_capturing()) return;
    const std::size_t offset = current_capture->reserve(sizeof(key));
    current_capture->keys.push_back({offset, key});
    replayed_ = reinterpret_cast<const RandomKey*>(current_capture->refilled->data + offset);
  }

  PULLBACK_DEVICE RandomKey get() const { return replayed_ != nullptr ? *replayed_ : key_; }

 private:
  RandomKey key_;
  const RandomKey* replayed_ = nullptr;
};

}  // namespace pullback::cuda
