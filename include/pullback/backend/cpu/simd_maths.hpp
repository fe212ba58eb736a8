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

/// c0 + c2 s + c4 s^2 + ...
template <class W, class... Rest>
PULLBACK_INLINE Pack<W> every_other_term([[maybe_unused]] Pack<W> s, W c0, [[maybe_unused]] Rest... rest) {
  if constexpr (sizeof...(Rest) < 2) return c0;
  else return fma([s](W /*skipped*/, auto... others) { return every_other_term(s, others...); }(rest...), s, c0);
}

/// c0 + c1 x + c2 x^2 + ... The even and the odd terms run side by side, which halves the wait.
template <class W, class... Rest>
PULLBACK_INLINE Pack<W> polynomial(Pack<W> x, W c0, W c1, Rest... rest) {
  const Pack<W> s = x * x;
  return fma(every_other_term(s, c1, rest...), x, every_other_term(s, c0, c1, rest...));
}

/// `f` on doubles, rounded once: for the functions whose exact cases, such as 3^2, must come out exact.
template <class F, std::same_as<Pack<float>>... Packs>
PULLBACK_INLINE Pack<float> in_double(F f, Packs... arguments) {
  static_assert(lanes<float> == 2 * lanes<double>);
  return narrow_halves(f(widen_half<0>(arguments)...), f(widen_half<1>(arguments)...));
}

/// The nearest integer to a small product.
PULLBACK_INLINE Pack<float> nearest(Pack<float> x, float factor) {
  return fma(x, factor, exponent_shift<float>) - exponent_shift<float>;
}

/// x - n ln 2, with ln 2 in two parts, the first so short that its product with n is exact.
PULLBACK_INLINE Pack<float> remainder_of_ln2(Pack<float> x, Pack<float> n) {
  return fma(n, 2.12194440e-4F, fma(n, -0.693359375F, x));
}

/// A minimax fit on |r| <= ln 2 / 2, with a relative error of 3e-9.
PULLBACK_INLINE Pack<float> exp_near_zero(Pack<float> r) {
  const Pack<float> p = fma(fma(fma(r, 0.00138144668F, 0.00836878042F), r, 0.0416683942F), r, 0.166665201F);
  return fma(fma(fma(p, r, 0.499999934F), r, 1), r, 1);
}

/// A minimax fit of e^r - 1 on the same range, with a relative error of 1.4e-8.
PULLBACK_INLINE Pack<float> expm1_near_zero(Pack<float> r) {
  return fma(r * r, polynomial(r, 0.49999997F, 0.166665465F, 0.041667439F, 0.00836625136F, 0.00138702756F), r);
}

/// x = 2^exponent (1 + fraction), with 1 + fraction from sqrt(1/2) to sqrt(2). Where the logarithm of x is not finite,
/// the exponent is that logarithm.
struct Decomposed {
  Pack<float> exponent, fraction;

  explicit Decomposed(Pack<float> x) {
    constexpr std::uint32_t one = 0x3f800000, root_half = 0x3f3504f3, mantissa = 0x007fffff;
    const Mask<float> tiny = x < std::numeric_limits<float>::min();
    const Words<float> bits = bits_of(select(tiny, x * 0x1p24, x)) + (one - root_half);
    fraction = from_bits<float>((bits & mantissa) + root_half) - 1;
    exponent =
        from_bits<float>(bits >> 23 | bits_of(Pack<float>(0x1p23))) - select(tiny, 0x1p23 + 127 + 24, 0x1p23 + 127);
    exponent = select(x > 0, select(x < infinity<float>, exponent, x), select(x == 0, -infinity<float>, NAN));
  }

  /// log(1 + fraction), by a minimax fit with a relative error of 4e-9.
  Pack<float> log_of_rest() const {
    const Pack<float> p = polynomial(fraction, -0.499999881F, 0.333333254F, -0.250016004F, 0.200019985F, -0.166087568F,
                                     0.141812652F, -0.13244839F, 0.129081726F, -0.0762190744F);
    return fma(fraction * fraction, p, fraction);
  }
};

/// The base-2 logarithm of a decomposed float to 1e-12, by the series of 2 atanh(s).
PULLBACK_INLINE Pack<double> precise_log2(Pack<double> exponent, Pack<double> fraction) {
  const Pack<double> s = fraction / (fraction + 2);
  return fma(s * (2 * std::numbers::log2e),
             polynomial(s * s, 1.0, 1 / 3.0, 1 / 5.0, 1 / 7.0, 1 / 9.0, 1 / 11.0, 1 / 13.0), exponent);
}

/// 2^x to 1e-11 over the range of float, by Taylor's series.
PULLBACK_INLINE Pack<double> precise_exp2(Pack<double> x) {
  x = min(max(x, -160), 160);
  const Pack<double> shifted = x + exponent_shift<double>,
                     r = (x - (shifted - exponent_shift<double>)) * std::numbers::ln2;
  return power_of_two(shifted) * polynomial(r, 1.0, 1.0, 1 / 2.0, 1 / 6.0, 1 / 24.0, 1 / 120.0, 1 / 720.0, 1 / 5040.0,
                                            1 / 40320.0, 1 / 362880.0);
}

}  // namespace simd_detail

inline Pack<float> exp(Pack<float> x) {
  using namespace simd_detail;
  x = min(max(x, -104), 89);  // beyond these the result is 0 and infinity
  const Pack<float> n = nearest(x, std::numbers::log2e_v<float>);
  return ldexp(exp_near_zero(remainder_of_ln2(x, n)), n);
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
  const Pack<float> shifted = fma(x, std::numbers::log2e, exponent_shift<float>);
  return exp_near_zero(remainder_of_ln2(x, shifted - exponent_shift<float>)) * power_of_two(shifted);
}
inline Pack<double> exp_nonpositive(Pack<double> x) { return exp(x); }

/// As `exp_nonpositive`, with a relative error of 1.1e-4: for results that are then rounded to bfloat16.
inline Pack<float> coarse_exp_nonpositive(Pack<float> x) {
  using namespace simd_detail;
  x = max(x, -88);
  const Pack<float> shifted = fma(x, std::numbers::log2e, exponent_shift<float>);
  const Pack<float> fraction = fma(x, std::numbers::log2e, exponent_shift<float> - shifted);
  return polynomial(fraction, 1.0F, 0.69328297F, 0.24221137F, 0.05500896F) * power_of_two(shifted);
}

inline Pack<float> exp2(Pack<float> x) {
  using namespace simd_detail;
  x = min(max(x, -151), 129);
  const Pack<float> n = nearest(x, 1);
  return ldexp(exp_near_zero((x - n) * std::numbers::ln2), n);
}

inline Pack<float> expm1(Pack<float> x) {
  using namespace simd_detail;
  x = min(max(x, -20), 89);  // beyond these the result is -1 and infinity
  const Pack<float> shifted = fma(x, std::numbers::log2e, exponent_shift<float>), n = shifted - exponent_shift<float>;
  const Pack<float> p = expm1_near_zero(remainder_of_ln2(x, n));
  const Pack<float> half_power = power_of_two(shifted - 1);  // 2^n itself can overflow
  return copysign(select(n == 0, p, 2 * fma(half_power, p, half_power - 0.5)), x);
}

inline Pack<float> log(Pack<float> x) {
  const simd_detail::Decomposed parts(x);
  // ln 2 in two parts, the first so short that its product with the exponent is exact.
  return fma(parts.exponent, 0.693145752F, fma(parts.exponent, 1.42860677e-6F, parts.log_of_rest()));
}

inline Pack<double> log(Pack<double> x) {
  const Mask<double> tiny = x < std::numeric_limits<double>::min();  // which Eigen takes for the least normal number
  return eigen::log(select(tiny, x * 0x1p64, x)) - select(tiny, 64 * std::numbers::ln2, 0);
}

inline Pack<float> log2(Pack<float> x) {
  const simd_detail::Decomposed parts(x);
  return fma(parts.log_of_rest(), std::numbers::log2e, parts.exponent);
}

inline Pack<float> log10(Pack<float> x) {
  using namespace simd_detail;
  const Decomposed parts(x);
  const auto precise = [](Pack<double> e, Pack<double> f) {
    return precise_log2(e, f) * (std::numbers::ln2 * std::numbers::log10e);
  };
  return in_double(precise, parts.exponent, parts.fraction);
}

inline Pack<float> log1p(Pack<float> x) {
  // What 1 + x loses to rounding comes back through the slope of the logarithm.
  const Pack<float> u = 1 + x;
  return copysign(log(u) + select(u > 0 && u < 0x1p24, (x - (u - 1)) / u, 0), x);
}

/// With the special cases of std::pow.
PULLBACK_NOINLINE PULLBACK_FLATTEN inline Pack<float> pow(Pack<float> x, Pack<float> y) {
  using namespace simd_detail;
  const Decomposed parts(abs(x));
  const auto precise = [](Pack<double> e, Pack<double> f, Pack<double> power) {
    return precise_exp2(power * precise_log2(e, f));
  };
  const Pack<float> size = select(abs(x) == 1 && y == y, 1, in_double(precise, parts.exponent, parts.fraction, y));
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
  using namespace simd_detail;
  // e = expm1(2 |x|), without its guards. The quotient damps the error of ln 2, so one part of that will do.
  const Pack<float> twice = min(abs(x + x), 20), shifted = fma(twice, std::numbers::log2e, exponent_shift<float>);
  const Pack<float> r = fma(shifted - exponent_shift<float>, -std::numbers::ln2, twice), power = power_of_two(shifted);
  const Pack<float> e = fma(power, expm1_near_zero(r), power - 1);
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
  // of 2.3e-8.
  const Pack<float> a = min(abs(x), 10.1), t = 1 / (a + 2), q = (a - 2) * t;
  const Pack<float> scaled =
      t * simd_detail::polynomial(q, 1.02158272F, -0.68716085F, 0.279471397F, -0.0364367962F, -0.0215023439F,
                                  0.00643844763F, 0.0030426071F, -0.000730553409F, -0.000529682497F, -4.55031368e-05F);
  // Rounding a^2 would cost up to 50 ulps, so the error is recovered: by one rounding, or by a short `high` part.
  const Pack<float> high = (a + 0x1p15) - 0x1p15;
  const Pack<float> error = has_fma ? fma(a, a, -(a * a)) : (a - high) * (a + high) + (high * high - a * a);
  const Pack<float> tail = fma(-error, scaled, scaled) * exp(-(x * x));
  return select(x < 0, 2 - tail, tail);
}

/// The standard normal distribution function, in two thirds of the steps that erfc takes. Its error is at most 8 + 2
/// x^2 ulps, which grows as the effect of rounding x does.
inline Pack<float> normal_distribution(Pack<float> x) {
  // The tail beyond a is e^(-a^2 / 2) times a minimax fit in t. It underflows before a reaches 14.5.
  const Pack<float> a = min(abs(x), 14.5), t = 3.875 / (a + 3.875), z = a * (-std::numbers::log2e / 2);
  const Pack<float> high = fma(fma(fma(t, -0.0768480226F, 0.250150263F), t, -0.13498953F), t, 0.185902759F);
  const Pack<float> scaled = t * fma(fma(fma(high, t, 0.0653405488F), t, 0.107805133F), t, 0.102638975F);
  // 2^(z a) = 2^n 2^r, with a minimax fit of the latter whose relative error is 9e-8.
  const Pack<float> n = fma(z, a, exponent_shift<float>) - exponent_shift<float>, r = fma(z, a, -n);
  const Pack<float> p = fma(fma(fma(r, 0.00132647273F, 0.00967151305F), r, 0.0555073375F), r, 0.240222421F);
  const Pack<float> tail = ldexp(scaled * fma(fma(p, r, 0.693146978F), r, 1), n);
  return select(x > 0, 1 - tail, tail);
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
PULLBACK_BY_LANE(log2)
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
