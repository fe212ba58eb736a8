#include <pullback/ops/edge_attention.hpp>
#include <tests/support/reference.hpp>

namespace testing::edge_attention {

using Ids = pb::Tensor<std::int32_t>;

auto over(const pb::Edges<>& edges, const pb::EdgeAttention& op = {}) {
  return [=](auto q, auto k, auto v, auto bias) { return pb::edge_attention(q, k, v, edges, bias, op); };
}

/// A row for each query, with a digit for each key: how many edges join them.
std::string drawn(const pb::Edges<>& edges) {
  const pb::Index keys = edges.by_key().count();
  std::string grid;
  for (pb::Index query = 0; query < edges.by_query().count(); ++query)
    grid += std::string(pb::to_size(keys), '0') + ' ';
  for (const std::int32_t cell : (edges.queries() * (keys + 1) + edges.keys()).to_vector()) ++grid[pb::to_size(cell)];
  return grid;
}

TEST_CASE("edge_attention agrees with PyTorch's dense attention") {
  for (const ReferenceCase& c : ReferenceCase::load("edge_attention")) {
    const auto ids = [&](const char* name) { return Ids::from({std::ssize(c.numbers(name))}, c.numbers(name)); };
    const pb::Edges<> edges(ids("queries"), ids("keys"), c.tensor("q").size(2), c.tensor("k").size(2));
    c.check(over(edges, {c.has("scale") ? std::optional(c.number("scale")) : std::nullopt}), c.input("q"), c.input("k"),
            c.input("v"), c.weight("bias"));
  }
}

TEST_CASE("edge_attention in every mode") {
  const pb::Edges<> graph(Ids::from({6}, {2, 0, 2, 2, 3, 2}), Ids::from({6}, {1, 1, 0, 2, 0, 1}), 4, 5);
  check_op(over(graph), input({2, 4, 4, 5}), input({2, 2, 5, 5}), input({2, 2, 5, 3}), weight({4, 6}));
  check_op(over(pb::local_edges(150, 20)), input({1, 2, 150, 33}), input({1, 1, 150, 33}), input({1, 1, 150, 113}),
           weight({1}).only_if(false));
  const pb::Edges<> none(Ids::zeros({0}), Ids::zeros({0}), 2, 3);
  check_op(over(none), input({1, 1, 2, 4}), input({1, 1, 3, 4}), input({1, 1, 3, 4}), weight({0}));
}

TEST_CASE("edge_attention with huge and infinite biases, by kernel and by definition") {
  const pb::Edges<> edges(Ids::from({4}, {0, 0, 1, 1}), Ids::from({4}, {0, 1, 0, 1}), 2, 2);
  const auto check = [&] {
    const auto zeros = pb::Tensor<>::zeros({1, 1, 2, 1}), v = leaf({1, 1, 2, 1}, {1, 3});
    const auto bias = leaf({4}, {-INFINITY, -INFINITY, -1e9F, -1e9F});
    pb::Tape tape;
    const auto y = pb::edge_attention(zeros, zeros, v, edges, bias);
    const pb::Gradients gradients = tape.backward(pb::sum(y));
    CHECK(near(y, {0, 2}));
    CHECK(near(gradients[v], {0.5, 0.5}));
    CHECK(near(gradients[bias], {0, 0, -0.5, 0.5}));
  };
  check();
  const pb::UseDefinitions definitions;
  check();
}

TEST_CASE("edge patterns") {
  CHECK(drawn(pb::local_edges(4, 2)) == "1100 1110 0111 0011 ");
  CHECK(drawn(pb::local_edges(3, 99, {.causal = true})) == "100 110 111 ");
  CHECK(drawn(pb::strided_edges(5, 2)) == "10101 01010 10101 01010 10101 ");
  CHECK(drawn(pb::strided_edges(4, 2, {.causal = true})) == "1000 0100 1010 0101 ");
  CHECK(drawn(pb::global_edges(3, {1, 1})) == "010 111 010 ");
  CHECK(drawn(pb::global_edges(4, {0}, {.causal = true}) | pb::local_edges(4, 1)) == "1000 1100 1010 1001 ");
  CHECK(pb::local_edges(0, 3).size() == 0);
}

TEST_CASE("edges name what is wrong") {
  CHECK_FAILS_WITH("edges: keys: row 1 has id 7", pb::Edges<>(Ids::zeros({2}), Ids::from({2}, {0, 7}), 1, 3));
  const auto wide = pb::Tensor<std::int64_t>::from({1}, {std::int64_t{1} << 32});
  CHECK_FAILS_WITH("edges: queries: row 0 has id 4294967296,", pb::Edges<>(wide, wide, 1, 1));
  CHECK_FAILS_WITH("edges: keys: row 0 has id -4294967296,", pb::Edges<>(wide * 0, wide * -1, 1, 1));
  CHECK(drawn(pb::Edges<>(wide * 0, wide * 0 + 1, 2, 2)) == "01 00 ");
  CHECK_FAILS_WITH("2^31 - 1 edges", pb::local_edges(1'000'000, 1'000'000));
  CHECK_FAILS_WITH("token 4 is not one of the 4", pb::global_edges(4, {4}));
  const auto x = pb::Tensor<>::zeros({1, 1, 3, 2});
  CHECK_FAILS_WITH("the edges join [4,4]", pb::edge_attention(x, x, x, pb::local_edges(4, 1)));
  CHECK_FAILS_WITH("the bias [2] does not broadcast",
                   pb::edge_attention(x, x, x, pb::local_edges(3, 1), pb::Tensor<>::zeros({2})));
}

}  // namespace testing::edge_attention
