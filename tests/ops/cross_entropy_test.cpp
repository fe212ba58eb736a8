#include <pullback/ops/cross_entropy.hpp>
#include <tests/support/reference.hpp>

namespace testing::cross_entropy {

using Ids = pb::Tensor<std::int32_t>;

auto against(const Ids& targets, const pb::Tensor<double>& weights, const pb::CrossEntropy& options) {
  return [=]<class X>(const X& logits) {
    if (!weights.defined()) return pb::cross_entropy(logits, targets, options);
    return pb::cross_entropy(logits, targets, pb::cast<typename X::WorkType>(weights), options);
  };
}

TEST_CASE("cross_entropy agrees with PyTorch") {
  for (const ReferenceCase& c : ReferenceCase::load("cross_entropy")) {
    const Ids targets = Ids::from(c.tensor("logits").shape().without(-1), c.numbers("targets"));
    const pb::CrossEntropy options{c.integer("ignore_index"), c.number("smoothing"),
                                   static_cast<pb::LossReduction>(c.integer("reduction"))};
    c.check(against(targets, c.has("weights") ? pb::abs(c.tensor("weights")) : pb::Tensor<double>(), options),
            c.input("logits"));
  }
}

TEST_CASE("cross_entropy in every mode") {
  const Ids targets = Ids::from({2, 3}, {4, -100, 0, 18, 4, 7});
  check_op(against(targets, {}, {}), input({2, 3, 19}));
  check_op(against(targets, random_values({19}, 0.5, 2), {.smoothing = 0.2, .reduction = pb::LossReduction::None}),
           input({2, 3, 19}));
  check_op(against(Ids::zeros({0}), {}, {}), input({0, 3}));
}

TEST_CASE("cross_entropy with smoothing leaves an ignored row out") {
  const auto logits = leaf({2, 3}, {2, 0, 0, 9, -9, NAN});
  pb::Tape tape;
  const auto loss = pb::cross_entropy(logits, Ids::from({2}, {0, -100}), {.smoothing = 0.1});
  CHECK(near(loss, {0.372878}));
  CHECK(near(tape.backward(loss)[logits], {-0.146347, 0.073174, 0.073174, 0, 0, 0}));
}

TEST_CASE("cross_entropy is zero when every target is ignored") {
  const auto logits = leaf({2, 2}, {1, 2, 3, 4});
  pb::Tape tape;
  const auto loss = pb::cross_entropy(logits, Ids::full({2}, -100));
  CHECK(loss.item() == 0);
  CHECK(near(tape.backward(loss)[logits], {0, 0, 0, 0}, 0));
}

TEST_CASE("cross_entropy survives huge and masked logits") {
  const auto logits = leaf({2, 3}, {1e9F, 1e9F, -INFINITY, -INFINITY, 0, -INFINITY});
  pb::Tape tape;
  const auto loss = pb::cross_entropy(logits, Ids::from({2}, {0, 1}), {.reduction = pb::LossReduction::Sum});
  CHECK(near(loss, {std::log(2)}));
  CHECK(near(tape.backward(loss)[logits], {-0.5, 0.5, 0, 0, 0, 0}));
}

TEST_CASE("micro-batches of 1 and 3 live targets add up to one batch of 4") {
  const auto logits = random_values({6, 5});
  logits.set_requires_grad();
  const Ids targets = Ids::from({6}, {-100, 2, -100, 0, 4, 1});
  pb::Gradients accumulated;
  for (const pb::Index first : {0, 3}) {
    pb::Tape tape;
    accumulated +=
        tape.backward(pb::cross_entropy(pb::slice(logits, 0, first, first + 3), pb::slice(targets, 0, first, first + 3),
                                        {.reduction = pb::LossReduction::Sum}));
  }
  pb::Tape tape;
  CHECK(close((accumulated / 4)[logits], tape.backward(pb::cross_entropy(logits, targets))[logits], 1e-12));
}

TEST_CASE("cross_entropy names what is wrong") {
  const auto logits = pb::Tensor<>::zeros({2, 3});
  CHECK_FAILS_WITH("target 3 at position 1 is not one of the 3 classes",
                   pb::cross_entropy(logits, Ids::from({2}, {0, 3})));
  CHECK_FAILS_WITH("but they are [2,3] and [3]", pb::cross_entropy(logits, Ids::zeros({3})));
  CHECK_FAILS_WITH("smoothing must be from 0 to 1", pb::cross_entropy(logits, Ids::zeros({2}), {.smoothing = 2}));
}

}  // namespace testing::cross_entropy
