// Gather and scatter. An index that is constant along rows, as in an embedding, moves whole rows at a time.
#pragma once

#include <atomic>
#include <pullback/backend/cpu/reduce.hpp>
#include <pullback/backend/plans/ids.hpp>

namespace pullback::cpu::inline PULLBACK_ISA {
namespace indexing_detail {

/// Calls `f(I{})` with the type of an index.
template <class F>
void with_index(DType type, const F& f) {
  type == DType::Int32 ? f(std::int32_t{}) : f(std::int64_t{});
}

/// Throws for the first index that is out of range. Each is checked once, however often it is broadcast.
inline void check_range(std::string_view op, View index, View indexed, int axis) {
  Layout distinct = *index.layout;
  for (int i = 0; i < index.rank(); ++i)
    if (index.stride(i) == 0) distinct.shape[i] = std::min<Index>(index.size(i), 1);
  const std::array views{View{index.data, index.type, &distinct}};
  const Index count = views[0].size(), size = indexed.size(axis);
  if (count == 0) return;
  const Tiles tiles(views, 16384);
  std::atomic<bool> is_valid = true;
  Crew(tiles.count(), count / 4).run([&](Index tile, int) {
    const Matrix ids = tiles.of(0, tiles.place(tile));
    with_index(ids.type, [&]<class I>(I) {
      std::make_unsigned_t<I> greatest = 0;  // a negative index counts as a huge one
      for (Index i = 0; i < ids.rows; ++i) {
        const auto* const row = ids.row<decltype(greatest)>(i);
        if (ids.col_stride == 1)
          for_each_index<bool>(ids.cols, [&](Index j) { greatest = std::max(greatest, row[j]); });
        else
          for (Index j = 0; j < ids.cols; ++j) greatest = std::max(greatest, row[j * ids.col_stride]);
      }
      if (!std::in_range<I>(greatest) || std::cmp_greater_equal(greatest, size)) is_valid = false;
    });
  });
  if (is_valid) return;
  const Scratch<Index> all(count);
  copy_to_array(views[0], all.data());
  const Index* bad = std::find_if(all.data(), all.data() + count, [size](Index id) { return id < 0 || id >= size; });
  detail::fail_index(op, *bad, bad - all.data(), axis, indexed.shape());
}

inline Index id_at(const Matrix& ids, Index row, Index col) {
  const std::byte* id = ids.at(row, col);
  return ids.type == DType::Int32 ? *reinterpret_cast<const std::int32_t*>(id) : *reinterpret_cast<const Index*>(id);
}

/// Calls `f(j)` for each j below `count`, in order. A step this short would be outweighed by its loop.
template <class F>
PULLBACK_INLINE void in_fours(Index count, const F& f) {
  Index j = 0;
  for (; j + 4 <= count; j += 4) f(j), f(j + 1), f(j + 2), f(j + 3);
  for (; j < count; ++j) f(j);
}

/// to[i, j] = the element `stride` ids[i, j] on from from[i, j], for elements of `Bytes`. `to` has dense rows.
template <std::size_t Bytes, class I>
void pick(const Matrix& from, Index stride, const Matrix& ids, const Matrix& to) {
  const Index cols = to.cols, step = from.col_stride, id_step = ids.col_stride;
  for (Index i = 0; i < to.rows; ++i) {
    const auto* const source = from.row<std::array<std::byte, Bytes>>(i);
    auto* const target = to.row<std::array<std::byte, Bytes>>(i);
    const I* const id = ids.row<I>(i);
    if (step == 0 && stride == 1 && id_step == 1) {
      in_fours(cols, [&](Index j) { target[j] = source[id[j]]; });
    } else {
      for (Index j = 0; j < cols; ++j) target[j] = source[j * step + id[j * id_step] * stride];
    }
  }
}

/// Adds values[i, j] to the element `stride` ids[i, j] on from to[i, j], in row-major order.
template <class W, class I>
void add_each(const Matrix& values, const Matrix& ids, const Matrix& to, Index stride) {
  const Index cols = values.cols, step = to.col_stride, id_step = ids.col_stride;
  for (Index i = 0; i < values.rows; ++i) {
    const W* const value = values.row<W>(i);
    const I* const id = ids.row<I>(i);
    W* const target = to.row<W>(i);
    if (step == 0 && stride == 1 && id_step == 1) {
      in_fours(cols, [&](Index j) { target[id[j]] += value[j]; });
    } else {
      for (Index j = 0; j < cols; ++j) target[j * step + id[j * id_step] * stride] += value[j];
    }
  }
}

/// Adds row i of `values` to row ids[i, 0] of `to`, if that is from `first` up to `last`. `buffer` holds a row.
template <class W>
void add_rows(const Matrix& values, const Matrix& ids, const Matrix& to, Index first, Index last, W* buffer) {
  for (Index i = 0; i < values.rows; ++i) {
    const Index id = id_at(ids, i, 0);
    if (id < first || id >= last) continue;
    if constexpr (std::same_as<W, float>) {
      if (values.is_plain(DType::BFloat16)) {
        combine_row<Reduction::Sum>(to.row<W>(id), values.row<bfloat16>(i), values.cols);
        continue;
      }
    }
    const Matrix row = as_plain(values.row_range(i, 1), buffer);
    combine_row<Reduction::Sum>(to.row<W>(id), row.row<W>(0), values.cols);
  }
}

}  // namespace indexing_detail

/// `index` has the shape of `out`. So has `in`, except along `axis`.
inline void gather(std::string_view op, View in, int axis, View index, View out) {
  using namespace indexing_detail;
  check_range(op, index, in, axis);
  if (out.size() == 0) return;
  const Index stride = in.stride(axis), bytes = size_of(in.type);
  const Layout starts{out.shape(), in.layout->strides.with(axis, 0)};
  const std::array<View, 3> views{out, index, View{in.data, in.type, &starts}};
  const bool is_direct = in.type == out.type && out.layout->is_row_major();
  const Tiles tiles(views, is_direct ? stream_length(out.size()) : shortest_stream);
  const Crew crew(tiles.count(), out.size() / 2);
  const PerWorker<std::byte> buffers(crew, is_direct ? 0 : tiles.most_elements() * bytes);
  crew.run([&](Index tile, int worker) {
    const Tiles::Place at = tiles.place(tile);
    const Matrix to = tiles.of(0, at), ids = tiles.of(1, at), from = tiles.of(2, at);
    if (ids.col_stride == 0) {
      for (Index i = 0; i < at.rows; ++i) {
        Matrix row = from.row_range(i, 1);
        row.data += id_at(ids, i, 0) * stride * bytes;
        if (is_direct && row.has_dense_rows()) copy_bytes(row.data, to.at(i, 0), at.cols * bytes);
        else copy(row, to.row_range(i, 1));
      }
      return;
    }
    const Matrix picked = is_direct ? to : Matrix{buffers[worker], in.type, at.rows, at.cols, at.cols};
    with_index(index.type, [&]<class I>(I) {
      (bytes == 1   ? pick<1, I>
       : bytes == 2 ? pick<2, I>
       : bytes == 4 ? pick<4, I>
                    : pick<8, I>)(from, stride, ids, picked);
    });
    if (!is_direct) copy(picked, to);
  });
}

/// `index` has the shape of `in`. So has `out`, which holds W, except along `axis`.
template <Element W>
void scatter_add(std::string_view op, View in, int axis, View index, View out) {
  using namespace indexing_detail;
  check_range(op, index, out, axis);
  if (in.size() == 0) return;
  // A task takes whole lines along the axis, so no two add to one element, and the order is fixed.
  constexpr Index block = 4096;
  const Index length = in.size(axis), stride = out.stride(axis), cycles = in.size();
  const bool is_along = std::abs(stride) < 4, moves_rows = !is_along && index.stride(-1) == 0 && axis != in.rank() - 1;
  const Index share = std::clamp<Index>(in.size() / length / threads_for(cycles), 64, block);
  const LineBatches lines(std::array{out, in, index}, axis, is_along ? block / length : moves_rows ? block : share);
  // Whole rows are better shared out by their targets than cut into pieces.
  const Matrix shape = lines.of(0, 0);
  const bool by_rows = moves_rows && shape.row_stride == 1 && lines.of(2, 0).row_stride == 0;
  const Chunks owners =
      Chunks::balanced(shape.cols, ceil_div(shape.cols, by_rows && shape.rows >= 64 ? threads_for(cycles) : 1));
  const Crew crew(lines.batches() * owners.count(), cycles);
  const PerWorker<W> buffers(crew, std::min(block, in.size()));
  crew.run([&](Index task, int worker) {
    const Index batch = task / owners.count(), owner = task % owners.count();
    Matrix to = lines.of(0, batch);
    const Matrix from = lines.of(1, batch), ids = lines.of(2, batch);
    if (by_rows)
      return add_rows(from.transposed(), ids.transposed(), to.transposed(), owners.begin(owner), owners.end(owner),
                      buffers[worker]);
    to.col_stride = 0;
    for (Index first = 0, steps = block / to.rows; first < length; first += steps) {
      const auto part = [&](const Matrix& whole) {
        const Matrix some = whole.col_range(first, std::min(steps, length - first));
        return is_along ? some : some.transposed();
      };
      with_index(index.type, [&]<class I>(I) {
        add_each<W, I>(as_plain(part(from), buffers[worker]), part(ids), part(to), stride);
      });
    }
  });
}

}  // namespace pullback::cpu::inline PULLBACK_ISA
