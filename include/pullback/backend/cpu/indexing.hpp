// Gather and scatter. An index that is constant along rows, as in an embedding, moves whole rows at a time.
#pragma once

#include <pullback/backend/cpu/reduce.hpp>

namespace pullback::cpu::inline PULLBACK_ISA {

/// An index tensor as element offsets along one axis of another, each checked once however often it is broadcast.
class Offsets {
 public:
  Offsets(std::string_view op, View index, View indexed, int axis)
      : layout_(distinct(index)), offsets_(layout_.shape.product()) {
    const Layout source{layout_.shape, index.layout->strides};
    copy(View{index.data, index.type, &source}, view());
    const Index count = layout_.shape.product(), size = indexed.size(axis), stride = indexed.stride(axis);
    for (Index i = 0; i < count; ++i) {
      if (offsets_[i] < 0 || offsets_[i] >= size)
        fail(op, "index ", offsets_[i], " at position ", i, " is out of range for axis ", axis, " of ",
             indexed.shape());
      offsets_[i] *= stride;
    }
    layout_ = layout_.broadcast(index.shape());
  }

  View view() const { return {reinterpret_cast<std::byte*>(offsets_.data()), DType::Int64, &layout_}; }

 private:
  static Layout distinct(View index) {
    Shape shape = index.shape();
    for (int axis = 0; axis < shape.size(); ++axis)
      if (index.stride(axis) == 0) shape[axis] = std::min<Index>(shape[axis], 1);
    return Layout::row_major(shape);
  }

  Layout layout_;
  Scratch<Index> offsets_;
};

/// `index` has the shape of `out`. So has `in`, except along `axis`.
inline void gather(std::string_view op, View in, int axis, View index, View out) {
  const Offsets offsets(op, index, in, axis);
  if (out.size() == 0) return;
  const Layout starts{out.shape(), in.layout->strides.with(axis, 0)};
  const std::array views{out, offsets.view(), View{in.data, in.type, &starts}};
  const Tiles tiles(views, 4096);
  const Crew crew(tiles.count(), out.size() / 2);
  const PerWorker<std::int64_t> buffers(crew, tiles.most_elements());
  crew.run([&](Index tile, int worker) {
    const Tiles::Place at = tiles.place(tile);
    const Matrix to = tiles.of(0, at), where = tiles.of(1, at), from = tiles.of(2, at);
    if (where.col_stride == 0) {
      for (Index i = 0; i < at.rows; ++i) {
        Matrix row = from.row_range(i, 1);
        row.data += *where.row<Index>(i) * size_of(in.type);
        copy(row, to.row_range(i, 1));
      }
      return;
    }
    with_element(in.type, [&]<class T>(T) {
      T* const picked = reinterpret_cast<T*>(buffers[worker]);
      for (Index i = 0; i < at.rows; ++i) {
        const T* source = from.row<T>(i);
        const Index* offset = where.row<Index>(i);
        for (Index j = 0; j < at.cols; ++j)
          picked[i * at.cols + j] = source[j * from.col_stride + offset[j * where.col_stride]];
      }
      copy(Matrix::of(picked, at.rows, at.cols, at.cols), to);
    });
  });
}

/// `index` has the shape of `in`. So has `out`, which holds W, except along `axis`.
template <Element W>
void scatter_add(std::string_view op, View in, int axis, View index, View out) {
  const Offsets offsets(op, index, out, axis);
  if (in.size() == 0) return;
  // Each task takes a few whole lines along the axis, so no two add to one element, and the order is fixed.
  const View where = offsets.view();
  const std::array firsts{out.layout->without(axis), in.layout->without(axis), where.layout->without(axis)};
  const std::array views{View{out.data, out.type, &firsts[0]}, View{in.data, in.type, &firsts[1]},
                         View{where.data, where.type, &firsts[2]}};
  const Index length = in.size(axis), cycles = in.size();
  const Tiles tiles(views, std::clamp<Index>(firsts[0].shape.product() / threads_for(cycles), 64, 1024));
  const Crew crew(tiles.count(), cycles);
  const Index steps = std::max<Index>(4096 / tiles.most_elements(), 1);
  const PerWorker<W> buffers(crew, steps * tiles.most_elements());
  crew.run([&](Index tile, int worker) {
    const Tiles::Place at = tiles.place(tile);
    const Matrix to = tiles.of(0, at), from = tiles.of(1, at), places = tiles.of(2, at);
    for (Index i = 0; i < at.rows; ++i) {
      const Matrix lines{from.at(i, 0), in.type, length, at.cols, in.stride(axis), from.col_stride};
      W* const target = to.row<W>(i);
      for (Index first = 0; first < length; first += steps) {
        const Matrix block = as_plain(lines.row_range(first, std::min(steps, length - first)), buffers[worker]);
        for (Index step = 0; step < block.rows; ++step) {
          const W* values = block.row<W>(step);
          const Index* offset = places.row<Index>(i) + (first + step) * where.stride(axis);
          if (places.col_stride == 0 && to.col_stride == 1) {
            combine_row<Reduction::Sum>(target + *offset, values, at.cols);
          } else {
            for (Index j = 0; j < at.cols; ++j) target[j * to.col_stride + offset[j * places.col_stride]] += values[j];
          }
        }
      }
    }
  });
}

}  // namespace pullback::cpu::inline PULLBACK_ISA
