#include <tests/linking/module.hpp>

void module_layer(pullback::Tensor<>& x, const pullback::Tensor<>& w, pullback::Tensor<>& y) {
  y = tanh(linear(std::exchange(x, {}), w));
}
