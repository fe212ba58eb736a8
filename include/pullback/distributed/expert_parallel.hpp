// Expert parallelism: each rank keeps a range of each layer's experts, and tokens travel to them and back.
#pragma once

#include <pullback/distributed/collectives.hpp>
#include <pullback/nn/moe.hpp>

namespace pullback::distributed {
namespace detail {

using pullback::detail::NoPath;

/// Takes rows that are sorted by expert to the ranks that own them, and brings back what `compute` makes of them there.
template <Wide W>
struct ExpertExchange {
  using Rows = Operand<W>;
  Communicator ranks;

  Rows operator()(const Rows& rows, const RowGroups<>& groups,
                  const std::function<Rows(const Rows&, const RowGroups<>&)>& compute) const {
    const std::int32_t* starts = groups.offsets().data();
    auto ids = Tensor<std::int32_t>::empty({groups.rows()});
    for (std::int32_t expert = 0; expert < groups.count(); ++expert)
      std::fill(ids.data() + starts[expert], ids.data() + starts[expert + 1], expert);
    RowCounts counts;
    for (int rank = 0; rank < ranks.size(); ++rank) {
      const auto [first, count] = ranks.share_of(groups.count(), rank);
      counts.push_back(starts[first + count] - starts[first]);
    }
    const auto [arrived, senders] = all_to_all(ranks, rows, counts);
    const auto [first_expert, experts] = ranks.share_of(groups.count());
    const RowGroups<> mine(all_to_all(ranks, ids, counts).rows, experts, first_expert, "experts");
    return all_to_all(ranks, compute(arrived, mine), senders).rows;
  }
};

template <class X>
inline constexpr bool is_experts = false;
template <Real T>
inline constexpr bool is_experts<nn::Experts<T>> = true;

/// Calls `f(path, experts)` for each block of experts in a model.
template <class M, class F>
void for_each_experts(M& model, const F& f) {
  for_each_part(model, [&]<class X>([[maybe_unused]] const std::string& path, [[maybe_unused]] X& part) {
    if constexpr (is_experts<X>) f(path, part);
  });
}

/// Replaces each tensor of a layer with a new leaf that holds `f` of it.
template <class Layer, class F>
void replace_tensors(Layer& layer, const F& f) {
  const NoGrad never_recorded;
  for_each_part<NoPath>(layer, [&]<class X>(NoPath, [[maybe_unused]] X& part) {
    if constexpr (AnyOperand<X>) {
      const X replacement = f(part);
      replacement.set_requires_grad(part.requires_grad());
      part = replacement;
    }
  });
}

}  // namespace detail

/// Leaves this rank with only its `share_of` rank 0's experts in each `nn::Moe`. Call it before making the optimizer
/// and the DataParallel. From then on every rank must run each of those layers, if need be on no tokens.
template <Module M>
void shard_experts(const Communicator& ranks, M& model) {
  detail::for_each_experts(model, [&]<class T>(const std::string& path, nn::Experts<T>& experts) {
    if (experts.exchange) fail("shard_experts", "'", path, "' is sharded already");
    const Share mine = ranks.share_of(experts.down_proj.size(0));
    ranks.require_same("shard_experts", detail::join({path, " ", experts.down_proj.shape()}));
    detail::replace_tensors(experts, [&](const auto& x) {
      return copy(slice(broadcast(ranks, x), 0, mine.first, mine.first + mine.count));
    });
    experts.exchange = detail::ExpertExchange<Work<T>>{ranks};
  });
}

/// Undoes `shard_experts`: every rank gets all the experts, so that one alone can evaluate or save the model.
template <Module M>
void gather_experts(const Communicator& ranks, M& model) {
  detail::for_each_experts(model, [&](const std::string& /*path*/, auto& experts) {
    if (std::exchange(experts.exchange, nullptr))
      detail::replace_tensors(experts, [&](const auto& x) { return all_gather(ranks, x); });
  });
}

}  // namespace pullback::distributed
