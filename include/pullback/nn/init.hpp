// Initialisers. Each overwrites a tensor in place, so ties and optimizers keep hold of it, and none is recorded.
#pragma once

#include <numbers>
#include <pullback/autodiff/primitives.hpp>

namespace pullback::nn::init {

/// The gain that keeps the variance of activations through a ReLU.
inline constexpr double relu_gain = std::numbers::sqrt2;

/// The inputs that one output of a weight [out,in,...] sums over.
inline Index fan_in(const Shape& shape) {
  if (shape.size() < 2) fail("init", "a weight needs two axes or more to have fans, but its shape is ", shape);
  return shape.without(0).product();
}

/// The outputs that one input of a weight [out,in,...] reaches.
inline Index fan_out(const Shape& shape) { return fan_in(shape.size() < 2 ? shape : shape.with(1, shape[0])); }

template <RealOperand X>
void constant(const X& x, double value) {
  x.assign(WorkTensor<X>::full({}, static_cast<typename X::WorkType>(value)));
}

template <RealOperand X>
void uniform(const X& x, Rng& rng, double low = 0, double high = 1) {
  x.assign(pullback::uniform<typename X::WorkType, typename X::BackendType>(x.shape(), rng, low, high));
}

template <RealOperand X>
void normal(const X& x, Rng& rng, double mean = 0, double deviation = 1) {
  x.assign(pullback::normal<typename X::WorkType, typename X::BackendType>(x.shape(), rng, mean, deviation));
}

/// A normal distribution without the values that lie more than `cutoff` deviations from the mean.
template <RealOperand X>
void truncated_normal(const X& x, Rng& rng, double mean = 0, double deviation = 1, double cutoff = 2) {
  using W = typename X::WorkType;
  using B = typename X::BackendType;
  if (!(cutoff > 0 && deviation >= 0))
    fail("truncated_normal", "needs a positive cutoff and deviation, but got ", cutoff, " and ", deviation);
  // Rejection sampling. A narrow range is proposed from evenly, so that most proposals are taken at any cutoff.
  auto values = Tensor<W, B>::zeros(x.shape());
  for (auto open = Tensor<bool, B>::ones(x.shape()); x.size() > 0 && max(open).item();) {
    const auto proposed =
        cutoff < 1 ? pullback::uniform<W, B>(x.shape(), rng, -cutoff, cutoff) : pullback::normal<W, B>(x.shape(), rng);
    values = where(open, proposed, values);
    open = open && (cutoff < 1 ? pullback::uniform<W, B>(x.shape(), rng) > exp(proposed * proposed / -2)
                               : abs(proposed) > cutoff);
  }
  x.assign(values * deviation + mean);
}

/// The deviation that keeps a variance through a sum of `fan` terms, times `gain`.
inline double deviation_for(double gain, Index fan) {
  return gain / std::sqrt(static_cast<double>(std::max<Index>(fan, 1)));
}

/// He et al. (2015): a variance of gain^2 / fan_in.
template <RealOperand X>
void kaiming_normal(const X& x, Rng& rng, double gain = relu_gain) {
  normal(x, rng, 0, deviation_for(gain, fan_in(x.shape())));
}
template <RealOperand X>
void kaiming_uniform(const X& x, Rng& rng, double gain = relu_gain) {
  const double bound = std::numbers::sqrt3 * deviation_for(gain, fan_in(x.shape()));
  uniform(x, rng, -bound, bound);
}

/// Glorot and Bengio (2010): a variance of 2 gain^2 / (fan_in + fan_out).
template <RealOperand X>
void xavier_normal(const X& x, Rng& rng, double gain = 1) {
  normal(x, rng, 0, deviation_for(gain * std::numbers::sqrt2, fan_in(x.shape()) + fan_out(x.shape())));
}
template <RealOperand X>
void xavier_uniform(const X& x, Rng& rng, double gain = 1) {
  const double bound = deviation_for(gain * std::sqrt(6.0), fan_in(x.shape()) + fan_out(x.shape()));
  uniform(x, rng, -bound, bound);
}

/// Saxe et al. (2014): as a matrix [out, fan_in], `x` gets orthonormal rows, or columns if it is tall, times `gain`.
template <RealOperand X>
void orthogonal(const X& x, Rng& rng, double gain = 1) {
  const Index columns = fan_in(x.shape()), rows = x.size(0);
  const auto basis =
      pullback::normal<double, typename X::BackendType>({std::min(rows, columns), std::max(rows, columns)}, rng);
  for (Index i = 0; i < basis.size(0); ++i) {
    const auto done = slice(basis, 0, 0, i), row = select(basis, 0, i);
    // Gram-Schmidt, twice over, as the second time removes what rounding left the first.
    for (int pass = 0; pass < 2; ++pass) row.assign(row - matmul(matmul(done, row), done));
    row.assign(row / sqrt(sum(row * row)));
  }
  x.assign(cast<typename X::WorkType>(reshape(rows > columns ? transpose(basis) : basis, x.shape()) * gain));
}

}  // namespace pullback::nn::init
