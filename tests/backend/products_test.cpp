#include <doctest/doctest.h>

#include <numeric>
#include <pullback/backend/cpu/matmul.hpp>
#include <random>

namespace testing::products {

namespace pb = pullback;
namespace cpu = pb::cpu;
using pb::DType;
using pb::Index;

std::mt19937 generator;  // NOLINT(cert-msc51-cpp): repeatable
Index between(Index least, Index most) { return least + static_cast<Index>(generator()) % (most - least + 1); }

/// A batch of matrices in a random layout, in memory that is otherwise NaN.
class Batch {
 public:
  Batch(DType type, Index count, Index rows, Index cols, bool is_result) : type_(type) {
    const bool by_columns = between(0, is_result ? 7 : 1) == 0;
    const Index step = between(0, 7) == 0 ? 2 : 1, padding = between(0, 2) == 0 ? between(1, 17) : 0;
    const Index line = (by_columns ? rows : cols) * step + padding, matrix = line * (by_columns ? cols : rows);
    layout_ = {{count, rows, cols}, {matrix, by_columns ? step : line, by_columns ? line : step}};
    memory_.assign(pb::to_size((count * matrix + 1) * size_of(type)), std::byte{0xff});
    if (const Index axis = between(0, 23); axis < 3 && rows * cols > 0) {
      first_ = (layout_.shape[axis] - 1) * layout_.strides[axis];
      layout_.strides[axis] *= -1;
    } else if (axis < 6 && !is_result) {
      layout_.strides[axis - 3] = 0;
    }
  }

  pb::View view() { return {memory_.data() + first_ * size_of(type_), type_, &layout_}; }
  const std::vector<std::byte>& memory() const { return memory_; }

  std::vector<double> read() {
    std::vector<double> values(pb::to_size(layout_.shape.product()));
    cpu::copy_to_array(view(), values.data());
    return values;
  }

  void write(std::vector<double> values) {
    const pb::ThreadLimit alone(1);  // a repeated element is written more than once
    const pb::Layout dense = pb::Layout::row_major(layout_.shape);
    cpu::copy({reinterpret_cast<std::byte*>(values.data()), DType::Float64, &dense}, view());
  }

  /// Sums of products of small whole numbers are exact, in any order.
  std::vector<double> randomise(double scale) {
    std::vector<double> values(pb::to_size(layout_.shape.product()));
    for (double& value : values) value = scale * static_cast<double>(between(-3, 3));
    write(values);
    return read();
  }

 private:
  DType type_;
  pb::Layout layout_;
  Index first_ = 0;
  std::vector<std::byte> memory_;
};

struct Sizes {
  Index count, rows, depth, cols;
};

/// Each kind suits another kernel, or another way of cutting a product.
Sizes random_sizes(int kind) {
  switch (kind) {
    case 0: return {between(1, 3), between(1, 20), between(0, 40), between(1, 140)};
    case 1: return {between(2, 700), between(1, 12), between(0, 12), between(1, 12)};
    case 2: return {between(1, 2), between(1, 17), between(10, 700), between(1, 300)};
    case 3: return {between(1, 2), between(1, 300), between(10, 700), between(1, 17)};
    case 4: return {1, between(1, 24), between(2000, 12000), between(1, 24)};
    default: return {1, between(13, 110), between(1, 1300), 16 * between(1, 20) + between(0, 1) * between(1, 15)};
  }
}

std::vector<std::int32_t> shuffled(Index count) {
  std::vector<std::int32_t> order(pb::to_size(count));
  std::iota(order.begin(), order.end(), 0);
  std::ranges::shuffle(order, generator);
  return order;
}

template <pb::Wide W>
void check_product(const Sizes& sizes, DType type) {
  const auto [count, rows, depth, cols] = sizes;
  const auto either = [type] { return between(0, 1) == 0 ? type : pb::dtype_of<W>; };
  Batch a(type, count, rows, depth, false), b(either(), count, depth, cols, false), bias(either(), 1, 1, cols, false);
  Batch c(either(), count, rows, cols, true), expected = c;
  const bool has_bias = between(0, 2) == 0;
  // Experts gather the rows of a and c, or else the depth. Shuffling either leaves the product as it is.
  const Index gathers = count < 4 ? between(0, 5) : -1;
  const std::vector<std::int32_t> order = shuffled(gathers == 0 ? rows : depth);

  const auto multiply = [&](int threads) {
    pb::set_num_threads(threads);
    const pb::Layout row = bias.view().layout->without(0).without(0);
    const pb::View biases = has_bias ? pb::View{bias.view().data, bias.view().type, &row} : pb::View{};
    const auto gathered = [&](Index i) {
      cpu::Gemm g{cpu::group_matrix(a.view(), i), cpu::group_matrix(b.view(), i), cpu::group_matrix(c.view(), i),
                  has_bias ? cpu::Matrix::of(bias.view()) : cpu::Matrix{}};
      if (gathers == 0) g.a.row_ids = g.c.row_ids = order.data();
      else g.a.col_ids = g.b.row_ids = order.data();
      return g;
    };
    pb::with_storage<W>(type, [&]<class T>(T) {
      if (gathers == 0 || gathers == 1) cpu::multiply_each<T>(sizes.count, gathered);
      else cpu::matmul<T>(a.view(), b.view(), biases, c.view());
    });
  };
  INFO(count, " of ", rows, " x ", depth, " x ", cols, " in ", name_of(type), ", gathers ", gathers);

  const std::vector<double> left = a.randomise(1), right = b.randomise(1), starts = bias.randomise(has_bias ? 1 : 0);
  std::vector<double> sums;
  for (Index row = 0; row < count * rows; ++row) {
    double* sum = &*sums.insert(sums.end(), starts.begin(), starts.end());
    for (Index k = 0; k < depth; ++k) {
      const double factor = left[pb::to_size(row * depth + k)],
                   *line = &right[pb::to_size((row / rows * depth + k) * cols)];
      for (Index j = 0; j < cols; ++j) sum[j] += factor * line[j];
    }
  }
  expected.write(sums);
  multiply(3);
  CHECK(c.read() == expected.read());
  CHECK(std::ranges::count(c.memory(), std::byte{0xff}) == std::ranges::count(expected.memory(), std::byte{0xff}));

  a.randomise(0.137), b.randomise(0.291);
  multiply(3);
  const std::vector<std::byte> shared = c.memory();
  multiply(1);
  CHECK(c.memory() == shared);
}

TEST_CASE("products of any shape, layout and type equal plain loops, with the same bits at any thread count") {
  const int threads = pb::num_threads();
  for (int i = 0; i < 60; ++i) {
    for (const DType type : {DType::Float32, DType::BFloat16, DType::Float16})
      check_product<float>(random_sizes(i % 6), type);
    check_product<double>(random_sizes(i % 6), DType::Float64);
  }
  // These have a factor too large for the caches, which is streamed or prefetched.
  for (const DType type : {DType::Float32, DType::BFloat16}) {
    check_product<float>({1, 3, 2051, 2064}, type);
    check_product<float>({1, 53, 1500, 1410}, type);
  }
  // These are tall and slender, or have almost nothing but depth.
  for (const DType type : {DType::Float32, DType::BFloat16})
    for (const Sizes& sizes : {Sizes{1, 1003, 3, 3}, {1, 205, 32, 4}, {1, 205, 6, 21}, {1, 3, 9001, 2}, {1, 4, 700, 4}})
      check_product<float>(sizes, type);
  pb::set_num_threads(threads);
}

}  // namespace testing::products
