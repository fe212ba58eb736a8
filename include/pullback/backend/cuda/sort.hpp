// Sorting along an axis, and grouping rows by id.
#pragma once

#include <bit>
#include <pullback/backend/cuda/elementwise.hpp>
#include <pullback/backend/cuda/ids.hpp>

namespace pullback::cuda {

/// Items in stable order of their keys.
template <class Key = std::uint64_t>
class Sorting {
 public:
  /// Item i is the number i, and has the key `key_of(i)`, which is at most `most`.
  template <class F>
  Sorting(std::string_view op, Index count, Key most, const F& key_of) : count_(checked(op, count)) {
    sort(most, Numbered<F>{key_of, nullptr});
  }

  /// Sorts the items again, by another key.
  template <class F>
  void sort_again(Key most, const F& key_of) {
    sort(most, Numbered<F>{key_of, items()});
  }

  const Key* keys() const { return keys_.as<Key>(); }
  const std::int32_t* items() const { return items_.as<std::int32_t>(); }
  View item_view() const { return items_.view(); }

  template <class F>
  struct Numbered {
    F key_of;
    const std::int32_t* order;
    Key* keys = nullptr;
    std::int32_t* items = nullptr;

    PULLBACK_DEVICE void operator()(Index i) const {
      items[i] = order != nullptr ? order[i] : static_cast<std::int32_t>(i);
      keys[i] = static_cast<Key>(key_of(Index{items[i]}));
    }
  };

 private:
  static int checked(std::string_view op, Index count) {
    if (!std::in_range<int>(count)) fail(op, "the GPU sorts fewer than 2^31 elements, but there are ", count);
    return static_cast<int>(count);
  }

  template <class F>
  void sort(Key most, Numbered<F> pairs) {
    if (count_ == 0) return;
    const Buffer keys({count_}, DType::Int64), items({count_}, DType::Int32);
    pairs.keys = keys.as<Key>(), pairs.items = items.as<std::int32_t>();
    for_each(count_, pairs);
    sort_pairs(pairs.keys, pairs.items, keys_.as<Key>(), items_.as<std::int32_t>(), count_,
               static_cast<int>(std::bit_width(most | 1)));
  }

  int count_;
  Buffer keys_{{count_}, DType::Int64}, items_{{count_}, DType::Int32};
};

/// The bits that `sort_key` may set.
template <class W>
inline constexpr std::uint64_t all_key_bits = ~std::uint64_t{0} >> (sizeof(W) == 8 ? 0 : 32);

/// An unsigned number that sorts as `x` does. The two zeros are equal, and NaN is the greatest.
template <class W>
PULLBACK_DEVICE std::uint64_t sort_key(W x, bool descending) {
  using Bits = std::conditional_t<sizeof(W) == 8, std::uint64_t, std::uint32_t>;
  constexpr Bits sign = Bits{1} << (8 * sizeof(Bits) - 1);
  Bits bits = 0;
  if constexpr (Wide<W>) {
    if (x != 0) memcpy(&bits, &x, sizeof(x));
    bits = x != x ? ~Bits{0} : (bits & sign) != 0 ? ~bits : bits | sign;
  } else {
    bits = static_cast<Bits>(x) ^ sign;
  }
  return descending ? ~bits : bits;
}

template <class W>
void argsort(View in, int axis, bool descending, View out) {
  if (out.size() == 0) return;
  const Rows values(in, axis), positions(out, axis);
  const Index width = values.width(), kept = positions.width();
  const auto key_of = [=] PULLBACK_DEVICE(Index i) {
    const Division place = divide(i, width);
    return sort_key(values[place.quotient].get<W>(place.remainder), descending);
  };
  // In short rows, as in routing, each element finds its place by counting those that come before it.
  constexpr Index short_row = 256;
  if (width <= short_row) {
    return for_each(in.size(), [=] PULLBACK_DEVICE(Index i) {
      const Division place = divide(i, width);
      const Row row = values[place.quotient];
      const std::uint64_t own = key_of(i);
      Index before = 0;
      for (Index j = 0; j < width && before < kept; ++j) {
        const std::uint64_t other = sort_key(row.get<W>(j), descending);
        before += other < own || (other == own && j < place.remainder) ? 1 : 0;
      }
      if (before < kept) positions[place.quotient].set(before, static_cast<std::int32_t>(place.remainder));
    });
  }
  Sorting<> sorting("sort", in.size(), all_key_bits<W>, key_of);
  if (values.count() > 1)
    sorting.sort_again(to_size(values.count() - 1), [=] PULLBACK_DEVICE(Index i) { return i / width; });
  const std::int32_t* const items = sorting.items();
  for_each(out.size(), [=] PULLBACK_DEVICE(Index i) {
    const Division place = divide(i, kept);
    const Index first = place.quotient * width;
    positions[place.quotient].set(place.remainder, static_cast<std::int32_t>(items[first + place.remainder] - first));
  });
}

/// The first i below `count` for which `is_past(i)`, or else `count`. It is true from there on.
template <class F>
PULLBACK_DEVICE Index first_past(Index count, const F& is_past) {
  Index low = 0;
  while (low < count) {
    const Index middle = (low + count) / 2;
    if (is_past(middle)) count = middle;
    else low = middle + 1;
  }
  return low;
}

/// A row with a bad id joins the first group, so that whatever runs before the next wait stays in bounds.
template <class Key = std::uint64_t>
void group(std::string_view op, View ids, Index first, GroupsView groups) {
  const Index rows = ids.size(0), count = groups.offsets.size(0) - 1;
  const IdCheck check{Rule{Rule::Kind::Group, first, first + count}.of(op)};
  const Row id_of = Row::of(ids);
  const Sorting<Key> sorting(op, rows, to_size(count), [=] PULLBACK_DEVICE(Index row) {
    const auto id = id_of.get<Index>(row);
    return check.accepts(id, row) ? id - first : 0;
  });
  if (count == 0) wait();  // there is no first group
  copy(sorting.item_view(), groups.order);
  const Key* const keys = sorting.keys();
  auto* const offsets = groups.offsets.as<std::int32_t>();
  for_each(count + 1, [=] PULLBACK_DEVICE(Index g) {
    offsets[g] = static_cast<std::int32_t>(first_past(rows, [&](Index i) { return keys[i] >= to_size(g); }));
  });
  IdCheck::settle();
}

}  // namespace pullback::cuda
