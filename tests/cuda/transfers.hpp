// Short names for moving tensors between the CPU, which gives the expected values, and the device.
#pragma once

#include <pullback/backend/cuda/cuda.hpp>
#include <pullback/ops/transfer.hpp>
#include <tests/support/check.hpp>

namespace testing {

using pb::Cuda;
using pb::Index;

template <class X>
auto up(const X& x) {
  return pb::copy_to<Cuda>(x);
}
template <class X>
auto down(const X& x) {
  return pb::copy_to<pb::Cpu>(x);
}

/// Checks that `f` gives on the device what it gives on the CPU.
template <class F, class... Xs>
void check_alike(double tolerance, const F& f, const Xs&... inputs) {
  CHECK(close(down(f(up(inputs)...)), f(inputs...), tolerance));
}

}  // namespace testing
