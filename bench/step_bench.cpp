#include <bench/step.hpp>
#include <examples/models/lfm2_moe.hpp>

namespace bench::step {

struct Mlp {
  std::vector<pb::nn::Linear<>> layers;
  void visit(auto&& member) { member("layers", layers); }

  template <class X>
  X operator()(X x) const {
    for (std::size_t i = 0; i + 1 < layers.size(); ++i) x = pb::tanh(layers[i](x));
    return layers.back()(x);
  }
};

/// Residual causal convolutions; layer i has a dilation of 2^i.
struct Tcn {
  std::vector<pb::nn::Conv1d<>> layers;
  void visit(auto&& member) { member("layers", layers); }

  template <class X>
  X operator()(X x) const {
    for (const pb::nn::Conv1d<>& layer : layers) x = x + pb::relu(layer(x));
    return x;
  }
};

template <pb::Real T, class Model>
Run regression_step(const Model& model, const pb::Shape& input) {
  const auto x = pb::normal(input, rng());
  return training_step(model, [x, target = pb::normal(model(x).shape(), rng())](const Model& m) {
    return pb::mse_loss(m(pb::cast<T>(x)), target);
  });
}

const Rows rows([] {
  add_both_types("step/mlp", []<class T>(T) {
    return regression_step<T>(Mlp{{{16, 64, rng()}, {64, 64, rng()}, {64, 4, rng()}}}, {32, 16});
  });
  add_both_types("step/tcn", []<class T>(T) {
    Tcn model;
    for (int i = 0; i < 6; ++i)
      model.layers.push_back({32, 32, 3, rng(), {.padding = pb::Padding::causal, .dilation = 1 << i}});
    return regression_step<T>(model, {16, 32, 512});
  });
  add_both_types("step/hybrid", []<class T>(T) {
    const models::Lfm2MoeOptions options(models::Config::read(PULLBACK_SOURCE_DIR "/examples/models/hybrid.json"));
    return language_step<T>(models::Lfm2Moe(options, rng()), options.vocabulary, 8, 128);
  });
});

}  // namespace bench::step
