#include <pullback/nn/conv1d.hpp>
#include <tests/support/check_op.hpp>

namespace testing::conv_layer {

namespace nn = pb::nn;
using Values = pb::Tensor<double>;

TEST_CASE("convolution layers have PyTorch's shapes and bounds, and pass their options on") {
  const nn::Conv1d<double> down(40, 60, 5, rng(), {.stride = 2, .padding = 3, .dilation = 2, .groups = 2});
  const nn::ConvTranspose1d<double> up(60, 10, 5, rng(),
                                       {.stride = 3, .output_padding = 1, .groups = 2, .bias = false});
  CHECK((down.weight.shape() == pb::Shape{60, 20, 5} && up.weight.shape() == pb::Shape{60, 5, 5}));
  CHECK(pb::max(down.weight).item() == doctest::Approx(0.1).epsilon(1e-3));
  CHECK(pb::max(up.weight).item() == doctest::Approx(0.2).epsilon(1e-2));
  CHECK((pb::parameters(down).size() == 2 && pb::parameters(up).size() == 1));

  const Values x = random_values({2, 40, 11}), y = down(x);
  CHECK(same(y, pb::conv1d(x, down.weight, down.bias, {.stride = 2, .padding = 3, .dilation = 2, .groups = 2})));
  CHECK(same(up(y), pb::conv_transpose1d(y, up.weight, {.stride = 3, .output_padding = 1, .groups = 2})));
  CHECK_FAILS_WITH("6 and 4 channels do not both divide into 3 groups", nn::Conv1d<>(4, 6, 1, rng(), {.groups = 3}));
}

TEST_CASE("a causal convolution in chunks equals one over the whole, and so do its gradients") {
  for (int trial = 0; trial < 60; ++trial) {
    const pb::Padding padding = trial % 2 == 0 ? pb::Padding::causal : pb::Padding(between(0, 3), 0);
    const nn::Conv1d<double> layer(4, 4, between(1, 4), rng(),
                                   {between(1, 5), padding, between(1, 3), trial % 3 == 0 ? 4 : 1});
    const Values x = nn::parameter(random_values({2, 4, 23}));
    pb::Tape whole_tape;
    const Values whole = layer(x);
    const pb::Gradients expected = whole_tape.backward(whole, whole);

    pb::Tape tape;
    nn::ConvState<double> state;
    std::vector<Values> outputs;
    for (pb::Index start = 0, stop = 0; start < x.size(2); start = stop)
      outputs.push_back(layer(pb::slice(x, 2, start, stop = start + between(0, 5)), state));
    const Values joined = pb::concat(outputs, 2);
    REQUIRE(close(joined, whole, 1e-12));
    const pb::Gradients gradients = tape.backward(joined, whole);
    for (const Values& each : {x, layer.weight, layer.bias}) CHECK(close(gradients[each], expected[each], 1e-12));
  }
}

TEST_CASE("chunks need a causal layer, and must continue the state") {
  const Values x = random_values({2, 1, 5});
  nn::ConvState<double> state;
  CHECK_FAILS_WITH("pads on the left alone", nn::Conv1d<double>(1, 1, 3, rng(), {.padding = 1})(x, state));
  const nn::Conv1d<double> layer(1, 1, 3, rng(), {.padding = pb::Padding::causal});
  layer(x, state);
  CHECK_FAILS_WITH("holds double[2,1,2], which double[1,1,5] cannot continue", layer(pb::slice(x, 0, 1), state));
}

}  // namespace testing::conv_layer
