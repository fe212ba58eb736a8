// Choosing each token's experts, and keeping the experts evenly loaded.
#pragma once

#include <cmath>
#include <pullback/ops/activations.hpp>
#include <pullback/ops/creation.hpp>
#include <pullback/ops/routing_weights.hpp>

namespace pullback {

enum class Scoring : std::uint8_t { Softmax, Sigmoid };

struct RouteOptions {
  Index top_k = 1;
  Scoring scoring = Scoring::Softmax;
  bool renormalize = false;  // divides a token's weights by their sum + `epsilon`
  double epsilon = 0;
  double scale = 1;  // multiplies the weights last
  // The experts form `groups` equal runs, and a token may choose only within its `top_groups` best. A group is worth
  // the sum of its `group_top_k` best scores.
  Index groups = 1;
  Index top_groups = 1;
  Index group_top_k = 1;
};

template <Wide W = float, class B = Cpu>
struct Routing {
  Tensor<std::int32_t, B> ids;  // [...,k]: each token's experts, the best first
  Tensor<W, B> weights;         // [...,k]
  Tensor<W, B> scores;          // [...,E]: the softmax or sigmoid of every logit
};

namespace detail {

inline void check_routing(const Shape& logits, const RouteOptions& options, const AnyTensor& bias) {
  constexpr std::string_view op = "route";
  if (logits.empty()) fail(op, "the logits must be [...,experts], but their shape is []");
  const Index experts = logits[-1];
  if (options.groups < 1 || experts % options.groups != 0)
    fail(op, "cannot split ", experts, " experts into ", options.groups, " equal groups");
  if (options.top_groups < 1 || options.top_groups > options.groups)
    fail(op, "top_groups must be from 1 to the ", options.groups, " groups, but is ", options.top_groups);
  const Index each = experts / options.groups;
  if (options.top_k < 1 || options.top_k > each * options.top_groups)
    fail(op, "top_k must be from 1 to the ", each * options.top_groups, " experts on offer, but is ", options.top_k);
  if (options.group_top_k < 1 || options.group_top_k > each)
    fail(op, "group_top_k must be from 1 to the ", each, " experts of a group, but is ", options.group_top_k);
  if (!(options.epsilon >= 0 && std::isfinite(options.epsilon) && std::isfinite(options.scale)))
    fail(op, "needs a finite epsilon from 0 and a finite scale, but they are ", options.epsilon, " and ",
         options.scale);
  if (bias.defined() && bias.shape() != Shape{experts})
    fail(op, "logits ", logits, " need a selection bias of [", experts, "], but it is ", bias.shape());
}

template <RealOperand X>
TensorLike<std::int32_t, X> best_in_best_groups(const X& scores, const RouteOptions& options) {
  using Ids = TensorLike<std::int32_t, X>;
  const Index each = scores.size(-1) / options.groups;
  const X grouped = reshape(scores, scores.shape().with(-1, options.groups).appended(each));
  const Ids best = top_k_indices(sum(top_k(grouped, options.group_top_k).values, -1), options.top_groups);
  // In ascending order, so that ties still go to the lower id.
  const Ids firsts = unsqueeze(sort(best).values, -1) * each;
  const Ids offered = flatten(firsts + arange<std::int32_t, typename X::BackendType>(each), -2);
  return gather(offered, -1, top_k_indices(gather(scores, -1, offered), options.top_k));
}

template <Wide W, class B>
Routing<W, B> route(const Tensor<W, B>& logits, const RouteOptions& options, const Operand<W, B>& bias) {
  check_routing(logits.shape(), options, bias);
  const bool is_softmax = options.scoring == Scoring::Softmax;
  const Tensor<W, B> scores = is_softmax ? softmax(logits, -1) : sigmoid(logits);
  const auto ids = [&] {
    const NoGrad choosing;
    const Operand<W, B> biased = add_defined<Operand<W, B>>(scores, bias);
    if (options.top_groups < options.groups) return best_in_best_groups(biased, options);
    // Logits are in the order of their scores, and still differ where those have saturated.
    return top_k_indices<Operand<W, B>>(bias.defined() ? biased : logits, options.top_k);
  }();
  // With no epsilon the sum of the chosen scores could underflow to zero, so they are compared as logarithms.
  const bool in_logarithms = options.renormalize && options.epsilon == 0;
  using Share = RoutingWeightsPlan::Share;
  const Share share = in_logarithms ? (is_softmax ? Share::OfPowers : Share::OfSigmoids)
                                    : (options.renormalize ? Share::OfScores : Share::Score);
  const RoutingWeights<B> weights{{share, options.epsilon, options.scale}, ids};
  return {ids, weights(in_logarithms ? logits : scores), scores};
}

}  // namespace detail

/// Each token's experts and their weights, from logits [...,E]. Ties go to the lower id. An optional `selection_bias`
/// [E] is added to the scores for the choice alone: it changes no weight and gets no gradient.
template <RealOperand X>
Routing<typename X::WorkType, typename X::BackendType> route(const X& logits, const RouteOptions& options = {},
                                                             const OperandOf<X>& selection_bias = {}) {
  return detail::route(cast<typename X::WorkType>(logits), options, selection_bias);
}

/// [E]: how many tokens chose each expert.
template <Wide W, class B>
Tensor<std::int64_t, B> expert_loads(const Routing<W, B>& routing) {
  const RowGroups<B> groups(flatten(routing.ids), routing.scores.size(-1), 0, "expert_loads");
  return cast<std::int64_t>(slice(groups.offsets(), 0, 1) - slice(groups.offsets(), 0, 0, -1));
}

/// E times the sum over the experts of (share of the assignments) (mean share of a token's scores). It is 1 when the
/// load is even, and 0 for no tokens.
template <Wide W, class B>
Tensor<W, B> load_balancing_loss(const Routing<W, B>& routing) {
  const Tensor<W, B> loads = cast<W>(expert_loads(routing));
  const auto tokens = static_cast<double>(routing.scores.shape().without(-1).product());
  const auto pairs = std::max(tokens * static_cast<double>(routing.ids.size()), 1.0);
  const Tensor<W, B> totals = maximum(sum(routing.scores, -1, keep_dims), std::numeric_limits<W>::min());
  return sum(routing.scores / totals * loads) * (static_cast<double>(loads.size()) / pairs);
}

/// The mean over the tokens of logsumexp(logits)^2, which keeps logits [...,E] small. It is 0 for no tokens.
template <RealOperand X>
WorkTensor<X> router_z_loss(const X& logits) {
  const WorkTensor<X> totals = logsumexp(cast<typename X::WorkType>(logits), -1);
  return sum(totals * totals) / std::max<Index>(totals.size(), 1);
}

/// Balances with no loss: moves each expert's bias by `rate`, up if its load is below the mean and down if above.
/// `loads` are `expert_loads`, added up over a step's batches. The write is in place, and is not recorded.
template <Wide W, class B>
void update_selection_bias(const Tensor<W, B>& bias, const Tensor<std::int64_t, B>& loads, double rate = 1e-3) {
  constexpr std::string_view op = "update_selection_bias";
  if (bias.rank() != 1 || loads.shape() != bias.shape())
    fail(op, "the bias and the loads must both be [experts], but are ", bias.shape(), " and ", loads.shape());
  if (!(rate >= 0 && std::isfinite(rate))) fail(op, "the rate must be finite and not negative, but is ", rate);
  const NoGrad unrecorded;
  const Tensor<std::int64_t, B> excess = loads * loads.size() - sum(loads);
  bias.assign(bias + (cast<W>(excess < 0) - cast<W>(excess > 0)) * rate);
}

}  // namespace pullback
