#include <pullback/ops/rope.hpp>
#include <tests/support/reference.hpp>

namespace testing::rope {

auto rotating(const pb::Rope& options) {
  return [=](const auto& x) { return pb::rope(x, options); };
}

TEST_CASE("rope agrees with PyTorch") {
  for (const ReferenceCase& c : ReferenceCase::load("rope"))
    c.check(rotating({c.number("theta"), c.integer("offset"), c.flag("interleaved")}), c.input("x"));
}

TEST_CASE("rope in every mode") {
  check_op(rotating({}), input({2, 3, 5, 6}));
  check_op(rotating({.offset = 9, .interleaved = true}), input({3, 7, 34}));
  check_op(rotating({.offset = 5}), input({2, 3, 1, 6}));
  check_op(rotating({}), input({0, 4}));
}

TEST_CASE("rope stays exact in float at a late position") {
  const auto y = pb::rope(pb::Tensor<>::from({1, 4}, {1, 1, 0, 0}), {.offset = 10'000'001});
  CHECK(near(y, {std::cos(10'000'001.0), std::cos(100'000.01), std::sin(10'000'001.0), std::sin(100'000.01)}));
}

TEST_CASE("rope's scaling slows every pair, or only the slow ones") {
  const auto x = pb::Tensor<>::from({1, 4}, {1, 1, 0, 0});  // the pairs turn by 1 and 0.01 for each position
  const auto turned = [](double a, double b) {
    return std::vector{std::cos(a), std::cos(b), std::sin(a), std::sin(b)};
  };
  CHECK(near(pb::rope(x, {.offset = 8, .scaling = pb::RopeScaling{.factor = 4}}), turned(2, 0.02)));
  CHECK(near(pb::rope(x, {.offset = 8, .scaling = pb::RopeScaling{.factor = 4, .original_length = 100}}),
             turned(8, 0.02)));
  CHECK_FAILS_WITH("scaling needs factor > 0", pb::rope(x, {.scaling = pb::RopeScaling{.factor = 0}}));
}

TEST_CASE("rope takes the positions of packed sequences") {
  const auto x = random_values({2, 5, 8});
  const auto packed = pb::rope(x, pb::Tensor<std::int32_t>::from({5}, {0, 1, 2, 0, 1}));
  CHECK(same(packed, pb::concat({pb::rope(pb::slice(x, 1, 0, 3)), pb::rope(pb::slice(x, 1, 3))}, 1)));
  CHECK_FAILS_WITH("needs [5] positions, but they are [2]", pb::rope(x, pb::Tensor<std::int32_t>::zeros({2})));
  CHECK_FAILS_WITH("an even width, but is [2,5,7]", pb::rope(pb::slice(x, 2, 1)));
}

}  // namespace testing::rope
