// Maths functions on packs, right at infinities, NaN and subnormals, where Eigen 3.4's are not.
#pragma once

#include <cmath>
#include <limits>
#include <numbers>
#include <pullback/backend/cpu/simd.hpp>

namespace pullback::cpu::inline PULLBACK_ISA {

template <class W>
inline constexpr W infinity = std::numeric_limits<W>::infinity();

namespace simd_detail {

/// Adding this rounds a small float to an integer n, and leaves n + 127 in the low bits, as `power_of_two` takes it.
inline constexpr float exponent_shift = 0x1.8p23F + 127;

/// e^(x - n ln 2), for the integer n nearest to x / ln 2.
PULLBACK_INLINE Pack<float> exp_of_remainder(Pack<float> x, Pack<float> n) {
  // ln 2 in two parts, the first so short that its product with n is exact.
  const Pack<float> r = fma(n, 2.12194440e-4F, fma(n, -0.693359375F, x));
  // A minimax fit on |r| <= ln 2 / 2, with a relative error of 3e-9.
  Pack<float> p = fma(r, 0.00138144668F, 0.00836878042F);
  p = fma(fma(fma(p, r, 0.0416683942F), r, 0.166665201F), r, 0.499999934F);
  return fma(fma(p, r, 1), r, 1);
}

}  // namespace simd_detail

inline Pack<float> exp(Pack<float> x) {
  using simd_detail::exponent_shift;
  x = min(max(x, -104), 89);  // beyond these the result is 0 and infinity
  const Pack<float> shifted = fma(x, std::numbers::log2e, exponent_shift);
  const Pack<float> n = shifted - exponent_shift;
  // n runs from -150 to 128, so 2^n takes two factors.
  const Pack<float> first_half = fma(n, 0.5, exponent_shift);
  const Pack<float> second_half = shifted - (first_half - exponent_shift);
  return simd_detail::exp_of_remainder(x, n) * power_of_two(first_half) * power_of_two(second_half);
}

inline Pack<double> exp(Pack<double> x) {
  // Eigen clamps its argument to about +-709; the square of the half covers the rest of the range.
  const Mask<double> extreme = abs(x) > 700;
  const Pack<double> y = eigen::exp(select(extreme, x * 0.5, x));
  return select(extreme, y * y, y);
}

/// e^x for x <= 0, as softmax needs it: cheaper than `exp`, as results that would be subnormal may be zero.
inline Pack<float> exp_nonpositive(Pack<float> x) {
  x = max(x, -88);  // n is then -127 at least, whose power of two has no bits set
  const Pack<float> shifted = fma(x, std::numbers::log2e, simd_detail::exponent_shift);
  return simd_detail::exp_of_remainder(x, shifted - simd_detail::exponent_shift) * power_of_two(shifted);
}
inline Pack<double> exp_nonpositive(Pack<double> x) { return exp(x); }

template <Wide W>
Pack<W> log(Pack<W> x) {
  // Eigen treats a subnormal as the smallest normal number.
  const Mask<W> tiny = x < std::numeric_limits<W>::min();
  return eigen::log(select(tiny, x * 0x1p64, x)) - select(tiny, 64 * std::numbers::ln2, 0);
}

inline Pack<float> tanh(Pack<float> x) {
  // Eigen's approximation is flat from about 8, a little short of 1.
  return select(x > 9, 1, select(x < -9, -1, eigen::tanh(x)));
}
inline Pack<float> sin(Pack<float> x) { return eigen::sin(x); }
inline Pack<float> cos(Pack<float> x) { return eigen::cos(x); }

inline Pack<double> tanh(Pack<double> x) {
  return each_lane(x, [](double value) { return std::tanh(value); });
}
inline Pack<double> sin(Pack<double> x) {
  return each_lane(x, [](double value) { return std::sin(value); });
}
inline Pack<double> cos(Pack<double> x) {
  return each_lane(x, [](double value) { return std::cos(value); });
}

}  // namespace pullback::cpu::inline PULLBACK_ISA
