// Dropout that `nn::eval` switches off.
#pragma once

#include <pullback/nn/layer.hpp>
#include <pullback/ops/dropout.hpp>

namespace pullback::nn {

struct Dropout {
  double rate = 0.5;
  bool training = true;

  void visit(auto&& /*member*/) {}

  template <RealOperand X>
  X operator()(const X& x, Rng& rng) const {
    return training ? dropout(x, rate, rng) : x;
  }
};

}  // namespace pullback::nn
