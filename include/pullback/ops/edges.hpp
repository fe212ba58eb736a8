// Edge lists for sparse attention, and builders for the usual patterns.
#pragma once

#include <pullback/autodiff/primitives.hpp>
#include <pullback/backend/plans/ids.hpp>
#include <vector>

namespace pullback {
namespace detail {

/// Each value once, in ascending order.
template <class B>
auto distinct(const Tensor<Index, B>& values) {
  auto sorted = sort(values).values.to_vector();
  sorted.erase(std::unique(sorted.begin(), sorted.end()), sorted.end());
  return sorted;
}

}  // namespace detail

/// Which keys each query attends to. Sorted once, by both ends, so keep one for as long as the pattern holds.
template <class B = Cpu>
class Edges {
 public:
  using Ids = Tensor<std::int32_t, B>;

  /// Edge e lets query queries[e] see key keys[e]. They may come in any order, and one that is repeated counts twice.
  template <IndexOperand I>
  Edges(const I& queries, const I& keys, Index query_count, Index key_count)
      : queries_(owned("edges: queries", queries, keys, query_count)),
        keys_(owned("edges: keys", keys, queries, key_count)),
        by_query_(queries_, query_count, 0, "edges: queries"),
        by_key_(keys_, key_count, 0, "edges: keys") {}

  Index size() const { return queries_.size(); }
  const Ids& queries() const { return queries_; }
  const Ids& keys() const { return keys_; }
  const RowGroups<B>& by_query() const { return by_query_; }
  const RowGroups<B>& by_key() const { return by_key_; }

  /// Each edge that is in either, once, in order of query and then key.
  friend Edges operator|(const Edges& a, const Edges& b) {
    const Shape grid{a.by_query_.count(), a.by_key_.count()}, other{b.by_query_.count(), b.by_key_.count()};
    if (grid != other) fail("edges", "cannot unite a pattern over ", grid, " with one over ", other);
    const auto cells = [&](const Edges& edges) {
      return cast<Index>(edges.queries_) * grid[1] + cast<Index>(edges.keys_);
    };
    PoolVector<Id> queries, keys;
    for (const auto cell : detail::distinct(concat({cells(a), cells(b)})))
      queries.push_back(static_cast<Id>(cell / grid[1])), keys.push_back(static_cast<Id>(cell % grid[1]));
    return of_lists(queries, keys, grid[0], grid[1]);
  }

  /// Self-attention over `length` positions, in which `keys_of(query, add)` calls `add(key)` for each of its keys.
  /// There may be at most `most_each` for a query on average, so that too large a pattern is refused at once.
  template <class F>
  static Edges pattern(std::string_view op, Index length, Index most_each, const F& keys_of) {
    constexpr Index limit = std::numeric_limits<std::int32_t>::max();
    if (length < 0 || length > limit / std::max<Index>(most_each, 1))
      fail(op, "a length of ", length, " with ", most_each, " keys each is not from 0 to 2^31 - 1 edges");
    PoolVector<Id> queries, keys;
    for (Id query = 0; query < length; ++query)
      keys_of(Index{query}, [&](Index key) { queries.push_back(query), keys.push_back(static_cast<Id>(key)); });
    return of_lists(queries, keys, length, length);
  }

 private:
  using Id = typename Ids::ElementType;

  static Edges of_lists(const PoolVector<Id>& queries, const PoolVector<Id>& keys, Index query_count, Index key_count) {
    return {Ids::from({std::ssize(queries)}, queries), Ids::from({std::ssize(keys)}, keys), query_count, key_count};
  }

  /// A copy, so that later writes to the caller's tensor cannot put it at odds with the sorted order.
  template <IndexOperand I>
  static Ids owned(std::string_view op, const I& ids, const I& other_ends, Index count) {
    if (ids.rank() != 1 || ids.shape() != other_ends.shape())
      fail("edges", "queries and keys must be lists of one length, but are ", ids.shape(), " and ", other_ends.shape());
    if (ids.dtype() == DType::Int64 && count >= 0) {  // checked here, as narrowing would change a huge id
      const auto wide = cast<Index>(ids).to_vector();
      for (Index row = 0; row < std::ssize(wide); ++row)
        if (const Index id = wide[to_size(row)]; id < 0 || id >= count) detail::fail_group_id(op, id, row, 0, count);
    }
    return {Unchecked{}, ids.copied(DType::Int32)};
  }

  Ids queries_, keys_;
  RowGroups<B> by_query_, by_key_;
};

struct EdgePattern {
  bool causal = false;  // leaves out keys that come after their query
};

/// Each query sees the keys fewer than `window` positions away.
template <class B = Cpu>
Edges<B> local_edges(Index length, Index window, EdgePattern options = {}) {
  if (window < 1) fail("local_edges", "the window must be positive, but is ", window);
  const Index reach = std::min(window, std::max<Index>(length, 1)) - 1, ahead = options.causal ? 0 : reach;
  return Edges<B>::pattern(
      "local_edges", length, std::min(reach + 1 + ahead, length), [&](Index query, const auto& add) {
        for (Index key = std::max<Index>(query - reach, 0); key <= std::min(query + ahead, length - 1); ++key) add(key);
      });
}

/// Each query sees the keys that are a multiple of `stride` positions away, itself included.
template <class B = Cpu>
Edges<B> strided_edges(Index length, Index stride, EdgePattern options = {}) {
  if (stride < 1) fail("strided_edges", "the stride must be positive, but is ", stride);
  const Index step = std::min(stride, std::max<Index>(length, 1));
  return Edges<B>::pattern("strided_edges", length, length / step + 1, [&](Index query, const auto& add) {
    for (Index key = query % step; key < (options.causal ? query + 1 : length); key += step) add(key);
  });
}

/// The tokens at `positions` see every key, and every query sees them.
template <class B = Cpu>
Edges<B> global_edges(Index length, const std::vector<Index>& positions, EdgePattern options = {}) {
  const auto tokens = detail::distinct(Tensor<Index, B>::from({std::ssize(positions)}, positions));
  for (const Index token : tokens)
    if (token < 0 || token >= length)
      fail("global_edges", "token ", token, " is not one of the ", length, " positions");
  return Edges<B>::pattern("global_edges", length, 2 * std::ssize(tokens), [&](Index query, const auto& add) {
    const Index end = options.causal ? query + 1 : length;
    if (std::binary_search(tokens.begin(), tokens.end(), query)) {
      for (Index key = 0; key < end; ++key) add(key);
    } else {
      for (const Index key : tokens)
        if (key < end) add(key);
    }
  });
}

}  // namespace pullback
