// Rows on the GPU, in bfloat16, as lines of "NAME MILLISECONDS SIZES". bench/cuda_peer.py makes PyTorch's side of each.
#include <chrono>
#include <examples/models/lfm2_moe.hpp>
#include <examples/models/llama.hpp>
#include <iostream>
#include <pullback/backend/cuda/cuda.hpp>

namespace bench::cuda {

namespace pb = pullback;
using pb::Cuda;
using pb::Index;
using pb::detail::join;
using Narrow = pb::Tensor<pb::bfloat16, Cuda>;

pb::Rng rng;

/// The best of three rounds, each of which ends in a wait.
void time(const std::string& name, const std::string& sizes, int iterations, const std::function<void()>& run) {
  std::chrono::duration<double, std::milli> best = std::chrono::hours(1);
  for (int round = 0; round < 3; ++round) {
    run(), pb::cuda::wait();
    const auto start = std::chrono::steady_clock::now();
    for (int i = 0; i < iterations; ++i) run();
    pb::cuda::wait();
    best = std::min<decltype(best)>(best, std::chrono::steady_clock::now() - start);
  }
  std::cout << name << ' ' << best.count() / iterations << ' ' << sizes << std::endl;
}

Narrow leaf(const pb::Shape& shape) {
  const Narrow x = pb::normal<pb::bfloat16, Cuda>(shape, rng);
  x.set_requires_grad();
  return x;
}

/// Stands for whichever op made `values`. It takes their gradient and drops it, so no kernel runs for it.
struct EarlierOp {
  static constexpr std::string_view name = "earlier_op";

  template <class X>
  struct Result {
    X output, zero;
    pb::BinaryBackward<X> backward(const X& dy) const { return {dy, zero}; }
  };

  template <class X>
  X define(const X& values, const X& zero) const {
    return values + zero;
  }
  template <class X>
  Result<X> forward(const X& values, const X& zero) const {
    return {pb::detach(values), pb::detach(zero)};
  }
};

/// An input that is tracked as it would be within a model. A leaf's gradient would take one more pass, to be widened
/// to float, which PyTorch's side does not make.
struct Activation {
  Narrow values;
  pb::Tensor<float, Cuda> zero = pb::Tensor<float, Cuda>::zeros({});

  explicit Activation(const pb::Shape& shape) : values(pb::normal<pb::bfloat16, Cuda>(shape, rng)) {
    zero.set_requires_grad();
  }

  Narrow operator()() const {
    using Operand = pb::OperandOf<Narrow>;
    return Narrow(pb::Unchecked{}, pb::record(EarlierOp{}, Operand(values), Operand(zero)));
  }
};

/// Forward, and the gradients of all the inputs.
void time_op(const std::string& name, const std::string& sizes, const std::function<Narrow()>& op) {
  const Narrow dy = pb::normal<pb::bfloat16, Cuda>(op().shape(), rng);
  time(name, sizes, 20, [&] {
    pb::Tape tape;
    tape.backward(op(), dy);
  });
}

void time_rms_norm(const std::string& name, Index rows, Index width) {
  const Activation x({rows, width});
  const Narrow w = leaf({width});
  time_op(name, join({"rows=", rows, " width=", width}), [&] { return pb::rms_norm(x(), w, {.eps = 1e-5}); });
}

void time_conv1d(const std::string& name, Index batch, Index channels, Index length, Index groups) {
  const Activation x({batch, channels, length});
  const Narrow w = leaf({channels, channels / groups, 3}), b = leaf({channels});
  const std::string sizes = join({"batch=", batch, " inputs=", channels, " outputs=", channels, " length=", length,
                                  " kernel=3 stride=1 padding=1 dilation=1 groups=", groups});
  time_op(name, sizes, [&] { return pb::conv1d(x(), w, b, {.padding = 1, .groups = groups}); });
}

void time_attention(const std::string& name, Index batch, Index heads, Index kv_heads, Index length, Index width) {
  const pb::Shape keys{batch, kv_heads, length, width};
  const Activation q(keys.with(1, heads)), k(keys), v(keys);
  const std::string sizes = join({"batch=", batch, " heads=", heads, " kv_heads=", kv_heads, " queries=", length,
                                  " keys=", length, " width=", width, " causal=1 window=0"});
  time_op(name, sizes, [&] { return pb::attention(q(), k(), v(), {.causal = true}); });
}

/// Op by op, and then as a graph.
template <class Model>
void time_step(const std::string& name, const std::string& config, Index batch, Index length, int iterations) {
  const typename Model::Options options(models::Config::read(PULLBACK_SOURCE_DIR "/" + config));
  const Model model(options, rng);
  pb::AdamW<Cuda> optimizer(pb::parameters(model), {.lr = 1e-4});
  const auto tokens = pb::cast<std::int32_t>(
      pb::uniform<float, Cuda>({batch, length}, rng, 0, static_cast<double>(options.vocabulary)));
  const auto step = [&] {
    pb::Tape tape;
    const auto targets = pb::pad(pb::slice(tokens, 1, 1), 1, 0, 1, -100);
    optimizer.step(tape.backward(pb::cross_entropy(model.template logits<pb::bfloat16>(tokens), targets)));
  };
  const std::string sizes = join({"config=", config, " batch=", batch, " length=", length});
  time(name, sizes, iterations, step);
  const pb::cuda::Graph graph(step);
  time(name + "/graph", sizes, iterations, [&] { graph.replay(); });
}

}  // namespace bench::cuda

int main() try {
  using namespace bench::cuda;
  time_rms_norm("rms_norm/large", 32768, 2048);
  time_conv1d("conv1d/depthwise", 16, 2048, 2048, 2048);
  time_conv1d("conv1d/dense", 16, 512, 2048, 1);
  time_attention("attention/grouped", 16, 9, 3, 1024, 64);
  time_step<models::Lfm2Moe<Cuda>>("step/hybrid", "examples/models/hybrid.json", 8, 128, 20);
  time_step<models::Llama<Cuda>>("step/llama", "bench/llama.json", 16, 1024, 3);
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
