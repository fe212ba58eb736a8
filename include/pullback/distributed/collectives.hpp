// Collective ops on CPU tensors. Gradients flow through them as through one program whose loss is the sum of the
// ranks' losses. Each first checks that all ranks are making the same call.
#pragma once

#include <numeric>
#include <pullback/autodiff/primitives.hpp>
#include <pullback/distributed/communicator.hpp>

namespace pullback::distributed {

template <class X>
concept HostOperand = AnyOperand<X> && std::same_as<typename X::BackendType, Cpu>;

/// A number of rows for each rank.
using RowCounts = PoolVector<Index>;

namespace detail {

using pullback::detail::join;
using pullback::detail::linear_map;

inline std::span<std::byte> bytes_of(const AnyTensor& dense) {
  return {dense.view().data, to_size(dense.size() * size_of(dense.dtype()))};
}

/// A rank that did not record the op would be missing from its backward pass.
inline void require_same_call(const Communicator& ranks, std::string_view op, const AnyTensor& x, const Shape& shape,
                              int root = 0) {
  const bool is_recorded = is_tracked(op, x);
  std::array<Index, 4 + max_rank> facts{static_cast<Index>(x.dtype()), root, is_recorded ? 1 : 0, shape.size()};
  std::copy(shape.begin(), shape.end(), facts.end() - max_rank);
  ranks.require_same(op, fingerprint({reinterpret_cast<const char*>(facts.data()), sizeof facts}, fingerprint(op)),
                     [&] {
                       return join({op, " of ", x.dtype(), shape, root != 0 ? join({" from rank ", root}) : "",
                                    is_recorded ? ", recorded" : ", not recorded"});
                     });
}

struct SumOverRanks {
  static constexpr std::string_view name = "all_reduce";
  static constexpr bool never_skip = true;
  Communicator ranks;

  template <Wide W>
  Operand<W> compute(const Operand<W>& x) const {
    Operand<W> total = x.copied(dtype_of<W>);
    ranks.channel().reduce(std::span(total.view().template as<W>(), to_size(total.size())));
    return total;
  }
  template <class X>
  X transposed(const X& dy, const Shape& /*input*/) const {
    return linear_map(*this, dy);
  }
};

struct FromRoot {
  static constexpr std::string_view name = "broadcast";
  static constexpr bool never_skip = true;
  Communicator ranks;
  int root;

  template <class X>
  X compute(const X& x) const {
    X y = x.copied(x.dtype());
    ranks.channel().broadcast(bytes_of(y), root);
    return y;
  }
  template <class X>
  X transposed(const X& dy, const Shape& /*input*/) const {
    return where(Tensor<bool>::full({}, ranks.rank() == root), linear_map(SumOverRanks{ranks}, dy), 0);
  }
};

struct Exchange {
  static constexpr std::string_view name = "all_to_all";
  static constexpr bool never_skip = true;
  Communicator ranks;
  RowCounts sent, received;
  DType type;  // on the wire; gradients that arrive in different types on different ranks are rounded to it

  template <class X>
  X compute(const X& x) const {
    const X dense = x.is_contiguous() && x.dtype() == type ? x : x.copied(type);
    X y = X::empty(x.shape().with(0, std::reduce(received.begin(), received.end())), type);
    ranks.channel().exchange(dense.view().data, sent, y.view().data, received,
                             x.shape().without(0).product() * size_of(type));
    return y;
  }
  template <class X>
  X transposed(const X& dy, const Shape& /*input*/) const {
    return linear_map(Exchange{ranks, received, sent, type}, dy);
  }
};

}  // namespace detail

/// The sum of every rank's `x`, on every rank.
template <HostOperand X>
  requires RealOperand<X>
WorkTensor<X> all_reduce(const Communicator& ranks, const X& x) {
  detail::require_same_call(ranks, "all_reduce", x, x.shape());
  return {Unchecked{}, detail::linear_map(detail::SumOverRanks{ranks}, x)};
}

/// The root's `x`, on every rank. The others' give only the shape, and get a gradient of zero.
template <HostOperand X>
X broadcast(const Communicator& ranks, const X& x, int root = 0) {
  if (root < 0 || root >= ranks.size()) fail("broadcast", "there is no rank ", root, " among ", ranks.size());
  detail::require_same_call(ranks, "broadcast", x, x.shape(), root);
  return X(Unchecked{}, detail::linear_map(detail::FromRoot{ranks, root}, x));
}

template <AnyOperand X>
struct Received {
  X rows;            // in order of rank
  RowCounts counts;  // how many came from each rank; pass these to send rows back
};

/// Sends rank r the next `counts[r]` rows of `x`, along its first axis.
template <HostOperand X>
Received<X> all_to_all(const Communicator& ranks, const X& x, const RowCounts& counts) {
  constexpr std::string_view op = "all_to_all";
  const auto is_possible = [&](Index count) { return count >= 0 && count <= x.size(0); };
  if (x.rank() == 0 || std::ssize(counts) != ranks.size() || !std::ranges::all_of(counts, is_possible) ||
      std::reduce(counts.begin(), counts.end()) != x.size(0))
    fail(op, "needs a count for each of the ", ranks.size(), " ranks, and they must add up to the rows of ", x.shape());
  detail::require_same_call(ranks, op, x, x.shape().with(0, -1));
  const RowCounts ones(counts.size(), 1);
  RowCounts received(counts.size());
  ranks.channel().exchange(std::as_bytes(std::span(counts)).data(), ones,
                           std::as_writable_bytes(std::span(received)).data(), ones, sizeof(Index));
  return {X(Unchecked{}, detail::linear_map(detail::Exchange{ranks, counts, received, x.dtype()}, x)), received};
}

namespace detail {

inline RowCounts even_counts(std::string_view op, const Communicator& ranks, const Shape& shape) {
  RowCounts counts;
  for (int rank = 0; rank < ranks.size(); ++rank)
    counts.push_back(ranks.share_of(shape[checked_axis(op, 0, shape)], rank).count);
  return counts;
}

}  // namespace detail

/// Sends each rank its `share_of` the rows.
template <HostOperand X>
X all_to_all(const Communicator& ranks, const X& x) {
  return all_to_all(ranks, x, detail::even_counts("all_to_all", ranks, x.shape())).rows;
}

/// Every rank's rows, in order of rank. Ranks may have different numbers of them.
template <HostOperand X>
X all_gather(const Communicator& ranks, const X& x) {
  const Index rows = x.shape()[checked_axis("all_gather", 0, x.shape())];
  const X for_each_rank = flatten(expand(x, x.shape().inserted(0, ranks.size())), 0, 1);
  return all_to_all(ranks, for_each_rank, RowCounts(to_size(ranks.size()), rows)).rows;
}

/// This rank's `share_of` the rows of the sum of every rank's `x`.
template <HostOperand X>
  requires RealOperand<X>
WorkTensor<X> reduce_scatter(const Communicator& ranks, const X& x) {
  const RowCounts counts = detail::even_counts("reduce_scatter", ranks, x.shape());
  detail::require_same_call(ranks, "reduce_scatter", x, x.shape());
  const Shape mine = x.shape().with(0, counts[to_size(ranks.rank())]);
  return sum(reshape(all_to_all(ranks, x, counts).rows, mine.inserted(0, ranks.size())), 0);
}

}  // namespace pullback::distributed
