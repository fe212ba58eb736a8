// Walking strided views: together in two-dimensional tiles, or one row at a time.
#pragma once

#include <pullback/backend/cpu/matrix.hpp>
#include <pullback/backend/cpu/threads.hpp>
#include <span>

namespace pullback::cpu::inline PULLBACK_ISA {

/// The offset of the `position`-th element, in row-major order, of the first `axes` axes.
inline Index offset_of(Index position, const Shape& shape, const Dims& strides, int axes) {
  Index offset = 0;
  for (int axis = axes - 1; axis > 0; --axis) {
    offset += position % shape[axis] * strides[axis];
    position /= shape[axis];
  }
  return axes > 0 ? offset + position * strides[0] : 0;
}

/// Views that broadcast to the first one's shape, seen through as few axes as their strides allow, but at least two.
/// The axes follow the first view's order in memory.
class Space {
 public:
  static constexpr std::size_t most_views = 24;

  PULLBACK_NOINLINE explicit Space(std::span<const View> views) : views_(views) {
    for (std::size_t i = 0; i < views.size(); ++i) new (&strides_[i]) Dims;
    const Shape& full = views[0].shape();
    for (const Index axis : views[0].layout->memory_order()) {
      if (full[axis] == 1) continue;
      const auto stride = [&](std::size_t i) {
        return views[i].layout->broadcast_stride(static_cast<int>(axis), full.size());
      };
      bool merges = !shape_.empty();
      for (std::size_t i = 0; merges && i < views.size(); ++i) merges = strides_[i][-1] == stride(i) * full[axis];
      if (!merges) append_axis();
      shape_[-1] *= full[axis];
      for (std::size_t i = 0; i < views.size(); ++i) strides_[i][-1] = stride(i);
    }
    while (shape_.size() < 2) {
      append_axis();
      swap_axes(0, -1);
    }
  }

  const Shape& shape() const { return shape_; }
  const Dims& strides(std::size_t view) const { return strides_[view]; }

  void swap_axes(Index a, Index b) {
    std::swap(shape_[a], shape_[b]);
    for (std::size_t i = 0; i < views_.size(); ++i) std::swap(strides_[i][a], strides_[i][b]);
  }

  /// How many matrices the last two axes make.
  Index planes() const { return shape_.with(-1, 1).with(-2, 1).product(); }

  Matrix plane(std::size_t view, Index plane) const {
    const Dims& strides = strides_[view];
    std::byte* first = views_[view].at(offset_of(plane, shape_, strides, shape_.size() - 2));
    return {first, views_[view].type, shape_[-2], shape_[-1], strides[-2], strides[-1]};
  }

 private:
  void append_axis() {
    shape_.push_back(1);
    for (std::size_t i = 0; i < views_.size(); ++i) strides_[i].push_back(0);
  }

  std::span<const View> views_;
  Shape shape_;
  union {
    Dims strides_[most_views];  // NOLINT(modernize-avoid-c-arrays): only those of the views are constructed
  };
};

/// The elements in each task of a pass that streams through `size` of them, and stages none. Taking a task waits for
/// the stores of the last, which costs a short one a tenth of its time.
inline constexpr Index shortest_stream = 8192;
inline Index stream_length(Index size) { return std::clamp(size / 64, shortest_stream, 8 * shortest_stream); }

/// Whether a view's last axis is dense or broadcast.
inline bool runs_along_rows(View view) {
  return view.rank() == 0 || view.size(-1) == 1 || std::abs(view.stride(-1)) <= 1;
}

/// A Space cut into tiles of at most about `elements`. None of the views is empty.
class Tiles {
 public:
  PULLBACK_NOINLINE Tiles(std::span<const View> views, Index elements) : space_(views) {
    // A view that runs across the first one is read in squares, along its own dense axis.
    Index widest = elements;
    for (std::size_t i = 1; i < views.size() && widest == elements; ++i) {
      const Dims strides = space_.strides(i);
      const Index* dense = std::ranges::find(strides, 1);
      if (std::abs(strides[-1]) <= 1 || dense == strides.end()) continue;
      space_.swap_axes(dense - strides.begin(), -2);
      widest = std::max<Index>(64, elements / space_.shape()[-2]);
    }
    cols_ = Chunks::balanced(space_.shape()[-1], widest, 64);
    rows_ = Chunks::balanced(space_.shape()[-2], elements / cols_.size(0), widest == elements ? 1 : 16);
  }

  Index count() const { return space_.planes() * rows_.count() * cols_.count(); }
  Index most_elements() const { return rows_.size(0) * cols_.size(0); }

  struct Place {
    Index plane, first_row, rows, first_col, cols;
  };

  Place place(Index tile) const {
    const Index across = cols_.count(), down = rows_.count();
    const Index i = tile / across % down, j = tile % across;
    return {tile / across / down, rows_.begin(i), rows_.size(i), cols_.begin(j), cols_.size(j)};
  }

  Matrix of(std::size_t view, const Place& at) const {
    Matrix tile = space_.plane(view, at.plane);
    tile.data = tile.at(at.first_row, at.first_col);
    tile.rows = at.rows;
    tile.cols = at.cols;
    return tile;
  }

 private:
  Space space_;
  Chunks rows_{}, cols_{};
};

/// Views that agree in shape except along one axis, as batches of neighbouring lines along it. None is empty.
template <std::size_t Count>
class LineBatches {
 public:
  LineBatches(const std::array<View, Count>& views, int axis, Index most_per_batch)
      : views_(views), axis_(axis), space_(starts()), batches_(Chunks::balanced(space_.shape()[-1], most_per_batch)) {}
  LineBatches(const LineBatches&) = delete;
  LineBatches& operator=(const LineBatches&) = delete;

  Index batches() const { return space_.planes() * space_.shape()[-2] * batches_.count(); }
  Index most_per_batch() const { return batches_.size(0); }

  /// A batch of one view, with a line in each row.
  Matrix of(std::size_t view, Index batch) const {
    const Index run = batch % batches_.count(), row = batch / batches_.count(), rows = space_.shape()[-2];
    const Matrix plane = space_.plane(view, row / rows);
    return {plane.at(row % rows, batches_.begin(run)),
            plane.type,
            batches_.size(run),
            views_[view].size(axis_),
            plane.col_stride,
            views_[view].stride(axis_)};
  }

 private:
  std::span<const View> starts() {
    for (std::size_t i = 0; i < Count; ++i) {
      layouts_[i] = views_[i].layout->without(axis_);
      starts_[i] = {views_[i].data, views_[i].type, &layouts_[i]};
    }
    return starts_;
  }

  std::array<View, Count> views_;
  int axis_;
  std::array<Layout, Count> layouts_;
  std::array<View, Count> starts_;
  Space space_;
  Chunks batches_;
};

/// A view as a list of rows along one axis, in row-major order of the others.
class Rows {
 public:
  explicit Rows(View view, Index axis = -1) : data_(view.data), type_(view.type) {
    if (!view) return;
    width_ = view.size(axis);
    step_ = view.stride(axis);
    others_ = view.layout->without(axis);
    count_ = others_.shape.product();
    if (const std::optional<Layout> flat = others_.reshaped({count_})) others_ = *flat;
  }

  Index count() const { return count_; }
  Index width() const { return width_; }

  Matrix operator[](Index i) const {
    const Index offset = offset_of(i, others_.shape, others_.strides, others_.shape.size());
    return {data_ + offset * size_of(type_), type_, 1, width_, 0, step_};
  }

  /// Whether `range` can give several rows.
  bool are_evenly_spaced() const { return others_.shape.size() <= 1; }

  Matrix range(Index first, Index count) const {
    Matrix some = (*this)[first];
    if (count > 1) some.rows = count, some.row_stride = others_.strides[0];
    return some;
  }

  /// Whether every row is a plain array of T.
  template <Element T>
  bool holds() const {
    return type_ == dtype_of<T> && (step_ == 1 || width_ == 1);
  }

  /// Where to compute row i: in place, or in `buffer`. Pass the result to `write` when it is filled.
  template <Element W>
  W* target(Index i, W* buffer) const {
    return holds<W>() ? reinterpret_cast<W*>((*this)[i].data) : buffer;
  }

  template <Element W>
  void write(Index i, const W* filled) const {
    if (!holds<W>()) copy(Matrix::of(filled, 1, width_, 0), (*this)[i]);
  }

 private:
  std::byte* data_;
  DType type_;
  Index count_ = 0, width_ = 0, step_ = 1;
  Layout others_;
};

/// to = from, broadcast and converted.
PULLBACK_NOINLINE inline void copy(View from, View to) {
  if (const Index size = to.layout->row_major_size(); size > 0 && size <= shortest_stream) {
    if (const Index given = from.layout->row_major_size(); given == size || given == 1)
      return copy(Matrix{from.data, from.type, 1, size, 0, given == size ? 1 : 0}, Matrix{to.data, to.type, 1, size});
  }
  if (to.size() == 0) return;
  const std::array views{to, from};
  const Tiles tiles(views, runs_along_rows(from) && runs_along_rows(to) ? stream_length(to.size()) : shortest_stream);
  Crew(tiles.count(), to.size() / 4).run([&](Index tile, int) {
    const Tiles::Place at = tiles.place(tile);
    copy(tiles.of(1, at), tiles.of(0, at));
  });
}

/// The elements of a view in row-major order, converted to T.
template <Element T>
void copy_to_array(View from, T* to) {
  const Layout layout = Layout::row_major(from.shape());
  copy(from, {reinterpret_cast<std::byte*>(to), dtype_of<T>, &layout});
}

}  // namespace pullback::cpu::inline PULLBACK_ISA
