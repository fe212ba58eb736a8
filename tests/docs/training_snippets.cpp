// The pages on layers, losses, optimizers and several machines.
#include <tests/docs/surroundings.hpp>

#ifdef PULLBACK_MPI
#include <pullback/distributed/data_parallel.hpp>
#endif

namespace testing::manual {

#include <snippets/layers.inc>

struct Stack {
  std::vector<pb::nn::Linear<>> layers{{4, 4, rng}};
  pb::nn::Linear<> head{4, 4, rng};
  void visit(auto&& member) { member("layers", layers), member("head", head); }
};

TEST_CASE("layers: a model") {
  const Block block(4, rng);
  CHECK(block(random({2, 4})).shape() == Shape{2, 4});
  CHECK(pb::parameters(block).back().name == "down.bias");
}

TEST_CASE("layers: chunks give what the whole does") {
  const pb::nn::MultiHeadAttention<> attention(4, 2, rng, {.attention = {.causal = true}});
  const pb::nn::Conv1d<> conv(4, 4, 3, rng, {.padding = pb::Padding::causal});
  const X whole = random({1, 5, 4});
  const std::vector<X> chunks = pb::split(whole, {2, 3}, 1);
#include <snippets/layers.running-in-chunks.inc>
  CHECK(cache.length() == 5);
  CHECK(close(pb::concat(attended, 1), attention(whole), 1e-5));
  CHECK(close(pb::concat(convolved, 2), conv(pb::transpose(whole)), 1e-5));
}

TEST_CASE("layers: LoRA") {
  pb::nn::MultiHeadAttention<> model(4, 2, rng);
#include <snippets/layers.lora.inc>
  REQUIRE(adapters.size() == 4);
  CHECK(adapters[0].name == "q_proj.lora_A.weight");
  CHECK(pb::state(model).size() == 8);
}

TEST_CASE("layers: weight averaging") {
  using Model = Stack;
  const Model model;
#include <snippets/layers.weight-averaging.inc>
  CHECK(same(averaged.head.weight, model.head.weight));
  CHECK(averaged.head.weight.view().data != model.head.weight.view().data);
}

TEST_CASE("losses: options") {
  const X logits = X::from({2, 3}, {2, 0, 0, 9, -9, 0});
  const pb::Index padding = 2;
  const Ids targets = Ids::from({2}, {0, 2});
#include <snippets/losses.inc>
  CHECK(near(loss, {0.372878}));
}

TEST_CASE("losses: micro-batches take the step of one batch") {
  const Bigrams model, twin = pb::clone(model);
  pb::AdamW optimizer(pb::parameters(model), {.lr = 1, .eps = 1}), other(pb::parameters(twin), {.lr = 1, .eps = 1});
  const std::vector<std::pair<Ids, Ids>> micro_batches{{pb::slice(tokens, 0, 0, 1), pb::slice(targets, 0, 0, 1)},
                                                       {pb::slice(tokens, 0, 1), pb::slice(targets, 0, 1)}};
  const double live_targets = 4;
#include <snippets/losses.accumulating-micro-batches.inc>
  pb::Tape tape;
  other.step(tape.backward(pb::cross_entropy(twin(tokens), targets)));
  CHECK(close(model.head.weight, twin.head.weight, 1e-5));
}

TEST_CASE("optimizers: a loop") {
  const Bigrams model;
  const std::vector batches(300, std::pair(tokens, targets));
  Sandbox sandbox;
#include <snippets/optimizers.inc>
  CHECK(std::stod(sandbox.printed()) > 0);
  CHECK(loss_of(model) < 0.1);
}

TEST_CASE("optimizers: Muon beside AdamW") {
  const Stack model, before = pb::clone(model);
  pb::Tape tape;
  const pb::Gradients gradients = tape.backward(pb::sum(model.head(model.layers[0](random({3, 4})))));
#include <snippets/optimizers.rules.inc>
  CHECK(hidden.size() == 1);
  CHECK(!same(model.layers[0].weight, before.layers[0].weight));
  CHECK(!same(model.head.weight, before.head.weight));
}

TEST_CASE("optimizers: groups and loss scaling") {
  const Bigrams model;
#include <snippets/optimizers.groups-and-rates.inc>
#include <snippets/optimizers.loss-scaling.inc>
  CHECK(optimizer.lr(1) == 1e-5);
  CHECK(norm.value() < 100);
  CHECK(loss_of(model) < loss.item());
}

#ifdef PULLBACK_MPI
TEST_CASE("distributed: a loop on several ranks") {
  Bigrams model;
  const float before = loss_of(model);
  const pb::Index items = 16, steps = 100;
  const auto load = [](const auto& /*rows*/) { return std::tuple(tokens, targets, 4); };
#include <snippets/distributed.inc>
  CHECK(world.size() == 2);
  CHECK(replicas.loss() < before / 4);
}
#endif

}  // namespace testing::manual
