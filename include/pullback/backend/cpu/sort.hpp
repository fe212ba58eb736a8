// Sorting along an axis, and grouping rows by id.
#pragma once

#include <bit>
#include <numeric>
#include <pullback/backend/cpu/tiles.hpp>
#include <pullback/backend/plans/ids.hpp>
#include <pullback/core/backend.hpp>

namespace pullback::cpu::inline PULLBACK_ISA {

namespace sort_detail {

template <Element W>
using Key = std::conditional_t<sizeof(W) == 8, std::uint64_t, std::uint32_t>;

/// An unsigned integer in the same order as the value, with both zeros equal and NaN the greatest.
template <Element W>
Key<W> key_of(W value) {
  using K = Key<W>;
  constexpr int top = std::numeric_limits<K>::digits - 1;
  if constexpr (Wide<W>) {
    const auto bits = std::bit_cast<K>(value + W{0});
    return value != value ? ~K{0} : bits ^ (K{1} << top | (K{0} - (bits >> top)));
  } else {
    return static_cast<K>(value) ^ K { 1 } << top;
  }
}

/// Keys, the positions that they came from, and as much room again for each. A register past the keys can be read.
template <class K>
struct Entries {
  K *keys, *spare_keys;
  std::int32_t *places, *spare_places;

  void swap_with_spares() { std::swap(keys, spare_keys), std::swap(places, spare_places); }

  /// A stable sort, with no branch that depends on the keys' order.
  PULLBACK_NOINLINE void sort(Index count) {
    constexpr Index few = 48 + 8 * Raw<K>::size;  // up to here, comparing all pairs in vectors is quicker
    if (count <= few) return sort_by_counting_lesser(count);
    std::array<std::array<std::uint32_t, 256>, sizeof(K)> starts{};
    const auto digit = [](K key, std::size_t place) { return static_cast<std::uint8_t>(key >> 8 * place); };
    for (Index i = 0; i < count; ++i) {
      PULLBACK_UNROLL
      for (std::size_t place = 0; place < sizeof(K); ++place) ++starts[place][digit(keys[i], place)];
    }
    for (std::size_t place = 0; place < sizeof(K); ++place) {
      auto& next = starts[place];
      if (next[digit(keys[0], place)] == count) continue;
      std::exclusive_scan(next.begin(), next.end(), next.begin(), 0U);
      for (Index i = 0; i < count; ++i) {
        const K key = keys[i];
        const std::uint32_t target = next[digit(key, place)]++;
        spare_keys[target] = key, spare_places[target] = places[i];
      }
      swap_with_spares();
    }
  }

  /// Keeps, in order, a few entries that include the `kept` least, and returns how many. Of the least keys of several
  /// interleaved groups, the `kept`-th is no less than any that is wanted.
  Index shortlist(Index count, Index kept) {
    const Index groups = round_up(2 * kept, run);
    if (count <= 2 * groups) return std::iota(places, places + count, 0), count;
    K* const least = spare_keys;
    std::copy_n(keys, groups, least);
    for (Index first = groups; first < count; first += groups) {
      const K* const next = keys + std::min(first, count - groups);
      const Index fresh = first - (next - keys);  // the last step overlaps the one before
      for_each_index<K>(groups - fresh,
                        [&](Index j) { least[fresh + j] = std::min(least[fresh + j], next[fresh + j]); });
    }
    Entries leaders{least, least + groups, places, spare_places};  // their places are of no interest
    if (kept > 1) leaders.sort(groups);
    const K bound = kept > 1 ? leaders.keys[kept - 1] : *std::min_element(least, least + groups);
    Index found = 0;
    for (Index first = 0; first < count; first += run) {
      const Index last = std::min(first + run, count);
      if (last == first + run && !has_at_most(keys + first, bound)) continue;
      for (Index i = first; i < last; ++i) {
        const K key = keys[i];
        keys[found] = key, places[found] = static_cast<std::int32_t>(i);
        found += key <= bound ? 1 : 0;
      }
    }
    return found;
  }

 private:
  static constexpr Index run = 16;

  static bool has_at_most(const K* some, K bound) {
    using Run = Words<std::conditional_t<sizeof(K) == 8, double, float>>;
    Run hits{};
    for (std::size_t j = 0; j < run; j += sizeof(Run) / sizeof(K)) {
      Run part;
      std::memcpy(&part, some + j, sizeof(part));
      hits |= __builtin_bit_cast(Run, part <= bound);
    }
    const Pack<float> flags = from_bits<float>(__builtin_bit_cast(Words<float>, hits));
    return any_lane(flags != flags);  // all ones is a NaN
  }

  void sort_by_counting_lesser(Index count) {
    using Vector = typename Raw<K>::Vector;
    for (Index first = 0; first < count; first += Raw<K>::size) {
      const Index last = std::min(first + Raw<K>::size, count);
      const Vector own = Raw<K>::load(keys + first).v;
      Vector ranks{}, lane;
      for (Index i = 0; i < Raw<K>::size; ++i) lane[i] = static_cast<K>(i);
      // Of equal keys, the earlier is the lesser.
      for (Index j = 0; j < first; ++j) ranks = keys[j] <= own ? ranks + 1 : ranks;
      for (Index j = first; j < last; ++j)
        ranks -= __builtin_bit_cast(Vector, (keys[j] < own) | ((keys[j] == own) & (static_cast<K>(j - first) < lane)));
      for (Index j = last; j < count; ++j) ranks = keys[j] < own ? ranks + 1 : ranks;
      for (Index i = first; i < last; ++i) {
        const K rank = ranks[i - first];
        spare_keys[rank] = keys[i], spare_places[rank] = places[i];
      }
    }
    swap_with_spares();
  }
};

/// Picks the first `kept` values one at a time, with no branch that depends on them: the way to take a few experts
/// from a short row. Gives up if there is a NaN.
template <Wide W>
bool pick_in_packs(const W* values, Index count, Index kept, bool descending, std::int32_t* places) {
  using P = Pack<W>;
  constexpr W infinity = std::numeric_limits<W>::infinity();
  for (Index j = 0; j < count; j += lanes<W>)
    if (const P x = load(values + j, count - j); any_lane(x != x)) return false;
  const W sign = descending ? 1 : -1;
  W last = infinity, last_position = -1;
  for (Index i = 0; i < kept; ++i) {
    // Each lane finds its best among the values that come after the last pick.
    P best = -infinity, best_position = infinity, position = P::ramp(0);
    for (Index j = 0; j < count; j += lanes<W>, position += lanes<W>) {
      const P x = load(values + j, count - j, -sign * infinity) * sign;
      const Mask<W> is_left = x < last || (x == last && position > last_position);
      const Mask<W> is_better = is_left && (x > best || best_position == infinity);
      best = select(is_better, x, best);
      best_position = select(is_better, position, best_position);
    }
    last = max_of_lanes(best);
    last_position = min_of_lanes(select(best == last, best_position, infinity));
    places[i] = static_cast<std::int32_t>(last_position);
  }
  return true;
}

}  // namespace sort_detail

template <Element W>
void argsort(View in, int axis, bool descending, View out) {
  using K = sort_detail::Key<W>;
  if (out.size() == 0) return;
  const Index width = in.size(axis), kept = out.size(axis);
  // Lines that lie side by side in memory are read sixteen at a time, to use whole cache lines.
  const LineBatches lines(std::array{in, out}, axis,
                          std::max<Index>(4096 / width, std::abs(in.stride(axis)) > 8 ? 16 : 1));
  const Crew crew(lines.batches(), in.size() * (4 * kept > width ? 16 : 1) + out.size() * 24);
  const PerWorker<W> buffers(crew, lines.most_per_batch() * width);
  const PerWorker<K> keys(crew, 2 * width + Raw<K>::size);
  const PerWorker<std::int32_t> places(crew, 2 * width);
  crew.run([&, width, kept](Index batch, int worker) {
    const Matrix values = as_plain(lines.of(0, batch), buffers[worker]), to = lines.of(1, batch);
    const K reversal = descending ? ~K{0} : 0;
    // Each pick is a pass over the row, and costs as much as ranking sixteen of its elements.
    const bool picks = kept <= 8 && kept * width <= 1024 && (kept <= 2 || 16 * kept <= width);
    for (Index i = 0; i < values.rows; ++i) {
      sort_detail::Entries<K> entries{keys[worker], keys[worker] + width, places[worker], places[worker] + width};
      bool is_picked = false;
      if constexpr (Wide<W>)
        is_picked = picks && sort_detail::pick_in_packs(values.row<W>(i), width, kept, descending, entries.places);
      if (!is_picked) {
        for_each_index<W>(width, [row = values.row<W>(i), key = entries.keys, reversal](Index j) {
          key[j] = sort_detail::key_of(row[j]) ^ reversal;
        });
        entries.sort(entries.shortlist(width, kept));
      }
      for (Index j = 0; j < kept; ++j) to.row<std::int32_t>(i)[j * to.col_stride] = entries.places[j];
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
      detail::fail_group_id(op, id_of(row), row, first, first + count);
    ++offsets[id_of(row) - first];
  }
  std::partial_sum(offsets, offsets + count + 1, offsets);
  // Each offset is now its group's end, and filling the group backwards leaves it at the start.
  for (Index row = rows - 1; row >= 0; --row)
    groups.order.as<std::int32_t>()[--offsets[id_of(row) - first]] = static_cast<std::int32_t>(row);
}

}  // namespace pullback::cpu::inline PULLBACK_ISA
