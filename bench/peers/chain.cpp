// The chain rows of modes_bench.cpp for libtorch. The project does not build this file. With libtorch under TORCH:
//
//   g++ -O2 -std=c++20 chain.cpp -I$TORCH/include -L$TORCH/lib -Wl,-rpath,$TORCH/lib -ltorch_cpu -lc10
#include <ATen/TensorOperators.h>
#include <ATen/ops/ones.h>
#include <torch/csrc/autograd/autograd.h>

#include <algorithm>
#include <chrono>
#include <cstdio>
#include <vector>

int main() {
  using Clock = std::chrono::steady_clock;
  constexpr int length = 1000, rounds = 50;
  for (const bool tracks_both : {false, true}) {
    const at::Tensor x = at::ones({4}).requires_grad_(), w = at::ones({4}).requires_grad_(tracks_both),
                     dy = at::ones({4});
    const std::vector<at::Tensor> leaves = tracks_both ? std::vector{x, w} : std::vector{x};
    std::chrono::duration<double, std::nano> best = std::chrono::hours(1);
    for (int round = 0; round < rounds; ++round) {
      const Clock::time_point start = Clock::now();
      {
        at::Tensor y = x;
        for (int i = 0; i < length; ++i) y = y * w;
        torch::autograd::grad({y}, leaves, {dy});
      }
      best = std::min<decltype(best)>(best, Clock::now() - start);
    }
    std::printf("chain/%s %.0f ns per op\n", tracks_both ? "two_gradients" : "one_gradient", best.count() / length);
  }
}
