#include <pullback/nn/linear_cross_entropy.hpp>
#include <pullback/nn/losses.hpp>
#include <pullback/transforms/grad.hpp>
#include <tests/support/reference.hpp>

namespace testing::losses {

using Ids = pb::Tensor<std::int32_t>;

/// The losses of tests/reference/losses.py, in its order.
template <class X>
pb::WorkTensor<X> loss_of_kind(pb::Index kind, const X& x, const X& y, pb::LossReduction reduction, bool variant) {
  switch (kind) {
    case 0: return pb::mse_loss(x, y, {reduction});
    case 1: return pb::l1_loss(x, y, {reduction});
    case 2: return pb::huber_loss(x, y, {variant ? 0.7 : 1, reduction});
    case 3:
      if (!variant) return pb::binary_cross_entropy_with_logits(x * 8, pb::abs(y) / 2, {reduction});
      return pb::binary_cross_entropy_with_logits(x * 8, pb::abs(y) / 2, pb::WorkTensor<X>::full({}, 3), {reduction});
    case 4: return pb::kl_divergence(x, variant ? y : pb::abs(y), {variant, reduction});
    case 5: return pb::info_nce(x, y, {0.3, variant, reduction});
    default: return pb::triplet_loss(x, y, pb::flip(y, -1), {variant ? 0.5 : 1, reduction});
  }
}

auto of_kind(pb::Index kind, pb::Index reduction, bool variant) {
  return [=](const auto& x, const auto& y) {
    return loss_of_kind(kind, x, y, static_cast<pb::LossReduction>(reduction), variant);
  };
}

TEST_CASE("the losses agree with PyTorch") {
  for (const ReferenceCase& c : ReferenceCase::load("losses"))
    c.check(of_kind(c.integer("kind"), c.integer("reduction"), c.flag("variant")), c.weight("x"), c.weight("y"));
}

TEST_CASE("the losses in every mode") {
  for (pb::Index kind = 0; kind < 7; ++kind)
    check_op(of_kind(kind, kind % 3, kind % 2 == 1), weight({4, 9}), weight({4, 9}));
}

TEST_CASE("binary cross-entropy is exact in the tails and at zero") {
  const auto logits = leaf({5}, {1e4F, -1e4F, 30, 0, 1e4F});
  pb::Tape tape;
  const auto loss =
      pb::binary_cross_entropy_with_logits(logits, pb::Tensor<>::from({5}, {1, 1, 1, 1, 0}), {pb::LossReduction::None});
  CHECK(near(loss * pb::Tensor<>::from({5}, {1, 1, std::exp(30.0F), 1, 1}), {0, 1e4, 1, std::log(2), 1e4}));
  CHECK(near(tape.backward(pb::sum(loss))[logits], {0, -1, 0, -0.5, 1}));
}

TEST_CASE("impossible outcomes and coinciding points give finite losses and gradients") {
  const auto log_q = leaf({2}, {0, -INFINITY}), point = leaf({1, 2}, {0, 0});
  pb::Tape tape;
  const auto loss = pb::kl_divergence(log_q, pb::Tensor<>::from({2}, {1, 0})) + pb::triplet_loss(point, point, point);
  const pb::Gradients gradients = tape.backward(loss);
  CHECK(loss.item() == 1);
  CHECK(near(gradients[log_q], {-1, 0}));
  CHECK(near(gradients[point], {0, 0}));
  CHECK(near(pb::info_nce(point, pb::Tensor<>::ones({2, 2})), {std::log(2)}));
  CHECK(pb::mse_loss(pb::Tensor<>::zeros({0}), pb::Tensor<>::zeros({0})).item() == 0);
}

TEST_CASE("a subnormal probability and an error that overflows give finite gradients") {
  constexpr float most = std::numeric_limits<float>::max();
  const auto p = leaf({1}, {0x1p-149F}), x = leaf({1}, {most});
  pb::Tape tape;
  CHECK(near(tape.backward(pb::kl_divergence(pb::Tensor<>::full({1}, -2), p))[p], {3 - 149 * std::log(2)}));
  pb::Tape outer, inner;
  CHECK(near(inner.backward(pb::huber_loss(x, pb::Tensor<>::full({1}, -most)))[x], {1}));
}

TEST_CASE("a loss refuses shapes that merely broadcast") {
  CHECK_FAILS_WITH("mse_loss: the shapes must be the same, but are [3,1] and [3]",
                   pb::mse_loss(pb::Tensor<>::zeros({3, 1}), pb::Tensor<>::zeros({3})));
}

TEST_CASE("a loss refuses a bad shape under its own name") {
  const auto one = pb::Tensor<>::ones({}), two = pb::Tensor<>::ones({2});
  CHECK_FAILS_WITH("kl_divergence: axis -1 is out of range", pb::kl_divergence(one, one));
  CHECK_FAILS_WITH("triplet_loss: axis -1 is out of range", pb::triplet_loss(one, one, one));
  CHECK_FAILS_WITH("binary_cross_entropy_with_logits: the positive weight [3] does not broadcast to the logits [2]",
                   pb::binary_cross_entropy_with_logits(two, two, pb::Tensor<>::ones({3})));
}

TEST_CASE("linear_cross_entropy in every mode") {
  const Ids targets = Ids::from({2, 2}, {4, -100, 0, 6});
  check_op([&](const auto& x, const auto& w,
               const auto& b) { return pb::linear_cross_entropy(x, w, b, targets, {.smoothing = 0.1}); },
           input({2, 2, 5}), weight({7, 5}), weight({7}));
  CHECK_FAILS_WITH("linear_cross_entropy: index 6 at position 3",
                   pb::linear_cross_entropy(pb::Tensor<>::zeros({2, 2, 5}), pb::Tensor<>::zeros({6, 5}), targets));
  CHECK_FAILS_WITH("linear_cross_entropy: logits [...,classes] need targets [...], but they are [3,7] and [2,2]",
                   pb::linear_cross_entropy(pb::Tensor<>::zeros({3, 5}), pb::Tensor<>::zeros({7, 5}), targets));
}

TEST_CASE("logsumexp has a zero gradient and tangent on a row that is all -inf") {
  const auto x = leaf({2, 2}, {-INFINITY, -INFINITY, 1, 1});
  const auto by_row = [](const pb::Tensor<>& a) { return pb::logsumexp(a, 1); };
  CHECK(near(pb::jvp(by_row, x, pb::Tensor<>::ones({2, 2})).second, {0, 1}));
  pb::Tape tape;
  CHECK(near(tape.backward(pb::sum(by_row(x)))[x], {0, 0, 0.5, 0.5}));
}

TEST_CASE("linear_cross_entropy takes a bias that masks a whole block of classes") {
  constexpr pb::Index rows = 8192, classes = 300, allowed = 256;
  REQUIRE(pb::detail::classes_per_block(rows) == allowed);
  const auto x = pb::normal({rows, 2}, rng()), w = pb::normal({classes, 2}, rng());
  const auto bias = pb::Tensor<>::zeros({classes});
  pb::slice(bias, 0, allowed).assign(pb::Tensor<>::full({classes - allowed}, -INFINITY));
  x.set_requires_grad(), w.set_requires_grad();
  const Ids targets = Ids::zeros({rows});
  pb::Tape masked;
  const pb::Gradients actual = masked.backward(pb::linear_cross_entropy(x, w, bias, targets));
  pb::Tape cut;
  const pb::Gradients expected = cut.backward(pb::cross_entropy(pb::linear(x, pb::slice(w, 0, 0, allowed)), targets));
  CHECK(close(actual[x], expected[x], 1e-5));
  CHECK(close(actual[w], expected[w], 1e-5));
}

TEST_CASE("linear_cross_entropy is right for huge logits, over blocks of two widths") {
  constexpr pb::Index rows = 8192, classes = 300;
  REQUIRE(pb::detail::classes_per_block(rows) < classes);
  const auto x = pb::Tensor<>::zeros({rows, 1}), w = pb::Tensor<>::zeros({classes, 1});
  const auto bias = pb::Tensor<>::full({classes}, 1e10F);
  bias.set_requires_grad();
  for (const double smoothing : {0.0, 0.1}) {
    pb::Tape tape;
    const auto loss = pb::linear_cross_entropy(x, w, bias, Ids::zeros({rows}), {.smoothing = smoothing});
    CHECK(near(loss, {std::log(classes)}));
    std::vector<double> expected(classes, (1 - smoothing) / classes);
    expected[0] -= 1 - smoothing;
    CHECK(near(tape.backward(loss)[bias], expected));
  }
}

TEST_CASE("linear_cross_entropy equals its two halves, in a fraction of their memory") {
  constexpr pb::Index rows = 2000, classes = 12'001;
  const auto x = pb::normal({rows, 3}, rng()), w = pb::normal({classes, 3}, rng());
  x.set_requires_grad(), w.set_requires_grad();
  const Ids targets = pb::cast<std::int32_t>(pb::uniform({rows}, rng(), 0, classes));
  const pb::CrossEntropy options{.ignore_index = pb::select(targets, 0, 0).item(), .smoothing = 0.1};
  const auto run = [&](const auto& loss_of) {
    pb::reset_peak_memory();
    const std::size_t before = pb::memory_use().live;
    pb::Tape tape;
    const auto loss = loss_of();
    const pb::Gradients gradients = tape.backward(loss);
    return std::tuple(loss, gradients[x], gradients[w], pb::memory_use().peak - before);
  };
  const auto [loss, dx, dw, peak] = run([&] { return pb::linear_cross_entropy(x, w, targets, options); });
  const auto [whole_loss, whole_dx, whole_dw, whole_peak] =
      run([&] { return pb::cross_entropy(pb::linear(x, w), targets, options); });
  CHECK(close(loss, whole_loss, 1e-5));
  CHECK(close(dx, whole_dx, 1e-5));
  CHECK(close(dw, whole_dw, 1e-5));
  CHECK(peak < rows * classes * sizeof(float) / 2);
}

}  // namespace testing::losses
