// Views, joins, casts and indexing: the primitives that move elements.
#include <numeric>
#include <ranges>
#include <tests/support/by_loops.hpp>
#include <tests/support/check_op.hpp>

namespace testing::shapes {

using Ints = pb::Tensor<std::int32_t>;
using Longs = pb::Tensor<std::int64_t>;
using pb::Index;

template <pb::Element T = float>
pb::Tensor<T> counting(const pb::Shape& shape) {
  return pb::Tensor<T>::from(shape, std::views::iota(0, static_cast<int>(shape.product())));
}

TEST_CASE("views show the elements that NumPy's would") {
  const auto x = counting({2, 3});
  CHECK(near(pb::transpose(x), {0, 3, 1, 4, 2, 5}, 0));
  CHECK(near(pb::reshape(pb::transpose(x), {-1}), {0, 3, 1, 4, 2, 5}, 0));
  CHECK(near(pb::permute(counting({2, 2, 2}), {2, 0, -2}), {0, 2, 4, 6, 1, 3, 5, 7}, 0));
  CHECK(near(pb::slice(x, 1, 0, pb::to_end, 2), {0, 2, 3, 5}, 0));
  CHECK(near(pb::slice(x, -1, -2, 99), {1, 2, 4, 5}, 0));
  CHECK(near(pb::slice(x, 1, 1, 3, pb::to_end), {1, 4}, 0));
  CHECK(pb::slice(x, 1, 2, 1).shape() == pb::Shape{2, 0});
  CHECK(near(pb::flip(x, 1), {2, 1, 0, 5, 4, 3}, 0));
  CHECK(near(pb::select(x, 1, -1), {2, 5}, 0));
  CHECK(near(pb::expand(pb::slice(x, 1, 1, 2), {2, 2, 2}), {1, 1, 4, 4, 1, 1, 4, 4}, 0));
  CHECK(pb::flatten(counting({2, 3, 4, 5}), 1, 2).shape() == pb::Shape{2, 12, 5});
  CHECK(pb::unsqueeze(x, -1).shape() == pb::Shape{2, 3, 1});
  CHECK(near(pb::chunk<3>(x, 1)[1], {1, 4}, 0));
  CHECK(near(pb::split(x, {1, 0, 2}, 1)[2], {1, 2, 4, 5}, 0));
}

TEST_CASE("reshape keeps the order of any layout's elements") {
  for (int trial = 0; trial < 300; ++trial) {
    const pb::Shape shape = random_shape(between(0, 5), 4);
    const pb::Tensor<> x(scrambled(counting(shape)));
    pb::Dims factors;
    for (Index left = x.size(); left > 1 && factors.size() < 7;) {
      const Index factor = std::gcd(left, between(1, 12));
      factors.push_back(factor), left /= factor;
    }
    CHECK(values_of(pb::reshape(x, factors.appended(-1))) == read_by_loops(x));
  }
}

TEST_CASE("views in every mode") {
  const auto chain = [](auto x) {
    const auto stepped = pb::flip(pb::slice(pb::transpose(x, 0, -1), 0, 1, pb::to_end, 2), -1);
    return pb::reshape(pb::expand(pb::unsqueeze(stepped, 0), stepped.shape().inserted(0, 2)), {2, stepped.size()});
  };
  for (const pb::Shape& shape : {pb::Shape{5}, {3, 4, 6}, {3, 0, 4}, {1, 1}, {2, 1, 2, 1, 2, 1, 4}, {70, 131}})
    check_op(chain, input(shape));
  // The slices' gradients add to one sum in place.
  check_op([](auto x) { return pb::slice(x, 1, 0, 3) * pb::slice(x, 1, 2) + pb::flip(pb::slice(x, 1, 1, 4), 0); },
           input({3, 5}));
}

TEST_CASE("concat, stack and pad") {
  const auto x = counting({2, 2}), y = counting({2, 1});
  CHECK(near(pb::concat({x, y, pb::Tensor<>::zeros({2, 0})}, -1), {0, 1, 0, 2, 3, 1}, 0));
  CHECK(near(pb::stack({x, pb::transpose(x)}, -1), {0, 0, 1, 2, 2, 1, 3, 3}, 0));
  CHECK(near(pb::stack({Ints::full({}, 4), Ints::full({}, 5)}), {4, 5}, 0));
  CHECK(near(pb::pad(y, 1, 2, 1, 9), {9, 9, 0, 9, 9, 9, 1, 9}, 0));
  CHECK(near(pb::pad(pb::Tensor<bool>::zeros({1}), 0, 0, 2, true), {0, 1, 1}, 0));
  const auto joined = [](auto a, auto b) { return pb::pad(pb::concat({a, b, a}, 1), 0, 1, 2, 0.5); };
  check_op(joined, input({2, 3, 17}), input({2, 1, 17}));
  check_op(joined, input({2, 0}), input({2, 5}));
}

TEST_CASE("copies between every pair of types and layouts") {
  for (int from = 0; from < 7; ++from) {
    for (int to = 0; to < 7; ++to) {
      const auto source = static_cast<pb::DType>(from), target = static_cast<pb::DType>(to);
      for (const pb::Shape& shape : {pb::Shape{},
                                     {0, 3},
                                     {37},
                                     {5, 3},
                                     {67, 35},
                                     {3, 18, 33},
                                     {130, 131},
                                     random_shape(8, 3),
                                     random_shape(4, 9)}) {
        const bool is_mask = source == pb::DType::Bool || target == pb::DType::Bool;
        const auto whole = pb::cast<std::int32_t>(random_values(shape, is_mask ? 0 : -200, is_mask ? 2 : 200));
        const pb::AnyTensor in = scrambled(whole.copied(source), true), out = scrambled(whole.copied(target));
        INFO(source, " ", shape, " ", in.strides(), " to ", target, " ", out.strides());
        pb::BackendTraits<pb::Cpu>::copy(pb::Tensor<>::zeros({}).view(), out.view());
        pb::BackendTraits<pb::Cpu>::copy(in.view(), out.view());
        CHECK((read_by_loops(out) == read_by_loops(in)));
      }
    }
  }
}

TEST_CASE("casts round to even, saturate, and keep subnormals") {
  const auto ties = pb::Tensor<>::from({6}, {1 + 0x1p-8F, 1 + 0x3p-8F, 0x1p-130F, 0x3p-134F, NAN, 3.4e38F});
  CHECK(near(pb::cast<pb::bfloat16>(ties), {1, 1 + 0x1p-6, 0x1p-130, 0x1p-132, NAN, INFINITY}, 0));
  const auto halves = pb::Tensor<>::from({5}, {1 + 0x1p-11F, 1 + 0x3p-11F, 0x1p-24F, 65519, 65520});
  CHECK(near(pb::cast<pb::half>(halves), {1, 1 + 0x1p-9, 0x1p-24, 65504, INFINITY}, 0));
  const auto wild = pb::Tensor<>::from({5}, {-2.7F, 2.7F, NAN, 1e30F, -INFINITY});
  CHECK(near(pb::cast<std::int32_t>(wild), {-2, 2, 0, 0x1p31 - 1, -0x1p31}, 0));
  CHECK(pb::cast<std::int64_t>(wild).to_vector()[3] == std::numeric_limits<std::int64_t>::max());
  CHECK(near(pb::cast<bool>(pb::Tensor<>::from({4}, {0.25F, -0.0F, NAN, 1e-44F})), {1, 0, 1, 1}, 0));
  constexpr Index odd = (Index{1} << 60) + 1;
  const auto large = Longs::from({2, 2}, {odd, -odd, 3, 4});
  CHECK((pb::copy(pb::transpose(large)).to_vector() == std::vector<Index>{odd, 3, -odd, 4}));
  CHECK(near(pb::cast<std::int32_t>(large), {0x1p31 - 1, -0x1p31, 3, 4}, 0));
  check_op([](auto x) { return pb::cast<typename decltype(x)::ElementType>(pb::cast<double>(pb::copy(x))); },
           input({3, 19}));
}

TEST_CASE("assign writes through views, broadcasts, and survives overlap") {
  const auto x = counting({2, 3});
  pb::slice(x, 1, 1).assign(pb::slice(x, 1, 0, 2));
  CHECK(near(x, {0, 0, 1, 3, 3, 4}, 0));
  pb::select(x, 1, 0).assign(pb::Tensor<pb::half>::full({}, 7));
  CHECK(near(x, {7, 0, 1, 7, 3, 4}, 0));
  const auto square = counting({40, 40});
  square.assign(pb::transpose(square));
  CHECK(same(square, pb::transpose(counting({40, 40}))));
  CHECK_FAILS_WITH("does not broadcast", x.assign(square));
  CHECK_FAILS_WITH("broadcast view", pb::expand(x, {2, 2, 3}).assign(x));
  CHECK_FAILS_WITH("is not row-major", pb::transpose(x).data());
}

TEST_CASE("gather and scatter_add equal plain loops") {
  for (int trial = 0; trial < 60; ++trial) {
    const pb::Shape shape = trial < 6 ? pb::Shape{3, 150, 170} : random_shape(between(1, 5), 6);
    const Index axis = trial % shape.size();
    const pb::Shape picked = shape.with(axis, between(0, 2 * shape[axis]));
    const auto positions = pb::cast<std::int32_t>(random_values(picked, 0, static_cast<double>(shape[axis])));
    const Ints index(scrambled(positions, true));
    const pb::Tensor<> x(scrambled(counting(shape))), source(scrambled(counting(picked), true));
    const std::vector<double> values = read_by_loops(x), added = read_by_loops(source), at = read_by_loops(index);
    std::vector<double> gathered, scattered = values;
    for_each_position(picked, [&](const pb::Dims& position) {
      const std::size_t i = gathered.size(), j = place_of(position.with(axis, static_cast<Index>(at[i])), shape);
      gathered.push_back(values[j]);
      scattered[j] += added[i];
    });
    INFO(shape, " ", x.strides(), " at ", picked, " ", index.strides());
    CHECK(near(pb::gather(x, axis, index), gathered, 0));
    CHECK(near(pb::gather(pb::cast<std::int64_t>(x), axis, pb::cast<std::int64_t>(index)), gathered, 0));
    CHECK(near(pb::scatter_add(x, axis, index, source), scattered));
    CHECK(near(pb::scatter_add(pb::cast<std::int32_t>(x), axis, index, pb::cast<std::int32_t>(source)), scattered, 0));
  }
}

TEST_CASE("whole slices move as their elements would one by one") {
  for (const pb::Shape& shape : {pb::Shape{300, 130}, {5, 4200}, {3, 40, 70}, {2000, 2}}) {
    for (Index axis = 0; axis < shape.size(); ++axis) {
      const Index count = shape[axis] + 3;
      const auto ids = pb::cast<std::int32_t>(random_values({count}, 0, static_cast<double>(shape[axis])));
      const auto index = pb::copy(
          pb::expand(pb::reshape(ids, pb::Dims::filled(shape.size(), 1).with(axis, count)), shape.with(axis, count)));
      const auto x = pb::cast<float>(random_values(shape));
      const auto source = pb::cast<pb::bfloat16>(random_values(index.shape()));
      CHECK(same(pb::index_select(x, axis, ids), pb::gather(x, axis, index)));
      CHECK(same(pb::index_add(x, axis, ids, source), pb::scatter_add(x, axis, index, source)));
    }
  }
}

TEST_CASE("indexing in every mode") {
  const auto ids = Longs::from({4}, {2, 0, 2, 1});
  CHECK(near(pb::index_select(counting({3, 2}), 0, ids), {4, 5, 0, 1, 4, 5, 2, 3}, 0));
  CHECK(near(pb::index_add(counting({1, 3}), 1, ids, counting({1, 4})), {1, 4, 4}, 0));
  for (const Index axis : {0, 1, 2}) {
    const pb::Shape shape = pb::Shape{2, 5, 19}.with(axis, 3), picked = shape.with(axis, 4);
    const auto index = pb::cast<std::int32_t>(random_values(picked, 0, 3));
    const auto both = [&](auto x, auto y) {
      return pb::index_add(pb::scatter_add(x, axis, index, y), axis, ids,
                           pb::gather(x, axis, index) * pb::index_select(x, axis, ids));
    };
    check_op(both, input(shape), input(picked));
  }
}

TEST_CASE("one bfloat16 row looked up 1,024 times has a gradient of 1,024") {
  const auto table = leaf<pb::bfloat16>({2, 1}, {3, 4});
  pb::Tape tape;
  CHECK(near(tape.backward(pb::sum(pb::index_select(table, 0, Ints::ones({1024}))))[table], {0, 1024}, 0));
}

TEST_CASE("shapes and positions that do not fit are named") {
  const auto x = counting({2, 3});
  CHECK_FAILS_WITH("the 6 elements of [2,3] do not fit [4,-1]", pb::reshape(x, {4, -1}));
  CHECK_FAILS_WITH("cannot be negative", pb::reshape(x, {-1, -1}));
  CHECK_FAILS_WITH("must name each axis", pb::permute(x, {0, 0}));
  CHECK_FAILS_WITH("more than 2^56", pb::expand(x, {Index{1} << 62, 2, 3}));
  CHECK_FAILS_WITH("step must be positive", pb::slice(x, 0, 0, 2, 0));
  CHECK_FAILS_WITH("position 3 is out of range", pb::select(x, 1, 3));
  CHECK_FAILS_WITH("the sizes add up to 2", pb::split(x, {1, 1}, 1));
  CHECK_FAILS_WITH("may differ only along axis 0", pb::concat({x, pb::transpose(x)}));
  CHECK_FAILS_WITH("all shapes must be the same", pb::stack({x, pb::transpose(x)}));
  CHECK_FAILS_WITH("at most 8 axes", pb::unsqueeze(pb::Tensor<>::zeros(pb::Dims::filled(8, 1)), 0));
  CHECK_FAILS_WITH("index 3 at position 1 is out of range", pb::index_select(x, 1, Ints::from({2}, {0, 3})));
  CHECK_FAILS_WITH("index -1 at position 0", pb::scatter_add(x, 0, Ints::full({1, 1}, -1), pb::slice(x, 0, 1)));
}

template <class A>
constexpr int ops_taking_axis = int {
  requires(pb::Tensor<> x, A axis) { pb::flip(x, axis); }  // namespace testing::shapes
}
+ int {
  requires(pb::Tensor<> x, A axis) { pb::concat({x, x}, axis); }
}
+ int{requires(pb::Tensor<> x, A axis, pb::Tensor<std::int32_t> ids){pb::gather(x, axis, ids);
}  // namespace testing::shapes
}
;
static_assert(ops_taking_axis<int> == 3 && ops_taking_axis<bool> == 0, "a flag is not an axis");

}  // namespace testing::shapes
