// The counted block of memory that a tensor and its views share.
#pragma once

#include <atomic>
#include <pullback/core/pool_vector.hpp>
#include <utility>

namespace pullback {

/// An owning pointer to an object that holds its own `references` and has a static `destroy`.
template <class T>
class Counted {
 public:
  Counted() = default;
  explicit Counted(T* adopted) : object_(adopted) {}
  Counted(const Counted& other) : object_(other.object_) {
    if (object_ != nullptr) object_->references.fetch_add(1, std::memory_order_relaxed);
  }
  Counted(Counted&& other) noexcept : object_(std::exchange(other.object_, nullptr)) {}
  Counted& operator=(Counted other) noexcept {
    std::swap(object_, other.object_);
    return *this;
  }
  ~Counted() {
    if (object_ != nullptr) release(object_);
  }

  T* get() const { return object_; }
  T* operator->() const { return object_; }
  bool is_unique() const { return object_->references.load(std::memory_order_acquire) == 1; }

 private:
  PULLBACK_NOINLINE static void release(T* object) noexcept {
    // The only owner need not pay for an atomic write.
    if (object->references.load(std::memory_order_acquire) == 1 ||
        object->references.fetch_sub(1, std::memory_order_acq_rel) == 1)
      T::destroy(object);
  }

  T* object_ = nullptr;
};

struct Storage {
  std::byte* data = nullptr;
  std::size_t bytes = 0;
  void (*dispose)(Storage*) = nullptr;  // frees the memory and this header
  bool is_borrowed = false;             // the caller owns the memory, so other storages may overlap it
  std::atomic<int> references{1};
  std::atomic<std::uint64_t> version{0};  // counts writes, so that a saved tensor can tell that it is stale

  static void destroy(Storage* storage) { storage->dispose(storage); }

  /// Host memory, in one pool block with its header.
  static Counted<Storage> on_host(std::size_t bytes) {
    static constexpr std::size_t header = detail::block_alignment;
    static_assert(sizeof(Storage) <= header);
    auto* block = static_cast<std::byte*>(detail::pool_allocate(header + bytes));
    detail::sanitizer::forbid(block + sizeof(Storage), header - sizeof(Storage));  // shows a read before the data
    const auto dispose = [](Storage* storage) { detail::pool_free(storage, header + storage->bytes); };
    return Counted(new (block) Storage{.data = block + header, .bytes = bytes, .dispose = dispose});
  }

  /// A header for memory that the caller owns and keeps alive.
  static Counted<Storage> borrowing(void* memory) {
    Counted<Storage> storage = on_host(0);
    storage->data = static_cast<std::byte*>(memory);
    storage->is_borrowed = true;
    return storage;
  }
};

}  // namespace pullback
