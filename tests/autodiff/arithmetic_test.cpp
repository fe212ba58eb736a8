// Arithmetic, comparisons, `where` and `map`, and the reductions, running sums and sorts.
#include <numeric>
#include <tests/support/by_loops.hpp>
#include <tests/support/check_op.hpp>

namespace testing::arithmetic {

using Floats = pb::Tensor<float>;
using Ints = pb::Tensor<std::int32_t>;
using pb::Index;

// Without a tensor among the arguments, a result type is absent and not an error.
template <class X>
concept Promotes = requires { typename pb::Promoted<X, int>; };
static_assert(Promotes<Floats> && !Promotes<std::vector<Floats>::iterator>);

/// Whole numbers, so that sums are exact in any order, in a random layout.
template <pb::Element T = float>
pb::Tensor<T> whole_numbers(const pb::Shape& shape, double bound = 8) {
  return pb::Tensor<T>(scrambled(pb::cast<T>(pb::cast<std::int32_t>(random_values(shape, -bound, bound))), true));
}

pb::Shape with_some_ones(pb::Shape shape) {
  for (Index& size : shape) size = between(0, 2) == 0 ? 1 : size;
  return shape;
}

/// Either side of a vector, a tile and a thread's share.
std::vector<pb::Shape> shapes() {
  std::vector<pb::Shape> all{{},        {1},       {15},       {17},        {2049},      {70001},
                             {4099, 3}, {3, 4099}, {257, 263}, {130, 1, 5}, {9, 70, 65}, {2, 1100, 31}};
  for (int i = 0; i < 24; ++i) all.push_back(random_shape(i % 8 + 1, 9 - i % 8));
  return all;
}

TEST_CASE("elementwise ops broadcast any layouts as plain loops do") {
  for (const pb::Shape& shape : shapes()) {
    const auto a = whole_numbers(shape), b = whole_numbers(with_some_ones(shape));
    const std::vector<double> first = read_by_loops(a), second = read_by_loops(b);
    const auto by_loops = [&](double (*f)(double, double)) {
      std::vector<double> all;
      for_each_position(
          shape, [&](const pb::Dims& at) { all.push_back(f(first[all.size()], second[place_of(at, b.shape())])); });
      return all;
    };
    INFO(shape, " ", a.strides(), " with ", b.shape(), " ", b.strides());
    const std::vector<double> expected = by_loops([](double x, double y) { return y * x - y; });
    CHECK(near(b * a - b, expected, 0));
    CHECK(near(b * pb::cast<pb::bfloat16>(a) - pb::cast<pb::bfloat16>(b), expected, 0));
    CHECK(near(pb::cast<std::int32_t>(b) * pb::cast<std::int32_t>(a) - pb::cast<std::int32_t>(b), expected, 0));
    CHECK(near(pb::where(a < b || a == 3, a / 4, b),
               by_loops([](double x, double y) { return x < y || x == 3 ? x / 4 : y; }), 0));
  }
}

TEST_CASE("arithmetic in every mode") {
  const auto mixed = [](auto a, auto b) { return (a - b) * a / b + (2 - a) * 0.5 + 3 / b - (-b); };
  check_op(mixed, input({}), input({}, 1, 2));
  check_op(mixed, input({3, 1, 17}), input({4, 1}, 1, 2));
  check_op(mixed, input({0, 3}), input({3}, 1, 2));
  check_op(mixed, input({2, 1, 2, 1, 2, 1, 2, 1}), input({2, 1, 2, 1, 1, 1, 3}, 1, 2));
  check_op(mixed, input({150, 131}), input({131}, 1, 2));
}

TEST_CASE("types promote, and numbers keep the sign of zero") {
  const auto narrow = pb::Tensor<pb::bfloat16>::ones({2});
  static_assert(std::same_as<decltype(narrow + Floats()), pb::Tensor<pb::bfloat16>>);
  static_assert(std::same_as<decltype(2.5 * Floats()), Floats>);
  static_assert(!pb::Combinable<Floats, pb::Tensor<double>> && !pb::Combinable<Ints, double>);
  CHECK((Floats::ones({2}) * narrow).dtype() == pb::DType::BFloat16);
  CHECK(std::signbit((-Floats::zeros({})).item()));
  CHECK(std::signbit((Floats::full({}, -0.0F) * 2).item()));
  CHECK(near(3 - Ints::from({2}, {1, 5}) * 2, {1, -7}, 0));
  CHECK((pb::Tensor<std::int64_t>::full({}, Index{1} << 60) + 1).item() == (Index{1} << 60) + 1);
  CHECK_FAILS_WITH("does not fit in int32", Ints::ones({2}) + (Index{1} << 40));
  CHECK_FAILS_WITH("the shapes [2] and [3] do not broadcast", narrow + Floats::ones({3}));
}

TEST_CASE("comparisons follow IEEE, and masks combine") {
  const auto x = Floats::from({4}, {1, 2, 3, NAN});
  CHECK(near(x < 2, {1, 0, 0, 0}, 0));
  CHECK(near(x <= 2, {1, 1, 0, 0}, 0));
  CHECK(near(x > 2, {0, 0, 1, 0}, 0));
  CHECK(near(2 <= x, {0, 1, 1, 0}, 0));
  CHECK(near(x == x, {1, 1, 1, 0}, 0));
  CHECK(((x != 2).to_vector() == std::vector{true, false, true, true}));
  CHECK(near(!(x > 1 && x < 3), {1, 0, 1, 1}, 0));
  CHECK(near(pb::where(x > 1, 5, -0.5), {-0.5, 5, 5, -0.5}, 0));
  CHECK(near(pb::where(Ints::from({2}, {1, 2}) == 2, Ints::full({}, 7), 0), {0, 7}, 0));
  CHECK(near(pb::maximum(x, 2), {2, 2, 3, NAN}, 0));
  CHECK(near(pb::minimum(2, x), {1, 2, 2, NAN}, 0));
}

TEST_CASE("where passes on only the chosen side's gradient") {
  const auto mask = random_values({3, 1}) > 0;
  check_op([&](auto a, auto b) { return pb::where(mask, a, b) * pb::maximum(a, b); }, input({17}), input({2, 1, 1}));
  const auto x = leaf({2}, {0, 4});
  pb::Tape tape;
  const auto y = pb::map([](auto v) { return pb::where(v > 0, pb::sqrt(v), 0); }, x);
  CHECK(near(tape.backward(pb::sum(y))[x], {0, 0.25}));
}

TEST_CASE("map differentiates a lambda") {
  const double scale = 0.75;
  const auto f = [scale](auto a, auto b, auto c) {
    auto total = pb::where(a > b, a * pb::exp(b), scale);
    total += a / (c * c + 1);
    return total;
  };
  CHECK(near(pb::map(f, Floats::from({2}, {3, -1}), Floats::zeros({}), 1), {4.5, 0.25}));
  check_op([&](auto a, auto b, auto c) { return pb::map(f, a, b, c); }, input({3, 19}), input({19}), input({2, 1, 1}));
}

TEST_CASE("reductions over any axes equal plain loops") {
  for (const pb::Shape& shape : shapes()) {
    for (int trial = 0; trial < 3; ++trial) {
      const auto x = whole_numbers(shape, 100);
      pb::Dims axes;
      pb::Shape kept = shape;
      for (int axis = 0; axis < shape.size(); ++axis)
        if (trial == 2 ? between(0, 1) == 0 : axis == trial * (shape.size() - 1)) axes.push_back(axis), kept[axis] = 1;
      const std::vector<double> values = read_by_loops(x);
      std::vector<double> sums(pb::to_size(kept.product())), greatest(sums.size(), -1e9), least(sums.size(), 1e9);
      std::size_t i = 0;
      for_each_position(shape, [&](const pb::Dims& at) {
        const std::size_t j = place_of(at, kept);
        const double value = values[i++];
        sums[j] += value, greatest[j] = std::max(greatest[j], value), least[j] = std::min(least[j], value);
      });
      INFO(shape, " ", x.strides(), " over ", axes);
      CHECK(pb::sum(x, axes, pb::keep_dims).shape() == kept);
      CHECK(near(pb::sum(x, axes), sums, 0));
      CHECK(near(pb::sum(pb::cast<pb::bfloat16>(x), axes), sums, 0));
      CHECK(near(pb::sum(pb::cast<std::int32_t>(x), axes), sums, 0));
      CHECK(near(pb::max(x, axes), greatest, 0));
      CHECK(near(pb::min(pb::cast<double>(x), axes), least, 0));
      CHECK(near(pb::min(pb::cast<std::int32_t>(x), axes), least, 0));
    }
  }
}

TEST_CASE("sums do not lose small terms") {
  CHECK(pb::sum(pb::Tensor<pb::bfloat16>::ones({1024})).item() == 1024);
  CHECK(near(pb::select(pb::cumsum(pb::Tensor<pb::bfloat16>::ones({1024}), 0), 0, -1), {1024}, 0));
  CHECK(near(pb::sum(pb::expand(Floats::full({}, 0.1F), {1 << 22})), {0.1 * (1 << 22)}));
  CHECK(near(pb::mean(Floats::full({1 << 19, 2}, 0.1F), 0), {0.1, 0.1}));
  CHECK(pb::sum(Ints::full({4}, 1 << 30)).item() == Index{1} << 32);
  CHECK(pb::sum(pb::Tensor<bool>::ones({300})).item() == 300);
}

TEST_CASE("max and min pass on a NaN from any place, and share the gradient among ties") {
  for (const pb::Shape& shape : {pb::Shape{3, 70}, {70, 3}}) {
    for_each_position(shape, [&](const pb::Dims& at) {
      auto x = Floats::ones(shape);
      x.data()[place_of(at, shape)] = NAN;
      for (const Index axis : {0, 1}) {
        std::vector<double> expected(pb::to_size(shape[1 - axis]), 1);
        expected[pb::to_size(at[1 - axis])] = NAN;
        CHECK((near(pb::max(x, axis), expected) && near(pb::min(x, axis), expected)));
      }
    });
  }
  CHECK(near(pb::max(Floats::full({5}, -INFINITY)), {-INFINITY}));
  const auto x = leaf({4}, {3, 1, 3, 2});
  pb::Tape tape;
  CHECK(near(tape.backward(pb::max(x))[x], {0.5, 0, 0.5, 0}));
}

TEST_CASE("empty reductions") {
  const auto x = Floats::zeros({0, 2});
  CHECK(near(pb::sum(x, 0), {0, 0}));
  CHECK(near(pb::mean(x), {NAN}));
  CHECK(pb::max(x, 1).shape() == pb::Shape{0});
  CHECK(pb::cumsum(x, 0).shape() == x.shape());
  CHECK(pb::sort(x, 0).indices.shape() == x.shape());
  CHECK_FAILS_WITH("max: needs at least one element", pb::max(x, 0));
  CHECK_FAILS_WITH("name one axis of [0,2] twice", pb::sum(x, {1, -1}));
  CHECK_FAILS_WITH("axis 2 is out of range", pb::sum(x, 2));
}

TEST_CASE("running sums equal plain loops") {
  for (const pb::Shape& shape : shapes()) {
    for (Index axis = 0; axis < shape.size(); ++axis) {
      const auto x = whole_numbers(shape);
      std::vector<double> sums = read_by_loops(x);
      for_each_position(shape, [&](const pb::Dims& at) {
        if (at[axis] > 0) sums[place_of(at, shape)] += sums[place_of(at.with(axis, at[axis] - 1), shape)];
      });
      INFO(shape, " ", x.strides(), " along ", axis);
      CHECK(near(pb::cumsum(x, axis), sums, 0));
      CHECK(near(pb::cumsum(pb::cast<std::int32_t>(x), axis), sums, 0));
    }
  }
}

TEST_CASE("reductions and sorts in every mode") {
  for (const Index axis : {0, 1, 2}) {
    const auto reductions = [axis](auto x) {
      return pb::sum(pb::cumsum(x, axis), axis) * pb::mean(x) + pb::max(x, axis) * pb::min(x, {0, 1, 2});
    };
    check_op(reductions, input({3, 4, 17}));
    check_op([axis](auto x) { return pb::top_k(x, 2, axis).values; }, input({3, 4, 17}));
  }
}

template <pb::Element T>
void check_order(const pb::Tensor<T>& x, Index k) {
  const std::vector<double> values = read_by_loops(x);
  const auto is_less = [](double a, double b) { return a < b || (std::isnan(b) && !std::isnan(a)); };
  for (const pb::Order order : {pb::Order::Ascending, pb::Order::Descending}) {
    std::vector<double> expected;
    for (std::size_t first = 0; first < values.size(); first += pb::to_size(x.size(1))) {
      std::vector<std::size_t> places(pb::to_size(x.size(1)));
      std::iota(places.begin(), places.end(), 0);
      std::ranges::stable_sort(places, [&](std::size_t i, std::size_t j) {
        const double a = values[first + i], b = values[first + j];
        return order == pb::Order::Ascending ? is_less(a, b) : is_less(b, a);
      });
      expected.insert(expected.end(), places.begin(), places.begin() + k);
    }
    INFO(x.dtype(), " ", x.shape(), ", k = ", k);
    CHECK(near(pb::top_k_indices(x, k, 1, order), expected, 0));
    CHECK(near(pb::transpose(pb::top_k_indices(pb::transpose(x), k, 0, order)), expected, 0));
  }
}

TEST_CASE("sorting is stable, with NaN greatest and both zeros equal") {
  for (const Index width : {1, 2, 15, 17, 100, 700, 5000}) {
    const auto whole = whole_numbers({3, width}, 6);
    const auto wild = whole / whole_numbers({3, width}, 4);  // zeros, infinities and NaN of either sign
    for (const Index k : {Index{0}, Index{1}, std::min<Index>(width, 5), (width + 1) / 2, width}) {
      check_order(wild, k);
      check_order(pb::cast<double>(wild), k);
      check_order(pb::cast<float>(random_values({2, width})), k);
      check_order(pb::cast<std::int64_t>(whole), k);
      check_order(pb::cast<std::int32_t>(whole), k);
    }
  }
  CHECK(near(pb::sort(Floats::from({3}, {2, -1, 1})).values, {-1, 1, 2}));
  CHECK(near(pb::argsort(pb::Tensor<bool>::from({3}, {true, false, true})), {1, 0, 2}));
  CHECK_FAILS_WITH("top_k: cannot take 4 elements", pb::top_k(Floats::ones({3}), 4));
}

}  // namespace testing::arithmetic
