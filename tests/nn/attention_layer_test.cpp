#include <pullback/nn/attention.hpp>
#include <pullback/transforms/checkpoint.hpp>
#include <tests/support/reference.hpp>

namespace testing::attention_layer {

namespace nn = pb::nn;
using Layer = nn::MultiHeadAttention<double>;
using Cache = nn::KvCache<double>;
using Values = pb::Tensor<double>;

Layer decoder(std::optional<double> qk_norm_eps = 1e-5, pb::Index window = 0) {
  return Layer(8, 4, rng(),
               {.kv_heads = 2,
                .head_width = 6,
                .bias = false,
                .qk_norm_eps = qk_norm_eps,
                .rope = pb::Rope{.theta = 100},
                .attention = {.causal = true, .window = window}});
}

Values in_chunks(const Layer& layer, const Values& x, Cache& cache, const std::vector<pb::Index>& sizes) {
  std::vector<Values> outputs;
  for (const Values& chunk : pb::split(x, sizes, 1)) outputs.push_back(layer(chunk, {.cache = &cache}));
  return pb::concat(outputs, 1);
}

TEST_CASE("the attention layer agrees with PyTorch") {
  for (const ReferenceCase& c : ReferenceCase::load("attention_layer")) {
    Layer layer = c.flag("cross") ? Layer(8, 2, rng(), {.context_width = 6, .bias = false})
                                  : decoder(c.has("q_norm") ? std::optional(1e-5) : std::nullopt);
    if (c.has("q_norm")) layer.q_norm->weight = c.tensor("q_norm"), layer.k_norm->weight = c.tensor("k_norm");
    const auto in_double = [&]<class T>(const pb::Tensor<T>& x, auto... weights) {
      const std::array projections{&layer.q_proj, &layer.k_proj, &layer.v_proj, &layer.o_proj};
      for (std::size_t i = 0; const Values& w : {pb::cast<double>(weights)...}) projections[i++]->weight = w / 4;
      const Values wide = pb::cast<double>(x);
      return pb::cast<T>(c.flag("cross") ? layer(wide, c.tensor("context")) : layer(wide));
    };
    c.check(in_double, c.input("x"), c.weight("q"), c.weight("k"), c.weight("v"), c.weight("o"));
  }
}

TEST_CASE("attention in chunks equals attention over the whole, and so do its gradients") {
  const Values x = random_values({2, 13, 8});
  for (const pb::Index window : {0, 3}) {
    const Layer layer = decoder(1e-5, window);
    Cache cache;
    CHECK(close(in_chunks(layer, x, cache, {4, 1, 1, 0, 1, 5, 1}), layer(x), 1e-12));
    CHECK(cache.length() == 13);
  }
  // With only the queries trained, the cache is not tracked, but the tape has saved it.
  for (const char* trained : {"k_proj", "q_proj"}) {
    const Layer layer = decoder();
    nn::freeze(layer, std::not_fn(pb::named({trained})));
    const auto gradient = [&](const std::vector<pb::Index>& sizes) {
      Cache cache;
      pb::Tape tape;
      return tape.backward(in_chunks(layer, x, cache, sizes), x).begin()->gradient;
    };
    CHECK(close(gradient({6, 1, 1, 5}), gradient({13}), 1e-12));
  }
}

TEST_CASE("a rope offset leaves cached self-attention as it was, and is refused past 2^53") {
  const Values x = random_values({2, 3, 8});
  Layer layer = decoder();
  const Values expected = layer(x);
  Cache cache;
  layer.rope->offset = -7;
  CHECK(close(in_chunks(layer, x, cache, {2, 1}), expected, 1e-12));
  layer.rope->offset = std::numeric_limits<pb::Index>::max();
  CHECK_FAILS_WITH("rope: the offset must be within 2^53 of 0, but is 9223372036854775807",
                   layer(x, {.cache = &cache}));
}

TEST_CASE("a cache can be branched, cut back and reordered, and a failed call leaves it as it was") {
  const Layer layer = decoder();
  const Values x = random_values({2, 8, 8}), other = random_values({2, 1, 8}), last = pb::slice(x, 1, 7);
  const Values expected = pb::slice(layer(x), 1, 7);
  Cache cache;
  CHECK_FAILS_WITH("KvCache: has no keys or values until", cache.keys());
  layer(pb::slice(x, 1, 0, 6), {.cache = &cache});
  Cache branch = cache;
  layer(pb::slice(x, 1, 6, 7), {.cache = &cache});
  layer(other, {.cache = &branch});
  CHECK_FAILS_WITH("mask", layer(other, {.cache = &cache, .mask = pb::Tensor<bool>::ones({3})}));
  CHECK_FAILS_WITH("holds double[2,2,7,6], which double[1,2,1,6]", layer(pb::slice(other, 0, 1), {.cache = &cache}));
  CHECK(close(layer(last, {.cache = &cache}), expected, 1e-12));
  cache.truncate(7);
  cache.reorder(pb::Tensor<int>::from({2}, {1, 0}));
  CHECK(close(layer(pb::flip(last, 0), {.cache = &cache}), pb::flip(expected, 0), 1e-12));
}

TEST_CASE("a checkpoint may use a cache of its own, but not one from outside") {
  const Layer layer = decoder();
  const Values x = random_values({1, 5, 8});
  const auto gradient = [&](const std::function<Values()>& f) {
    pb::Tape tape;
    return tape.backward(pb::checkpoint(f), x)[layer.k_proj.weight];
  };
  const auto with_own = [&] {
    Cache own;
    return in_chunks(layer, x, own, {3, 2});
  };
  CHECK(close(gradient(with_own), gradient([&] { return layer(x); }), 1e-12));
  Cache outside;
  CHECK_FAILS_WITH("cannot carry state", gradient([&] { return layer(x, {.cache = &outside}); }));
}

TEST_CASE("cross-attention projects a cached context once, and takes a mask") {
  const Layer layer(8, 2, rng(), {.key_bias = false, .names = {.output = "out_proj"}});
  const Values x = random_values({1, 3, 8}), context = random_values({1, 4, 8});
  Cache cache;
  CHECK(close(layer(x, context, {.cache = &cache}), layer(x, context), 1e-12));
  CHECK(close(layer(x, context * 0, {.cache = &cache}), layer(x, context), 1e-12));
  const auto mask = pb::Tensor<bool>::from({4}, {true, true, false, false});
  CHECK(close(layer(x, context, {.mask = mask}), layer(x, pb::slice(context, 1, 0, 2)), 1e-12));
  CHECK_FAILS_WITH("holds a context of 4 positions", layer(x, x, {.cache = &cache}));
  CHECK((pb::parameters(layer).size() == 7 && pb::parameters(layer).back().name == "out_proj.bias"));
}

TEST_CASE("attention dropout needs a generator, in training only") {
  nn::MultiHeadAttention<> layer(8, 2, rng(), {.attention = {.dropout = 0.5}});
  const auto x = pb::normal<pb::bfloat16>({1, 9, 8}, rng());
  CHECK_FAILS_WITH("dropout needs", layer(x));
  const pb::Tensor<pb::bfloat16> dropped = layer(x, {.rng = &rng()});
  nn::eval(layer);
  CHECK(!close(dropped, layer(x), 0.05));
  CHECK_FAILS_WITH("4 query heads cannot share 3", Layer(8, 4, rng(), {.kv_heads = 3}));
}

}  // namespace testing::attention_layer
