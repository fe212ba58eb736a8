#include <pullback/ops/embedding.hpp>
#include <tests/support/check_op.hpp>

namespace testing::embedding {

using Ids = pb::Tensor<std::int64_t>;

TEST_CASE("embedding looks up rows, and adds up their gradients") {
  const auto table = leaf({3, 2}, {1, 2, 3, 4, 5, 6});
  pb::Tape tape;
  const auto y = pb::embedding(table, Ids::from({2, 2}, {2, 0, 2, 2}));
  CHECK(y.shape() == pb::Shape{2, 2, 2});
  CHECK(near(y, {5, 6, 1, 2, 5, 6, 5, 6}));
  CHECK(near(tape.backward(pb::sum(y))[table], {1, 1, 0, 0, 3, 3}));
}

TEST_CASE("embedding in every mode") {
  const auto ids = pb::transpose(Ids::from({2, 3}, {4, 0, 4, 1, 1, 4}));
  check_op([&](auto table) { return pb::embedding(table, ids); }, input({5, 19}));
}

TEST_CASE("one bfloat16 row looked up 1,024 times has a gradient of 1,024") {
  const auto narrow = leaf<pb::bfloat16>({1, 1}, {1});
  const auto wide = leaf({1, 1}, {1});
  const Ids ids = Ids::zeros({1024});
  pb::Tape tape;
  const pb::Tensor<pb::bfloat16> rounded = pb::embedding<pb::bfloat16>(wide, ids);
  const pb::Gradients gradients = tape.backward(pb::sum(pb::embedding(narrow, ids)) + pb::sum(rounded));
  CHECK(gradients[narrow].item() == 1024);
  CHECK(gradients[wide].item() == 1024);
}

TEST_CASE("embedding names an id that is out of range") {
  CHECK_FAILS_WITH("embedding: index 3 at position 1 is out of range",
                   pb::embedding(pb::Tensor<>::zeros({3, 2}), Ids::from({2}, {0, 3})));
  CHECK_FAILS_WITH("index -1", pb::embedding(pb::Tensor<>::zeros({3, 2}), Ids::from({}, {-1})));
}

}  // namespace testing::embedding
