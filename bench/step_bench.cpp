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

void add_mlp(Index batch, Index in, Index hidden, Index out) {
  const auto prepare = [=]<class T>(T) {
    return regression_step<T>(Mlp{{{in, hidden, rng()}, {hidden, hidden, rng()}, {hidden, out, rng()}}}, {batch, in});
  };
  add_both_types("step/mlp", prepare, 0,
                 describe({{"batch", batch}, {"inputs", in}, {"hidden", hidden}, {"outputs", out}}));
}

void add_tcn(Index batch, Index channels, Index length, Index kernel, Index layers) {
  const auto prepare = [=]<class T>(T) {
    Tcn model;
    for (Index i = 0; i < layers; ++i)
      model.layers.push_back(
          {channels, channels, kernel, rng(), {.padding = pb::Padding::causal, .dilation = Index{1} << i}});
    return regression_step<T>(model, {batch, channels, length});
  };
  add_both_types(
      "step/tcn", prepare, 0,
      describe({{"batch", batch}, {"channels", channels}, {"length", length}, {"kernel", kernel}, {"layers", layers}}));
}

const Rows rows([] {
  add_mlp(32, 16, 64, 4);
  add_tcn(16, 32, 512, 3, 6);
  add_language_model<models::Lfm2Moe<>>("step/hybrid", "examples/models/hybrid.json", 8, 128);
});

}  // namespace bench::step
