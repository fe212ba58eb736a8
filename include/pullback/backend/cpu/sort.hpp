// Sorting along an axis, and grouping rows by id.
#pragma once

#include <numeric>
#include <pullback/backend/cpu/tiles.hpp>
#include <pullback/core/backend.hpp>

namespace pullback::cpu::inline PULLBACK_ISA {

/// Writes the positions of the first `kept` of `count` values in sorted order. `order` has room for `count`.
template <Element W>
void sort_row(const W* values, Index count, Index kept, bool descending, std::int32_t* order) {
  const auto is_less = [](W a, W b) { return a < b || (b != b && a == a); };  // NaN is the greatest
  const auto precedes = [&](std::int32_t i, std::int32_t j) {
    const W a = values[descending ? j : i], b = values[descending ? i : j];
    return is_less(a, b) || (i < j && !is_less(b, a));
  };
  constexpr Index few = 16;
  if (kept > few) {
    std::iota(order, order + count, 0);
    std::nth_element(order, order + kept - 1, order + count, precedes);
    std::sort(order, order + kept - 1, precedes);
    return;
  }
  for (std::int32_t i = 0; i < count; ++i) {
    Index place = std::min<Index>(i, kept);
    for (; place > 0 && precedes(i, order[place - 1]); --place) order[place] = order[place - 1];
    order[place] = i;
  }
}

template <Element W>
void argsort(View in, int axis, bool descending, View out) {
  if (out.size() == 0) return;
  const Rows values(in, axis), positions(out, axis);
  const Chunks chunks = Chunks::balanced(values.count(), 2048 / values.width());
  const Crew crew(chunks.count(), 8 * in.size());
  const PerWorker<W> buffers(crew, values.width());
  const PerWorker<std::int32_t> orders(crew, values.width());
  crew.run([&](Index chunk, int worker) {
    for (Index i = chunks.begin(chunk); i < chunks.end(chunk); ++i) {
      sort_row(values.read(i, buffers[worker]), values.width(), positions.width(), descending, orders[worker]);
      std::int32_t* target = positions.target(i, orders[worker]);
      if (target != orders[worker]) std::copy_n(orders[worker], positions.width(), target);
      positions.write(i, target);
    }
  });
}

/// A counting sort of the row numbers by `ids` [M] less `first`.
inline void group(std::string_view op, View ids, Index first, GroupsView groups) {
  const Index rows = ids.size(0), count = groups.offsets.size(0) - 1;
  const auto id_of = [&](Index row) { return ids.as<std::int32_t>()[row * ids.stride(0)]; };
  auto* const offsets = groups.offsets.as<std::int32_t>();
  std::fill_n(offsets, count + 1, 0);
  for (Index row = 0; row < rows; ++row) {
    if (id_of(row) < first || id_of(row) >= first + count)
      fail(op, "row ", row, " has id ", id_of(row), ", but the ids here run from ", first, " to ", first + count - 1);
    ++offsets[id_of(row) - first];
  }
  std::partial_sum(offsets, offsets + count + 1, offsets);
  // Each offset is now its group's end, and filling the group backwards leaves it at the start.
  for (Index row = rows - 1; row >= 0; --row)
    groups.order.as<std::int32_t>()[--offsets[id_of(row) - first]] = static_cast<std::int32_t>(row);
}

}  // namespace pullback::cpu::inline PULLBACK_ISA
