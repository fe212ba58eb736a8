// From a thread's number to the elements that it works on.
#pragma once

#include <pullback/backend/cuda/device.hpp>
#include <ranges>

namespace pullback::cuda {

struct Division {
  Index quotient, remainder;
};

/// Neither is negative. A GPU divides several times faster in 32 bits.
PULLBACK_DEVICE inline Division divide(Index a, Index b) {
  const Index quotient = (a | b) >> 32 == 0 ? static_cast<std::uint32_t>(a) / static_cast<std::uint32_t>(b) : a / b;
  return {quotient, a - quotient * b};
}

/// The positions of a shape, numbered in row-major order, and where each lies in N arrays. Axes that step evenly from
/// one to the next in all the arrays are merged, and at least one is left.
template <std::size_t N>
struct Space {
  int rank = 0;
  Index count;
  Index sizes[max_rank]{1};  // the innermost axis first
  Index strides[max_rank][N]{};

  Space(const Shape& shape, const std::array<Dims, N>& steps) : count(shape.product()) {
    for (int axis = shape.size() - 1; axis >= 0; --axis) {
      if (shape[axis] == 1) continue;
      bool merges = rank > 0;
      for (std::size_t n = 0; merges && n < N; ++n) merges = steps[n][axis] == strides[rank - 1][n] * sizes[rank - 1];
      if (merges) {
        sizes[rank - 1] *= shape[axis];
      } else {
        for (std::size_t n = 0; n < N; ++n) strides[rank][n] = steps[n][axis];
        sizes[rank++] = shape[axis];
      }
    }
    rank = std::max(rank, 1);
  }

  /// The same positions, numbered as the first array holds them in memory.
  static Space in_memory_order(const Shape& shape, const std::array<Dims, N>& steps) {
    const Dims order = Layout{shape, steps[0]}.memory_order();
    const auto permuted = [&](const Dims& dims) {
      return Dims(order | std::views::transform([&](Index axis) { return dims[axis]; }));
    };
    std::array<Dims, N> ordered;
    std::ranges::transform(steps, ordered.begin(), permuted);
    return {permuted(shape), ordered};
  }

  /// The offsets of position `i`, or of the start of the i-th line if the `skipped` innermost axis is 1.
  PULLBACK_DEVICE std::array<Index, N> offsets(Index i, int skipped = 0) const {
    std::array<Index, N> found{};
    for (int axis = skipped; axis < rank; ++axis) {
      const Division split = axis + 1 < rank ? divide(i, sizes[axis]) : Division{0, i};
      PULLBACK_UNROLL
      for (std::size_t n = 0; n < N; ++n) found[n] += split.remainder * strides[axis][n];
      i = split.quotient;
    }
    return found;
  }
};

/// A line of elements along one axis.
struct Row {
  Elements elements;
  Index offset, stride, width;

  /// A view of one axis, or an absent row.
  static Row of(View view) { return view ? Row{Elements::of(view), 0, view.stride(0), view.size(0)} : Row{}; }
  PULLBACK_DEVICE explicit operator bool() const { return static_cast<bool>(elements); }

  template <class W>
  PULLBACK_DEVICE W get(Index j) const {
    return elements.get<W>(offset + j * stride);
  }
  template <class W>
  PULLBACK_DEVICE void set(Index j, W value) const {
    elements.set(offset + j * stride, value);
  }

  template <class W>
  PULLBACK_DEVICE Quad<W> quad_at(Index j) const {
    return elements.get<W>(offset + j * stride, stride, width - j);
  }
  /// `if_absent` stands in for a row that is not there.
  template <class W>
  PULLBACK_DEVICE Quad<W> quad_or(Index j, W if_absent) const {
    return elements ? quad_at<W>(j) : Quad<W>{{if_absent, if_absent, if_absent, if_absent}};
  }
  /// Element j + k becomes `f(k)`.
  template <class W, class F>
  PULLBACK_DEVICE void set_quad(Index j, const F& f) const {
    elements.set(offset + j * stride, stride, width - j, quad_of<W>(f));
  }
};

/// A view as its lines along one axis, in row-major order of the other axes. Those of an absent view are absent.
struct Rows {
  Row first;
  Space<1> starts;

  explicit Rows(View view, int axis = -1)
      : first(view ? Row{Elements::of(view), 0, view.stride(axis), view.size(axis)} : Row{}),
        starts(view ? view.shape().without(axis) : Shape{}, {view ? view.layout->strides.without(axis) : Dims{}}) {}

  PULLBACK_HOST_DEVICE Index count() const { return starts.count; }
  PULLBACK_HOST_DEVICE Index width() const { return first.width; }
  PULLBACK_DEVICE Row operator[](Index i) const {
    return {first.elements, starts.offsets(i)[0], first.stride, first.width};
  }
};

/// A view as one list, in row-major order.
struct Flat {
  Elements elements;
  Space<1> space;

  explicit Flat(View view) : elements(Elements::of(view)), space(view.shape(), {view.layout->strides}) {}

  template <class W>
  PULLBACK_DEVICE W get(Index i) const {
    return elements.get<W>(space.offsets(i)[0]);
  }
};

/// Queues `f(row, team)` for each row, on a team that suits rows of `width` elements.
template <class F>
void for_each_row(Index rows, Index width, const F& f) {
  for_each_row(rows, TeamSize::for_width(width), f);
}

/// Calls `f(j)` for the start of each of this thread's quads, in a row that a team shares.
template <class F>
PULLBACK_DEVICE void for_each_quad(const Team& team, Index width, const F& f) {
  for (Index j = quad * team.lane; j < width; j += quad * team.size) f(j);
}

/// With its last two axes exchanged.
inline Layout transposed(Layout layout) {
  std::swap(layout.shape[-1], layout.shape[-2]);
  std::swap(layout.strides[-1], layout.strides[-2]);
  return layout;
}

/// `view`'s memory under another layout, which must outlive the result.
inline View with_layout(View view, const Layout& layout) { return {view.data, view.type, &layout}; }

}  // namespace pullback::cuda
