// Temporary memory on the device.
#pragma once

#include <pullback/backend/cuda/device.hpp>

namespace pullback::cuda {

/// A row-major array on the device, for the length of a scope.
class Buffer {
 public:
  Buffer(const Shape& shape, DType type)
      : storage_(allocate(to_size(checked_size("tensor", shape) * size_of(type)))),
        layout_(Layout::row_major(shape)),
        type_(type) {}

  View view() const { return {storage_->data, type_, &layout_}; }
  template <class T>
  T* as() const {
    return reinterpret_cast<T*>(storage_->data);
  }

 private:
  Counted<Storage> storage_;
  Layout layout_;
  DType type_;
};

/// Values of any plain type on the device, for the length of a scope.
template <class T>
class Table {
 public:
  explicit Table(std::size_t count) : storage_(allocate(count * sizeof(T))) {}
  explicit Table(std::span<const T> host) : Table(host.size()) {
    upload(host.data(), storage_->data, host.size_bytes());
  }

  T* data() const { return reinterpret_cast<T*>(storage_->data); }

 private:
  Counted<Storage> storage_;
};

}  // namespace pullback::cuda
