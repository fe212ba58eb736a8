// Pooling as layers, with the options of the functions: `nn::MaxPool1d pool{{.kernel = 3, .stride = 2}}`.
#pragma once

#include <pullback/ops/pooling.hpp>

namespace pullback::nn {

struct MaxPool1d {
  pullback::MaxPool1d options{};

  void visit(auto&& /*member*/) {}

  template <RealOperand X>
  X operator()(const X& x) const {
    return max_pool1d(x, options);
  }
};

struct AvgPool1d {
  pullback::AvgPool1d options{};

  void visit(auto&& /*member*/) {}

  template <RealOperand X>
  X operator()(const X& x) const {
    return avg_pool1d(x, options);
  }
};

struct AdaptiveAvgPool1d {
  Index count = 1;

  void visit(auto&& /*member*/) {}

  template <RealOperand X>
  X operator()(const X& x) const {
    return adaptive_avg_pool1d(x, count);
  }
};

}  // namespace pullback::nn
