#include <pullback/nn/moe.hpp>
#include <tests/support/reference.hpp>

namespace testing::moe_layer {

namespace nn = pb::nn;
using Values = pb::Tensor<double>;

TEST_CASE("the MoE block agrees with that of transformers' LFM2") {
  for (const ReferenceCase& c : ReferenceCase::load("moe_layer")) {
    const pb::RouteOptions routing{
        .top_k = c.integer("top_k"), .scoring = pb::Scoring::Sigmoid, .renormalize = true, .epsilon = 1e-6};
    nn::Moe<double> layer(6, 3, 5, rng(), {.routing = routing, .expert_bias = true});
    layer.expert_bias.assign(c.tensor("expert_bias") / 8);
    const auto in_double = [&]<class T>(const pb::Tensor<T>& x, auto gate, auto gate_up, auto down) {
      layer.gate.weight = pb::cast<double>(gate);
      layer.experts.gate_up_proj = pb::cast<double>(gate_up) / 4;
      layer.experts.down_proj = pb::cast<double>(down);
      return pb::cast<T>(layer(pb::cast<double>(x)));
    };
    c.check(in_double, c.input("x"), c.weight("gate"), c.weight("gate_up"), c.weight("down"));
  }
}

TEST_CASE("a shared expert sees every token, and the selection bias is no parameter") {
  const nn::Moe<double> layer(6, 3, 5, rng(), {.expert_bias = true, .shared_hidden = 4});
  const Values x = random_values({7, 6});
  CHECK(close(layer(x), layer.experts(x, layer.route(x)) + (*layer.shared_experts)(x), 1e-12));
  nn::unfreeze(layer);
  CHECK((pb::parameters(layer).size() == 6 && pb::state(layer).at(3).name == "expert_bias"));
  CHECK_FAILS_WITH("top_k must be from 1 to the 2", nn::Moe<double>(6, 3, 2, rng(), {.routing = {.top_k = 3}}));
}

TEST_CASE("adapters in the experts act and learn as the merged weights do") {
  nn::Moe<double> layer(6, 3, 5, rng(), {.routing = {.top_k = 2}});
  const Values x = random_values({2, 9, 6}), before = layer(x);
  nn::add_lora(layer, rng(), {.rank = 2, .alpha = 1, .only = pb::named({"experts"})});
  CHECK(close(layer(x), before, 1e-12));
  CHECK(nn::lora_state(layer).back().name == "experts.down_proj.lora_B.weight");
  nn::init::normal(layer.experts.gate_up_lora->up, rng()), nn::init::normal(layer.experts.down_lora->up, rng());

  nn::Moe<double> merged = layer;
  nn::merge_lora(merged);
  nn::unfreeze(merged.experts);
  CHECK(close(layer(x), merged(x), 1e-12));
  pb::Tape tape;
  const pb::Gradients gradients = tape.backward(layer(x) + merged(x), x);
  const nn::Lora<double>& lora = *layer.experts.gate_up_lora;
  CHECK(close(gradients[lora.down], pb::matmul(pb::transpose(lora.up), gradients[merged.experts.gate_up_proj]) / 2,
              1e-12));
}

}  // namespace testing::moe_layer
