// The kernels that take only large or well-laid-out tensors, which the op tests seldom reach, against the CPU's.
#include <pullback/ops/attention.hpp>
#include <pullback/ops/conv1d.hpp>
#include <pullback/ops/conv_transpose1d.hpp>
#include <pullback/ops/norm.hpp>
#include <tests/cuda/transfers.hpp>

namespace testing::cuda_kernels {

using pb::bfloat16;

pb::Rng rng(1);

template <class T = float>
pb::Tensor<T> random(const pb::Shape& shape) {
  return pb::normal<T>(shape, rng);
}

/// Checks the result of `f`, and the gradients of all its inputs.
template <class F, class... Xs>
void check_both_ways(double tolerance, const F& f, const Xs&... inputs) {
  const auto like = f(inputs...);
  const auto dy = random<typename decltype(like)::ElementType>(like.shape());
  const auto run = [&](const auto& seed, const auto&... xs) {
    pb::Tape tape;
    (tape.watch(xs), ...);
    const auto y = f(xs...);
    const pb::Gradients gradients = tape.backward(y, seed);
    return std::vector<pb::AnyTensor>{down(pb::detach(y)), down(gradients[xs])...};
  };
  const auto actual = run(up(dy), up(inputs)...), expected = run(dy, inputs...);
  for (std::size_t i = 0; i < actual.size(); ++i) CHECK_MESSAGE(close(actual[i], expected[i], tolerance), "result ", i);
}

/// Checks that `f` runs on cuDNN, and does not fall back: on the stand-in by its calls, and on a GPU by its plans.
void check_on_dnn([[maybe_unused]] Index calls, const std::function<void()>& f) {
#ifdef __CUDACC__
  f();
  const auto check_once = [](auto& outcomes) {
    for (auto& entry : outcomes) CHECK(std::exchange(entry.second.refusal, "") == "");
  };
  check_once(pb::cuda::dnn::library().attentions);
  check_once(pb::cuda::dnn::library().convolutions);
#else
  const Index before = pb::cuda::dnn_calls;
  f();
  CHECK(pb::cuda::dnn_calls == before + calls);
#endif
}

TEST_CASE_TEMPLATE("RMSNorm over dense rows", T, float, bfloat16) {
  const double tolerance = tolerance_of(pb::dtype_of<T>);
  const auto norm = [](const auto& x, const auto& w) { return pb::rms_norm(x, w); };
  for (const auto& [rows, width] : {std::pair<Index, Index>{3, 128}, {5, 576}, {2, 2056}, {600, 8192}, {2, 8200}}) {
    INFO(rows, " by ", width);
    check_both_ways(tolerance, norm, random<T>({rows, width}), random({width}));
  }
  const auto extremes = random<T>({3, 256}) * pb::Tensor<>::from({3, 1}, {1, 1e30F, 1e-30F});
  check_alike(tolerance, [](const auto& x) { return pb::rms_norm(x, {.eps = 0}); }, extremes);
}

TEST_CASE_TEMPLATE("short depthwise convolutions, in both layouts", T, float, bfloat16) {
  struct Case {
    Index length, taps, left, right, dilation;
  };
  for (const Case& c : {Case{8, 3, 1, 1, 1}, Case{4360, 4, 3, 0, 1}, Case{776, 9, 4, 4, 1}, Case{520, 3, 4, 8, 2},
                        Case{16, 1, 0, 8, 1}, Case{37, 2, 6, 0, 1}, Case{264, 3, 0, 2, 1}, Case{64, 11, 5, 5, 1}}) {
    INFO(c.length, " by ", c.taps);
    const pb::Conv1d op{.padding = {c.left, c.right}, .dilation = c.dilation, .groups = 8};
    const auto w = random({8, 1, c.taps}), b = random({8});
    const auto along = [&](const auto& x, const auto&... rest) { return pb::conv1d(x, rest..., op); };
    const auto across = [&](const auto& x, const auto&... rest) {
      return pb::transpose(along(pb::transpose(x), rest...));
    };
    check_both_ways(tolerance_of(pb::dtype_of<T>), along, random<T>({2, 8, c.length}), w, b);
    check_both_ways(tolerance_of(pb::dtype_of<T>), across, random<T>({2, c.length, 8}), w, b);
  }
}

TEST_CASE_TEMPLATE("dense convolutions on cuDNN", T, float, bfloat16) {
  const double tolerance = tolerance_of(pb::dtype_of<T>);
  const auto check = [&](const auto&... all) {
    check_on_dnn(pb::Narrow<T> ? 2 : 3, [&] { check_both_ways(tolerance, all...); });
  };
  const auto strided = [](const auto&... all) { return pb::conv1d(all..., {.stride = 2, .padding = 1, .groups = 2}); };
  check(strided, random<T>({3, 48, 250}), random({40, 24, 3}), random({40}));
  const auto causal = [](const auto& x, const auto& w) {
    return pb::conv1d(pb::transpose(pb::slice(x, 2, 1)), w, {.padding = pb::Padding::causal, .dilation = 4});
  };
  check(causal, random<T>({2, 200, 33}), random({32, 32, 3}));
  const auto transposed = [](const auto&... all) { return pb::conv_transpose1d(all..., {.stride = 3, .padding = 1}); };
  check(transposed, random<T>({2, 32, 200}), random({32, 24, 4}), random({24}));
}

TEST_CASE("attention on cuDNN, and just beyond its limits") {
  const auto check = [](Index queries, Index keys, const pb::Attention& op, Index calls) {
    INFO(queries, " by ", keys);
    // The queries lie as a projection leaves them, and the keys are misaligned.
    const auto attend = [&](const auto& q, const auto& k, const auto& v) {
      return pb::attention(pb::transpose(q, 1, 2), pb::slice(k, 3, 1), v, op);
    };
    check_on_dnn(calls, [&] {
      check_both_ways(1e-2, attend, random<bfloat16>({2, queries, 4, 16}), random<bfloat16>({2, 2, keys, 17}),
                      random<bfloat16>({2, 2, keys, 24}));
    });
  };
  check(64, 64, {.causal = true}, 2);
  check(70, 133, {.causal = true, .window = 20}, 2);
  check(65, 80, {.window = 7}, 2);
  check(64, 100, {.window = 70}, 2);
  check(90, 3, {}, 2);
  check(90, 70, {.causal = true}, 0);  // the first queries see no key
}

TEST_CASE("running sums of several passes") {
  const auto x = pb::uniform({3, 2100}, rng);
  check_alike(1e-7, [](const auto& v) { return pb::cumsum(v, 1); }, x);
  check_alike(1e-7, [](const auto& v) { return pb::cumsum(pb::flip(v, 0), 0); }, pb::reshape(x, {1050, 6}));
  check_alike(0, [](const auto& v) { return pb::cumsum(v, 1); }, pb::cast<std::int32_t>(x * 100));
}

}  // namespace testing::cuda_kernels
