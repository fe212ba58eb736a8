// The pages on the op families.
#include <tests/docs/surroundings.hpp>

namespace testing::manual {

TEST_CASE("convolution: the calls") {
  const pb::Index channels = 2;
  const X x = random({1, 2, 9}), weight = random({4, 2, 3}), bias = random({4}), taps = random({2, 1, 3});
  const X up = random({4, 2, 4}), dy = X::ones({1, 4, 4});
#include <snippets/convolution.inc>
  CHECK(y.shape() == Shape{1, 4, 5});
  CHECK(mixed.shape() == x.shape());
  CHECK(longer.shape() == Shape{1, 2, 10});
  CHECK(near(*all.bias, {4, 4, 4, 4}));
  CHECK((frozen.input && !frozen.weight));
}

TEST_CASE("convolution: channels last") {
  const pb::Index channels = 2;
  const X x = X::from({1, 3, 2}, {1, 10, 2, 20, 3, 30}), weight = X::ones({2, 1, 2});
#include <snippets/convolution.sequences-held-as-blc.inc>
  CHECK(near(y, {1, 10, 3, 30, 5, 50}));
  CHECK(y.is_contiguous());
}

TEST_CASE("norms: the calls") {
  const X x = X::from({1, 2}, {1, 7}), weight = X::full({2}, 5), bias = X::ones({2}), dy = X::ones({1, 2});
#include <snippets/norms.inc>
  CHECK(near(y, {1, 7}));
  CHECK(near(z, {-4, 6}));
  CHECK(near(b, {1.2, 2.4}));
  CHECK(near(out.rstd, {0.2}));
  CHECK(near(*all.weight, {0.2, 1.4}));
  CHECK((frozen.input && !frozen.weight));
}

TEST_CASE("attention: the calls") {
  const X q = X::zeros({1, 1, 2, 1}), k = q, dq = q, dk = q, v = X::from({1, 1, 2, 1}, {1, 3}), dv = v, dy = v;
  const X bias = X::zeros({2});
  const auto mask = pb::Tensor<bool>::from({2}, {false, true});
#include <snippets/attention.inc>
  CHECK(near(y, {1, 2}));
  CHECK(near(z, {3, 3}));
  CHECK((gradients.query && gradients.key && !gradients.value && !gradients.weights));
  CHECK(near(dy_dt, {1, 2}));
}

TEST_CASE("attention: heads need no copy") {
  const pb::Index batch = 2, length = 3, width = 4;
  const pb::nn::Linear<> wq(8, 8, rng), wk(8, 8, rng), wv(8, 8, rng);
  const auto wo = [](const X& x) { return x; };
  const X x = random({batch, length, 8});
#include <snippets/attention.shapes.inc>
  CHECK(mixed.shape() == x.shape());
  CHECK(mixed.view().data == y.view().data);
}

TEST_CASE("attention: packed sequences") {
  const X q = X::zeros({2, 1, 8, 1}), k = q, v = pb::reshape(pb::arange(0, 32, 2), q.shape());
#include <snippets/attention.packed-sequences.inc>
  CHECK(near(y, {0, 1, 2, 6, 7, 8, 9, 10, 16, 17, 18, 19, 20, 21, 28, 29}));
}

TEST_CASE("positions and edges: rope") {
  X q = X::from({1, 2}, {1, 0}), k = q;
  const pb::Index cache_length = 2;
  const Ids positions = Ids::from({1}, {3});
#include <snippets/positions-and-edges.rotary-positions.inc>
  CHECK(near(q, {std::cos(2), std::sin(2)}));
  CHECK(near(k, {std::cos(3), std::sin(3)}));
}

TEST_CASE("positions and edges: an edge list") {
  const pb::Index query_count = 2, key_count = 3;
  const Ids query_ids = Ids::from({3}, {1, 0, 1}), key_ids = Ids::from({3}, {0, 2, 1});
  const X q = X::zeros({1, 1, 2, 1}), v = X::from({1, 1, 3, 1}, {2, 4, 9}), k = v, edge_bias = X::zeros({3});
#include <snippets/positions-and-edges.attention-over-an-edge-list.inc>
  CHECK(near(y, {9, 3}));
}

TEST_CASE("experts: the usual block") {
  const X x = X::ones({3, 1}), router = X::zeros({4, 1}), gate_up = X::ones({4, 2, 1}), down = X::ones({4, 1, 1});
#include <snippets/experts.inc>
  CHECK(near(y, std::vector(3, 1 / (1 + std::exp(-1)))));
  CHECK(near(penalty, {0.01 + 0.001 * std::pow(std::log(4), 2)}));
}

TEST_CASE("experts: a block of your own") {
  const X x = X::from({2, 1}, {1, -1}), up = X::from({2, 1, 1}, {2, -3}), down = X::ones({2, 1, 1});
  const auto routing = pb::route(X::zeros({2, 2}), {.top_k = 2});
#include <snippets/experts.experts-of-your-own.inc>
  CHECK(near(y, {1, 1.5}));
}

TEST_CASE("experts: the projection") {
  const X x = X::from({2, 1}, {1, 2}), weight = X::from({2, 1, 1}, {3, 4}), bias = X::ones({2, 1}), dy = bias;
  const Ids ids = Ids::from({2}, {9, 8});
#include <snippets/experts.expert-projection.inc>
  CHECK(near(y, {5, 7}));
  CHECK(near(out.output, {4, 6}));
  CHECK(near(*all.weight, {2, 1}));
}

}  // namespace testing::manual
