// The page on CUDA. A test of tests/cuda includes this, so it runs on the GPU and on the stand-in.
#pragma once

#include <pullback/pullback.hpp>
#include <tests/cuda/transfers.hpp>

namespace testing::manual {

#include <snippets/cuda.inc>
#include <snippets/cuda.functors.inc>

TEST_CASE("the manual's program and functor") {
  CHECK(main() == 0);
  const auto x = up(pb::Tensor<>::from({2}, {0, 6}));
  CHECK(near(down(pb::map(Gate{}, x, pb::zeros_like(x))), {0, 3}));
}

#ifdef __CUDACC__
TEST_CASE("the manual's graph") {
  using X = pb::Tensor<float, Cuda>;
  const X w = X::ones({1}), batch = X::zeros({1}), rate = X::full({}, 0.5);
  const std::vector<X> batches{X::full({1}, 1), X::full({1}, 2)};
  const auto loss_of = [](const X& a, const X& b) { return pb::sum(a * b); };
  w.set_requires_grad();
#include <snippets/cuda.graphs.inc>
  CHECK(near(down(w), {-0.5}));
}
#endif

}  // namespace testing::manual
