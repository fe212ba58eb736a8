// Gather and scatter. A bad index reads zero and writes nothing.
#pragma once

#include <pullback/backend/cuda/sort.hpp>

namespace pullback::cuda {

/// An index tensor, split into the axes along which it varies and those along which it is only repeated.
struct Indexing {
  Shape distinct, repeated;
  IdCheck check;

  Indexing(std::string_view op, View index, View indexed, int axis)
      : distinct(index.shape()),
        repeated(Shape::filled(index.rank(), 1)),
        check{Rule{Rule::Kind::Position, 0, indexed.size(axis), axis, indexed.shape()}.of(op)} {
    for (int other = 0; other < index.rank(); ++other)
      if (other != axis && index.stride(other) == 0 && index.size(other) > 1)
        std::swap(distinct[other], repeated[other]);
  }

  /// Strides whose offsets number the distinct indices, as messages do.
  Dims numbering() const { return Layout::row_major(distinct).broadcast(distinct).strides; }
};

template <class W>
void gather_as(std::string_view op, View in, int axis, View index, View out) {
  const Indexing indexing(op, index, in, axis);
  const auto space = Space<4>::in_memory_order(out.shape(), {out.layout->strides, index.layout->strides,
                                                             in.layout->strides.with(axis, 0), indexing.numbering()});
  const Elements from = Elements::of(in), ids = Elements::of(index), to = Elements::of(out);
  const Index stride = in.stride(axis);
  const IdCheck check = indexing.check;
  for_each(space.count, [=] PULLBACK_DEVICE(Index i) {
    const std::array<Index, 4> at = space.offsets(i);
    const auto id = ids.get<Index>(at[1]);
    to.set(at[0], check.accepts(id, at[3]) ? from.get<W>(at[2] + id * stride) : W{0});
  });
  IdCheck::settle();
}

/// `index` has the shape of `out`. So has `in`, except along `axis`.
inline void gather(std::string_view op, View in, int axis, View index, View out) {
  with_carrier(in.type, out.type, [&]<class W>(W) { gather_as<W>(op, in, axis, index, out); });
}

/// `index` has the shape of `in`. So has `out`, except along `axis`. The indices are sorted by where they point, and
/// one thread adds all that goes to one element, in index order: atomic additions would give other bits on each run.
template <class W>
void scatter_add(std::string_view op, View in, int axis, View index, View out) {
  if (in.size() == 0) return;
  const Indexing indexing(op, index, out, axis);
  const Dims out_starts = out.layout->strides.with(axis, 0);
  const Shape lines = indexing.distinct.with(axis, 1);
  const Space<4> entries(indexing.distinct, {in.layout->strides, out_starts, index.layout->strides,
                                             Layout::row_major(lines).broadcast(lines).strides});
  const auto repeats = Space<2>::in_memory_order(indexing.repeated, {in.layout->strides, out_starts});
  const Elements from = Elements::of(in), ids = Elements::of(index), to = Elements::of(out);
  const Index size = out.size(axis), stride = out.stride(axis), nowhere = lines.product() * size;
  const IdCheck check = indexing.check;

  const Sorting<> sorting(op, entries.count, to_size(nowhere), [=] PULLBACK_DEVICE(Index i) {
    const std::array<Index, 4> at = entries.offsets(i);
    const auto id = ids.get<Index>(at[2]);
    return check.accepts(id, i) ? at[3] * size + id : nowhere;
  });
  IdCheck::settle();
  const std::uint64_t* const keys = sorting.keys();
  const std::int32_t* const items = sorting.items();
  for_each(entries.count * repeats.count, [=] PULLBACK_DEVICE(Index thread) {
    const Division place = divide(thread, repeats.count);
    const Index first = place.quotient;
    if (keys[first] == to_size(nowhere) || (first > 0 && keys[first - 1] == keys[first])) return;
    const std::array<Index, 2> shift = repeats.offsets(place.remainder);
    const std::array<Index, 4> at = entries.offsets(items[first]);
    const Index target = shift[1] + at[1] + ids.get<Index>(at[2]) * stride;
    W total = to.get<W>(target);
    for (Index i = first; i < entries.count && keys[i] == keys[first]; ++i)
      total += from.get<W>(shift[0] + entries.offsets(items[i])[0]);
    to.set(target, total);
  });
}

}  // namespace pullback::cuda
