// The pages on writing an op and a backend.
#include <tests/docs/surroundings.hpp>

#include <snippets/writing-an-op.the-parts.inc>
#include <snippets/writing-an-op.the-parts.2.inc>
#include <snippets/writing-an-op.the-parts.3.inc>
#include <snippets/writing-an-op.the-parts.4.inc>
#include <snippets/writing-a-backend.views.inc>
#include <snippets/writing-a-backend.the-primitives.inc>
#include <snippets/writing-a-backend.fused-kernels.inc>

namespace testing::manual {

TEST_CASE("writing an op: swish is right in every mode") {
  const auto x = pb::normal<double>({2, 3}, rng), b = pb::normal<double>({3}, rng);
  CHECK(static_cast<bool>(pb::gradcheck(swish<pb::Tensor<double>>, x, b)));
  CHECK(near(swish(pb::Tensor<pb::bfloat16>::full({1}, 3), X::zeros({1})), {1.5}));
}

TEST_CASE("writing a backend: it trains") {
  Sandbox sandbox;
#include <snippets/writing-a-backend.training-on-it.inc>
  CHECK(sandbox.printed() == "2");
}

/// The primitives that training a linear layer does not reach, and the fused kernel.
template <class B>
std::vector<X> other_primitives() {
  pb::Rng own(5);
  const auto x = pb::uniform<float, B>({4, 6}, own), w = pb::uniform<float, B>({3, 2, 6}, own);
  const auto ids = pb::Tensor<std::int32_t, B>::from({4}, {2, 0, 2, 2});
  const auto projected = pb::ExpertProjection{}.forward(x, ids, w);
  std::vector<X> results;
  for (const pb::Tensor<float, B>& y :
       {pb::cumsum(x, 1), pb::max(x, 0), pb::min(x, 1), pb::top_k(pb::floor(x * 3), 4).values,
        pb::cast<float>(pb::argsort(pb::floor(x * 3))), pb::index_add(x, 0, ids, x), projected.output,
        *projected.backward(projected.output).weight, pb::rope(x), pb::rope(x, {.interleaved = true})})
    results.push_back(pb::copy_to<pb::Cpu>(y));
  return results;
}

TEST_CASE("writing a backend: it agrees with the CPU") {
  const std::vector<X> ours = other_primitives<Loops>(), expected = other_primitives<pb::Cpu>();
  for (std::size_t i = 0; i < ours.size(); ++i) CHECK(close(ours[i], expected[i], 1e-6));
}

}  // namespace testing::manual
