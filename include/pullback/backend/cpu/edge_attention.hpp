// Attention over an edge list. One task owns each query, and in backward each key, so nothing is added to twice.
#pragma once

#include <pullback/backend/cpu/softmax.hpp>
#include <pullback/backend/plans/edge_attention.hpp>

namespace pullback {
namespace cpu::inline PULLBACK_ISA::edge_detail {

/// A [B,H,L,D] tensor as rows of W. Edges read rows in any order, so other types and layouts are converted up front.
template <Wide W>
class Heads {
 public:
  explicit Heads(View view)
      : copy_(is_plain(view) ? 0 : view.size()),
        data_(is_plain(view) ? view.as<W>() : copy_.data()),
        layout_(is_plain(view) ? *view.layout : Layout::row_major(view.shape())) {
    if (!is_plain(view)) copy_to_array(view, copy_.data());
  }

  const W* head(Index batch, Index head) const {
    return data_ + batch * layout_.strides[0] + head * layout_.strides[1];
  }
  Index stride() const { return layout_.strides[2]; }
  Index width() const { return layout_.shape[3]; }

 private:
  static bool is_plain(View view) { return view.type == dtype_of<W> && view.stride(-1) == 1; }

  Scratch<W> copy_;
  const W* data_;
  Layout layout_;
};

/// The edges at one node, and the rows at their other ends.
template <Wide W>
struct Fan {
  const std::int32_t* edges;
  Index count;
  const std::int32_t* ends;  // by edge

  Fan(GroupsView groups, Index node, View other_ends) : ends(other_ends.as<std::int32_t>()) {
    const std::int32_t* offsets = groups.offsets.as<std::int32_t>() + node;
    edges = groups.order.as<std::int32_t>() + offsets[0];
    count = offsets[1] - offsets[0];
  }

  /// products[i] = row . the row at the end of the i-th edge
  void dots(const W* row, const Heads<W>& other, const W* head, W* products) const {
    for (Index i = 0; i < count; ++i) products[i] = dot(row, head + ends[edges[i]] * other.stride(), other.width());
  }

  /// total += scale * the sum of weights[edge] * the row at its end
  PULLBACK_FLATTEN void add_rows(const W* weights, W scale, const Heads<W>& other, const W* head, W* total) const {
    const Index stride = other.stride();
    const auto add = [&]<std::size_t Packs>(Index first, Index left) {
      std::array<Pack<W>, Packs> sums;
      sums.fill(0);
      for (Index i = 0; i < count; ++i) {
        const W* row = head + ends[edges[i]] * stride + first;
        PULLBACK_UNROLL
        for (Index p = 0; p < Index{Packs}; ++p)
          sums[to_size(p)] = fma(load(row + p * lanes<W>, left), weights[edges[i]], sums[to_size(p)]);
      }
      for (W* to = total + first; const Pack<W> sum : sums) {
        store(to, fma(sum, scale, load(to, left)), left);
        to += lanes<W>;
      }
    };
    Index j = 0;
    for (; j + 4 * lanes<W> <= other.width(); j += 4 * lanes<W>) add.template operator()<4>(j, lanes<W>);
    for (; j + 2 * lanes<W> <= other.width(); j += 2 * lanes<W>) add.template operator()<2>(j, lanes<W>);
    for (; j < other.width(); j += lanes<W>) add.template operator()<1>(j, other.width() - j);
  }
};

template <Wide W>
class Pass {
 public:
  Pass(const EdgeAttentionPlan& plan, const EdgeAttentionPlan::Tensors& in)
      : plan_(plan), in_(in), q_(in.query), k_(in.key), v_(in.value) {}

  void forward(View y, View probabilities) const {
    const Rows outputs(y);
    const Shape per_edge = probabilities.shape();
    if (in_.bias) copy(in_.bias, probabilities);  // each edge's probability then takes the place of its bias
    for_each_node(plan_.by_query, heads_, [&](Index b, Index h, Index query, W* row, W* scores) {
      const Fan<W> fan(plan_.by_query, query, plan_.keys);
      W* const p = probabilities.as<W>() + (b * heads_ + h) * per_edge[2];
      fan.dots(q_.head(b, h) + query * q_.stride(), k_, k_.head(b, h / group_), scores);
      for (Index i = 0; i < fan.count; ++i) scores[i] = scores[i] * scale_ + (in_.bias ? p[fan.edges[i]] : 0);
      // A query whose scores are all -inf attends to nothing.
      const bool is_blind = std::all_of(scores, scores + fan.count, [](W score) { return score == -infinity<W>; });
      const W inverse = is_blind ? 0 : 1 / softmax_detail::Normaliser<W>(scores, fan.count, scores).sum;
      for (Index i = 0; i < fan.count; ++i) p[fan.edges[i]] = is_blind ? 0 : scores[i] * inverse;
      write(outputs, (b * heads_ + h) * y.size(2) + query, row,
            [&](W* total) { fan.add_rows(p, 1, v_, v_.head(b, h / group_), total); });
    });
  }

  void backward(View probabilities, View d_output, const EdgeAttentionPlan::Tensors& gradients) const {
    const Heads<W> dy(d_output);
    const Rows dq(gradients.query), dk(gradients.key), dv(gradients.value);
    const auto of_head = [&](View per_edge, Index b, Index h) {
      return per_edge.as<W>() + (b * heads_ + h) * per_edge.size(2);
    };
    if (gradients.bias) {
      for_each_node(plan_.by_query, heads_, [&](Index b, Index h, Index query, W* row, W* dp) {
        const Fan<W> fan(plan_.by_query, query, plan_.keys);
        const W* p = of_head(probabilities, b, h);
        W* const ds = of_head(gradients.bias, b, h);
        fan.dots(dy.head(b, h) + query * dy.stride(), v_, v_.head(b, h / group_), dp);
        W mean = 0;
        for (Index i = 0; i < fan.count; ++i) mean += p[fan.edges[i]] * dp[i];
        for (Index i = 0; i < fan.count; ++i) ds[fan.edges[i]] = p[fan.edges[i]] * (dp[i] - mean);
        write(dq, (b * heads_ + h) * in_.query.size(2) + query, row,
              [&](W* total) { fan.add_rows(ds, scale_, k_, k_.head(b, h / group_), total); });
      });
    }
    if (!gradients.key && !gradients.value) return;
    for_each_node(plan_.by_key, kv_heads_, [&](Index b, Index kv_head, Index key, W* row, W* /*per_edge*/) {
      const Fan<W> fan(plan_.by_key, key, plan_.queries);
      const auto over_group = [&](View weights, W scale, const Heads<W>& rows) {
        return [&, weights, scale](W* total) {
          for (Index h = kv_head * group_; h < (kv_head + 1) * group_; ++h)
            fan.add_rows(of_head(weights, b, h), scale, rows, rows.head(b, h), total);
        };
      };
      const Index index = (b * kv_heads_ + kv_head) * in_.key.size(2) + key;
      write(dk, index, row, over_group(gradients.bias, scale_, q_));
      write(dv, index, row, over_group(probabilities, 1, dy));
    });
  }

 private:
  /// Fills a row of `rows`, if they are wanted, with what `add_to` adds to zeros.
  template <class F>
  static void write(const Rows& rows, Index index, W* buffer, const F& add_to) {
    if (rows.count() == 0) return;
    W* const total = rows.target(index, buffer);
    std::fill_n(total, rows.width(), W{0});
    add_to(total);
    rows.write(index, total);
  }

  /// Calls `f(batch, head, node, room for a row, room for a value per edge of the node)`.
  template <class F>
  void for_each_node(GroupsView groups, Index heads, const F& f) const {
    const std::int32_t* offsets = groups.offsets.as<std::int32_t>();
    const Chunks nodes{groups.offsets.size() - 1, 64};
    Index most_edges = 0;
    for (Index node = 0; node < nodes.total; ++node)
      most_edges = std::max<Index>(most_edges, offsets[node + 1] - offsets[node]);
    const Index batch = in_.query.size(0), width = std::max(k_.width(), v_.width());
    const Crew crew(batch * heads * nodes.count(),
                    batch * heads_ * (offsets[nodes.total] + nodes.total) * (10 + width / 4));
    const PerWorker<W> rows(crew, width), per_edge(crew, most_edges);
    crew.run([&](Index task, int worker) {
      const Index chunk = task % nodes.count(), plane = task / nodes.count();
      for (Index node = nodes.begin(chunk); node < nodes.end(chunk); ++node)
        f(plane / heads, plane % heads, node, rows[worker], per_edge[worker]);
    });
  }

  const EdgeAttentionPlan& plan_;
  const EdgeAttentionPlan::Tensors& in_;
  Heads<W> q_, k_, v_;
  W scale_ = static_cast<W>(plan_.scale);
  Index heads_ = in_.query.size(1), kv_heads_ = in_.key.size(1), group_ = heads_ / kv_heads_;
};

}  // namespace cpu::inline PULLBACK_ISA::edge_detail

template <>
struct Fused<EdgeAttentionPlan, Cpu> {
  using Tensors = EdgeAttentionPlan::Tensors;

  template <Wide W>
  static void forward(const EdgeAttentionPlan& plan, const Tensors& in, View y, View probabilities) {
    cpu::edge_detail::Pass<W>(plan, in).forward(y, probabilities);
  }

  template <Wide W>
  static void backward(const EdgeAttentionPlan& plan, const Tensors& in, View probabilities, View dy,
                       const Tensors& gradients) {
    cpu::edge_detail::Pass<W>(plan, in).backward(probabilities, dy, gradients);
  }
};

}  // namespace pullback
