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

}  // namespace pullback
