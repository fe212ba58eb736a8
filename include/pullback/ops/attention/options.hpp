// The lists that attention's options hold, and the checks that turn a call into its plan.
#pragma once

#include <bit>
#include <cmath>
#include <pullback/backend/plans/attention.hpp>
#include <pullback/core/any_tensor.hpp>

namespace pullback {

/// An option's numbers, from a braced list or any range. Copies come from the pool.
template <Number T>
struct OptionList : PoolVector<T> {
  OptionList() = default;
  OptionList(std::initializer_list<T> values) : PoolVector<T>(values) {}
  template <std::ranges::common_range Range>
    requires std::same_as<std::common_type_t<std::ranges::range_value_t<Range>, T>, T>
  OptionList(const Range& values) : PoolVector<T>(std::ranges::begin(values), std::ranges::end(values)) {}
};

/// ALiBi's slopes (Press et al., 2022): 2^(-8 (h + 1) / heads) where `heads` is a power of two. Heads past the
/// greatest such power take every other slope of the next.
inline OptionList<double> alibi_slopes(Index heads) {
  if (heads < 1) fail("alibi_slopes", "needs at least 1 head, but got ", heads);
  const auto power = static_cast<Index>(std::bit_floor(to_size(heads)));
  OptionList<double> slopes;
  for (Index head = 0; head < heads; ++head) {
    const Index half_steps = head < power ? 2 * (head + 1) : 2 * (head - power) + 1;
    slopes.push_back(std::exp2(-4 * static_cast<double>(half_steps) / static_cast<double>(power)));
  }
  return slopes;
}

namespace detail {

inline constexpr std::string_view attention_name = "attention";

/// A plan with the sizes of these arguments, which it checks.
PULLBACK_NOINLINE inline AttentionPlan attention_sizes(const AnyTensor& q, const AnyTensor& k, const AnyTensor& v,
                                                       const AnyTensor& bias, const AnyTensor& mask) {
  constexpr std::string_view name = attention_name;
  const Shape &query = q.shape(), &key = k.shape(), &value = v.shape();
  const auto refuse = [&](const char* rule) {
    fail(name, rule, ", but query is ", query, ", key ", key, " and value ", value);
  };
  if (query.size() != 4 || key.size() != 4 || value.size() != 4) refuse("needs [batch,heads,length,width] tensors");
  if (key[0] != query[0]) refuse("query and key need the same batch size");
  if (key[3] != query[3]) refuse("query and key need the same width");
  if (key.without(3) != value.without(3)) refuse("key and value may differ only in width");
  if (key[1] == 0 ? query[1] != 0 : query[1] % key[1] != 0)
    refuse("the query heads must be a multiple of the key heads");
  if (k.dtype() != q.dtype() || v.dtype() != q.dtype())
    fail(name, "needs one element type, but query is ", q.dtype(), ", key ", k.dtype(), " and value ", v.dtype());

  AttentionPlan plan{query[0], key[1], query[1] / std::max<Index>(key[1], 1), query[2], key[2], query[3], value[3]};
  checked_size(name, plan.scores());
  checked_size(name, query.with(3, value[3]));
  const auto check = [&](const char* what, const AnyTensor& x) {
    if (x.defined() && !broadcasts_to(x.shape(), plan.scores()))
      fail(name, "the ", what, " ", x.shape(), " does not broadcast to the scores ", plan.scores());
  };
  check("bias", bias), check("mask", mask);
  return plan;
}

/// Lays sequences of these lengths end to end through the batch's rows. With no lengths, each row is one sequence.
PULLBACK_NOINLINE inline PoolVector<AttentionSequence> attention_sequences(const AttentionPlan& plan,
                                                                           const OptionList<Index>& lengths,
                                                                           const OptionList<Index>& key_lengths) {
  constexpr std::string_view name = attention_name;
  if (lengths.size() != key_lengths.size())
    fail(name, "needs a key length for each of the ", lengths.size(), " lengths, but got ", key_lengths.size());
  PoolVector<AttentionSequence> sequences;
  sequences.reserve(lengths.empty() ? to_size(plan.batch) : lengths.size());
  if (lengths.empty()) {
    for (Index row = 0; row < plan.batch; ++row) sequences.push_back({row, 0, plan.queries, 0, plan.keys});
    return sequences;
  }
  Index row = 0, query = 0, key = 0;
  for (std::size_t i = 0; i < lengths.size(); ++i) {
    const Index queries = lengths[i], keys = key_lengths[i];
    if (queries == 0 && keys == 0) continue;
    if (row == plan.batch || queries < 0 || keys < 0 || queries > plan.queries - query || keys > plan.keys - key)
      fail(name, "sequence ", i, ", of ", queries, " queries and ", keys, " keys, does not fit at query ", query,
           " and key ", key, " of row ", row, " of the scores ", plan.scores());
    sequences.push_back({row, query, queries, key, keys});
    query += queries, key += keys;
    if (query == plan.queries && key == plan.keys) ++row, query = key = 0;
  }
  if (row < plan.batch && plan.queries + plan.keys > 0)
    fail(name, "the lengths must fill the scores ", plan.scores(), ", but end at query ", query, " and key ", key,
         " of row ", row);
  return sequences;
}

}  // namespace detail
}  // namespace pullback
