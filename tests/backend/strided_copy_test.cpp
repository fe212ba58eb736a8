#include <numeric>
#include <pullback/backend/cpu/matrix.hpp>
#include <tests/support/check.hpp>

namespace testing::strided_copy {

using pb::DType;
using pb::Index;

TEST_CASE("a copy from or to every n-th element moves those and no others") {
  constexpr std::array types{DType::Float32, DType::BFloat16, DType::Float16};
  for (Index step = 2; step <= 17; ++step) {
    for (const Index count : {15, 16, 32, 77}) {
      std::vector<double> all(pb::to_size((count - 1) * step + 1)), picked, spread(all.size());
      for (std::size_t i = 0; i < all.size(); ++i) {
        all[i] = static_cast<double>(i % 251 + 1);
        if (i % pb::to_size(step) == 0) picked.push_back(spread[i] = all[i]);
      }
      for (const DType outer : types) {
        for (const DType inner : {outer, DType::Float32, DType::BFloat16}) {
          INFO("step ", step, ", count ", count, ", ", outer, " and ", inner);
          const auto source = pb::Tensor<>::from({std::ssize(all)}, all).copied(outer);
          const auto dense = pb::slice(source, 0, 0, pb::to_end, step).copied(inner);
          CHECK(near(dense, picked, 0));
          const auto target = pb::Operand<float>::zeros(source.shape(), outer);
          pb::slice(target, 0, 0, pb::to_end, step).assign(dense);
          CHECK(near(target, spread, 0));
        }
      }
    }
  }
}

/// A matrix of one of five kinds of layout over `memory`, which has room for any of them.
pb::cpu::Matrix laid_out(Index kind, std::vector<double>& memory, DType type, Index rows, Index cols) {
  auto* const first = reinterpret_cast<std::byte*>(memory.data());
  const std::array<pb::cpu::Matrix, 5> layouts{{{first, type, rows, cols, cols, 1},
                                                {first + pb::size_of(type), type, rows, cols, cols + 3, 1},
                                                {first, type, rows, cols, 1, rows},
                                                {first, type, rows, cols, 2 * cols, 2},
                                                {first + (cols - 1) * pb::size_of(type), type, rows, cols, cols, -1}}};
  return layouts[pb::to_size(kind)];
}

TEST_CASE("a copy between any two types and layouts equals a plain loop") {
  pb::Rng rng(1);
  constexpr std::array<Index, 8> sizes{1, 2, 4, 7, 16, 33, 65, 150};
  for (int trial = 0; trial < 3000; ++trial) {
    const Index rows = sizes[pb::to_size(rng.below(8))], cols = sizes[pb::to_size(rng.below(8))];
    std::vector<double> source(pb::to_size(rows * (2 * cols + 3) + 1)), actual(source.size()), expected(source.size());
    const auto from_type = static_cast<DType>(rng.below(7)), to_type = static_cast<DType>(rng.below(7));
    const Index from_kind = rng.below(5), to_kind = rng.below(5), variant = rng.below(8);
    pb::cpu::Matrix from = laid_out(from_kind, source, from_type, rows, cols);
    pb::cpu::Matrix to = laid_out(to_kind, actual, to_type, rows, cols);
    std::vector<std::int32_t> row_ids(pb::to_size(rows)), col_ids(pb::to_size(cols));
    std::iota(row_ids.rbegin(), row_ids.rend(), 0), std::iota(col_ids.rbegin(), col_ids.rend(), 0);
    if (variant == 0) from.col_stride = 0;
    if (variant == 1) from.row_ids = row_ids.data();
    if (variant == 2) from.col_ids = col_ids.data();
    if (variant == 3) to.row_ids = row_ids.data();
    if (variant == 4) to.col_ids = col_ids.data();
    const auto value = [&](Index i, Index j) {
      const Index whole = (i * 31 + (variant == 0 ? 0 : j * 7)) % 101;
      return static_cast<float>(from_type == DType::Bool ? whole % 2 : whole);
    };
    const auto put = [](std::byte* at, DType type, float x) {
      pb::with_element(type, [&]<class T>(T) { std::memcpy(at, std::array{static_cast<T>(x)}.data(), sizeof(T)); });
    };
    pb::cpu::Matrix wanted = to;
    wanted.data = laid_out(to_kind, expected, to_type, rows, cols).data;
    for (Index i = 0; i < rows; ++i)
      for (Index j = 0; j < cols; ++j)
        put(from.at(i, j), from_type, value(i, j)), put(wanted.at(i, j), to_type, value(i, j));
    pb::cpu::copy(from, to);
    if (std::memcmp(actual.data(), expected.data(), actual.size() * sizeof(double)) != 0)
      FAIL(rows, " by ", cols, ": ", from_type, " ", from_kind, " to ", to_type, " ", to_kind, ", variant ", variant);
  }
}

}  // namespace testing::strided_copy
