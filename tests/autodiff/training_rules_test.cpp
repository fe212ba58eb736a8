// The tape's rules where models and optimizers meet it.
#include <fstream>
#include <future>
#include <nlohmann/json.hpp>
#include <pullback/ops/norm.hpp>
#include <pullback/optim/sgd.hpp>
#include <tests/support/probe.hpp>

namespace testing::training_rules {

using Floats = pb::Tensor<>;

const nlohmann::json& reference() {
  static const nlohmann::json all =
      nlohmann::json::parse(std::ifstream(PULLBACK_SOURCE_DIR "/tests/reference/tape.json"));
  return all;
}

Floats given(const char* name, bool is_leaf = true) {
  const nlohmann::json& entry = reference()["given"][name];
  const Floats x =
      Floats::from(entry["shape"].get<std::vector<pb::Index>>(), entry["values"].get<std::vector<double>>());
  x.set_requires_grad(is_leaf);
  return x;
}

void check_against(const char* name, const std::vector<Floats>& actual) {
  const auto expected = reference()[name].get<std::vector<std::vector<double>>>();
  REQUIRE(actual.size() == expected.size());
  for (std::size_t i = 0; i < actual.size(); ++i) CHECK(near(actual[i], expected[i], 1e-5));
}

struct Critic {
  Floats hidden = given("hidden"), scale = given("scale"), head = given("head");

  void visit(auto&& member) { member("hidden", hidden), member("scale", scale), member("head", head); }
  Floats operator()(const Floats& x) const {
    return pb::linear(pb::tanh(pb::rms_norm(pb::linear(x, hidden), scale)), head);
  }
};

TEST_CASE("a gradient penalty on nested tapes equals PyTorch's") {
  const Critic critic;
  const Floats x = given("x", false);
  pb::Tape outer;
  pb::Tape inner;
  inner.watch(x);
  const Floats slope = inner.backward(pb::sum(critic(x)), {.wrt = x})[x];
  const Floats excess = pb::sqrt(pb::sum(slope * slope, -1)) - 1, penalty = pb::mean(excess * excess);
  const pb::Gradients gradients = outer.backward(penalty);
  check_against("penalty", {penalty, gradients[critic.hidden], gradients[critic.scale], gradients[critic.head]});
}

TEST_CASE("two losses and two optimizers in one scope equal PyTorch's, on the fused kernels") {
  const Critic critic;
  const Floats x = given("x", false), noise = given("noise", false), generator = given("generator");
  pb::Sgd for_critic(pb::parameters(critic), {.lr = 0.1}), for_generator(pb::parameters(generator), {.lr = 0.05});
  ProbeCalls calls;
  for (int step = 0; step < 3; ++step) {
    pb::Tape first;
    for_critic.step(first.backward(pb::mean(critic(pb::detach(pb::linear(noise, generator)))) - pb::mean(critic(x))));
    pb::Tape second;
    for_generator.step(second.backward(Probe<>{&calls}(pb::mean(critic(pb::linear(noise, generator)))) / -2));
  }
  check_against("trained", {generator, critic.hidden, critic.scale, critic.head});
  CHECK(calls.backward == 3);
  CHECK(calls.define == 0);
}

TEST_CASE("an optimizer step records nothing, and makes a pending backward an error") {
  const Floats w = leaf({}, {3});
  pb::Sgd optimizer(pb::parameters(w), {.lr = 1});
  pb::Gradients gradients;
  gradients.set(w, Floats::full({}, -2));
  pb::Tape tape;
  const Floats y = w * w;
  optimizer.step(gradients);
  CHECK(tape.steps().size() == 1);
  CHECK(near(w, {5}));
  CHECK_FAILS_WITH("has been written to since", tape.backward(y));
}

TEST_CASE("a step names a parameter that was used before the tape opened, and changes nothing") {
  const Critic critic;
  pb::Sgd optimizer(pb::parameters(critic));
  const Floats encoded = pb::linear(given("x", false), critic.hidden);
  pb::Tape tape;
  const pb::Gradients gradients = tape.backward(pb::sum(pb::linear(encoded * critic.scale, critic.head)));
  CHECK_FAILS_WITH("'hidden' got no gradient", optimizer.step(gradients));
  CHECK(same(critic.head, given("head")));
  pb::Sgd(pb::parameters(critic), {}, {.allow_missing = true}).step(gradients);
  CHECK(!same(critic.head, given("head")));
}

TEST_CASE("a step names a parameter whose gradient is not finite, and changes nothing") {
  const Critic critic;
  pb::Tape tape;
  pb::Gradients gradients = tape.backward(pb::sum(critic(given("x"))));
  gradients.set(critic.head, critic.head / 0);
  CHECK_FAILS_WITH("'head' is not finite", pb::Sgd(pb::parameters(critic)).step(gradients));
  CHECK(same(critic.hidden, given("hidden")));
}

TEST_CASE("clone is deep and keeps ties, and parameters are the state that requires a gradient") {
  Critic critic;
  critic.head = critic.hidden;
  critic.scale.set_requires_grad(false);
  const Critic twin = pb::clone(critic);
  twin.head.assign(Floats::zeros({}));
  CHECK(twin.hidden.id() == twin.head.id());
  CHECK(same(critic.hidden, given("hidden")));
  CHECK(pb::state(twin).size() == 3);
  REQUIRE(pb::parameters(twin).size() == 1);
  CHECK(pb::parameters(twin)[0].name == "hidden");
}

TEST_CASE("eight threads that each train a model get what they get one after another") {
  const auto train = [](std::uint64_t seed) {
    const Critic critic;
    pb::Rng rng(seed);
    pb::Sgd optimizer(pb::parameters(critic), {.lr = 0.01, .momentum = 0.9});
    for (int step = 0; step < 10; ++step) {
      const Floats x = pb::normal({4000, 3}, rng);  // enough rows to use the thread pool
      pb::Tape tape;
      const Floats error = critic(x) - pb::slice(x, 1, 0, 1);
      optimizer.step(tape.backward(pb::mean(error * error)));
    }
    return critic.hidden;
  };
  std::vector<std::future<Floats>> together(8);
  for (std::uint64_t seed = 0; auto& each : together) each = std::async(std::launch::async, train, seed++);
  for (const auto& each : together) each.wait();
  for (std::uint64_t seed = 0; auto& each : together) CHECK(same(each.get(), train(seed++)));
}

}  // namespace testing::training_rules
