// The gated feed-forward block of Llama and its successors (Shazeer, 2020).
#pragma once

#include <pullback/nn/linear.hpp>
#include <pullback/ops/activations.hpp>

namespace pullback::nn {

/// What the members are saved as.
struct SwiGluNames {
  std::string gate = "gate_proj", up = "up_proj", down = "down_proj";
};

struct SwiGluOptions {
  bool bias = false;
  SwiGluNames names{};
};

/// down(silu(gate(x)) * up(x))
template <Real T = float, class B = Cpu>
struct SwiGlu {
  Linear<T, B> gate_proj, up_proj, down_proj;
  SwiGluNames names;

  SwiGlu() = default;
  SwiGlu(Index width, Index hidden, Rng& rng, const SwiGluOptions& options = {})
      : gate_proj(width, hidden, rng, {.bias = options.bias}),
        up_proj(width, hidden, rng, {.bias = options.bias}),
        down_proj(hidden, width, rng, {.bias = options.bias}),
        names(options.names) {}

  void visit(auto&& member) { member(names.gate, gate_proj), member(names.up, up_proj), member(names.down, down_proj); }

  /// [...,width] to [...,width]
  template <ActivationFor<T, B> X>
  X operator()(const X& x) const {
    const X gate = gate_proj(x);  // first, so that gradients add up in the same order with every compiler
    return down_proj(swiglu(gate, up_proj(x)));
  }
};

}  // namespace pullback::nn
