// The pages on installing, tensors, autodiff and debugging.
#include <tests/docs/surroundings.hpp>

namespace testing::manual {

TEST_CASE("installing: build_info") {
  Sandbox sandbox;
#include <snippets/installing.header-only-or-compiled.inc>
  CHECK(sandbox.printed().ends_with(" kernels on 3 threads\n"));
}

TEST_CASE("tensors: the first example") {
  Sandbox sandbox;
#include <snippets/tensors.inc>
  CHECK(quoted("tensors", sandbox.printed()));
}

TEST_CASE("tensors: writing in place") {
  const X cache = X::zeros({1, 3}), key = X::ones({1});
  const pb::Index t = 1;
  X x = X::zeros({2});
#include <snippets/tensors.writing-in-place.inc>
  elements[1] = 5;
  CHECK(near(cache, {0, 1, 0}));
  CHECK(near(x, {0, 5}));
}

TEST_CASE("tensors: map") {
  const X x = X::from({2}, {-1, 2}), gate = X::ones({2});
#include <snippets/tensors.elementwise.inc>
  CHECK(near(y, {std::expm1(-1), 2 / (1 + std::exp(-1))}));
}

TEST_CASE("tensors: Eigen") {
  std::vector<float> values{1, 2, 3, 4, 5, 6};
  float* const pointer = values.data();
  X x = X::from({2, 2}, {1, 2, 3, 4});
#include <snippets/tensors.eigen-and-your-own-memory.inc>
  m.setZero()(0, 1) = 7;
  CHECK(a.to_vector()[1] == 7);
  CHECK(near(b, {1, 2, 3, 4, 5, 6}));
  CHECK(near(c, {1, 3, 5, 2, 4, 6}));
  CHECK(trace == 5);
  CHECK(near(x, {0, 2, 0, 4}));
}

TEST_CASE("autodiff: a tape") {
  const X x = X::from({2, 2}, {1, 2, 3, 4}), w = random({1, 2});
#include <snippets/autodiff.tapes.inc>
  CHECK(near(dw, {4, 6}));
}

TEST_CASE("autodiff: a gradient penalty") {
  const X x = random({3}), w = leaf({1}, {5});
  const auto critic = [&](const X& input) { return input * w; };
#include <snippets/autodiff.tapes.2.inc>
  CHECK(near(gradients[w], {10}));
}

TEST_CASE("autodiff: transforms and modes") {
  const X x = X::ones({1}), v = X::full({1}, 3);
#include <snippets/autodiff.transforms.inc>
#include <snippets/autodiff.modes.inc>
  const double slope = std::sin(1) + std::cos(1);
  CHECK(near(dx, {slope}));
  CHECK(near(dy, {3 * slope}));
  CHECK(near(h, {2 * std::cos(1) - std::sin(1)}));
  CHECK(near(j, {slope}));
  CHECK(chosen == pb::GradientMode::Forward);
  CHECK(mode == pb::GradientMode::Forward);
}

TEST_CASE("autodiff: checkpoints") {
  using Block = std::function<X(const X&)>;
  const std::vector<Block> blocks(2, [](const X& x) { return x * x; });
  const X input = leaf({1}, {2});
  X x = input;
  pb::Tape tape;
#include <snippets/autodiff.checkpoints.inc>
  CHECK(near(tape.backward(x)[input], {32}));
}

TEST_CASE("debugging: gradcheck") {
  const auto x = pb::Tensor<double>::ones({8}), w = pb::Tensor<double>::ones({8});
  Sandbox sandbox;
#include <snippets/debugging.gradcheck.inc>
  const std::string lines = sandbox.printed();
  CHECK(quoted("debugging", lines.substr(0, lines.find('\n'))));
}

TEST_CASE("debugging: anomalies") {
  const X x = leaf({2}, {1, 2});
  const auto snippet = [&] {
#include <snippets/debugging.anomalies.inc>
  };
  CHECK(quoted("debugging", error_of(snippet)));
}

TEST_CASE("debugging: the graph and the profile") {
  const Bigrams model;
  const auto train_step = [&] { loss_of(model); };
  Sandbox sandbox;
  {
    pb::Tape tape;
    const X loss = pb::cross_entropy(model(tokens), targets);
#include <snippets/debugging.the-tape-as-a-graph.inc>
  }
#include <snippets/debugging.profile.inc>
  const std::string table = sandbox.printed();
  for (const char* name : {"time %", "calls", "forward ms", "backward ms", "output MB", "saved MB", "outside ops"})
    CHECK(table.find(name) != std::string::npos);
  CHECK(sandbox.folder.read("tape.dot").find("head.weight") != std::string::npos);
}

}  // namespace testing::manual
