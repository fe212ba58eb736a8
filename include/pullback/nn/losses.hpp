// Losses other than cross-entropy on class ids. All are computed and returned in the Work type.
#pragma once

#include <pullback/ops/creation.hpp>
#include <pullback/ops/cross_entropy.hpp>

namespace pullback {

struct Loss {
  LossReduction reduction = LossReduction::Mean;
};

struct HuberLoss {
  double delta = 1;  // the error at which the loss turns from quadratic to linear
  LossReduction reduction = LossReduction::Mean;
};

struct KlDivergence {
  bool log_target = false;  // the target holds log-probabilities
  LossReduction reduction = LossReduction::Mean;
};

struct InfoNce {
  double temperature = 0.07;
  bool symmetric = false;  // also matches each key to its query, and averages the two, as CLIP does
  LossReduction reduction = LossReduction::Mean;
};

struct TripletLoss {
  double margin = 1;
  LossReduction reduction = LossReduction::Mean;
};

namespace detail {

/// The mean of no elements is 0.
template <RealOperand X>
WorkTensor<X> reduce_losses(const X& losses, LossReduction reduction) {
  if (reduction == LossReduction::None) return cast<typename X::WorkType>(losses);
  return reduction == LossReduction::Sum || losses.size() == 0 ? sum(losses) : mean(losses);
}

/// Shapes that merely broadcast, such as [N,1] and [N], are a mistake that would train without complaint.
template <RealOperand X>
WorkTensor<X> widened_like(std::string_view op, const X& input, const OperandOf<X>& other) {
  if (other.shape() != input.shape())
    fail(op, "the shapes must be the same, but are ", input.shape(), " and ", other.shape());
  return cast<typename X::WorkType>(other);
}

template <class F, RealOperand X, class... Extra>
WorkTensor<X> elementwise_loss(const F& f, const X& input, const OperandOf<X>& target, const Extra&... extra) {
  return map(f, cast<typename X::WorkType>(input), widened_like(F::name, input, target), extra...);
}

struct SquaredError {
  static constexpr std::string_view name = "mse_loss";
  template <class X>
  PULLBACK_HOST_DEVICE X operator()(const X& x, const X& target) const {
    const X error = x - target;
    return error * error;
  }
};

struct AbsoluteError {
  static constexpr std::string_view name = "l1_loss";
  template <class X>
  PULLBACK_HOST_DEVICE X operator()(const X& x, const X& target) const {
    return pullback::abs(x - target);
  }
};

template <class W>
struct HuberError {
  static constexpr std::string_view name = "huber_loss";
  W delta;
  template <class X>
  PULLBACK_HOST_DEVICE X operator()(const X& x, const X& target) const {
    const X error = x - target, size = pullback::abs(error);
    const X small = where(size <= delta, error, 0);  // an infinite one would put NaN in a recorded backward pass
    return where(size <= delta, small * small / 2, delta * (size - delta / 2));
  }
};

struct BinaryCrossEntropy {
  static constexpr std::string_view name = "binary_cross_entropy_with_logits";
  template <class X>
  PULLBACK_HOST_DEVICE X operator()(const X& logit, const X& target, const X& positive_weight) const {
    // softplus(-x) and softplus(x) share log1p(e^-|x|). Branching once keeps both exact in the tails, and smooth at 0.
    const X shared = pullback::log1p(pullback::exp(where(logit < 0, logit, -logit)));
    const X positive = positive_weight * target, negative = 1 - target;
    return (positive + negative) * shared + where(logit < 0, -positive, negative) * logit;
  }
};

/// A rule of its own, as the slope of log p overflows for a tiny p, though that of p log p does not.
struct KlTerm : Rule {
  static constexpr std::string_view name = "kl_divergence";
  bool log_target;
  template <class X>
  PULLBACK_HOST_DEVICE X operator()(X log_q, X target) const {
    const X p = log_target ? pullback::exp(target) : target;
    return p * where(p == 0, 0, log_ratio(log_q, target));  // an impossible outcome adds nothing, whatever log_q is
  }
  template <std::size_t I, class X>
  PULLBACK_HOST_DEVICE X derivative(const X& t, const X& log_q, const X& target) const {
    const X p = log_target ? pullback::exp(target) : target;
    if constexpr (I == 0) return -t * p;
    else return (log_target ? t * p : t) * where(p == 0, 0, log_ratio(log_q, target) + 1);
  }
  template <class X>
  PULLBACK_HOST_DEVICE X log_ratio(const X& log_q, const X& target) const {
    return (log_target ? target : pullback::log(where(target == 0, 1, target))) - log_q;
  }
};

/// Euclidean lengths along the last axis, of at least `floor`. Below that, and at 0, the gradient is 0 and not NaN.
template <RealOperand X>
X lengths(const X& x, double floor, bool keep) {
  const X squares = sum(x * x, -1, keep);
  const auto is_short = squares <= floor * floor;
  return where(is_short, floor, sqrt(where(is_short, 1, squares)));
}

}  // namespace detail

template <RealOperand X>
WorkTensor<X> mse_loss(const X& input, const OperandOf<X>& target, Loss options = {}) {
  return detail::reduce_losses(detail::elementwise_loss(detail::SquaredError{}, input, target), options.reduction);
}

template <RealOperand X>
WorkTensor<X> l1_loss(const X& input, const OperandOf<X>& target, Loss options = {}) {
  return detail::reduce_losses(detail::elementwise_loss(detail::AbsoluteError{}, input, target), options.reduction);
}

template <RealOperand X>
WorkTensor<X> huber_loss(const X& input, const OperandOf<X>& target, HuberLoss options = {}) {
  using W = typename X::WorkType;
  if (!(options.delta > 0)) fail("huber_loss", "delta must be positive, but is ", options.delta);
  const detail::HuberError<W> error{static_cast<W>(options.delta)};
  return detail::reduce_losses(detail::elementwise_loss(error, input, target), options.reduction);
}

/// Targets are probabilities. `positive_weight` broadcasts to the logits, and scales the loss of the positive class.
template <RealOperand X>
WorkTensor<X> binary_cross_entropy_with_logits(const X& logits, const OperandOf<X>& targets,
                                               const OperandOf<X>& positive_weight, Loss options = {}) {
  if (!broadcasts_to(positive_weight.shape(), logits.shape()))
    fail(detail::BinaryCrossEntropy::name, "the positive weight ", positive_weight.shape(),
         " does not broadcast to the logits ", logits.shape());
  const WorkTensor<X> weight = expand(cast<typename X::WorkType>(positive_weight), logits.shape());
  return detail::reduce_losses(detail::elementwise_loss(detail::BinaryCrossEntropy{}, logits, targets, weight),
                               options.reduction);
}

template <RealOperand X>
WorkTensor<X> binary_cross_entropy_with_logits(const X& logits, const OperandOf<X>& targets, Loss options = {}) {
  return binary_cross_entropy_with_logits(logits, targets, WorkTensor<X>::ones({}), options);
}

/// KL(target || input) for distributions along the last axis, one loss for each. The input holds log-probabilities.
template <RealOperand X>
WorkTensor<X> kl_divergence(const X& input, const OperandOf<X>& target, KlDivergence options = {}) {
  checked_axis(detail::KlTerm::name, -1, input.shape());
  const WorkTensor<X> terms = detail::elementwise_loss(detail::KlTerm{{}, options.log_target}, input, target);
  return detail::reduce_losses(sum(terms, -1), options.reduction);
}

/// Query i of [N,D] should be nearer, by cosine, to key i than to the others of [M,D]. Keys past N are only negatives.
template <RealOperand X>
WorkTensor<X> info_nce(const X& queries, const OperandOf<X>& keys, InfoNce options = {}) {
  if (queries.rank() != 2 || keys.rank() != 2 || keys.size(1) != queries.size(1) || keys.size(0) < queries.size(0))
    fail("info_nce", "needs queries [N,D] and at least N keys of width D, but they are ", queries.shape(), " and ",
         keys.shape());
  if (!(options.temperature > 0)) fail("info_nce", "the temperature must be positive, but is ", options.temperature);
  const Index count = queries.size(0);
  const auto direction = [](const OperandOf<X>& x) {
    const WorkTensor<X> wide = cast<typename X::WorkType>(x);
    return wide / detail::lengths(wide, 1e-12, keep_dims);
  };
  const WorkTensor<X> logits = linear(direction(queries) / options.temperature, direction(keys));
  if (count == 0) return detail::reduce_losses(sum(logits, 1), options.reduction);
  const auto partners = arange<std::int64_t, typename X::BackendType>(count);
  WorkTensor<X> loss = cross_entropy(logits, partners, {.reduction = options.reduction});
  if (!options.symmetric) return loss;
  return (loss + cross_entropy(transpose(slice(logits, 1, 0, count)), partners, {.reduction = options.reduction})) / 2;
}

/// max(|anchor - positive| - |anchor - negative| + margin, 0), for points along the last axis.
template <RealOperand X>
WorkTensor<X> triplet_loss(const X& anchor, const OperandOf<X>& positive, const OperandOf<X>& negative,
                           TripletLoss options = {}) {
  checked_axis("triplet_loss", -1, anchor.shape());
  const auto distance = [&, from = cast<typename X::WorkType>(anchor)](const OperandOf<X>& to) {
    return detail::lengths(from - detail::widened_like("triplet_loss", anchor, to), 0, false);
  };
  return detail::reduce_losses(maximum(distance(positive) - distance(negative) + options.margin, 0), options.reduction);
}

}  // namespace pullback
