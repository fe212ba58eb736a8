// A growable array in pool memory. std::vector with an allocator would do, but it instantiates some eighty functions
// for each element type, which came to a fifth of a small program's compile time.
#pragma once

#include <initializer_list>
#include <pullback/core/pool.hpp>
#include <utility>

namespace pullback {

// NOLINTBEGIN(bugprone-sizeof-expression, bugprone-multi-level-implicit-pointer-conversion): T may be a pointer

/// The part of std::vector that the library uses. Growing moves the elements, which must not throw.
template <class T>
class PoolVector {
 public:
  using value_type = T;

  PoolVector() = default;
  explicit PoolVector(std::size_t count) : PoolVector() { resize(count); }
  PoolVector(std::size_t count, const T& value) : PoolVector() {
    for (reserve(count); size_ < count; ++size_) new (end()) T(value);
  }
  template <std::input_iterator From, std::sentinel_for<From> To>
  PoolVector(From from, To to) : PoolVector() {
    for (; from != to; ++from) emplace_back(*from);
  }
  PoolVector(std::initializer_list<T> values) : PoolVector() { copy(values.begin(), values.size()); }
  PoolVector(const PoolVector& other) : PoolVector() { copy(other.data_, other.size_); }
  PoolVector(PoolVector&& other) noexcept { swap(other); }
  PoolVector& operator=(PoolVector other) noexcept {
    swap(other);
    return *this;
  }
  ~PoolVector() {
    if (data_ != nullptr) release();
  }

  std::size_t size() const { return size_; }
  bool empty() const { return size_ == 0; }

  T* data() { return data_; }
  T* begin() { return data_; }
  T* end() { return data_ + size_; }
  T& operator[](std::size_t i) { return data_[i]; }
  T& front() { return data_[0]; }
  T& back() { return data_[size_ - 1]; }

  const T* data() const { return data_; }
  const T* begin() const { return data_; }
  const T* end() const { return data_ + size_; }
  const T& operator[](std::size_t i) const { return data_[i]; }
  const T& front() const { return data_[0]; }
  const T& back() const { return data_[size_ - 1]; }

  void reserve(std::size_t count) {
    if (count > capacity_) grow(count);
  }

  /// New elements are value-initialised.
  void resize(std::size_t count) {
    for (reserve(count); size_ < count; ++size_) new (data_ + size_) T();
    while (size_ > count) pop_back();
  }
  void clear() {
    while (size_ > 0) pop_back();
  }

  /// No argument may refer to an element.
  template <class... Arguments>
  T& emplace_back(Arguments&&... arguments) {
    reserve(size_ + 1);
    new (data_ + size_) T(std::forward<Arguments>(arguments)...);
    return data_[size_++];
  }
  void push_back(T value) {
    reserve(size_ + 1);
    new (data_ + size_++) T(std::move(value));
  }
  void pop_back() { data_[--size_].~T(); }

  T* insert(const T* before, T value) {
    const Index place = before - data_;
    push_back(std::move(value));
    T added = std::move(back());
    for (T* later = &back(); later != data_ + place; --later) *later = std::move(later[-1]);
    data_[place] = std::move(added);
    return data_ + place;
  }

  friend bool operator==(const PoolVector& a, const PoolVector& b) {
    return std::equal(a.begin(), a.end(), b.begin(), b.end());
  }

 private:
  /// At least doubles the room.
  PULLBACK_NOINLINE void grow(std::size_t count) {
    const std::size_t capacity = std::max({count, 2 * capacity_, detail::block_alignment / sizeof(T)}), size = size_;
    T* const larger = static_cast<T*>(detail::pool_allocate(detail::bytes_of(capacity, sizeof(T))));
    for (std::size_t i = 0; i < size; ++i) new (larger + i) T(std::move(data_[i]));
    if (data_ != nullptr) release();
    data_ = larger, size_ = size, capacity_ = capacity;
  }

  PULLBACK_NOINLINE void release() noexcept {
    for (std::size_t i = 0; i < size_; ++i) data_[i].~T();
    detail::pool_free(data_, capacity_ * sizeof(T));
  }

  void copy(const T* values, std::size_t count) {
    for (reserve(count); size_ < count; ++size_) new (data_ + size_) T(values[size_]);
  }

  void swap(PoolVector& other) noexcept {
    T* const data = data_;
    data_ = other.data_;
    other.data_ = data;
    std::swap(size_, other.size_);
    std::swap(capacity_, other.capacity_);
  }

  T* data_ = nullptr;
  std::size_t size_ = 0, capacity_ = 0;
};

// NOLINTEND(bugprone-sizeof-expression, bugprone-multi-level-implicit-pointer-conversion)

}  // namespace pullback
