// Attention over an edge list: graph attention, and any sparse pattern, at a cost proportional to the edges.
#pragma once

#include <pullback/backend/plans/edge_attention.hpp>
#include <pullback/ops/edges.hpp>

namespace pullback {

template <Real T, class B = Cpu>
struct EdgeAttentionBackward {
  std::optional<Tensor<T, B>> query{}, key{}, value{};
  std::optional<Tensor<Work<T>, B>> bias{};
  auto by_input() { return std::tie(query, key, value, bias); }
};

struct EdgeAttentionWanted {
  bool query = true, key = true, value = true, bias = true;
};

template <Real T, class B = Cpu>
struct EdgeAttentionOutput;

struct EdgeAttention {
  static constexpr std::string_view name = "edge_attention";
  std::optional<double> scale{};  // of the dot products; 1/sqrt(D) by default

  /// q [B,H,Lq,D], k [B,Hkv,Lk,D], v [B,Hkv,Lk,Dv], and an optional bias that broadcasts to [B,H,E].
  template <Real T, class B>
  EdgeAttentionOutput<T, B> forward(const Tensor<T, B>& q, const Tensor<T, B>& k, const Tensor<T, B>& v,
                                    const Edges<B>& edges, const Weight<T, B>& bias = {}) const {
    require_untracked(name, q, k, v, bias);
    check(q.shape(), k.shape(), v.shape(), {edges.by_query().count(), edges.by_key().count()}, edges.size(), bias);
    EdgeAttentionOutput<T, B> result{{}, {}, *this, edges, q, k, v, bias};
    if constexpr (HasFused<EdgeAttentionPlan, B>) {
      result.output = Tensor<T, B>::empty(q.shape().with(3, v.size(3)));
      result.probabilities = Tensor<Work<T>, B>::empty({q.size(0), q.size(1), edges.size()});
      Fused<EdgeAttentionPlan, B>::template forward<Work<T>>(plan(edges, q.size(3)),
                                                             {q.view(), k.view(), v.view(), bias.view()},
                                                             result.output.view(), result.probabilities.view());
    } else {
      result.output = output_by_definition<Tensor<T, B>>(*this, q, k, v, edges, bias);
      result.probabilities = probabilities(detail::widen(q), detail::widen(k), edges, detail::widen(bias));
    }
    result.saved_probabilities = result.probabilities;
    return result;
  }

  template <Wide W, class B>
  Tensor<W, B> define(const Tensor<W, B>& q, const Tensor<W, B>& k, const Tensor<W, B>& v, const Edges<B>& edges,
                      const Tensor<W, B>& bias) const {
    const Tensor<W, B> messages = unsqueeze(probabilities(q, k, edges, bias), -1) * at_keys(v, edges, q.size(1));
    return index_add(Tensor<W, B>::zeros(q.shape().with(3, v.size(3))), 2, edges.queries(), messages);
  }

  template <class B>
  EdgeAttentionPlan plan(const Edges<B>& edges, Index width) const {
    return {scale_for(width), edges.queries().view(), edges.keys().view(), edges.by_query().view(),
            edges.by_key().view()};
  }

 private:
  double scale_for(Index width) const {
    return scale.value_or(1 / std::sqrt(static_cast<double>(std::max<Index>(width, 1))));
  }

  void check(const Shape& q, const Shape& k, const Shape& v, const Shape& grid, Index edges,
             const AnyTensor& bias) const {
    if (q.size() != 4 || k.size() != 4 || v.size() != 4 || k.without(3) != v.without(3) || q[0] != k[0] ||
        q[3] != k[3] || k[1] == 0 || q[1] % k[1] != 0)
      fail(name, "needs query [B,H,Lq,D], key [B,Hkv,Lk,D] and value [B,Hkv,Lk,Dv], where Hkv divides H, but they are ",
           q, ", ", k, " and ", v);
    if (grid != Shape{q[2], k[2]})
      fail(name, "the edges join ", grid, " queries and keys, but query is ", q, " and key is ", k);
    if (bias.defined() && !broadcasts_to(bias.shape(), {q[0], q[1], edges}))
      fail(name, "the bias ", bias.shape(), " does not broadcast to [batch,heads,edges] = ", Shape{q[0], q[1], edges});
    if (!std::isfinite(scale_for(q[3]))) fail(name, "the scale must be finite, but is ", scale_for(q[3]));
  }

  /// [B,Hkv,Lk,D] to [B,H,E,D]
  template <Wide W, class B>
  static Tensor<W, B> at_keys(const Tensor<W, B>& x, const Edges<B>& edges, Index heads) {
    const Tensor<W, B> rows = unsqueeze(index_select(x, 2, edges.keys()), 2);
    return flatten(expand(rows, rows.shape().with(2, heads / x.size(1))), 1, 2);
  }

  /// The softmax over each query's edges, [B,H,E].
  template <Wide W, class B>
  Tensor<W, B> probabilities(const Tensor<W, B>& q, const Tensor<W, B>& k, const Edges<B>& edges,
                             const Tensor<W, B>& bias) const {
    Tensor<W, B> scores =
        sum(index_select(q, 2, edges.queries()) * at_keys(k, edges, q.size(1)), -1) * scale_for(q.size(3));
    if (bias.defined()) scores = scores + bias;
    // Sorted by score, then stably by query, each query's run of edges starts with its greatest score.
    const Sorted ranked = sort(detach(scores), -1, Order::Descending);
    const auto owners = gather(expand(edges.queries(), scores.shape()), -1, ranked.indices);
    const auto starts = index_select(edges.by_query().offsets(), 0, edges.queries());
    const Tensor<W, B> greatest = index_select(gather(ranked.values, -1, argsort(owners)), -1, starts);
    const Tensor<W, B> weights = exp(scores - where(greatest == -std::numeric_limits<W>::infinity(), 0, greatest));
    const Tensor<W, B> totals = index_add(Tensor<W, B>::zeros(q.shape().without(3)), 2, edges.queries(), weights);
    return weights / index_select(where(totals == 0, 1, totals), 2, edges.queries());
  }
};

template <Real T, class B>
struct EdgeAttentionOutput {
  using Wanted = EdgeAttentionWanted;

  Tensor<T, B> output;               // [B,H,Lq,Dv]; zero for a query with no edge
  Tensor<Work<T>, B> probabilities;  // [B,H,E]

  EdgeAttention op;
  Edges<B> edges;
  Saved<Tensor<T, B>> saved_query, saved_key, saved_value;
  Saved<Weight<T, B>> saved_bias;
  Saved<Tensor<Work<T>, B>> saved_probabilities{};

  EdgeAttentionBackward<T, B> backward(const Tensor<T, B>& dy, Wanted wanted = {}) const {
    constexpr std::string_view name = EdgeAttention::name;
    const Tensor<T, B>&q = saved_query.get(name), &k = saved_key.get(name), &v = saved_value.get(name);
    const Weight<T, B>& bias = saved_bias.get(name);
    require_untracked(name, dy, q, k, v, bias);
    if (dy.shape() != q.shape().with(3, v.size(3)))
      fail(name, "dy is ", dy.shape(), ", but the output is ", q.shape().with(3, v.size(3)));
    wanted.bias = wanted.bias && bias.defined();
    if constexpr (HasFused<EdgeAttentionPlan, B>) {
      const Tensor<Work<T>, B>& p = saved_probabilities.get(name);
      EdgeAttentionBackward<T, B> gradients;
      const auto make = [](bool is_wanted, std::optional<Tensor<T, B>>& gradient, const Shape& shape) {
        return is_wanted ? gradient.emplace(Tensor<T, B>::empty(shape)).view() : View{};
      };
      const auto scores =
          wanted.query || wanted.key || wanted.bias ? Tensor<Work<T>, B>::empty(p.shape()) : Tensor<Work<T>, B>();
      Fused<EdgeAttentionPlan, B>::template backward<Work<T>>(
          op.plan(edges, q.size(3)), {q.view(), k.view(), v.view(), {}}, p.view(), dy.view(),
          {make(wanted.query, gradients.query, q.shape()), make(wanted.key, gradients.key, k.shape()),
           make(wanted.value, gradients.value, v.shape()), scores.view()});
      if (wanted.bias) gradients.bias.emplace(Unchecked{}, sum_to(scores, bias.shape()));
      return gradients;
    } else {
      return backward_by_definition<EdgeAttentionBackward<T, B>>(
          op, dy, {wanted.query, wanted.key, wanted.value, wanted.bias}, q, k, v, edges, bias);
    }
  }
};

template <Real T, class B>
Tensor<T, B> edge_attention(const Tensor<T, B>& q, const Tensor<T, B>& k, const Tensor<T, B>& v, const Edges<B>& edges,
                            const Weight<T, B>& bias, const EdgeAttention& op = {}) {
  return record(op, q, k, v, edges, bias);
}

template <Real T, class B>
Tensor<T, B> edge_attention(const Tensor<T, B>& q, const Tensor<T, B>& k, const Tensor<T, B>& v, const Edges<B>& edges,
                            const EdgeAttention& op = {}) {
  return edge_attention(q, k, v, edges, Weight<T, B>(), op);
}

}  // namespace pullback
