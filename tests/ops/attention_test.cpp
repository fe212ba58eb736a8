#include <pullback/ops/attention.hpp>
#include <pullback/transforms/grad.hpp>
#include <tests/support/reference.hpp>

namespace testing::attention {

using pb::Index;
using Floats = pb::Tensor<float>;
using Doubles = pb::Tensor<double>;
using Mask = pb::Tensor<bool>;
constexpr float infinity = std::numeric_limits<float>::infinity();

struct Attend {
  pb::Attention op{};
  Mask mask{};

  auto operator()(const auto& q, const auto& k, const auto& v, const auto& bias) const {
    return pb::attention(q, k, v, bias, mask, op);
  }
};

struct Sizes {
  Index batch = 1, kv_heads = 1, group = 1, queries = 1, keys = 1, width = 1, value_width = 1;
};

void check_attention(const Sizes& n, const Attend& attend, const std::optional<pb::Shape>& bias = {}) {
  check_op(attend, input({n.batch, n.kv_heads * n.group, n.queries, n.width}),
           input({n.batch, n.kv_heads, n.keys, n.width}), input({n.batch, n.kv_heads, n.keys, n.value_width}),
           weight(bias.value_or(pb::Shape{})).only_if(bias.has_value()));
}

Mask random_mask(const pb::Shape& shape) { return random_values(shape) > -1; }

/// One head of width 1 whose scores are all zero.
pb::AttentionOutput<float> with_equal_scores(const pb::Attention& op, Index queries, const std::vector<float>& values,
                                             const Floats& bias = {}, const Mask& mask = {}) {
  const pb::Shape keys{1, 1, std::ssize(values), 1};
  return op.forward(Floats::zeros({1, 1, queries, 1}), Floats::ones(keys), Floats::from(keys, values), bias, mask);
}

TEST_CASE("attention agrees with PyTorch") {
  for (const ReferenceCase& c : ReferenceCase::load("attention")) {
    Attend attend{{.causal = c.flag("causal"), .window = c.integer("window"), .softcap = c.number("softcap")}};
    if (c.has("scale")) attend.op.scale = c.number("scale");
    if (c.has("slopes")) attend.op.slopes = c.numbers("slopes");
    for (const auto& [name, list] : {std::pair{"lengths", &attend.op.lengths}, {"key_lengths", &attend.op.key_lengths}})
      if (c.has(name)) *list = std::vector<pb::Index>(c.numbers(name).begin(), c.numbers(name).end());
    if (c.has("mask")) attend.mask = c.tensor("mask") > -1;
    c.check(attend, c.input("q"), c.input("k"), c.input("v"), c.weight("bias"));
  }
}

TEST_CASE("attention in every mode, with each option") {
  const Sizes n{2, 2, 2, 5, 7, 3, 4};
  check_attention(n, {});
  check_attention(n, {{.causal = true}}, pb::Shape{4, 5, 7});
  check_attention(n, {{.window = 2, .scale = -0.4}}, pb::Shape{2, 1, 1, 7});
  check_attention(n, {{.softcap = 1.5, .slopes = pb::alibi_slopes(4)}, random_mask({5, 7})}, pb::Shape{5, 7});
  check_attention(n, {{.dropout = 0.3, .dropout_key = rng().draw()}}, pb::Shape{5, 1});
  check_attention({1, 2, 1, 1, 141, 50, 49}, {{.causal = true}});  // by dot products, and softmax along the keys
  check_attention({1, 1, 2, 1, 131, 51, 48}, {{}, random_mask({2, 1, 131})});
  check_attention({2, 2, 1, 19, 7, 3, 4}, {{}, random_mask({2, 2, 1, 7})});  // whole keys are hidden
  check_attention(n, {{.lengths = {2, 3, 5}, .key_lengths = {3, 4, 7}}, random_mask({2, 1, 1, 7})}, pb::Shape{5, 7});
  check_attention(n, {{.causal = true, .lengths = {2, 0, 3, 4, 1}, .key_lengths = {3, 1, 3, 7, 0}}}, pb::Shape{7});
}

TEST_CASE("attention in every mode, over seeded shapes and options") {
  const auto sometimes = [] { return between(0, 2) == 0; };
  for (int i = 0; i < 10; ++i) {
    const Sizes n{between(1, 2),   between(1, 2),  between(1, 3), between(1, 50),
                  between(1, 140), between(1, 20), between(1, 20)};
    Attend attend{{.causal = !sometimes(),
                   .window = sometimes() ? between(2, 60) : 0,
                   .softcap = sometimes() ? 2.0 : 0.0,
                   .dropout = sometimes() ? 0.25 : 0.0,
                   .dropout_key = rng().draw()}};
    if (sometimes()) attend.op.slopes = pb::alibi_slopes(n.kv_heads * n.group);
    if (sometimes()) attend.mask = random_mask({n.batch, 1, n.queries, n.keys});
    INFO("draw ", i);
    check_attention(n, attend, sometimes() ? std::optional(pb::Shape{n.queries, n.keys}) : std::nullopt);
  }
}

TEST_CASE("attention takes empty tensors") {
  for (Index Sizes::* empty : {&Sizes::batch, &Sizes::kv_heads, &Sizes::group, &Sizes::queries, &Sizes::keys,
                               &Sizes::width, &Sizes::value_width}) {
    Sizes n{2, 1, 2, 3, 4, 2, 3};
    n.*empty = 0;
    check_attention(n, {{.causal = true}}, pb::Shape{n.queries, n.keys});
  }
}

TEST_CASE("attention that is split among many tasks equals its definition, with the same bits on any threads") {
  const auto check_split = [](const Sizes& n, const pb::Shape& bias_shape, const pb::Attention& op) {
    const Doubles q = random_values({n.batch, n.kv_heads * n.group, n.queries, n.width});
    const pb::Shape keys{n.batch, n.kv_heads, n.keys, n.width};
    const std::vector<Argument> arguments{
        {q}, {random_values(keys)}, {random_values(keys)}, {random_values(bias_shape)}};
    const Attend attend{op};
    const auto run = [&, dy = random_values(q.shape())] {
      Outcome outcome =
          run_in_double(subject_of<false, false, false, true>(attend), arguments, [&](const pb::Shape&) { return dy; });
      const auto at = std::tuple(q, arguments[1].values, arguments[2].values, arguments[3].values);
      outcome.push_back(pb::jvp(attend, at, std::tuple(dy, std::get<2>(at), std::get<1>(at), std::get<3>(at))).second);
      return outcome;
    };
    const Outcome actual = run(), expected = (pb::UseDefinitions(), run());
    for (std::size_t i = 0; i < actual.size(); ++i) CHECK(close(actual[i], expected[i], 1e-12));
    for (const int threads : {1, 2}) {
      const Outcome fewer = (pb::ThreadLimit(threads), run());
      for (std::size_t i = 0; i < actual.size(); ++i) CHECK(same(fewer[i], actual[i]));
    }
  };
  check_split({2, 2, 2, 261, 523, 3}, {261, 523}, {.dropout = 0.2, .dropout_key = rng().draw()});
  check_split({1, 2, 1, 801, 801, 2}, {2, 1, 801}, {.causal = true, .window = 300});
  check_split({2, 1, 1, 800, 800, 2}, {800}, {.causal = true, .lengths = {790, 10, 200, 600}});
  check_split({1, 2, 1, 1, 1100, 37}, {1100}, {.causal = true});
  check_split({1, 1, 71, 2, 3001, 5}, {3001}, {.causal = true, .window = 1700, .slopes = pb::alibi_slopes(71)});
  check_split({1, 1, 2, 3, 2500, 5}, {2500}, {.lengths = {1, 0, 2}, .key_lengths = {2300, 150, 50}});
}

TEST_CASE("attention's tangent holds when only some inputs move") {
  const pb::Attention op{.causal = true};
  const std::array at{random_values({1, 2, 9, 3}), random_values({1, 1, 11, 3}), random_values({1, 1, 11, 4}),
                      random_values({9, 11})};
  const auto out = op.forward(at[0], at[1], at[2], at[3]);
  for (unsigned moving = 0; moving < 16; ++moving) {
    std::array<Doubles, 4> along;
    for (std::size_t i = 0; i < 4; ++i)
      if ((moving >> i & 1U) != 0) along[i] = random_values(at[i].shape());
    const auto output_at = [&](double step) {
      const auto moved = [&](std::size_t i) { return along[i].defined() ? at[i] + along[i] * step : at[i]; };
      return op.forward(moved(0), moved(1), moved(2), moved(3)).output;
    };
    CHECK(
        close(out.tangent(along[0], along[1], along[2], along[3]), (output_at(1e-5) - output_at(-1e-5)) / 2e-5, 1e-8));
  }
}

TEST_CASE("attention lays its results out like its inputs") {
  const auto length_major = [](Index heads, Index width) {
    return pb::transpose(pb::normal<pb::bfloat16>({2, 5, heads, width}, rng()), 1, 2);
  };
  const auto q = length_major(4, 8), k = length_major(2, 8), v = length_major(2, 3);
  const pb::AttentionOutput<pb::bfloat16> out = pb::Attention{}.forward(q, k, v);
  const pb::AttentionBackward<pb::bfloat16> gradients = out.backward(out.output);
  for (const auto& x : {out.output, *gradients.query, *gradients.key, *gradients.value, out.tangent(q, k, v)})
    CHECK(pb::transpose(x, 1, 2).is_contiguous());
  static_assert(std::same_as<decltype(out.row_max), Floats> &&
                std::same_as<decltype(gradients.bias), std::optional<Floats>>);
}

TEST_CASE("an offset shared by all values does not swamp bfloat16 gradients") {
  const auto coarse = [](const Doubles& x) { return pb::cast<double>(pb::cast<pb::bfloat16>(x)); };
  const pb::Shape shape{1, 2, 40, 16};
  const std::vector<Argument> arguments{
      {coarse(random_values(shape))}, {coarse(random_values(shape))}, {coarse(random_values(shape, 30, 32))}, {}};
  Doubles dy = coarse(random_values(shape));
  const Attend attend{{.causal = true}};
  const Subject op = subject_of<false, false, false, true>(attend);
  const Outcome expected = (pb::UseDefinitions(), run_in_double(op, arguments, [&](const pb::Shape&) { return dy; }));
  const auto narrow = [&](std::size_t i) { return pb::cast<pb::bfloat16>(arguments[i].values); };
  const auto gradients = attend.op.forward(narrow(0), narrow(1), narrow(2)).backward(pb::cast<pb::bfloat16>(dy));
  CHECK(close(*gradients.query, expected[1], tolerance_of(pb::DType::BFloat16)));
  CHECK(close(*gradients.key, expected[2], tolerance_of(pb::DType::BFloat16)));
}

TEST_CASE("a query that sees no key gives zero, and no NaN") {
  const Floats bias = Floats::from({2, 2}, {-infinity, -infinity, 0, 0});
  for (const auto& out : {with_equal_scores({}, 2, {1, 3}, bias), with_equal_scores({}, 2, {1, 3}, {}, bias == 0)}) {
    CHECK(near(out.output, {0, 2}));
    CHECK(near(out.row_max, {-infinity, 0}));
    CHECK(near(out.row_sum, {0, 2}));
    const pb::AttentionBackward<float> gradients = out.backward(Floats::ones({1, 1, 2, 1}));
    CHECK(near(*gradients.value, {0.5, 0.5}));
    CHECK(near(*gradients.query, {0, 0}));
    CHECK(near(*gradients.key, {0, 0}));
  }
}

TEST_CASE("attention finds the one allowed key after 1,024 hidden ones") {
  std::vector<float> values(1025, 1);
  values.back() = 7;
  const Mask last = Floats::from({1025}, values) == 7;
  CHECK(near(with_equal_scores({}, 1, values, {}, last).output, {7}));
  CHECK(near(with_equal_scores({}, 1, values, pb::where(last, 0, -infinity)).output, {7}));
}

TEST_CASE("a huge bias on every key changes nothing") {
  for (const float bias : {-1e9F, 1e9F, std::numeric_limits<float>::lowest()}) {
    const auto out = with_equal_scores({}, 1, {1, 3}, Floats::full({2}, bias));
    CHECK(near(out.output, {2}));
    CHECK(near(*out.backward(Floats::ones({1, 1, 1, 1})).value, {0.5, 0.5}));
  }
}

TEST_CASE("huge scores pick one key in both directions") {
  const Floats k = Floats::from({1, 1, 2, 1}, {1.1e7F, 1.3e7F}), v = Floats::from({1, 1, 2, 1}, {1, 3});
  const auto out = pb::Attention{.scale = 0.3}.forward(Floats::full({1, 1, 1, 1}, 1.7e7F), k, v);
  CHECK(near(out.output, {3}));
  CHECK(near(*out.backward(Floats::ones({1, 1, 1, 1})).value, {0, 1}));
}

TEST_CASE("a NaN reaches just the queries that see it") {
  const Floats k = Floats::from({1, 1, 3, 1}, {1, NAN, 1}), ones = Floats::ones({1, 1, 3, 1});
  CHECK(near(pb::attention(ones, k, ones, {.causal = true}), {1, NAN, NAN}));
  CHECK(near(pb::attention(ones, k, ones, {.window = 1}), {1, NAN, 1}));
  CHECK(near(pb::attention(ones, k, ones, Mask::from({3}, {true, false, true})), {1, 1, 1}));
}

TEST_CASE("causal attention aligns the last query with the last key") {
  CHECK(near(with_equal_scores({.causal = true}, 1, {1, 2, 6}).output, {3}));
  CHECK(near(with_equal_scores({.causal = true}, 3, {2, 4}).output, {0, 2, 3}));
  CHECK(near(with_equal_scores({.causal = true, .window = 2}, 1, {1, 2, 6}).output, {4}));
  CHECK(near(with_equal_scores({.window = std::numeric_limits<Index>::max()}, 1, {1, 2, 6}).output, {3}));
}

TEST_CASE("attention gives the bias its gradient when nothing else is tracked") {
  const Floats bias = leaf({2}, {0, 0}), v = Floats::from({1, 1, 2, 1}, {1, 3});
  pb::Tape tape;
  const Floats y = pb::attention(Floats::zeros({1, 1, 1, 1}), v, v, bias);
  CHECK(near(tape.backward(pb::sum(y))[bias], {-0.5, 0.5}));
}

TEST_CASE("attention gives probabilities and their gradient on request") {
  const auto out = with_equal_scores({.causal = true}, 2, {1, 3});
  const Floats dy = Floats::from({1, 1, 2, 1}, {1, 2});
  CHECK(near(out.probabilities(), {1, 0, 0.5, 0.5}));
  CHECK_FALSE(out.backward(dy).weights);
  const auto only = out.backward(dy, {.query = false, .key = false, .value = false, .weights = true});
  CHECK_FALSE((only.query || only.key || only.value || only.bias));
  CHECK(near(*only.weights, {1, 3, 2, 6}));

  // The output is linear in the probabilities, so their products with their gradients add up to dy . y.
  const pb::Attention op{.window = 3, .dropout = 0.5, .dropout_key = rng().draw()};
  const Doubles q = random_values({2, 4, 5, 3}), k = random_values({2, 2, 6, 3}), seed = random_values(q.shape());
  const auto dropped = op.forward(q, k, k);
  const Doubles probabilities = pb::attention_probabilities(q, k, op);
  CHECK(same(dropped.probabilities(), probabilities));
  CHECK(close(pb::sum(probabilities * *dropped.backward(seed, {.weights = true}).weights, -1),
              pb::sum(seed * dropped.output, -1), 1e-12));
}

TEST_CASE("attention's dropout drops its share, and scales the rest") {
  const auto mean_of_ones = [](double dropout, pb::RandomKey key) {
    return with_equal_scores({.dropout = dropout, .dropout_key = key}, 3, std::vector<float>(10'000, 1)).output;
  };
  const pb::RandomKey key = rng().draw();
  CHECK(near(mean_of_ones(0.2, key), {1, 1, 1}, 0.01));  // 4 standard deviations
  CHECK(same(mean_of_ones(0.2, key), mean_of_ones(0.2, key)));
  CHECK_FALSE(same(mean_of_ones(0.2, key), mean_of_ones(0.2, rng().draw())));
  CHECK(near(mean_of_ones(1, key), {0, 0, 0}, 0));
}

TEST_CASE("ALiBi's slopes are those of the paper") {
  CHECK(pb::alibi_slopes(4) == pb::OptionList<double>{0x1p-2, 0x1p-4, 0x1p-6, 0x1p-8});
  CHECK(pb::alibi_slopes(6) == pb::OptionList<double>{0x1p-2, 0x1p-4, 0x1p-6, 0x1p-8, 0x1p-1, 0x1p-3});
  CHECK_FAILS_WITH("at least 1 head", pb::alibi_slopes(0));
}

TEST_CASE("attention names what does not fit") {
  const Floats q = Floats::zeros({2, 4, 5, 8}), k = Floats::zeros({2, 2, 5, 8});
  const auto with = [&](const pb::Attention& op) { return pb::attention(q, k, k, op); };
  CHECK_FAILS_WITH("needs [batch,heads,length,width] tensors, but query is [8]",
                   pb::attention(Floats::zeros({8}), k, k));
  CHECK_FAILS_WITH("the same batch size", pb::attention(pb::slice(q, 0, 1), k, k));
  CHECK_FAILS_WITH("the same width", pb::attention(pb::slice(q, 3, 1), k, k));
  CHECK_FAILS_WITH("differ only in width", pb::attention(q, k, q));
  CHECK_FAILS_WITH("a multiple of the key heads", pb::attention(k, q, q));
  CHECK_FAILS_WITH("the bias [3,5] does not broadcast to the scores [2,4,5,5]",
                   pb::attention(q, k, k, Floats::zeros({3, 5})));
  CHECK_FAILS_WITH("the mask [2] does not broadcast", pb::attention(q, k, k, Mask::ones({2})));
  CHECK_FAILS_WITH("window cannot be negative", with({.window = -1}));
  CHECK_FAILS_WITH("scale must be finite", with({.scale = 1e39}));
  CHECK_FAILS_WITH("softcap must be finite and not negative", with({.softcap = -1}));
  CHECK_FAILS_WITH("too small to divide float scores by", with({.softcap = 1e-50}));
  CHECK_FAILS_WITH("each of the 4 query heads, but got 2", with({.slopes = {1, 2}}));
  CHECK_FAILS_WITH("slopes must be finite", with({.slopes = {1, 2, 3, NAN}}));
  CHECK_FAILS_WITH("dropout must be from 0 to 1", with({.dropout = 1.5}));
  CHECK_FAILS_WITH("needs `.dropout_key", with({.dropout = 0.1}));
  CHECK_FAILS_WITH("sequence 1, of 4 queries and 4 keys, does not fit at query 3", with({.lengths = {3, 4, 3}}));
  CHECK_FAILS_WITH("sequence 0, of -1 queries", with({.lengths = {-1, 6, 5}}));
  CHECK_FAILS_WITH("of row 2", with({.lengths = {5, 5, 1}}));
  CHECK_FAILS_WITH("must fill the scores [2,4,5,5], but end at query 2", with({.lengths = std::vector{5, 2}}));
  CHECK_FAILS_WITH("a key length for each of the 0 lengths", with({.key_lengths = {5, 5}}));
  const Floats vast = pb::expand(Floats::zeros({}), {1, 1, Index{1} << 30, 1});
  CHECK_FAILS_WITH("more than 2^56 elements", pb::attention(vast, vast, vast));

  const auto out = pb::Attention{}.forward(q, k, k);
  CHECK_FAILS_WITH("a tangent must have its input's shape", out.tangent(k, {}, {}));
  CHECK_FAILS_WITH("dy must have the output's shape [2,4,5,8]", out.backward(k));
  k.assign(Floats::ones({}));
  CHECK_FAILS_WITH("has been written to", out.backward(q));
  const auto saved = pb::Attention{}.forward(q, k, k);
  pb::Tape tape;
  tape.watch(q);
  CHECK_FAILS_WITH("not recorded", pb::Attention{}.forward(q, k, k));
  CHECK_FAILS_WITH("not recorded", saved.backward(saved.output));
  CHECK_FAILS_WITH("not recorded", saved.tangent({}, k, {}));
}

TEST_CASE("attention takes an optional bias and an optional mask") {
  const auto q = Floats::ones({1, 1, 1, 1}), k = Floats::ones({1, 1, 2, 1}), v = Floats::from({1, 1, 2, 1}, {1, 3});
  const std::optional<Floats> bias = Floats::zeros({2});
  const pb::Attention op;
  for (const std::optional<Mask>& mask : {std::optional(Mask::from({2}, {false, true})), std::optional<Mask>()}) {
    for (const Floats& y :
         {pb::attention(q, k, v, mask), pb::attention(q, k, v, mask, {.scale = 2}), pb::attention(q, k, v, bias, mask),
          pb::attention(q, k, v, std::nullopt, mask, op), op.forward(q, k, v, mask).output,
          op.forward(q, k, v, bias, mask).output, pb::matmul(pb::attention_probabilities(q, k, bias, mask), v)})
      CHECK(near(y, {mask ? 3.0 : 2.0}));
  }
  for (const Floats& y : {pb::attention(q, k, v, std::nullopt), pb::attention(q, k, v, std::nullopt, op),
                          pb::attention(q, k, v, bias, std::nullopt), op.forward(q, k, v, std::nullopt).output})
    CHECK(near(y, {2}));
}

}  // namespace testing::attention
