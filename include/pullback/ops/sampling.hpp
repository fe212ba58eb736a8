// Discrete random draws. Each call takes one key from the generator, after its arguments have been checked.
#pragma once

#include <pullback/ops/statistics.hpp>

namespace pullback {

struct CategoricalOptions {
  double temperature = 1;  // divides the logits; 0 always picks the greatest
  double top_p = 1;        // keeps the fewest likeliest classes whose probabilities add up to this
  Index top_k = 0;         // keeps this many of the likeliest classes, before top_p; 0 keeps all
};

namespace detail {

/// A class's probability, relative to the likeliest one's.
struct RelativeOdds {
  double temperature;
  template <class X>
  PULLBACK_HOST_DEVICE X operator()(X logit, X greatest) const {
    return pullback::exp((logit - greatest) / temperature);
  }
};

}  // namespace detail

/// True with the given probability.
template <class B = Cpu>
Tensor<bool, B> bernoulli(const Shape& shape, Rng& rng, double probability = 0.5) {
  if (!(probability >= 0 && probability <= 1)) fail("bernoulli", "a probability cannot be ", probability);
  checked_size("bernoulli", shape);
  // Uniform floats are multiples of 2^-24, which is too coarse for rare events.
  if (std::min(probability, 1 - probability) < 0x1p-10)
    return detail::unit_uniform<double, B>(shape, rng.draw()) < probability;
  return detail::unit_uniform<float, B>(shape, rng.draw()) < probability;
}

/// Each element is true with its own probability.
template <RealOperand X>
TensorLike<bool, X> bernoulli(const X& probabilities, Rng& rng) {
  const TensorLike<double, X> p = cast<double>(detach(probabilities));
  if (!all(p >= 0 && p <= 1).item())
    fail("bernoulli", "probabilities must lie in [0, 1], but they run from ", min(p).item(), " to ", max(p).item());
  return detail::unit_uniform<double, typename X::BackendType>(p.shape(), rng.draw()) < p;
}

/// Integers from `low` up to but not including `high`. The bias is under (high - low) / 2^53.
template <Integer T = std::int32_t, class B = Cpu>
Tensor<T, B> randint(const Shape& shape, Rng& rng, Index low, Index high) {
  Index width = 0;
  if (low >= high || __builtin_sub_overflow(high, low, &width) || width > Index{1} << 53)
    fail("randint", "needs 1 to 2^53 values to choose from, but the bounds are ", low, " and ", high);
  if (!std::in_range<T>(low) || !std::in_range<T>(high - 1))
    fail("randint", "the values from ", low, " to ", high, " do not fit in ", dtype_of<T>);
  checked_size("randint", shape);
  return cast<T>(cast<Index>(detail::unit_uniform<double, B>(shape, rng.draw()) * width) + low);
}

/// The numbers below `count`, in random order.
template <class B = Cpu>
Tensor<std::int32_t, B> randperm(Index count, Rng& rng) {
  if (count < 0 || count >= std::numeric_limits<std::int32_t>::max())
    fail("randperm", "cannot shuffle ", count, " int32 positions");
  return argsort(detail::unit_uniform<double, B>({count}, rng.draw()));
}

/// One class for each row of `logits` [..., classes], drawn from their softmax. A logit of -infinity is never drawn.
template <RealOperand X>
TensorLike<std::int32_t, X> categorical(const X& logits, Rng& rng, const CategoricalOptions& options = {}) {
  constexpr std::string_view op = "categorical";
  const auto [temperature, top_p, top_k] = options;
  if (logits.rank() == 0 || logits.size(-1) == 0)
    fail(op, "needs at least one class, but the logits are ", logits.shape());
  if (!(temperature >= 0) || std::isinf(temperature)) fail(op, "the temperature cannot be ", temperature);
  if (!(top_p > 0 && top_p <= 1)) fail(op, "top_p must lie in (0, 1], but is ", top_p);
  if (top_k < 0) fail(op, "top_k cannot be ", top_k);
  const OperandOf<X> x = detach(logits), greatest = max(x, -1, keep_dims);
  if (!all(isfinite(greatest)).item())
    fail(op, "a row of the logits ", x.shape(), " has a NaN or +infinity, or nothing above -infinity");
  const RandomKey key = rng.draw();
  if (temperature == 0) return argmax(x, -1);

  Sorted<OperandOf<X>> candidates{x, {}};
  if (top_k > 0 || top_p < 1) candidates = pullback::top_k(x, top_k > 0 ? std::min(top_k, x.size(-1)) : x.size(-1));
  // In double, so that rare classes are not lost in the running sum.
  const auto running =
      cumsum(map(detail::RelativeOdds{temperature}, cast<double>(candidates.values), cast<double>(greatest)), -1);
  auto total = slice(running, -1, -1);
  if (top_p < 1) total = min(where(running >= total * top_p, running, total), -1, keep_dims);
  const auto point = detail::unit_uniform<double, typename X::BackendType>(total.shape(), key) * total;
  const auto place = cast<std::int32_t>(sum(running <= point, -1, keep_dims));
  return squeeze(candidates.indices.defined() ? gather(candidates.indices, -1, place) : place, -1);
}

}  // namespace pullback
