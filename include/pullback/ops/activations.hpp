// Activation functions. Like the maths functions, each works on tensors and inside a functor.
#pragma once

#include <pullback/autodiff/primitives.hpp>

namespace pullback {
namespace detail {

struct Relu {
  static constexpr std::string_view name = "relu";
  template <class X>
  PULLBACK_HOST_DEVICE X operator()(const X& x) const {
    return where(x <= 0, 0, x);
  }
};

struct Silu {
  static constexpr std::string_view name = "silu";
  template <class X>
  PULLBACK_HOST_DEVICE X operator()(const X& x) const {
    return x * sigmoid(x);
  }
};

struct SwiGlu {
  static constexpr std::string_view name = "swiglu";
  template <class X>
  PULLBACK_HOST_DEVICE X operator()(const X& gate, const X& up) const {
    return Silu{}(gate)*up;
  }
};

/// log(1 + e^(beta x)) / beta. A rule of its own, as its parts have corners at 0 that it does not.
struct Softplus : Rule {
  static constexpr std::string_view name = "softplus";
  double beta;
  template <class X>
  PULLBACK_HOST_DEVICE X operator()(X x) const {
    const X z = x * constant<X>(beta);
    return where(z > 0, x, 0) + pullback::log1p(pullback::exp(-pullback::abs(z))) * constant<X>(1 / beta);
  }
  template <std::size_t, class X>
  PULLBACK_HOST_DEVICE X derivative(const X& t, const X& x) const {
    return t * sigmoid(x * constant<X>(beta));
  }
};

struct LeakyRelu {
  static constexpr std::string_view name = "leaky_relu";
  double slope;
  template <class X>
  PULLBACK_HOST_DEVICE X operator()(const X& x) const {
    return where(x > 0, x, x * constant<X>(slope));
  }
};

struct Elu {
  static constexpr std::string_view name = "elu";
  double alpha;
  template <class X>
  PULLBACK_HOST_DEVICE X operator()(const X& x) const {
    // The side that is not taken must not overflow, or its zero gradient would become NaN.
    return where(x > 0, x, constant<X>(alpha) * pullback::expm1(where(x > 0, 0, x)));
  }
};

struct Selu {
  static constexpr std::string_view name = "selu";
  template <class X>
  PULLBACK_HOST_DEVICE X operator()(const X& x) const {
    return constant<X>(1.0507009873554805) * Elu{1.6732632423543772}(x);
  }
};

struct Hardtanh {
  static constexpr std::string_view name = "hardtanh";
  double low, high;
  template <class X>
  PULLBACK_HOST_DEVICE X operator()(const X& x) const {
    return where(x <= constant<X>(low), constant<X>(low), where(x >= constant<X>(high), constant<X>(high), x));
  }
};

/// The standard normal distribution function. A backend may have a quicker form for its packs.
struct NormalDistribution : Rule {
  static constexpr std::string_view name = "gelu";
  template <class X>
  PULLBACK_HOST_DEVICE X operator()(X x) const {
    if constexpr (requires { normal_distribution(x); }) return normal_distribution(x);
    else return constant<X>(0.5) * pullback::erfc(x * constant<X>(-std::numbers::sqrt2 / 2));  // 1 + erf would cancel
  }
  template <std::size_t, class X>
  PULLBACK_HOST_DEVICE X derivative(const X& t, const X& x) const {
    constexpr double peak = std::numbers::inv_sqrtpi / std::numbers::sqrt2;
    return t * constant<X>(peak) * pullback::exp(x * constant<X>(-0.5) * x);
  }
};

struct Gelu {
  static constexpr std::string_view name = "gelu";
  template <class X>
  PULLBACK_HOST_DEVICE X operator()(const X& x) const {
    return x * evaluate(NormalDistribution{}, x);
  }
};

/// x sigmoid(2 u), as (1 + tanh u) / 2 = sigmoid(2 u).
struct GeluTanh : Rule {
  static constexpr std::string_view name = "gelu_tanh";
  static constexpr double linear = 2 * std::numbers::sqrt2 * std::numbers::inv_sqrtpi, cubic = 0.044715 * linear;
  template <class X>
  PULLBACK_HOST_DEVICE X operator()(X x) const {
    return x * sigmoid(x * (x * x * constant<X>(cubic) + constant<X>(linear)));
  }
  template <std::size_t, class X>
  PULLBACK_HOST_DEVICE X derivative(const X& t, const X& x) const {
    X z = Hardtanh{-30, 30}(x);  // the slope is flat by then, and further out would be 0 times an infinity
    if constexpr (AnyOperand<X>) z = widen(z);  // or each op below would round to 16 bits
    const X square = z * z, gate = sigmoid(z * (square * constant<X>(cubic) + constant<X>(linear)));
    return t * (gate + gate * (1 - gate) * z * (square * constant<X>(3 * cubic) + constant<X>(linear)));
  }
};

struct Mish {
  static constexpr std::string_view name = "mish";
  template <class X>
  PULLBACK_HOST_DEVICE X operator()(const X& x) const {
    return x * pullback::tanh(evaluate(Softplus{{}, 1}, x));
  }
};

/// A rule of its own, as the two terms of the quotient's slope cancel for large x.
struct Softsign : Rule {
  static constexpr std::string_view name = "softsign";
  template <class X>
  PULLBACK_HOST_DEVICE X operator()(X x) const {
    return x / (1 + pullback::abs(x));
  }
  template <std::size_t, class X>
  PULLBACK_HOST_DEVICE X derivative(const X& t, const X& x) const {
    return t * squared<X>(1 / (1 + pullback::abs(x)));
  }
};

struct Hardsigmoid {
  static constexpr std::string_view name = "hardsigmoid";
  template <class X>
  PULLBACK_HOST_DEVICE X operator()(const X& x) const {
    return Hardtanh{0, 6}(x + 3) / 6;
  }
};

struct Hardswish {
  static constexpr std::string_view name = "hardswish";
  template <class X>
  PULLBACK_HOST_DEVICE X operator()(const X& x) const {
    return x * Hardsigmoid{}(x);
  }
};

}  // namespace detail

template <RealElementwise X>
PULLBACK_HOST_DEVICE X relu(const X& x) {
  return evaluate(detail::Relu{}, x);
}

template <RealElementwise X>
PULLBACK_HOST_DEVICE X silu(const X& x) {
  return evaluate(detail::Silu{}, x);
}

/// silu(gate) * up, in one pass.
template <class X, class Y>
  requires RealElementwise<X, Y>
PULLBACK_HOST_DEVICE Evaluated<X, Y> swiglu(const X& gate, const Y& up) {
  return evaluate(detail::SwiGlu{}, gate, up);
}

/// log(1 + e^(beta x)) / beta, without overflow.
template <RealElementwise X>
PULLBACK_HOST_DEVICE X softplus(const X& x, double beta = 1) {
  if constexpr (AnyOperand<X>) {
    if (!std::isnormal(beta)) fail("softplus", "beta must be finite and not 0, but is ", beta);
  }
  return evaluate(detail::Softplus{{}, beta}, x);
}

/// log(sigmoid(x)), without underflow.
template <RealElementwise X>
PULLBACK_HOST_DEVICE X log_sigmoid(const X& x) {
  return softplus(x, -1);
}

template <RealElementwise X>
PULLBACK_HOST_DEVICE X leaky_relu(const X& x, double slope = 0.01) {
  return evaluate(detail::LeakyRelu{slope}, x);
}

/// x above 0, else alpha (e^x - 1).
template <RealElementwise X>
PULLBACK_HOST_DEVICE X elu(const X& x, double alpha = 1) {
  return evaluate(detail::Elu{alpha}, x);
}

/// A multiple of elu whose constants keep a standard normal input's mean and variance.
template <RealElementwise X>
PULLBACK_HOST_DEVICE X selu(const X& x) {
  return evaluate(detail::Selu{}, x);
}

/// x times the standard normal distribution function of x.
template <RealElementwise X>
PULLBACK_HOST_DEVICE X gelu(const X& x) {
  return evaluate(detail::Gelu{}, x);
}

/// x (1 + tanh(sqrt(2 / pi) (x + 0.044715 x^3))) / 2, an approximation of gelu.
template <RealElementwise X>
PULLBACK_HOST_DEVICE X gelu_tanh(const X& x) {
  return evaluate(detail::GeluTanh{}, x);
}

/// x tanh(softplus(x))
template <RealElementwise X>
PULLBACK_HOST_DEVICE X mish(const X& x) {
  return evaluate(detail::Mish{}, x);
}

/// x / (1 + |x|)
template <RealElementwise X>
PULLBACK_HOST_DEVICE X softsign(const X& x) {
  return evaluate(detail::Softsign{}, x);
}

/// As clamp, but with no gradient at either bound.
template <RealElementwise X>
PULLBACK_HOST_DEVICE X hardtanh(const X& x, double low = -1, double high = 1) {
  if constexpr (AnyOperand<X>) {
    if (!(low <= high)) fail("hardtanh", "needs bounds in order, but got ", low, " and ", high);
  }
  return evaluate(detail::Hardtanh{low, high}, x);
}

/// relu6(x + 3) / 6
template <RealElementwise X>
PULLBACK_HOST_DEVICE X hardsigmoid(const X& x) {
  return evaluate(detail::Hardsigmoid{}, x);
}

/// x hardsigmoid(x)
template <RealElementwise X>
PULLBACK_HOST_DEVICE X hardswish(const X& x) {
  return evaluate(detail::Hardswish{}, x);
}

template <RealElementwise X>
PULLBACK_HOST_DEVICE X relu6(const X& x) {
  return hardtanh(x, 0, 6);
}

}  // namespace pullback
