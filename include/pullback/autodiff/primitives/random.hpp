// Tensors of random numbers. Each call takes one key from the generator.
#pragma once

#include <numbers>
#include <pullback/autodiff/primitives/maths.hpp>

namespace pullback {
namespace detail {

template <Wide W, class B>
Tensor<W, B> unit_uniform(const Shape& shape, RandomKey key) {
  auto x = Tensor<W, B>::empty(shape);
  BackendTraits<B>::template random_uniform<W>(key, x.view());
  return x;
}

/// Stretches [0, 1) over [low, low + width), and keeps from `first` to `last` whatever would round to beyond them.
template <class W>
struct Stretch {
  W low, width, first, last;
  template <class X>
  PULLBACK_HOST_DEVICE X operator()(X u) const {
    return clamp(u * width + low, first, last);
  }
};

template <class W>
struct BoxMuller {
  W mean, deviation;
  template <class X>
  PULLBACK_HOST_DEVICE X operator()(X u, X v) const {
    return pullback::sqrt(-2 * pullback::log(1 - u)) * pullback::cos(v * (2 * std::numbers::pi_v<W>)) * deviation +
           mean;
  }
};

/// The greatest T below `x`.
template <Real T>
Work<T> just_below(double x) {
  constexpr int digits = std::same_as<T, bfloat16> ? 8
                         : std::same_as<T, half>   ? 11
                                                   : std::numeric_limits<Work<T>>::digits;
  const double below = std::nextafter(x, -std::numeric_limits<double>::infinity());
  const double least_step = std::same_as<T, half> ? 0x1p-24 : static_cast<double>(std::numeric_limits<Work<T>>::min());
  const double step = std::max(below == 0 ? 0 : std::ldexp(1.0, std::ilogb(below) + 1 - digits), least_step);
  return static_cast<Work<T>>(std::floor(below / step) * step);
}

}  // namespace detail

/// Uniform on [low, high).
template <Real T = float, class B = Cpu>
Tensor<T, B> uniform(const Shape& shape, Rng& rng, double low = 0, double high = 1) {
  using W = Work<T>;
  if (!(low <= high) || !(std::max({-low, high, high - low}) <= std::numeric_limits<W>::max()))
    fail("uniform", "needs finite bounds in order, but got ", low, " and ", high);
  checked_size("uniform", shape);
  W first = -detail::just_below<T>(std::nextafter(-low, INFINITY)), last = detail::just_below<T>(high);
  if (first > last) first = last = static_cast<W>(low);  // no T lies between the bounds
  const detail::Stretch<W> stretch{static_cast<W>(low), static_cast<W>(high - low), first, last};
  return detail::elementwise<Tensor<T, B>>("uniform", dtype_of<T>, stretch,
                                           detail::unit_uniform<W, B>(shape, rng.draw()));
}

template <Real T = float, class B = Cpu>
Tensor<T, B> normal(const Shape& shape, Rng& rng, double mean = 0, double deviation = 1) {
  using W = Work<T>;
  if (!(deviation >= 0) || !std::isfinite(mean + deviation))
    fail("normal", "cannot have a mean of ", mean, " and a standard deviation of ", deviation);
  const Index size = checked_size("normal", shape);
  const Tensor<W, B> both = detail::unit_uniform<W, B>({2, size}, rng.draw());
  const Layout layout = Layout::row_major(shape);
  return detail::elementwise<Tensor<T, B>>("normal", dtype_of<T>,
                                           detail::BoxMuller<W>{static_cast<W>(mean), static_cast<W>(deviation)},
                                           both.aliased(layout), both.aliased(layout, size));
}

}  // namespace pullback
