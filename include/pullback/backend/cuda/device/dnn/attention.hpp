// Flash attention on cuDNN, which knows it by the pattern of its ops. So the ops, their order and their types are those
// that cudnn-frontend gives it, down to a multiplication by one.
#pragma once

#include <pullback/backend/cuda/device/dnn/plan.hpp>

namespace pullback::cuda {
namespace dnn {

class AttentionGraph {
 public:
  explicit AttentionGraph(const FlashAttention& problem) : p_(problem) { p_.is_backward ? backward() : forward(); }

  OpGraph graph;

 private:
  Array4 per_query(Index width, DType type = DType::Float32) const {
    return Array4::dense(type, {p_.query.sizes[0], p_.query.sizes[1], p_.queries(), width});
  }
  Value new_scores(DType type = DType::Float32) { return graph.temporary(per_query(p_.keys(), type)); }

  Value scaled(const Value& x) { return graph.pointwise(CUDNN_POINTWISE_MUL, {x, scale_}); }

  Value keep_where(const Value& x, const Value& is_seen) {
    const Value hidden = graph.constant(-std::numeric_limits<float>::infinity());
    return graph.pointwise(CUDNN_POINTWISE_BINARY_SELECT, {x, hidden, is_seen});
  }

  /// Hides the keys that are out of a query's reach.
  Value banded(Value x) {
    const auto shifted = [&](cudnnPointwiseMode_t mode, const Value& index, Index by) {
      return graph.pointwise(mode, {index, graph.constant(static_cast<std::int32_t>(by))}, DType::Int32);
    };
    if (p_.most_ahead >= 0) {
      Value last = graph.index(x, 2, DType::Int32);
      const Value key = graph.index(x, 3, DType::Int32);
      if (p_.keys() != p_.queries())
        last = shifted(CUDNN_POINTWISE_SUB, shifted(CUDNN_POINTWISE_ADD, last, p_.keys()), p_.queries());
      if (p_.most_ahead > 0) last = shifted(CUDNN_POINTWISE_ADD, last, p_.most_ahead);
      x = keep_where(x, graph.pointwise(CUDNN_POINTWISE_CMP_GE, {last, key}, DType::Bool));
    }
    if (p_.most_behind >= 0) {
      const Value query = graph.index(x, 2, DType::Float32), key = graph.index(x, 3, DType::Float32);
      const Value reach = graph.constant(static_cast<float>(p_.most_behind + 1 - p_.keys() + p_.queries()));
      const Value end = graph.pointwise(CUDNN_POINTWISE_ADD, {key, reach});
      x = keep_where(x, graph.pointwise(CUDNN_POINTWISE_CMP_GT, {end, query}, DType::Bool));
    }
    return x;
  }

  void forward() {
    const Value q = graph.argument(p_.query), k = graph.argument(p_.key.transposed()), v = graph.argument(p_.value);
    const Value output = graph.argument(p_.output), row_max = graph.argument(per_query(1)),
                row_sum = graph.argument(per_query(1));
    const Value logits = banded(scaled(graph.matmul(q, k, new_scores())));
    graph.reduce(CUDNN_REDUCE_TENSOR_MAX, logits, row_max);
    const Value powers =
        graph.pointwise(CUDNN_POINTWISE_EXP, {graph.pointwise(CUDNN_POINTWISE_SUB, {logits, row_max})});
    graph.reduce(CUDNN_REDUCE_TENSOR_ADD, powers, row_sum);
    graph.matmul(graph.pointwise(CUDNN_POINTWISE_DIV, {powers, row_sum}, new_scores(p_.query.type)), v, output);
  }

  /// to_key = weights^T by_query, summed over each key head's query heads
  void collect(const Value& weights, const Value& by_query, const Value& to_key) {
    const Value flipped = graph.transposed(weights, p_.query.type);
    std::array<Index, 4> sizes = to_key.array.sizes;
    if (std::exchange(sizes[1], p_.query.sizes[1]) == p_.query.sizes[1]) {
      graph.matmul(flipped, by_query, to_key);
    } else {
      const Value by_head = graph.matmul(flipped, by_query, graph.temporary(Array4::dense(p_.query.type, sizes)));
      graph.reduce(CUDNN_REDUCE_TENSOR_ADD, by_head, to_key);
    }
  }

  /// The queries' gradient is one more product. That is the form which cuDNN computes without atomic additions.
  void backward() {
    const Value q = graph.argument(p_.query), k = graph.argument(p_.key.transposed()),
                v = graph.argument(p_.value.transposed()), output = graph.argument(p_.output);
    const Value log_sum = graph.argument(per_query(1)), means = graph.argument(per_query(1));
    const Value dy = graph.argument(p_.doutput), dq = graph.argument(p_.dquery), dk = graph.argument(p_.dkey),
                dv = graph.argument(p_.dvalue);

    const Value terms =
        graph.pointwise(CUDNN_POINTWISE_MUL, {dy, output}, graph.temporary(per_query(dy.array.sizes[3])));
    const Value dots = graph.reduce(CUDNN_REDUCE_TENSOR_ADD, terms, graph.temporary(per_query(1)));
    graph.pointwise(CUDNN_POINTWISE_MUL, {dots, graph.constant(1.0F)}, means);

    const Value logits = scaled(graph.matmul(q, k, new_scores()));
    const Value weights =
        graph.pointwise(CUDNN_POINTWISE_EXP, {banded(graph.pointwise(CUDNN_POINTWISE_SUB, {logits, log_sum}))});
    collect(weights, dy, dv);

    const Value centred = graph.pointwise(CUDNN_POINTWISE_SUB, {graph.matmul(dy, v, new_scores()), means});
    const Value dproducts = scaled(graph.pointwise(CUDNN_POINTWISE_MUL, {centred, weights}));
    collect(dproducts, q, dk);
    graph.matmul(dproducts, graph.transposed(k, DType::Float32), dq);
  }

  const FlashAttention& p_;
  Value scale_ = graph.constant(p_.scale);
};

inline Plan plan_attention(const FlashAttention& problem, const Target& target) {
  return {AttentionGraph(problem).graph, target, Allowance{.tensor_cores = true, .compiling = true}};
}

}  // namespace dnn

/// Whether `attend` can take the problem. The first call for a problem may take seconds.
inline bool can_attend(const FlashAttention& problem) {
  return dnn::find_plan(dnn::library().attentions, problem, dnn::plan_attention) != nullptr;
}

/// Forward, the arrays are q, k, v, the output, and each query's greatest logit and sum of exp(logit - greatest).
/// Backward: q, k, v, the output, each query's log-sum-exp, room for as many floats, and then the four gradients.
inline void attend(const FlashAttention& problem, std::span<void* const> arrays) {
  dnn::run(*dnn::find_plan(dnn::library().attentions, problem, dnn::plan_attention), arrays);
}

}  // namespace pullback::cuda
