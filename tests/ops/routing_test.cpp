#include <pullback/ops/routing.hpp>
#include <tests/support/reference.hpp>

namespace testing::routing {

using pb::Scoring;

enum class Result : std::uint8_t { Weights, BalancingLoss, ZLoss };

/// Each weight is multiplied by its id + 1, so that a wrong id shows too.
auto router(const pb::RouteOptions& options, const pb::Tensor<double>& bias, Result result) {
  return [=]<class T>(const pb::Tensor<T>& logits) {
    using W = pb::Work<T>;
    const auto routing = pb::route(logits, options, bias.defined() ? pb::cast<W>(bias / 16) : pb::Tensor<W>());
    if (result == Result::BalancingLoss) return pb::load_balancing_loss(routing);
    return result == Result::ZLoss ? pb::router_z_loss(logits) : routing.weights * (pb::cast<W>(routing.ids) + 1);
  };
}

TEST_CASE("routing and its losses agree with PyTorch") {
  for (const ReferenceCase& c : ReferenceCase::load("routing")) {
    const pb::RouteOptions options{.top_k = c.integer("top_k"),
                                   .scoring = c.flag("sigmoid") ? Scoring::Sigmoid : Scoring::Softmax,
                                   .renormalize = c.flag("renormalize"),
                                   .epsilon = c.number("epsilon"),
                                   .scale = c.number("scale"),
                                   .groups = c.integer("groups"),
                                   .top_groups = c.integer("top_groups"),
                                   .group_top_k = c.integer("group_top_k")};
    c.check(router(options, c.tensor("bias"), static_cast<Result>(c.integer("result"))), c.input("logits"));
  }
}

TEST_CASE("routing in every mode") {
  for (const Scoring scoring : {Scoring::Softmax, Scoring::Sigmoid}) {
    for (const double epsilon : {0.0, 0.1})
      check_op(router({3, scoring, true, epsilon, 2}, random_values({12}), Result::Weights), input({2, 3, 12}));
    for (const Result result : {Result::Weights, Result::BalancingLoss, Result::ZLoss}) {
      check_op(router({2, scoring}, {}, result), input({5, 7}));
      check_op(router({.top_k = 2, .scoring = scoring, .groups = 2}, {}, result), input({0, 4}));
    }
  }
}

TEST_CASE("ties go to the lower id") {
  const auto equal = pb::Tensor<>::zeros({1, 4});
  CHECK(near(pb::route(equal, {.top_k = 2}).ids, {0, 1}));
  CHECK(near(pb::route(equal, {.top_k = 2, .scoring = Scoring::Sigmoid}, pb::Tensor<>::zeros({4})).ids, {0, 1}));
  const auto later_group_is_best = pb::Tensor<>::from({6}, {1, 0, -1, -1, 2, 1});
  CHECK(near(pb::route(later_group_is_best, {.top_k = 2, .groups = 3, .top_groups = 2}).ids, {4, 0}));
}

TEST_CASE("the first few are the start of a full sort, with ties, infinities and NaN") {
  const std::vector<float> pool{-INFINITY, -1, -0.0F, 0, 1, INFINITY, NAN};
  for (int round = 0; round < 200; ++round) {
    std::vector<float> values(pb::to_size(between(17, 70)));
    const pb::Index lowest = between(0, 5), highest = between(lowest, 6);
    for (float& value : values) value = pool[pb::to_size(between(lowest, highest))];
    const auto x = pb::Tensor<>::from({std::ssize(values)}, values);
    const pb::Index k = between(1, 16);
    for (const pb::Order order : {pb::Order::Ascending, pb::Order::Descending})
      CHECK(same(pb::top_k_indices(x, k, -1, order), pb::slice(pb::argsort(x, -1, order), 0, 0, k)));
  }
}

TEST_CASE("one expert per token still trains the router by default") {
  const auto logits = leaf({1, 2}, {0, 0});
  pb::Tape tape;
  CHECK(near(tape.backward(pb::sum(pb::route(logits).weights))[logits], {0.25, -0.25}));
}

TEST_CASE("a selection bias changes the choice, not the weight, and gets no gradient") {
  const auto logits = leaf({3}, {2, 0, 1}), bias = leaf({3}, {0, 1, 0});
  pb::Tape tape;
  const auto routing = pb::route(logits, {.scoring = Scoring::Sigmoid}, bias);
  CHECK(near(routing.ids, {1}));
  CHECK(near(routing.weights, {0.5}));
  CHECK(!tape.backward(routing.weights).contains(bias));
}

TEST_CASE("saturated scores keep their order and their ratio") {
  const pb::RouteOptions options{.top_k = 2, .scoring = Scoring::Sigmoid, .renormalize = true};
  const auto routing = pb::route(pb::Tensor<>::from({2, 3}, {30, 40, 50, -300, -201, -200}), options);
  CHECK(near(routing.ids, {2, 1, 2, 1}));
  CHECK(near(routing.weights, {0.5, 0.5, 0.731059, 0.268941}));
}

TEST_CASE("the balancing loss is 1 for an even load, and the losses are 0 for no tokens") {
  CHECK(near(pb::load_balancing_loss(pb::route(pb::Tensor<>::from({2, 2}, {3, 0, 0, 1}))), {1}));
  CHECK(near(pb::load_balancing_loss(pb::route(pb::Tensor<>::zeros({0, 2}))), {0}));
  CHECK(near(pb::router_z_loss(pb::Tensor<>::zeros({0, 2})), {0}));
}

TEST_CASE("the bias update evens out the load") {
  const auto bias = pb::Tensor<>::zeros({4});
  pb::update_selection_bias(bias, pb::Tensor<std::int64_t>::from({4}, {7, 3, 0, 2}), 0.25);
  CHECK(near(bias, {-0.25, 0, 0.25, 0.25}));

  const auto logits = pb::normal({400, 4}, rng()) + pb::Tensor<>::from({4}, {0, 2, 0, -1});
  const auto loads = [&] { return pb::expert_loads(pb::route(logits, {.scoring = Scoring::Sigmoid}, bias)); };
  CHECK(pb::min(loads()).item() < 30);
  for (int step = 0; step < 200; ++step) pb::update_selection_bias(bias, loads(), 0.004);
  CHECK(pb::min(loads()).item() > 85);
}

TEST_CASE("routing names what is wrong") {
  const auto logits = pb::Tensor<>::zeros({3, 8}), bias = pb::Tensor<>::zeros({3});
  CHECK_FAILS_WITH("route: the logits must be [...,experts]", pb::route(pb::Tensor<>::zeros({})));
  CHECK_FAILS_WITH("top_k must be from 1 to the 8 experts on offer, but is 0", pb::route(logits, {.top_k = 0}));
  CHECK_FAILS_WITH("the 2 experts on offer, but is 3", pb::route(logits, {.top_k = 3, .groups = 4}));
  CHECK_FAILS_WITH("cannot split 8 experts into 3 equal groups", pb::route(logits, {.groups = 3}));
  CHECK_FAILS_WITH("top_groups must be from 1 to the 1 groups", pb::route(logits, {.top_groups = 2}));
  CHECK_FAILS_WITH("group_top_k must be from 1 to the 4", pb::route(logits, {.groups = 2, .group_top_k = 5}));
  CHECK_FAILS_WITH("they are -1 and 1", pb::route(logits, {.epsilon = -1}));
  CHECK_FAILS_WITH("need a selection bias of [8], but it is [3]", pb::route(logits, {}, bias));
  CHECK_FAILS_WITH("but are [3] and [8]", pb::update_selection_bias(bias, pb::expert_loads(pb::route(logits))));
  CHECK_FAILS_WITH("the rate", pb::update_selection_bias(bias, pb::Tensor<std::int64_t>::zeros({3}), NAN));
}

}  // namespace testing::routing
