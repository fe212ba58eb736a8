// Shapes, strides and NumPy's broadcasting rule.
#pragma once

#include <algorithm>
#include <array>
#include <initializer_list>
#include <iterator>
#include <ostream>
#include <pullback/core/error.hpp>

namespace pullback {

inline constexpr int max_rank = 8;

/// One number per axis, held inline: a shape, strides or a list of axes.
class Dims {
 public:
  Dims() = default;
  Dims(std::initializer_list<Index> values) {
    for (const Index value : values) push_back(value);
  }
  template <std::ranges::input_range Range>
    requires(!std::same_as<Range, Dims> && std::integral<std::ranges::range_value_t<Range>>)
  Dims(const Range& values) {
    for (const auto value : values) push_back(static_cast<Index>(value));
  }

  static Dims filled(int count, Index value) {
    Dims dims;
    while (dims.size() < count) dims.push_back(value);
    return dims;
  }

  int size() const { return count_; }
  bool empty() const { return count_ == 0; }

  /// A negative axis counts from the end.
  Index& operator[](Index axis) { return values_[to_size(axis < 0 ? axis + count_ : axis)]; }
  Index operator[](Index axis) const { return values_[to_size(axis < 0 ? axis + count_ : axis)]; }

  Index* begin() { return values_.data(); }
  Index* end() { return begin() + count_; }
  const Index* begin() const { return values_.data(); }
  const Index* end() const { return begin() + count_; }

  void push_back(Index value) {
    if (count_ == max_rank) fail_too_many();
    values_[to_size(count_++)] = value;
  }

  Dims with(Index axis, Index value) const {
    Dims dims = *this;
    dims[axis] = value;
    return dims;
  }
  PULLBACK_NOINLINE Dims without(Index axis) const {
    Dims dims = *this;
    if (axis < -count_ || axis >= count_) return dims;
    for (Index i = axis < 0 ? axis + count_ : axis; i + 1 < count_; ++i) dims[i] = (*this)[i + 1];
    --dims.count_;
    return dims;
  }
  PULLBACK_NOINLINE Dims inserted(Index axis, Index value) const {
    Dims dims = *this;
    dims.push_back(value);
    for (Index i = count_; i > axis; --i) dims[i] = (*this)[i - 1];
    dims[axis] = value;
    return dims;
  }
  Dims appended(Index value) const { return inserted(count_, value); }

  Index product() const {
    Index product = 1;
    // The second bound keeps compilers from vectorising a loop that is usually over in three turns.
    for (int i = 0; i < count_ && product != 0; ++i) product *= values_[to_size(i)];
    return product;
  }

  friend bool operator==(const Dims& a, const Dims& b) {
    bool equal = a.count_ == b.count_;
    // The fixed bound shows GCC that nothing is read past the array.
    for (int i = 0; equal && i < max_rank && i < a.count_; ++i) equal = a[i] == b[i];
    return equal;
  }

  friend std::ostream& operator<<(std::ostream& out, const Dims& dims) {
    out << '[';
    for (int i = 0; i < dims.count_; ++i) out << (i > 0 ? "," : "") << dims[i];
    return out << ']';
  }

 private:
  [[noreturn, gnu::cold]] PULLBACK_NOINLINE static void fail_too_many() {
    fail("shape", "a tensor has at most ", max_rank, " axes");
  }

  std::array<Index, max_rank> values_{};
  int count_ = 0;
};

using Shape = Dims;

/// An axis as an argument. It refuses a bool, so that a misplaced flag such as `keep_dims` is not taken for axis 1.
class Axis {
 public:
  constexpr Axis(Index axis) : axis_(axis) {}
  Axis(std::same_as<bool> auto flag) = delete;

  constexpr operator Index() const { return axis_; }

  friend std::ostream& operator<<(std::ostream& out, Axis axis) { return out << axis.axis_; }

 private:
  Index axis_;
};

/// The number of elements of a shape that a caller gave: no negative size, and no overflow even in bytes.
PULLBACK_NOINLINE inline Index checked_size(std::string_view op, const Shape& shape) {
  constexpr Index most = Index{1} << 56;
  Index extent = 1;
  bool is_empty = false;
  for (const Index size : shape) {
    is_empty = is_empty || size == 0;
    if (size < 0) fail(op, "sizes cannot be negative, but the shape is ", shape);
    if (__builtin_mul_overflow(extent, std::max<Index>(size, 1), &extent) || extent > most)
      fail(op, "the shape ", shape, " has more than 2^56 elements");
  }
  return is_empty ? 0 : extent;
}

/// `axis` as a number from 0, where a negative one counts from the end.
PULLBACK_NOINLINE inline int checked_axis(std::string_view op, Index axis, const Shape& shape) {
  const int rank = shape.size();
  if (axis < -rank || axis >= rank) fail(op, "axis ", axis, " is out of range for a tensor of shape ", shape);
  return static_cast<int>(axis < 0 ? axis + rank : axis);
}

/// Whether a tensor of shape `from` can be repeated to fill `to`.
PULLBACK_NOINLINE inline bool broadcasts_to(const Shape& from, const Shape& to) {
  bool fits = from.size() <= to.size();
  for (int i = -1; fits && i >= -from.size(); --i) fits = from[i] == 1 || from[i] == to[i];
  return fits;
}

PULLBACK_NOINLINE inline Shape broadcast_shapes(std::string_view op, const Shape& a, const Shape& b) {
  Shape both = a.size() >= b.size() ? a : b;
  for (int i = -1; i >= -std::min(a.size(), b.size()); --i) {
    if (a[i] != b[i] && a[i] != 1 && b[i] != 1) fail(op, "the shapes ", a, " and ", b, " do not broadcast");
    both[i] = a[i] == 1 ? b[i] : a[i];
  }
  return both;
}

}  // namespace pullback
