// Attention on cuDNN. Each pass says whether it ran. The other kernels save the same results, so either can follow.
#pragma once

#include <cmath>
#include <pullback/backend/cuda/dnn_operand.hpp>
#include <pullback/backend/plans/attention.hpp>

namespace pullback::cuda::flash {

/// The backward pass that repeats bit for bit holds the scores' gradients, so it takes about this many at a time.
inline constexpr Index most_scores = Index{1} << 29;

/// How far from a query its keys lie, or -1 if that hides none.
struct Reach {
  Index behind, ahead;

  explicit Reach(const AttentionPlan& plan)
      : behind(plan.most_distance >= plan.keys - 1 ? -1 : plan.most_distance),
        ahead(-plan.least_distance >= plan.queries - 1 ? -1 : -plan.least_distance) {}
};

inline bool suits(const AttentionPlan& plan, const AttentionOperands& inputs, View mask) {
  const auto is_head_width = [](Index width) { return width > 0 && width <= 256 && width % 8 == 0; };
  const Reach reach(plan);
  // cuDNN compiles kernels for each shape, which would take far longer than decoding a few tokens.
  return is_narrow(inputs.query.type) && plan.queries >= 64 && plan.scores().product() > 0 &&
         is_head_width(plan.width) && is_head_width(plan.value_width) &&
         // It would give NaN for a query that sees no key. Without a mask, each sees the key at its own position.
         !mask && !inputs.bias && std::ssize(plan.sequences) == plan.batch &&
         (plan.queries <= plan.keys || (reach.behind < 0 && reach.ahead < 0)) &&
         // Its windows are compared in float, and it takes the greatest score before scaling.
         plan.keys < 1 << 23 && static_cast<float>(plan.scale) > 0 && plan.softcap == 0 && plan.slopes.empty() &&
         plan.dropout == 0;
}

/// A tensor [B,H,L,D], which may be absent if it is an output.
struct Heads : DnnOperand {
  Heads(View view, const Shape& shape, DType element)
      : DnnOperand(view, element, Layout::row_major(shape), has_rows(view)) {}

  /// Its first `batch` rows, and the heads that go with `kv_heads` of all the plan's.
  Array4 part(Index batch, Index kv_heads, const AttentionPlan& plan) const {
    const auto& [shape, strides] = layout();
    return {type(),
            {batch, shape[1] / plan.kv_heads * kv_heads, shape[2], shape[3]},
            {strides[0], strides[1], strides[2], 1}};
  }

 private:
  /// Whether each row is dense, and starts on a multiple of 16 bytes from the first.
  static bool has_rows(View view) {
    for (int axis = 0; view && axis < 3; ++axis)
      if (view.size(axis) > 1 && (view.stride(axis) <= 0 || view.stride(axis) % 8 != 0)) return false;
    return view && view.stride(3) == 1;
  }
};

/// q, k, v and the output, or their gradients.
struct Operands {
  Heads query, key, value, output;

  Operands(const AttentionOperands& like, const AttentionOperands& views, View out)
      : query(views.query, like.query.shape(), like.query.type),
        key(views.key, like.key.shape(), like.query.type),
        value(views.value, like.value.shape(), like.query.type),
        output(out, like.query.shape().with(-1, like.value.size(-1)), like.query.type) {}

  bool are_in_range() const {
    return std::ranges::all_of(std::array{&query, &key, &value, &output},
                               [](const Heads* heads) { return is_within_dnn_range(heads->layout()); });
  }

  FlashAttention problem(Index batch, Index kv_heads, const AttentionPlan& plan) const {
    const Reach reach(plan);
    return {query.part(batch, kv_heads, plan),
            key.part(batch, kv_heads, plan),
            value.part(batch, kv_heads, plan),
            output.part(batch, kv_heads, plan),
            static_cast<float>(plan.scale),
            reach.behind,
            reach.ahead};
  }
};

template <std::same_as<float> W>
bool forward(const AttentionPlan& plan, const AttentionOperands& inputs, const AttentionResults& results) {
  Operands x(inputs, inputs, results.output);
  const FlashAttention problem = x.problem(plan.batch, plan.kv_heads, plan);
  if (!x.are_in_range() || !can_attend(problem)) return false;
  attend(problem, std::array<void*, 6>{x.query.input().data, x.key.input().data, x.value.input().data,
                                       x.output.output().data, results.row_max.data, results.row_sum.data});
  x.output.finish();
  copy(results.output, results.unrounded);
  return true;
}

template <std::same_as<float> W>
bool backward(const AttentionPlan& plan, const AttentionOperands& inputs, const AttentionResults& results, View dy,
              const AttentionOperands& gradients) {
  Operands x(inputs, inputs, results.unrounded), dx(inputs, gradients, dy);
  const Index scores = plan.scores().product();
  const Index batch = scores <= most_scores ? plan.batch : 1;
  const Index kv_heads = scores / plan.batch <= most_scores ? plan.kv_heads : 1;
  FlashAttention problem = x.problem(batch, kv_heads, plan);
  const FlashAttention slopes = dx.problem(batch, kv_heads, plan);
  problem.is_backward = true;
  problem.doutput = slopes.output, problem.dquery = slopes.query, problem.dkey = slopes.key,
  problem.dvalue = slopes.value;
  if (!x.are_in_range() || !dx.are_in_range() || !can_attend(problem)) return false;

  const std::array in{x.query.input(), x.key.input(), x.value.input(), x.output.input(), dx.output.input()};
  const std::array out{dx.query.output(), dx.key.output(), dx.value.output()};
  const Index rows = batch * kv_heads * plan.group * plan.queries;
  const Table<W> log_sums(to_size(rows)), room(to_size(rows));
  W* const log_sum = log_sums.data();
  for (Index first_row = 0; first_row < results.row_max.size(); first_row += rows) {
    const W *const greatest = results.row_max.as<W>() + first_row, *const sum = results.row_sum.as<W>() + first_row;
    for_each(rows, [=] PULLBACK_DEVICE(Index i) { log_sum[i] = greatest[i] + std::log(sum[i]); });
    const Index first_head = first_row / (plan.group * plan.queries);  // among the key heads of all batch rows
    const auto part = [&](View view) {
      const Index head = first_head % plan.kv_heads * (view.size(1) / plan.kv_heads);
      return view.at(first_head / plan.kv_heads * view.stride(0) + head * view.stride(1));
    };
    attend(problem, std::array<void*, 10>{part(in[0]), part(in[1]), part(in[2]), part(in[3]), log_sum, room.data(),
                                          part(in[4]), part(out[0]), part(out[1]), part(out[2])});
  }
  dx.query.finish(), dx.key.finish(), dx.value.finish();
  return true;
}

}  // namespace pullback::cuda::flash
