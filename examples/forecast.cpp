// A stack of dilated causal convolutions that forecasts the chaotic Mackey-Glass series 30 steps ahead.
#include <cmath>
#include <cstdio>
#include <pullback/pullback.hpp>
#include <vector>

namespace pb = pullback;
using Tensor = pb::Tensor<>;

constexpr pb::Index horizon = 30, channels = 32, depth = 6;
constexpr pb::Index context = pb::Index{1} << depth;  // the inputs that one forecast sees

struct Forecaster {
  pb::nn::Conv1d<> lift, head;
  std::vector<pb::nn::Conv1d<>> layers;

  explicit Forecaster(pb::Rng& rng) : lift(1, channels, 1, rng), head(channels, 1, 1, rng) {
    for (pb::Index dilation = 1; dilation < context; dilation *= 2)
      layers.push_back({channels, channels, 2, rng, {.padding = pb::Padding::causal, .dilation = dilation}});
  }
  void visit(auto&& member) { member("lift", lift), member("layers", layers), member("head", head); }

  /// [batch,1,length] to a forecast from each position.
  Tensor operator()(const Tensor& series) const {
    Tensor x = lift(series);
    for (const auto& layer : layers) x = x + pb::silu(layer(x));
    return head(x);
  }
};

/// x' = 0.2 x(t - 17) / (1 + x(t - 17)^10) - 0.1 x(t) in unit steps, scaled to a variance of 1.
Tensor mackey_glass(pb::Index length) {
  constexpr pb::Index delay = 17;
  std::vector<double> x(delay + 1, 1.2);
  while (std::ssize(x) < length) {
    const double past = x[x.size() - 1 - delay];
    x.push_back(0.9 * x.back() + 0.2 * past / (1 + std::pow(past, 10)));
  }
  const Tensor series = Tensor::from({1, 1, length}, x);
  return (series - pb::mean(series)) / pb::standard_deviation(series);
}

/// The mean squared error of the forecasts that have a full context and a known outcome.
Tensor error_of(const Tensor& forecasts, const Tensor& series) {
  return pb::mse_loss(pb::slice(forecasts, -1, context, -horizon), pb::slice(series, -1, context + horizon));
}

int main() {
  constexpr pb::Index steps = 1000, batch = 8, window = 256, known = 8000;
  pb::Rng rng(0);
  const Tensor series = mackey_glass(known + 2000), future = pb::slice(series, -1, known);
  const Forecaster model(rng);
  pb::AdamW optimizer(pb::parameters(model), {.lr = 5e-3},
                      {.schedule = pb::WarmupCosine{.warmup = 50, .total = steps}, .clip_norm = 1});

  for (int step = 1; step <= steps; ++step) {
    std::vector<Tensor> windows(batch);
    for (Tensor& each : windows) {
      const pb::Index start = rng.below(known - window);
      each = pb::slice(series, -1, start, start + window);
    }
    const Tensor x = pb::concat(windows);
    pb::Tape tape;
    const Tensor loss = error_of(model(x), x);
    optimizer.step(tape.backward(loss));
    if (step % 200 == 0) std::printf("step %4d   loss %.5f\n", step, loss.item());
  }

  const float error = error_of(model(future), future).item();
  std::printf("error on unseen data %.5f, against 1 for the mean and %.2f for the last value\n", error,
              error_of(future, future).item());
  return error < 0.01 ? 0 : 1;
}
