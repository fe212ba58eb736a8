#include <tests/support/check.hpp>

namespace testing::strided_copy {

using pb::DType;
using pb::Index;

TEST_CASE("a copy from or to every n-th element moves those and no others") {
  constexpr std::array types{DType::Float32, DType::BFloat16, DType::Float16};
  for (Index step = 2; step <= 17; ++step) {
    for (const Index count : {15, 16, 37}) {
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

}  // namespace testing::strided_copy
