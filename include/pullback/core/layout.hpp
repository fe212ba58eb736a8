// How a tensor's elements lie in memory, and the plain view of them that kernels take.
#pragma once

#include <cstdlib>
#include <optional>
#include <pullback/core/shape.hpp>

namespace pullback {

struct Layout {
  Shape shape;
  Dims strides;  // in elements; zero repeats an element, and a negative one runs backwards

  PULLBACK_NOINLINE static Layout row_major(const Shape& shape) {
    Layout layout{shape, shape};
    Index stride = 1;
    for (int i = shape.size() - 1; i >= 0; --i) {
      layout.strides[i] = stride;
      stride *= std::max<Index>(shape[i], 1);
    }
    return layout;
  }

  /// A layout without gaps whose axes lie in memory in `order`, outermost first.
  PULLBACK_NOINLINE static Layout ordered(const Shape& shape, const Dims& order) {
    Layout layout{shape, shape};
    Index stride = 1;
    for (int i = order.size() - 1; i >= 0; --i) {
      layout.strides[order[i]] = stride;
      stride *= std::max<Index>(shape[order[i]], 1);
    }
    return layout;
  }

  bool is_row_major() const { return row_major_size() > 0 || shape.product() == 0; }

  /// The number of elements if they lie in row-major order without gaps, else 0.
  Index row_major_size() const {
    Index size = 1;
    const Index* stride = strides.end();
    for (const Index* extent = shape.end(); extent != shape.begin(); size *= *extent) {
      --extent, --stride;
      if (*stride != size && *extent != 1) return 0;
    }
    return size;
  }

  /// Whether some element stands at more than one position.
  bool repeats() const {
    for (int i = 0; i < shape.size(); ++i)
      if (shape[i] > 1 && strides[i] == 0) return true;
    return false;
  }

  /// The axes from the widest stride to the narrowest. Axes of one element keep their places.
  PULLBACK_NOINLINE Dims memory_order() const {
    Dims order = shape;
    for (int i = 0; i < order.size(); ++i) order[i] = i;
    for (int i = 0; i < order.size(); ++i)
      for (int j = i + 1; j < order.size(); ++j)
        if (shape[i] > 1 && shape[j] > 1 && std::abs(strides[order[j]]) > std::abs(strides[order[i]]))
          std::swap(order[i], order[j]);
    return order;
  }

  /// The stride along `axis` of a broadcast of this layout to `rank` axes.
  Index broadcast_stride(int axis, int rank) const {
    const int own = axis - (rank - shape.size());
    return own < 0 || shape[own] == 1 ? 0 : strides[own];
  }

  PULLBACK_NOINLINE Layout broadcast(const Shape& to) const {
    Layout layout{to, to};
    for (int i = 0; i < to.size(); ++i) layout.strides[i] = broadcast_stride(i, to.size());
    return layout;
  }

  Layout without(Index axis) const { return {shape.without(axis), strides.without(axis)}; }

  /// The same elements in the same order under another shape, if strides can express that.
  PULLBACK_NOINLINE std::optional<Layout> reshaped(const Shape& to) const {
    Layout layout = row_major(to);
    if (is_row_major()) return layout;
    // Each run of axes that steps evenly through memory must be covered by whole axes of `to`.
    int next = to.size() - 1;
    for (int i = shape.size() - 1; i >= 0; --i) {
      if (shape[i] == 1) continue;
      const Index step = strides[i];
      Index run = shape[i];
      while (i > 0 && (shape[i - 1] == 1 || strides[i - 1] == run * step)) run *= shape[--i];
      Index covered = 1;
      for (; covered < run; covered *= to[next--]) layout.strides[next] = covered * step;
      if (covered != run) return std::nullopt;
    }
    return layout;
  }
};

/// What a kernel sees of a tensor. It owns nothing. A default View stands for an absent argument.
struct View {
  std::byte* data = nullptr;
  DType type = DType::Float32;
  const Layout* layout = nullptr;

  explicit operator bool() const { return layout != nullptr; }
  const Shape& shape() const { return layout->shape; }
  int rank() const { return shape().size(); }
  Index size() const { return shape().product(); }
  Index size(Index axis) const { return shape()[axis]; }
  Index stride(Index axis) const { return layout->strides[axis]; }

  /// The element at `offset` elements from the first.
  std::byte* at(Index offset) const { return data + offset * size_of(type); }
  template <class T>
  T* as() const {
    return reinterpret_cast<T*>(data);
  }
};

}  // namespace pullback
