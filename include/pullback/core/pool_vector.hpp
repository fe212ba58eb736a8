// A growable array in pool memory. std::vector with an allocator would do, but it instantiates some eighty functions
// for each element type, which came to a fifth of a small program's compile time.
#pragma once

#include <algorithm>
#include <initializer_list>
#include <pullback/core/pool.hpp>
#include <utility>

namespace pullback {
namespace detail {

/// At least doubles the room for elements of `bytes` each.
inline std::size_t grown_capacity(std::size_t capacity, std::size_t count, std::size_t bytes) {
  return std::max({count, 2 * capacity, block_alignment / bytes});
}

/// Growth for all types that can be copied as bytes. Returns the new memory.
PULLBACK_NOINLINE inline void* grow_bytes(void* data, std::size_t& capacity, std::size_t count, std::size_t bytes) {
  const std::size_t wanted = grown_capacity(capacity, count, bytes);
  void* const larger = pool_allocate(bytes_of(wanted, bytes));
  if (data != nullptr) {
    std::memcpy(larger, data, capacity * bytes);
    pool_free(data, capacity * bytes);
  }
  capacity = wanted;
  return larger;
}

}  // namespace detail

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
    if (data_ == nullptr) return;
    if constexpr (std::is_trivially_destructible_v<T>) detail::pool_free(data_, capacity_ * sizeof(T));
    else release();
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
    if (count <= capacity_) return;
    if constexpr (std::is_trivially_copyable_v<T>)
      data_ = static_cast<T*>(detail::grow_bytes(data_, capacity_, count, sizeof(T)));
    else grow(count);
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
  PULLBACK_NOINLINE void grow(std::size_t count) {
    const std::size_t capacity = detail::grown_capacity(capacity_, count, sizeof(T)), size = size_;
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

namespace detail {

/// std::sort takes several times as long to compile.
template <class T, class Less>
void heap_sort(PoolVector<T>& values, const Less& less) {
  std::make_heap(values.begin(), values.end(), less);
  std::sort_heap(values.begin(), values.end(), less);
}

}  // namespace detail

}  // namespace pullback
