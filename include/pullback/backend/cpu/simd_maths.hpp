// Maths functions on packs, right at infinities, NaN and subnormals, where Eigen 3.4's are not.
#pragma once

#include <cmath>
#include <limits>
#include <numbers>
#include <pullback/backend/cpu/simd.hpp>

namespace pullback::cpu::inline PULLBACK_ISA {

template <class W>
inline constexpr W infinity = std::numeric_limits<W>::infinity();

/// Applies a scalar function to each lane, for the functions of doubles that have no vector form.
template <class W, class F, std::same_as<Pack<W>>... Rest>
Pack<W> each_lane(F f, Pack<W> first, Rest... rest) {
  const auto spill = [](Pack<W> x) {
    std::array<W, lanes<W>> values;
    store(values.data(), x);
    return values;
  };
  return [f](auto values, const auto&... others) {
    for (std::size_t i = 0; i < values.size(); ++i) values[i] = f(values[i], others[i]...);
    return load(values.data());
  }(spill(first), spill(rest)...);
}

namespace simd_detail {

/// c0 + c1 x + c2 x^2 + ...
template <class... Rest>
PULLBACK_INLINE Pack<float> polynomial([[maybe_unused]] Pack<float> x, float c0, Rest... rest) {
  if constexpr (sizeof...(Rest) == 0) return c0;
  else return fma(polynomial(x, rest...), x, c0);
}

/// `f` on doubles, rounded once: for the functions whose exact cases, such as 3^2, must come out exact.
template <class F>
PULLBACK_INLINE Pack<float> in_double(F f, Pack<float> a, Pack<float> b) {
  constexpr std::size_t count = lanes<float>;
  std::array<float, 2 * count> narrow;
  std::array<double, 2 * count> wide;
  store(narrow.data(), a), store(narrow.data() + count, b);
  std::copy(narrow.begin(), narrow.end(), wide.begin());
  for (double* x = wide.data(); x < wide.data() + count; x += lanes<double>) store(x, f(load(x), load(x + count)));
  for (std::size_t i = 0; i < count; ++i) narrow[i] = static_cast<float>(wide[i]);
  return load(narrow.data());
}

/// Adding this rounds a small float to an integer n, and leaves n + 127 in the low bits, as `power_of_two` takes it.
inline constexpr float exponent_shift = 0x1.8p23F + 127;

/// x - n ln 2, with ln 2 in two parts, the first so short that its product with n is exact.
PULLBACK_INLINE Pack<float> remainder_of_ln2(Pack<float> x, Pack<float> n) {
  return fma(n, 2.12194440e-4F, fma(n, -0.693359375F, x));
}

/// A minimax fit on |r| <= ln 2 / 2, with a relative error of 3e-9.
PULLBACK_INLINE Pack<float> exp_near_zero(Pack<float> r) {
  return polynomial(r, 1.0F, 1.0F, 0.499999934F, 0.166665201F, 0.0416683942F, 0.00836878042F, 0.00138144668F);
}

/// x 2^n for `shifted` = n + exponent_shift. n runs from -151 to 129, so 2^n takes two factors.
PULLBACK_INLINE Pack<float> times_power_of_two(Pack<float> x, Pack<float> shifted) {
  const Pack<float> first_half = fma(shifted - exponent_shift, 0.5, exponent_shift);
  return x * power_of_two(first_half) * power_of_two(shifted - (first_half - exponent_shift));
}

}  // namespace simd_detail

inline Pack<float> exp(Pack<float> x) {
  using namespace simd_detail;
  x = min(max(x, -104), 89);  // beyond these the result is 0 and infinity
  const Pack<float> shifted = fma(x, std::numbers::log2e, exponent_shift);
  return times_power_of_two(exp_near_zero(remainder_of_ln2(x, shifted - exponent_shift)), shifted);
}

inline Pack<double> exp(Pack<double> x) {
  // Eigen clamps its argument to about +-709; the square of the half covers the rest of the range.
  const Mask<double> extreme = abs(x) > 700;
  const Pack<double> y = eigen::exp(select(extreme, x * 0.5, x));
  return select(extreme, y * y, y);
}

/// e^x for x <= 0, as softmax needs it: cheaper than `exp`, as results that would be subnormal may be zero.
inline Pack<float> exp_nonpositive(Pack<float> x) {
  using namespace simd_detail;
  x = max(x, -88);  // n is then -127 at least, whose power of two has no bits set
  const Pack<float> shifted = fma(x, std::numbers::log2e, exponent_shift);
  return exp_near_zero(remainder_of_ln2(x, shifted - exponent_shift)) * power_of_two(shifted);
}
inline Pack<double> exp_nonpositive(Pack<double> x) { return exp(x); }

inline Pack<float> exp2(Pack<float> x) {
  using namespace simd_detail;
  x = min(max(x, -151), 129);
  const Pack<float> shifted = x + exponent_shift;
  return times_power_of_two(exp_near_zero((x - (shifted - exponent_shift)) * std::numbers::ln2), shifted);
}

inline Pack<float> expm1(Pack<float> x) {
  using namespace simd_detail;
  x = min(max(x, -20), 89);  // beyond these the result is -1 and infinity
  const Pack<float> shifted = fma(x, std::numbers::log2e, exponent_shift), n = shifted - exponent_shift;
  const Pack<float> r = remainder_of_ln2(x, n);
  // A minimax fit of e^r - 1, with a relative error of 1.4e-8.
  const Pack<float> p =
      fma(r * r, polynomial(r, 0.49999997F, 0.166665465F, 0.041667439F, 0.00836625136F, 0.00138702756F), r);
  const Pack<float> half_power = power_of_two(shifted - 1);  // 2^n itself can overflow
  return copysign(select(n == 0, p, 2 * fma(half_power, p, half_power - 0.5)), x);
}

// Eigen treats a subnormal as the smallest normal number.
template <Wide W>
Pack<W> log(Pack<W> x) {
  const Mask<W> tiny = x < std::numeric_limits<W>::min();
  return eigen::log(select(tiny, x * 0x1p64, x)) - select(tiny, 64 * std::numbers::ln2, 0);
}
template <Wide W>
Pack<W> log2(Pack<W> x) {
  const Mask<W> tiny = x < std::numeric_limits<W>::min();
  return eigen::log2(select(tiny, x * 0x1p64, x)) - select(tiny, 64, 0);
}

inline Pack<float> log10(Pack<float> x) {
  return simd_detail::in_double(
      [](Pack<double> a, Pack<double> /*unused*/) { return eigen::log(a) * std::numbers::log10e; }, x, x);
}

inline Pack<float> log1p(Pack<float> x) {
  // What 1 + x loses to rounding comes back through the slope of the logarithm.
  const Pack<float> u = 1 + x;
  return copysign(eigen::log(u) + select(u > 0 && u < 0x1p24, (x - (u - 1)) / u, 0), x);
}

/// With the special cases of std::pow.
PULLBACK_NOINLINE PULLBACK_FLATTEN inline Pack<float> pow(Pack<float> x, Pack<float> y) {
  const auto positive = [](Pack<double> a, Pack<double> b) {
    return eigen::exp(min(max(b * eigen::log(a), -110), 110));
  };
  const Pack<float> size = select(abs(x) == 1 && y == y, 1, simd_detail::in_double(positive, abs(x), y));
  const Mask<float> is_whole = nearbyint(y) == y, is_odd = is_whole && 2 * nearbyint(y * 0.5) != y;
  const Pack<float> result =
      select(is_odd, copysign(size, x), select(x < 0 && x > -infinity<float> && !is_whole, NAN, size));
  return select(y == 0 || x == 1, 1, result);
}

inline Pack<float> sin(Pack<float> x) { return eigen::sin(x); }
inline Pack<float> cos(Pack<float> x) { return eigen::cos(x); }
inline Pack<float> tan(Pack<float> x) { return sin(x) / cos(x); }

inline Pack<float> atan2(Pack<float> y, Pack<float> x) {
  // The angle within an octant, by a minimax fit on [0, 1] with a relative error of 1.7e-8; then its reflections.
  const Mask<float> is_steep = abs(y) > abs(x);
  const Pack<float> low = select(is_steep, abs(x), abs(y)), high = select(is_steep, abs(y), abs(x));
  const Pack<float> t = select(low == high, select(high == 0, 0, 1), low / high), s = t * t;
  const Pack<float> octant = fma(t * s,
                                 simd_detail::polynomial(s, -0.333331525F, 0.199937686F, -0.142110243F, 0.106658928F,
                                                         -0.0755199343F, 0.0432094261F, -0.0163665209F, 0.00292035984F),
                                 t);
  const Pack<float> quadrant = select(is_steep, std::numbers::pi / 2 - octant, octant);
  return copysign(select(copysign(Pack<float>(1), x) < 0, std::numbers::pi - quadrant, quadrant), y);
}
inline Pack<float> atan(Pack<float> x) { return atan2(x, 1); }
inline Pack<float> asin(Pack<float> x) { return atan2(x, sqrt((1 - x) * (1 + x))); }
inline Pack<float> acos(Pack<float> x) { return atan2(sqrt((1 - x) * (1 + x)), x); }

// e^|x| overflows a little before sinh and cosh do, so for large x they square e^(|x| / 2).
inline Pack<float> sinh(Pack<float> x) {
  const Mask<float> is_large = abs(x) > 80;
  const Pack<float> e = expm1(abs(x) * select(is_large, 0.5, 1));
  return copysign(select(is_large, 0.5 * e * e, 0.5 * (e + e / (e + 1))), x);
}
inline Pack<float> cosh(Pack<float> x) {
  const Mask<float> is_large = abs(x) > 80;
  const Pack<float> e = exp(abs(x) * select(is_large, 0.5, 1));
  return select(is_large, 0.5 * e * e, 0.5 * e + 0.5 / e);
}
inline Pack<float> tanh(Pack<float> x) {
  const Pack<float> e = expm1(2 * min(abs(x), 10));
  return copysign(e / (e + 2), x);
}

// x^2 overflows long before asinh and acosh do, so for large x they are log(2 x).
inline Pack<float> asinh(Pack<float> x) {
  const Pack<float> a = abs(x);
  const Mask<float> is_large = a > 0x1p30;
  return copysign(
      log1p(select(is_large, a, a + a * a / (1 + sqrt(fma(a, a, 1))))) + select(is_large, std::numbers::ln2, 0), x);
}
inline Pack<float> acosh(Pack<float> x) {
  const Pack<float> t = x - 1;
  const Mask<float> is_large = x > 0x1p30;
  return select(x < 1, NAN, log1p(select(is_large, x, t + sqrt(t * (t + 2)))) + select(is_large, std::numbers::ln2, 0));
}
inline Pack<float> atanh(Pack<float> x) { return copysign(0.5 * log1p(2 * abs(x) / (1 - abs(x))), x); }

inline Pack<float> erfc(Pack<float> x) {
  // erfc(a) e^(a^2) (a + 2) is nearly constant: a minimax fit in q, up to where erfc underflows, with a relative error
  // of 2.1e-8.
  const Pack<float> a = min(abs(x), 10.1), t = 1 / (a + 2), q = a * t;
  const Pack<float> scaled =
      t * simd_detail::polynomial(q, 2.0F, -2.51351142F, 0.972756207F, 0.426324785F, -0.21788758F, -0.113232829F,
                                  -0.165398628F, 0.221636176F, -0.0209781546F, -0.0255796369F);
  // Rounding a^2 would cost up to 50 ulps. `high` has so few bits that its square is exact, which recovers the error.
  const Pack<float> high = (a + 0x1p15) - 0x1p15, error = fma(a - high, a + high, fma(high, high, -(x * x)));
  const Pack<float> tail = fma(-max(error, -1), scaled, scaled) * exp(-(x * x));
  return select(x < 0, 2 - tail, tail);
}

inline Pack<float> erf(Pack<float> x) {
  // A minimax fit on |x| <= 0.875, with a relative error of 1.4e-8.
  const Pack<float> near_zero = fma(x,
                                    simd_detail::polynomial(x * x, 0.128379151F, -0.376125067F, 0.112819612F,
                                                            -0.0267720912F, 0.00500147231F, -0.000603426131F),
                                    x);
  return select(abs(x) <= 0.875, near_zero, copysign(1 - erfc(min(abs(x), 4)), x));
}

template <Wide W>
Pack<W> ceil(Pack<W> x) {
  return -floor(-x);
}
template <Wide W>
Pack<W> trunc(Pack<W> x) {
  return copysign(floor(abs(x)), x);
}

#define PULLBACK_BY_LANE(name)                                                         \
  template <std::same_as<Pack<double>>... Packs>                                       \
  PULLBACK_NOINLINE Pack<double> name(Pack<double> x, Packs... rest) {                 \
    return each_lane([](auto... values) { return std::name(values...); }, x, rest...); \
  }
PULLBACK_BY_LANE(exp2)
PULLBACK_BY_LANE(expm1)
PULLBACK_BY_LANE(log10)
PULLBACK_BY_LANE(log1p)
PULLBACK_BY_LANE(pow)
PULLBACK_BY_LANE(sin)
PULLBACK_BY_LANE(cos)
PULLBACK_BY_LANE(tan)
PULLBACK_BY_LANE(asin)
PULLBACK_BY_LANE(acos)
PULLBACK_BY_LANE(atan)
PULLBACK_BY_LANE(atan2)
PULLBACK_BY_LANE(sinh)
PULLBACK_BY_LANE(cosh)
PULLBACK_BY_LANE(tanh)
PULLBACK_BY_LANE(asinh)
PULLBACK_BY_LANE(acosh)
PULLBACK_BY_LANE(atanh)
PULLBACK_BY_LANE(erf)
PULLBACK_BY_LANE(erfc)
#undef PULLBACK_BY_LANE

}  // namespace pullback::cpu::inline PULLBACK_ISA
