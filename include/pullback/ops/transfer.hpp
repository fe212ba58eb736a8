// Moving tensors between backends.
#pragma once

#include <pullback/autodiff/record.hpp>

namespace pullback {

/// A row-major copy of `x` on backend `To`, made by way of the host. No gradient flows through it.
template <class To, Element T, class From>
Tensor<T, To> copy_to(const Tensor<T, From>& x) {
  if (is_tracked("copy_to", x))
    fail("copy_to", "a transfer is not recorded, but an open tape tracks the tensor; transfer detach(x) instead");
  return Tensor<T, To>::from(x.shape(), x.to_vector());
}

}  // namespace pullback
