#include <pullback/ops/expert_projection.hpp>
#include <pullback/ops/swiglu_experts.hpp>
#include <tests/support/reference.hpp>

namespace testing::experts {

using Ids = pb::Tensor<std::int32_t>;

/// Low ids are the most likely, and the last expert gets no row.
Ids skewed_ids(const pb::Shape& shape, pb::Index experts) {
  std::vector<pb::Index> ids(pb::to_size(shape.product()));
  for (pb::Index& id : ids) id = between(0, between(0, std::max<pb::Index>(experts - 2, 0)));
  return Ids::from(shape, ids);
}

auto projection(const Ids& ids, pb::Index first = 0) {
  return [=](auto x, auto w, auto b) { return pb::expert_projection(x, ids, w, b, {.first_expert = first}); };
}

/// The input is scaled so that the gates do not saturate, and the outputs fit in half.
auto block(const Ids& ids) {
  return [=](auto x, auto weights, auto gate_up, auto down) {
    return pb::swiglu_experts(x * 0.125, ids, weights, gate_up, down);
  };
}

TEST_CASE("expert_projection agrees with PyTorch") {
  for (const ReferenceCase& c : ReferenceCase::load("expert_projection"))
    c.check(projection(Ids::from({c.tensor("x").size(0)}, c.numbers("ids")), c.integer("first_expert")), c.input("x"),
            c.weight("weight"), c.weight("bias"));
}

TEST_CASE("swiglu_experts agrees with PyTorch") {
  for (const ReferenceCase& c : ReferenceCase::load("swiglu_experts"))
    c.check(block(Ids::from(c.tensor("weights").shape(), c.numbers("ids"))), c.input("x"), c.weight("weights"),
            c.weight("gate_up"), c.weight("down"));
}

TEST_CASE("expert_projection in every mode") {
  for (const auto& [experts, rows, in, out] : {std::array<pb::Index, 4>{4, 9, 5, 19},
                                               {1, 3, 17, 2},
                                               {9, 230, 67, 70},
                                               {3, 0, 4, 5},
                                               {3, 4, 0, 5},
                                               {3, 4, 5, 0}})
    check_op(projection(skewed_ids({rows}, experts)), input({rows, in}), weight({experts, out, in}),
             weight({experts, out}).only_if(experts > 1));
}

TEST_CASE("swiglu_experts in every mode") {
  for (const auto& [experts, tokens, k, width, inner] : {std::array<pb::Index, 5>{4, 9, 2, 5, 19},
                                                         {6, 150, 3, 33, 40},
                                                         {3, 0, 2, 4, 5},
                                                         {3, 4, 1, 5, 0},
                                                         {3, 4, 1, 0, 5}})
    check_op(block(skewed_ids({tokens, k}, experts)), input({tokens, width}), weight({tokens, k}),
             weight({experts, 2 * inner, width}), weight({experts, width, inner}));
}

TEST_CASE("expert_projection equals masked linear layers across every block boundary") {
  // Large enough to be prefetched, with several passes through the depth in each of the three products.
  for (const auto& [experts, rows, in, out] : {std::array<pb::Index, 4>{3, 1500, 1200, 20}, {6, 200, 320, 1160}}) {
    const auto exact = [](const pb::Shape& shape) {
      return pb::cast<double>(pb::cast<pb::bfloat16>(random_values(shape, 0.01, 1)));
    };
    const auto x = exact({rows, in}), w = exact({experts, out, in}), b = exact({experts, out}), dy = exact({rows, out});
    const Ids ids = skewed_ids({rows}, experts);
    const auto by_masks = [&](auto tokens, auto weights, auto biases) {
      auto y = pb::index_select(biases, 0, ids);
      for (pb::Index e = 0; e < weights.size(0); ++e)
        y = y + pb::where(pb::unsqueeze(ids, 1) == e, pb::linear(tokens, pb::select(weights, 0, e)), 0);
      return y;
    };
    const Subject reference = [&](pb::DType, std::span<const pb::AnyTensor> all) {
      return by_masks(pb::Tensor<double>(all[0]), pb::Tensor<double>(all[1]), pb::Tensor<double>(all[2]));
    };
    const std::vector<Argument> arguments{{x}, {w, true}, {b, true}};
    check_types(subject_of<false, true, true>(projection(ids)), arguments, dy,
                run_in_double(reference, arguments, [&](const pb::Shape&) { return pb::detach(dy); }));
  }
}

TEST_CASE("an expert with no rows gets a zero gradient") {
  const auto w = leaf({3, 1, 1}, {5, 6, 7});
  const auto out = pb::ExpertProjection{}.forward(pb::Tensor<>::from({3, 1}, {1, 2, 3}), Ids::from({3}, {0, 0, 2}), w);
  const pb::ExpertProjectionBackward<float> all = out.backward(pb::Tensor<>::ones({3, 1}));
  CHECK(near(out.output, {5, 10, 21}));
  CHECK(near(all.input.value(), {5, 5, 7}));
  CHECK(near(all.weight.value(), {3, 0, 3}));
  CHECK(!all.bias);
  CHECK(!out.backward(out.output, {.weight = false}).weight);

  const auto none = pb::ExpertProjection{}.forward(pb::Tensor<>::zeros({0, 1}), Ids::zeros({0}), w);
  CHECK(near(none.backward(none.output).weight.value(), {0, 0, 0}));
}

TEST_CASE("an expert's bias is added before the output is rounded") {
  const auto x = pb::Tensor<pb::bfloat16>::from({1, 2}, {256, 1});
  CHECK(near(pb::expert_projection(x, Ids::zeros({1}), pb::Tensor<>::ones({1, 1, 2}), pb::Tensor<>::full({1, 1}, -256)),
             {1}));
}

TEST_CASE("dispatch sorts rows by expert, and combine weighs them") {
  const auto sent = pb::dispatch(pb::Tensor<>::from({3, 1}, {1, 10, 100}), Ids::from({3, 2}, {3, 0, 0, 1, 3, 1}),
                                 pb::Tensor<>::from({3, 2}, {1, 2, 3, 4, 5, 6}), 4);
  CHECK(near(sent.rows, {1, 10, 10, 100, 1, 100}));
  CHECK(near(sent.ids, {0, 0, 1, 1, 3, 3}));
  CHECK(near(sent.groups.offsets(), {0, 2, 4, 4, 6}));
  const auto outputs = pb::expert_projection(sent.rows, sent.ids, pb::Tensor<>::from({4, 1, 1}, {1, 2, 3, 4}));
  CHECK(near(pb::combine(outputs, sent), {6, 110, 3200}));
}

TEST_CASE("dispatch and combine in every mode") {
  for (const pb::Shape& shape : {pb::Shape{3}, {2, 5, 2}, {170, 3}, {0, 2}}) {
    const Ids ids = skewed_ids(shape, 5);
    const auto round_trip = [&](auto x, auto weights, auto gains) {
      const auto sent = pb::dispatch(x, ids, weights, 5);
      return pb::combine(sent.rows * gains, sent);
    };
    check_op(round_trip, input(shape.with(-1, 77)), weight(shape), input({shape.product(), 77}));
  }
}

TEST_CASE("the expert ops name what is wrong") {
  const auto x = pb::Tensor<>::zeros({3, 4}), w = pb::Tensor<>::zeros({2, 6, 4}), down = pb::Tensor<>::zeros({2, 4, 3});
  const auto ids = Ids::from({3}, {5, 4, 6});
  CHECK_FAILS_WITH("expert_projection: row 2 has id 6, but the ids here run from 4 to 5",
                   pb::expert_projection(x, ids, w, {.first_expert = 4}));
  CHECK_FAILS_WITH("row 1 has id 4", pb::expert_projection(x, ids, w, {.first_expert = 5}));
  CHECK_FAILS_WITH("starting at id -1", pb::expert_projection(x, ids, w, {.first_expert = -1}));
  CHECK_FAILS_WITH("must be [experts,out,in], but is [3,4]", pb::expert_projection(x, ids, x));
  CHECK_FAILS_WITH("needs an input of [rows,3], but it is [3,4]", pb::expert_projection(x, ids, down));
  CHECK_FAILS_WITH("needs ids of [3], but they are [2]", pb::expert_projection(x, Ids::zeros({2}), w));
  CHECK_FAILS_WITH("needs a bias of [2,6], but it is [3,4]", pb::expert_projection(x, ids, w, x));
  CHECK_FAILS_WITH("dy must have the output's shape [3,6]",
                   pb::ExpertProjection{}.forward(x, Ids::zeros({3}), w).backward(x));

  const auto choices = Ids::zeros({3, 1});
  const auto weights = pb::Tensor<>::ones({3, 1});
  CHECK_FAILS_WITH("but they are [3,4], [2,6,4] and [2,6,4]", pb::swiglu_experts(x, choices, weights, w, w));
  CHECK_FAILS_WITH("swiglu_experts: row 1 has id 2",
                   pb::swiglu_experts(x, Ids::from({3, 1}, {0, 2, 0}), weights, w, down));
  CHECK_FAILS_WITH("the routing is over 4 experts", pb::swiglu_experts(x, pb::route(x), w, down));
  CHECK_FAILS_WITH("but they are [3,4] and [3]", pb::dispatch(x, ids, weights, 7));
  CHECK_FAILS_WITH("the shape of the ids [3,1], but are [3,4]", pb::dispatch(x, choices, x, 7));
  CHECK_FAILS_WITH("3 rows were dispatched, but the outputs are [2,6,4]",
                   pb::combine(w, pb::dispatch(x, pb::route(x))));
}

TEST_CASE("a write to a saved input names the op that was called") {
  const auto x = pb::Tensor<>::ones({1, 1}), w = leaf({1, 1, 1}, {1});
  const auto ids = Ids::zeros({1});
  const auto spoil = [&](const auto& f) {
    pb::Tape tape;
    const auto y = pb::sum(f());
    x.assign(x * 2);
    return tape.backward(y);
  };
  CHECK_FAILS_WITH("expert_projection: a tensor of shape [1,1]",
                   spoil([&] { return pb::expert_projection(x, ids, w); }));
  CHECK_FAILS_WITH("grouped_linear: a tensor of shape [1,1]",
                   spoil([&] { return pb::grouped_linear(x, pb::RowGroups<>(ids, 1), w); }));
}

}  // namespace testing::experts
