// Random numbers. Frequencies are held to five standard errors.
#include <numbers>
#include <pullback/ops/creation.hpp>
#include <pullback/ops/sampling.hpp>
#include <tests/support/check_op.hpp>

namespace testing::sampling {

using Floats = pb::Tensor<float>;
using Words = std::array<std::uint32_t, 4>;
using pb::Index;

constexpr Index draws = 40'000;

/// `classes` holds 0, 1 and so on about as often as `expected` says.
void check_frequencies(const pb::AnyTensor& classes, const std::vector<double>& expected) {
  std::vector<double> counts(expected.size());
  for (const double value : values_of(classes)) ++counts.at(static_cast<std::size_t>(value));
  const auto n = static_cast<double>(classes.size());
  for (std::size_t i = 0; i < counts.size(); ++i)
    CHECK_MESSAGE(std::abs(counts[i] / n - expected[i]) <= 5 * std::sqrt(expected[i] * (1 - expected[i]) / n), "class ",
                  i, ": ", counts[i] / n);
}

TEST_CASE("Philox4x32-10 gives the known answers that its authors publish with Random123") {
  CHECK(pb::RandomKey{0, 0}.words(0) == Words{0x6627e8d5, 0xe169c58d, 0xbc57ac4c, 0x9b00dbd8});
  CHECK(pb::RandomKey{~0ULL, ~0ULL}.words(~0ULL) == Words{0x408f276d, 0x41c83b0e, 0xa20bc7c6, 0x6d5451fd});
  CHECK(pb::RandomKey{0x299f31d0a4093822, 0x0370734413198a2e}.words(0x85a308d3243f6a88) ==
        Words{0xd16cfe09, 0x94fdcceb, 0x5001e420, 0x24126ea1});
}

TEST_CASE("each uniform number comes from its own words of the key") {
  const pb::RandomKey key{0x123456789abcdef, 0xfedcba987654321};
  for (const Index size : {0, 1, 5, 63, 257, 20'011}) {
    pb::Rng first(key), second(key);
    std::vector<double> floats, doubles;
    const auto word = [&](std::size_t i) { return key.words(i / 4)[i % 4]; };
    for (std::size_t i = 0; i < pb::to_size(size); ++i) {
      floats.push_back((word(i) >> 8) * 0x1p-24);
      doubles.push_back((word(2 * i) >> 6) * 0x1p-26 + (word(2 * i + 1) >> 5) * 0x1p-53);
    }
    CHECK(near(pb::uniform({size}, first), floats, 0));
    CHECK(near(pb::uniform<double>({size}, second), doubles, 0));
    CHECK(first.state() == pb::RandomKey{key.seed, key.draw + 1});
  }
}

TEST_CASE("uniform numbers stay within their bounds when they are rounded") {
  for (const auto& [low, high] : {std::pair{0.0, 1.0}, {0.7001, 0.9}, {-0.3, 0.0}}) {
    for (const pb::AnyTensor& x : std::initializer_list<pb::AnyTensor>{
             pb::uniform<pb::bfloat16>({draws}, rng(), low, high), pb::uniform<pb::half>({draws}, rng(), low, high)}) {
      const auto [least, greatest] = std::ranges::minmax(values_of(x));
      CHECK((least >= low && least < low + 0.01 && greatest < high && greatest > high - 0.01));
    }
  }
  CHECK(near(pb::uniform({2}, rng(), 3, 3), {3, 3}, 0));
  CHECK_FAILS_WITH("needs finite bounds", pb::uniform({2}, rng(), -3e38, 3e38));
}

TEST_CASE("normal numbers follow the normal distribution, independently") {
  const auto x = pb::normal({2, draws}, rng(), 3, 2);
  const double one = std::erf(1 / std::numbers::sqrt2) / 2, two = std::erf(std::numbers::sqrt2) / 2;
  check_frequencies(pb::clamp(pb::floor((x + 3) / 2), 0, 5), {0.5 - two, two - one, one, one, two - one, 0.5 - two});
  const auto z = pb::normal({2, draws}, rng());
  CHECK(near(pb::mean(pb::select(z, 0, 0) * pb::select(z, 0, 1)), {0}, 0.025));
  CHECK(near(pb::mean(pb::square(pb::select(z, 0, 0) * pb::select(z, 0, 1))), {1}, 0.04));
  pb::Rng first(5), second(5);
  const auto together = pb::normal<pb::bfloat16>({draws + 1}, first);
  const pb::ThreadLimit alone(1);
  CHECK(same(together, pb::normal<pb::bfloat16>({draws + 1}, second)));
  CHECK_FAILS_WITH("a standard deviation of -1", pb::normal({2}, rng(), 0, -1));
}

TEST_CASE("Bernoulli draws, integers and permutations") {
  for (const double p : {0.0, 0.0005, 0.3, 1.0}) {
    check_frequencies(pb::bernoulli({draws}, rng(), p), {1 - p, p});
    check_frequencies(pb::bernoulli(pb::Tensor<double>::full({draws}, p), rng()), {1 - p, p});
  }
  check_frequencies(pb::randint({draws}, rng(), -2, 3) + 2, {0.2, 0.2, 0.2, 0.2, 0.2});
  constexpr Index far = Index{1} << 60;
  check_frequencies(pb::randint<Index>({draws}, rng(), far, far + 2) - far, {0.5, 0.5});
  CHECK(same(pb::sort(pb::randperm(5000, rng())).values, pb::arange(5000)));
  std::vector<int> orders;
  for (int i = 0; i < 3000; ++i) {
    const std::vector<std::int32_t> order = pb::randperm(3, rng()).to_vector();
    orders.push_back(2 * order[0] + (order[1] < order[2] ? 1 : 0));
  }
  check_frequencies(Floats::from({3000}, orders), std::vector(6, 1.0 / 6));
  CHECK_FAILS_WITH("a probability cannot be 1.5", pb::bernoulli({2}, rng(), 1.5));
  CHECK_FAILS_WITH("they run from -1 to 1", pb::bernoulli(Floats::from({2}, {-1, 1}), rng()));
  CHECK_FAILS_WITH("the bounds are 3 and 3", pb::randint({2}, rng(), 3, 3));
  CHECK_FAILS_WITH("do not fit in int32", pb::randint({2}, rng(), 0, Index{1} << 32));
}

TEST_CASE("categorical draws follow the softmax, with temperature, top-p and top-k") {
  const auto row = pb::log(Floats::from({5}, {0.1F, 0.4F, 0, 0.2F, 0.3F})) + 100;
  const auto logits = pb::expand(row, {2, draws / 2, 5});
  CHECK(pb::categorical(logits, rng()).shape() == pb::Shape{2, draws / 2});
  check_frequencies(pb::categorical(logits, rng()), {0.1, 0.4, 0, 0.2, 0.3});
  check_frequencies(pb::categorical(logits, rng(), {.temperature = 0.5}), {1 / 30.0, 16 / 30.0, 0, 4 / 30.0, 9 / 30.0});
  check_frequencies(pb::categorical(logits, rng(), {.top_p = 0.75}), {0, 4 / 9.0, 0, 2 / 9.0, 3 / 9.0});
  check_frequencies(pb::categorical(logits, rng(), {.top_k = 2}), {0, 4 / 7.0, 0, 0, 3 / 7.0});
  check_frequencies(pb::categorical(logits, rng(), {.top_p = 0.75, .top_k = 3}), {0, 4 / 7.0, 0, 0, 3 / 7.0});
  for (const pb::CategoricalOptions greedy :
       {pb::CategoricalOptions{.temperature = 0}, {.temperature = 1e-300, .top_k = 9}, {.top_p = 1e-9}})
    CHECK(pb::categorical(pb::cast<pb::half>(row), rng(), greedy).item() == 1);
  CHECK(pb::categorical(Floats::zeros({0, 3}), rng(), {.top_p = 0.5}).size() == 0);

  const pb::Rng before = rng();
  CHECK_FAILS_WITH("has a NaN", pb::categorical(Floats::from({2}, {1, NAN}), rng()));
  CHECK_FAILS_WITH("nothing above -infinity", pb::categorical(Floats::full({2}, -INFINITY), rng()));
  CHECK_FAILS_WITH("top_p must lie in (0, 1]", pb::categorical(row, rng(), {.top_p = 0}));
  CHECK_FAILS_WITH("the temperature cannot be -1", pb::categorical(row, rng(), {.temperature = -1}));
  CHECK(rng() == before);
}

}  // namespace testing::sampling
