// Creation, statistics, printing and views of other libraries' memory.
#include <iomanip>
#include <pullback/ops/creation.hpp>
#include <pullback/ops/interop.hpp>
#include <pullback/ops/print.hpp>
#include <pullback/ops/softmax.hpp>
#include <pullback/ops/statistics.hpp>
#include <tests/support/check_op.hpp>

namespace testing::tensor_tools {

using Floats = pb::Tensor<float>;
using Ints = pb::Tensor<std::int32_t>;
using pb::Index;

TEST_CASE("ranges") {
  CHECK(near(pb::arange(3), {0, 1, 2}, 0));
  CHECK(near(pb::arange(1, 2, 0.25), {1, 1.25, 1.5, 1.75}, 0));
  CHECK(near(pb::arange<std::int32_t>(5, -2, -3), {5, 2, -1}, 0));
  CHECK(pb::arange<std::int32_t>(5, 2).size() + pb::arange(5, 2).size() == 0);
  constexpr Index far = Index{1} << 60;
  CHECK(near(pb::arange<Index>(far + 1, far + 4, 2) - far, {1, 3}, 0));
  CHECK(near(pb::linspace<pb::half>(-1, 1, 5), {-1, -0.5, 0, 0.5, 1}, 0));
  CHECK(pb::linspace<double>(0.1, 0.7, 50).to_vector().back() == 0.7);
  CHECK(near(pb::linspace(2, 9, 1), {2}, 0));
  CHECK_FAILS_WITH("cannot count from 0 to 1 in steps of 0", pb::arange(0, 1, 0));
  CHECK_FAILS_WITH("cannot count", pb::arange<Index>(0, 1, 0));
  CHECK_FAILS_WITH("do not fit in int32", pb::arange<std::int32_t>(0, far, far / 2));
  CHECK_FAILS_WITH("linspace: sizes cannot be negative", pb::linspace(0, 1, -1));
}

TEST_CASE("constants, identities and one-hot rows") {
  const auto like = pb::full_like(pb::expand(pb::Tensor<pb::half>::zeros({}), {2, 1}), 3);
  CHECK((like.dtype() == pb::DType::Float16 && like.is_contiguous() && near(like, {3, 3}, 0)));
  CHECK(near(pb::zeros_like(like) - pb::ones_like(like), {-1, -1}, 0));
  CHECK(pb::empty_like(like).shape() == like.shape());
  CHECK(near(pb::eye(2), {1, 0, 0, 1}, 0));
  CHECK(near(pb::eye<std::int64_t>(3, 2), {1, 0, 0, 1, 0, 0}, 0));
  CHECK(pb::eye(0).size() == 0);
  const auto ids = Ints::from({2, 1}, {2, 0});
  CHECK(same(pb::one_hot(ids, 3), Floats::from({2, 1, 3}, {0, 0, 1, 1, 0, 0})));
  CHECK(near(pb::one_hot<bool>(Ints::ones({}), 2), {0, 1}, 0));
  CHECK_FAILS_WITH("one_hot: index 2 at position 0 is out of range", pb::one_hot(ids, 2));
}

TEST_CASE("triangles") {
  const auto x = Floats::from({2, 3}, {1, NAN, 3, 4, 5, 6});
  CHECK(near(pb::tril(x), {1, 0, 0, 4, 5, 0}, 0));
  CHECK(near(pb::triu(x, 1), {0, NAN, 3, 0, 0, 6}, 0));
  CHECK(near(pb::tril(Ints::ones({3, 2}), -1), {0, 0, 1, 0, 1, 1}, 0));
  CHECK(same(pb::tril(x, pb::to_end), x));
  CHECK(same(pb::tril_mask(70, 90, 5), pb::unsqueeze(pb::arange(70), 1) + 5 >= pb::arange(90)));
  CHECK(same(pb::triu_mask(70, 90, 6), !pb::tril_mask(70, 90, 5)));
  CHECK(same(pb::triu(pb::Tensor<bool>::ones({3, 3})), pb::triu_mask(3, 3)));
  check_op([](auto a) { return pb::tril(a, 1) - pb::triu(a); }, input({2, 5, 19}));
  CHECK_FAILS_WITH("tril: needs at least two axes", pb::tril(Floats::ones({3})));
}

TEST_CASE("variance and standard deviation") {
  const auto x = Floats::from({2, 3}, {1, 2, 6, 5, 5, 5});
  CHECK(near(pb::variance(x), {4}));
  CHECK(near(pb::variance(x + 1e6, 1), {7, 0}));
  CHECK(near(pb::standard_deviation(x, 0, pb::keep_dims, 0), {2, 1.5, 0.5}));
  CHECK(near(pb::variance(Floats::ones({1})), {NAN}));
  CHECK(near(pb::variance(pb::Tensor<pb::half>::from({2}, {-1000, 1000})), {2e6}));
  check_op([](auto a) { return pb::variance(a, {0, 2}) * pb::standard_deviation(a); }, input({3, 4, 17}));
  const auto constant = leaf({2}, {3, 3});
  pb::Tape tape;
  CHECK(near(tape.backward(pb::standard_deviation(constant))[constant], {0, 0}));
}

TEST_CASE("argmax and argmin find the first of what max and min give") {
  const auto x = Floats::from({2, 4}, {1, 7, 7, -3, 2, 9, NAN, NAN});
  CHECK(near(pb::argmax(x, 1), {1, 2}, 0));
  CHECK(near(pb::argmin(x, -1), {3, 2}, 0));
  CHECK(pb::argmax(x, 0, pb::keep_dims).shape() == pb::Shape{1, 4});
  CHECK(pb::argmax(pb::transpose(x)).item() == 5);
  CHECK(pb::argmin(Ints::from({3}, {4, -1, -1})).item() == 1);
  CHECK(pb::argmax(Floats::ones({})).item() == 0);
  CHECK_FAILS_WITH("argmax: cannot take 1 elements", pb::argmax(Floats::ones({2, 0}), 1));
}

TEST_CASE("any and all") {
  const auto x = Floats::from({3, 2}, {0, 0, 0, 0.5, NAN, -1});
  CHECK(near(pb::any(x, 1), {0, 1, 1}, 0));
  CHECK(near(pb::all(x, 1), {0, 0, 1}, 0));
  CHECK((pb::any(pb::arange(9000) == 8999).item() && !pb::all(pb::arange(9000) != 4500).item()));
  CHECK((pb::all(Floats::ones({0})).item() && !pb::any(Floats::ones({0})).item()));
}

TEST_CASE("tensors print in aligned columns, and large ones in part") {
  using pb::detail::join;
  CHECK(join({Floats::from({2, 2}, {1, -2.5, -NAN, INFINITY})}) == "float[2,2]\n[[   1, -2.5],\n [ nan,  inf]]");
  CHECK(join({pb::Tensor<pb::bfloat16>::full({}, 0.5)}) == "bfloat16[] 0.5");
  CHECK(join({pb::arange(2) > 0}) == "bool[2] [false,  true]");
  CHECK(join({Ints::ones({2, 1, 1})}) == "int32[2,1,1]\n[[[1]],\n\n [[1]]]");
  CHECK(join({Floats::ones({3, 0}), ", ", Floats()}) == "float[3,0] [], undefined");
  CHECK(join({pb::arange<Index>(1001)}) == "int64[1001] [   0,    1,    2, ...,  998,  999, 1000]");
  CHECK(join({pb::expand(Ints::ones({}), {Index{1} << 40, 1})}) ==
        "int32[1099511627776,1]\n[[1],\n [1],\n [1],\n ...,\n [1],\n [1],\n [1]]");
  std::ostringstream text;
  text << std::fixed << std::setprecision(2) << pb::linspace(0, 1, 4);
  CHECK(text.str() == "float[4] [0.00, 0.33, 0.67, 1.00]");
}

TEST_CASE("borrowed memory is shared both ways") {
  std::vector<float> values{1, 2, 3, 4, 5, 6};
  const Floats x = pb::borrow(values, {2, 3});
  values[0] = 9;
  CHECK(near(pb::borrow(&values[5], {3}, {-2}), {6, 4, 2}, 0));
  // Two tensors over one array overlap, though they share no storage.
  pb::borrow(std::span(values).last(5), {5}).assign(pb::borrow(std::span(values).first(5), {5}));
  CHECK(near(x, {9, 9, 2, 3, 4, 5}, 0));
  // A gradient that is passed straight through is not summed into in place.
  const auto w = leaf({2, 3}, {0, 0, 0, 0, 0, 0});
  pb::Tape tape;
  CHECK(near(tape.backward(w + w, pb::borrow(values, {2, 3}))[w], {18, 18, 4, 6, 8, 10}, 0));
  CHECK(values[0] == 9);
  CHECK_FAILS_WITH("needs 4 values, but there are 6", pb::borrow(values, {4}));
  CHECK_FAILS_WITH("the pointer is null", pb::borrow<float>(nullptr, {1}, {1}));
}

TEST_CASE("Eigen matrices as tensors, and tensors as Eigen matrices") {
  static_assert(!pb::BorrowableMatrix<Eigen::MatrixXf> && !pb::BorrowableMatrix<const Eigen::MatrixXf&>);
  Eigen::MatrixXf matrix(2, 3);
  matrix << 1, 2, 3, 4, 5, 6;
  CHECK(same(pb::borrow(matrix), pb::reshape(pb::arange(1, 7), {2, 3})));
  CHECK(same(pb::borrow(matrix.row(1)), pb::arange(4, 7)));
  CHECK(near(pb::borrow(matrix.transpose()), {1, 4, 2, 5, 3, 6}, 0));
  pb::borrow(matrix.rightCols(2)).assign(pb::eye(2));
  CHECK(matrix.sum() == 7);

  const auto x = leaf({2, 3}, {1, 2, 3, 4, 5, 6});
  CHECK(pb::as_eigen(x).data() == x.data());
  CHECK(pb::as_eigen(pb::flip(pb::transpose(x), 0))(0, 1) == 6);
  CHECK(pb::as_eigen(pb::expand(pb::arange(3), {4, 3})).sum() == 12);
  CHECK((pb::as_eigen(x).lazyProduct(pb::as_eigen(pb::select(x, 0, 0)))) == Eigen::Vector2f(14, 32));
  CHECK_FAILS_WITH("at most two axes", pb::as_eigen(pb::unsqueeze(x, 0)));
  pb::Tape tape;
  const auto loss = pb::sum(x * x);
  pb::as_mutable_eigen(x).col(1).setZero();
  CHECK(near(x, {1, 0, 3, 4, 0, 6}, 0));
  CHECK_FAILS_WITH("has been written to", tape.backward(loss));
}

template <class A>
constexpr std::array takes_as_axis{requires(Floats x, A a){pb::sum(x, a);
}  // namespace testing::tensor_tools
, requires(Floats x, A a) { pb::sum(x, {0, a}); }, requires(Floats x, A a) { pb::mean(x, a); },
    requires(Floats x, A a) { pb::max(x, a); }, requires(Floats x, A a) { pb::variance(x, a); },
    requires(Floats x, A a) { pb::any(x, a); }, requires(Floats x, A a) { pb::argmax(x, a); },
    requires(Floats x, A a) { pb::argmin(x, a); }, requires(Floats x, A a) { pb::logsumexp(x, a); },
    requires(Floats x, A a) { pb::softmax(x, a); }, requires(Floats x, A a) { pb::cumsum(x, a); },
    requires(Floats x, A a) { pb::sort(x, a); }, requires(Floats x, A a) { pb::top_k(x, 1, a); }
}
;

TEST_CASE("a flag is not an axis") {
  static_assert(std::ranges::all_of(takes_as_axis<int>, std::identity{}));
  static_assert(std::ranges::all_of(takes_as_axis<Index>, std::identity{}));
  static_assert(std::ranges::none_of(takes_as_axis<bool>, std::identity{}));
  const auto x = Floats::ones({2, 2});
  CHECK(same(pb::sum(x, {}, pb::keep_dims), Floats::full({1, 1}, 4)));
  CHECK(near(pb::softmax(x, {0, 1}), {0.25, 0.25, 0.25, 0.25}));
}

TEST_CASE("from refuses what an integer type cannot hold") {
  const auto one = [](auto value) { return Ints::from({}, std::array{value}).item(); };
  CHECK_FAILS_WITH("Tensor::from: the value 4294967297 does not fit in int32", one((Index{1} << 32) + 1));
  CHECK_FAILS_WITH("does not fit", one(1U << 31));
  CHECK_FAILS_WITH("does not fit", one(0x1p31F));
  CHECK_FAILS_WITH("does not fit", one(pb::half(INFINITY)));
  for (const double value : {double{NAN}, 0x1p31, -0x1p31 - 1}) CHECK_FAILS_WITH("does not fit", one(value));
  CHECK_FAILS_WITH("does not fit in int64", pb::Tensor<Index>::from({}, std::array{0x1p63}));
  CHECK(one(0x1p31 - 0.5) == INT32_MAX);
  CHECK(one(-0x1p31 - 0.5) == INT32_MIN);
  CHECK(one(Index{INT32_MIN}) == INT32_MIN);
  CHECK(one('a') + one(true) == 98);
}

}  // namespace testing::tensor_tools
