#include <tests/support/reference.hpp>

namespace testing::matmul {

const auto linear = [](auto x, auto w, auto b) { return pb::linear(x, w, b); };
const auto product = [](auto a, auto b) { return pb::matmul(a, b); };

TEST_CASE("linear agrees with PyTorch") {
  for (const ReferenceCase& c : ReferenceCase::load("linear"))
    c.check(linear, c.input("x"), c.weight("weight"), c.weight("bias"));
}

TEST_CASE("linear in every mode") {
  check_op(linear, input({4}), weight({3, 4}), weight({3}));
  check_op(linear, input({2, 3, 5}), weight({17, 5}), weight({17}).only_if(false));
  check_op(linear, input({0, 5}), weight({3, 5}), weight({3}));
  check_op(linear, input({4, 0}), weight({3, 0}), weight({3}));
}

TEST_CASE("matmul broadcasts batches and takes vectors") {
  check_op(product, input({2, 1, 3, 4}), input({5, 4, 2}));
  check_op(product, input({3, 4}), input({2, 4, 6}));
  check_op(product, input({2, 3, 4}), input({4, 6}));
  check_op(product, input({4}), input({2, 4, 3}));
  check_op(product, input({3, 4}), input({4}));
  check_op(product, input({4}), input({4}));
}

TEST_CASE("matmul equals a sum of products across every block boundary") {
  for (const auto& [m, k, n] :
       {std::array<pb::Index, 3>{1, 1200, 300}, {131, 1153, 70}, {601, 19, 517}, {50, 2400, 9}}) {
    const auto a = pb::cast<double>(pb::cast<pb::bfloat16>(random_values({m, k}, 0.01, 2)));
    const auto b = pb::cast<double>(pb::cast<pb::bfloat16>(random_values({k, n}, -2, -0.01)));
    const auto dy = pb::cast<double>(pb::cast<pb::bfloat16>(random_values({m, n}, 0.01, 1)));
    const auto by_sums = [](const auto& x, const auto& y) { return pb::sum(pb::unsqueeze(x, -1) * y, 1); };
    check_types(subject_of<false, false>(product), {{a}, {b}}, dy,
                {by_sums(a, b), by_sums(dy, pb::transpose(b)), by_sums(pb::transpose(a), dy)});
  }
}

TEST_CASE("large products are right however each pass through the depth reads its factors") {
  // In the first two, the last pass is short enough to read b in place, after the others have packed it.
  std::vector<std::array<pb::Index, 3>> shapes{{32, 6208, 256}, {64, 8100, 576}};
  for (int i = 0; i < 12; ++i) shapes.push_back({between(1, 200), between(1000, 7000), 16 * between(1, 30)});
  for (const auto& [m, k, n] : shapes) {
    INFO(m, " x ", k, " x ", n);
    const auto a = pb::uniform({m, k}, rng(), -1, 1), b = pb::uniform({k, n}, rng(), -1, 1);
    const auto v = pb::uniform({n}, rng(), -1, 1);  // (a b) v = a (b v), which takes sums alone
    CHECK(close(pb::sum(pb::matmul(a, b) * v, 1), pb::sum(a * pb::sum(b * v, 1), 1), 1e-5));
  }
}

TEST_CASE("grouped_linear equals each row times its own matrix") {
  const auto ids = pb::Tensor<std::int32_t>::from({7}, {3, 0, 3, 1, 0, 3, 3});
  const pb::RowGroups groups(ids, 4);
  const auto x = random_values({7, 5}), w = random_values({4, 19, 5});
  CHECK(close(pb::grouped_linear(x, groups, w), pb::sum(pb::index_select(w, 0, ids) * pb::unsqueeze(x, 1), -1), 1e-12));
  check_op([&](auto rows, auto weights) { return pb::grouped_linear(rows, groups, weights); }, input({7, 5}),
           weight({4, 19, 5}));
}

TEST_CASE("products name the sizes that do not fit") {
  const auto x = pb::Tensor<>::zeros({8, 4});
  CHECK_FAILS_WITH("linear: weight [16,3] needs 3 input features, but input is [8,4]",
                   pb::linear(x, pb::Tensor<>::zeros({16, 3})));
  CHECK_FAILS_WITH("needs a bias of [8], but it is [8,4]", pb::linear(x, x, x));
  CHECK_FAILS_WITH("cannot multiply [8,4] by [8,4]", pb::matmul(x, x));
  CHECK_FAILS_WITH("do not broadcast", pb::matmul(pb::Tensor<>::zeros({2, 1, 1}), pb::Tensor<>::zeros({3, 1, 1})));
}

}  // namespace testing::matmul
