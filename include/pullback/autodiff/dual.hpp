// Dual numbers, which give any elementwise functor its first derivatives.
#pragma once

#include <pullback/core/scalar.hpp>

namespace pullback {

/// A value and its tangent, over a scalar or a pack L.
template <class L>
struct Dual {
  L value;
  L tangent = L(0);
  // A tangent that is zero by construction stays out of sums, as 0 times an infinite slope would be NaN. The flag is a
  // constant once a functor is inlined, so it costs nothing.
  bool is_active = false;

  PULLBACK_HOST_DEVICE Dual(L constant) : value(constant) {}
  template <Number N>
  PULLBACK_HOST_DEVICE Dual(N constant) : value(static_cast<L>(constant)) {}
  PULLBACK_HOST_DEVICE Dual(L x, L dx, bool active) : value(x), tangent(active ? dx : L(0)), is_active(active) {}

  /// The result `y` of a function of a and b, given what each one's tangent contributes.
  PULLBACK_HOST_DEVICE static Dual chain(L y, const Dual& a, L from_a, const Dual& b, L from_b) {
    return {y,
            a.is_active && b.is_active ? from_a + from_b
            : a.is_active              ? from_a
                                       : from_b,
            a.is_active || b.is_active};
  }

  PULLBACK_HOST_DEVICE friend Dual operator-(const Dual& a) { return {-a.value, -a.tangent, a.is_active}; }
  PULLBACK_HOST_DEVICE friend Dual operator+(const Dual& a, const Dual& b) {
    return chain(a.value + b.value, a, a.tangent, b, b.tangent);
  }
  PULLBACK_HOST_DEVICE friend Dual operator-(const Dual& a, const Dual& b) { return a + -b; }
  PULLBACK_HOST_DEVICE friend Dual operator*(const Dual& a, const Dual& b) {
    return chain(a.value * b.value, a, a.tangent * b.value, b, b.tangent * a.value);
  }
  PULLBACK_HOST_DEVICE friend Dual operator/(const Dual& a, const Dual& b) {
    const L y = a.value / b.value;
    return chain(y, a, a.tangent / b.value, b, -b.tangent * (y / b.value));
  }
  PULLBACK_HOST_DEVICE Dual& operator+=(const Dual& b) { return *this = *this + b; }
  PULLBACK_HOST_DEVICE Dual& operator-=(const Dual& b) { return *this = *this - b; }
  PULLBACK_HOST_DEVICE Dual& operator*=(const Dual& b) { return *this = *this * b; }
  PULLBACK_HOST_DEVICE Dual& operator/=(const Dual& b) { return *this = *this / b; }

  PULLBACK_HOST_DEVICE friend auto operator<(const Dual& a, const Dual& b) { return a.value < b.value; }
  PULLBACK_HOST_DEVICE friend auto operator<=(const Dual& a, const Dual& b) { return a.value <= b.value; }
  PULLBACK_HOST_DEVICE friend auto operator>(const Dual& a, const Dual& b) { return a.value > b.value; }
  PULLBACK_HOST_DEVICE friend auto operator>=(const Dual& a, const Dual& b) { return a.value >= b.value; }
  PULLBACK_HOST_DEVICE friend auto operator==(const Dual& a, const Dual& b) { return a.value == b.value; }
  PULLBACK_HOST_DEVICE friend auto operator!=(const Dual& a, const Dual& b) { return a.value != b.value; }
};

template <class X>
inline constexpr bool is_dual = false;
template <class L>
inline constexpr bool is_dual<Dual<L>> = true;

}  // namespace pullback
