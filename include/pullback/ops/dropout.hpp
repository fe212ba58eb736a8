// Dropout. It saves only its random key, and draws the same mask again in the backward pass.
#pragma once

#include <pullback/autodiff/primitives.hpp>

namespace pullback {
namespace detail {

template <class W>
struct KeepOrDrop {
  W rate, scale;
  template <class X>
  PULLBACK_HOST_DEVICE X operator()(X x, X draw) const {
    return where(draw < rate, 0, x * scale);
  }
};

struct Drop {
  static constexpr std::string_view name = "dropout";
  double rate;
  RandomKey key;

  template <class X>
  X compute(const X& x) const {
    using W = typename X::WorkType;
    const KeepOrDrop<W> rule{static_cast<W>(rate), static_cast<W>(rate < 1 ? 1 / (1 - rate) : 0)};
    // Drawn in float, so that one key gives one mask in every type.
    return elementwise<X>(name, x.dtype(), rule, x, unit_uniform<float, typename X::BackendType>(x.shape(), key));
  }
  template <class X>
  X transposed(const X& dy, const Shape& /*input*/) const {
    return linear_map(*this, dy);
  }
};

}  // namespace detail

/// Sets each element to zero with probability `rate`, and divides the others by 1 - rate. A rate of 0 draws no key.
template <RealOperand X>
X dropout(const X& x, double rate, Rng& rng) {
  if (!(rate >= 0 && rate <= 1)) fail(detail::Drop::name, "the rate must be from 0 to 1, but is ", rate);
  return rate == 0 ? x : detail::linear_map_like(detail::Drop{rate, rng.draw()}, x);
}

}  // namespace pullback
