#include <bench/support.hpp>
#include <cmath>
#include <pullback/ops/expert_projection.hpp>
#include <pullback/ops/swiglu_experts.hpp>
#include <random>

namespace bench::experts {

/// In no order. Expert e gets a share proportional to (e + 1)^-0.7.
pb::Tensor<std::int32_t> skewed_ids(Index rows, Index experts) {
  std::discrete_distribution<std::int32_t> draw(pb::to_size(experts), 0.5, static_cast<double>(experts) + 0.5,
                                                [](double rank) { return std::pow(rank, -0.7); });
  std::mt19937 generator;
  std::vector<std::int32_t> ids(pb::to_size(rows));
  std::ranges::generate(ids, [&] { return draw(generator); });
  return pb::Tensor<std::int32_t>::from({rows}, ids);
}

void add_projection(const std::string& name, Index experts, Index rows, Index in, Index out) {
  const auto prepare = [=]<class T>(T) {
    const auto project = [ids = skewed_ids(rows, experts)](auto x, auto w) { return pb::expert_projection(x, ids, w); };
    return forward_and_backward(project, leaf<T>({rows, in}), leaf<T>({experts, out, in}));
  };
  add_both_types("expert_projection/" + name, prepare, 6.0 * static_cast<double>(rows * in * out),
                 describe({{"experts", experts}, {"rows", rows}, {"inputs", in}, {"outputs", out}}));
}

pb::RouteOptions lfm2_routing(Index k) {
  return {.top_k = k, .scoring = pb::Scoring::Sigmoid, .renormalize = true, .epsilon = 1e-6};
}

/// The router and the experts, with float parameters; and the choice of experts alone.
void add_block(const std::string& name, Index experts, Index k, Index tokens, Index width, Index inner) {
  const auto bias = pb::Tensor<>::zeros({experts});
  const auto block = [=](auto x, auto router, auto gate_up, auto down) {
    const auto logits = pb::linear(x, router) / std::sqrt(width);
    return pb::swiglu_experts(x, pb::route(logits, lfm2_routing(k), bias), gate_up, down);
  };
  const auto prepare = [=]<class T>(T) {
    const auto weight = [](const pb::Shape& shape) {
      auto small = pb::normal(shape, rng(), 0, 0.02);
      small.set_requires_grad();
      return small;
    };
    return forward_and_backward(block, leaf<T>({tokens, width}), leaf<float>({experts, width}),
                                weight({experts, 2 * inner, width}), weight({experts, width, inner}));
  };
  add_both_types("swiglu_experts/" + name, prepare, 18.0 * static_cast<double>(tokens * k * width * inner));
  add("route/" + name + "/f32", [=] {
    return forward_and_backward([=](auto logits) { return pb::route(logits, lfm2_routing(k), bias).weights; },
                                leaf<float>({tokens, experts}));
  });
}

const Rows rows([] {
  add_projection("few", 8, 4096, 512, 1024);
  add_projection("many", 64, 4096, 512, 256);
  add_projection("fine", 128, 1024, 256, 128);
  add_projection("prime", 13, 1021, 251, 127);
  add_projection("one_token", 32, 4, 1024, 896);
  add_block("hybrid", 16, 2, 1024, 128, 128);
  add_block("wide", 64, 8, 512, 512, 256);
});

}  // namespace bench::experts
