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

TEST_CASE("the manual's graph") {
  using X = pb::Tensor<float, Cuda>;
  pb::Rng rng;
  const X w = X::ones({1}), batch = X::zeros({1});
  const std::vector<X> batches{X::full({1}, 1), X::full({1}, 2)};
  const auto loss_of = [&](const X& x, pb::Rng& /*generator*/) { return pb::sum(w * x); };
  w.set_requires_grad();
  pb::AdamW<Cuda> optimizer(pb::parameters(w), {.lr = 0.5, .weight_decay = 0});
#include <snippets/cuda.graphs.inc>
  CHECK(optimizer.steps() == 2);
  CHECK(loss.item() == doctest::Approx(1));
}

}  // namespace testing::manual
