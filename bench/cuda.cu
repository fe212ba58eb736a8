// Rows on the GPU, as lines of "NAME MILLISECONDS". bench/cuda_peer.py has the same rows in PyTorch.
#include <chrono>
#include <examples/models/lfm2_moe.hpp>
#include <examples/models/llama.hpp>
#include <iostream>
#include <pullback/backend/cuda/cuda.hpp>

namespace bench::cuda {

namespace pb = pullback;
using pb::Cuda;
using pb::Index;
using Narrow = pb::Tensor<pb::bfloat16, Cuda>;

pb::Rng rng;

/// The best of three rounds, each of which ends in a wait.
void time(const char* name, int iterations, const std::function<void()>& run) {
  std::chrono::duration<double, std::milli> best = std::chrono::hours(1);
  for (int round = 0; round < 3; ++round) {
    run(), pb::cuda::wait();
    const auto start = std::chrono::steady_clock::now();
    for (int i = 0; i < iterations; ++i) run();
    pb::cuda::wait();
    best = std::min<decltype(best)>(best, std::chrono::steady_clock::now() - start);
  }
  std::cout << name << ' ' << best.count() / iterations << std::endl;
}

Narrow random(const pb::Shape& shape) { return pb::normal<pb::bfloat16, Cuda>(shape, rng); }

/// Forward, and the gradients of the input and the weight.
void time_op(const char* name, const Narrow& x, const Narrow& weight, Narrow (*op)(const Narrow&, const Narrow&)) {
  x.set_requires_grad(), weight.set_requires_grad();
  const Narrow dy = random(op(x, weight).shape());
  time(name, 20, [&] {
    pb::Tape tape;
    tape.backward(op(x, weight), dy);
  });
}

template <class Model>
void time_step(const char* name, const char* config, Index batch, Index length, int iterations) {
  const typename Model::Options options(models::Config::read(config));
  const Model model(options, rng);
  pb::AdamW<Cuda> optimizer(pb::parameters(model), {.lr = 1e-4});
  const auto tokens = pb::cast<std::int32_t>(
      pb::uniform<float, Cuda>({batch, length}, rng, 0, static_cast<double>(options.vocabulary)));
  const auto targets = pb::pad(pb::slice(tokens, 1, 1), 1, 0, 1, -100);
  time(name, iterations, [&] {
    pb::Tape tape;
    optimizer.step(tape.backward(pb::cross_entropy(model.template logits<pb::bfloat16>(tokens), targets)));
  });
}

}  // namespace bench::cuda

int main() try {
  using namespace bench::cuda;
  time_op("rms_norm/large", random({32768, 2048}), random({2048}),
          [](const Narrow& x, const Narrow& w) { return pb::rms_norm(x, w, {.eps = 1e-5}); });
  time_op("conv1d/depthwise", random({16, 2048, 2048}), random({2048, 1, 3}),
          [](const Narrow& x, const Narrow& w) { return pb::conv1d(x, w, {.padding = 1, .groups = 2048}); });
  time_step<models::Lfm2Moe<Cuda>>("step/hybrid", PULLBACK_SOURCE_DIR "/examples/models/hybrid.json", 8, 128, 20);
  time_step<models::Llama<Cuda>>("step/llama", PULLBACK_SOURCE_DIR "/bench/llama.json", 16, 1024, 3);
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
