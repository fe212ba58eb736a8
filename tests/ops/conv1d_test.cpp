#include <pullback/ops/conv1d.hpp>
#include <pullback/ops/conv_transpose1d.hpp>
#include <tests/support/reference.hpp>

namespace testing::conv1d {

using pb::Index;
using pb::Padding;
using Doubles = pb::Tensor<double>;

/// Either op, as one function to check.
struct Call {
  bool is_transposed = false;
  Index stride = 1;
  Padding padding = 0;
  Index dilation = 1, groups = 1, output_padding = 0;
  bool is_channels_last = false;  // x is given as [B,L,C]

  template <class X, class W>
  X operator()(const X& given, const W& w, const W& b) const {
    const X x = is_channels_last ? pb::transpose(given) : given;
    return is_transposed ? pb::conv_transpose1d(x, w, b, {stride, padding, output_padding, dilation, groups})
                         : pb::conv1d(x, w, b, {stride, padding, dilation, groups});
  }

  friend std::ostream& operator<<(std::ostream& out, const Call& c) {
    return out << "transposed " << c.is_transposed << ", stride " << c.stride << ", padding " << c.padding.left << ' '
               << c.padding.right << " rule " << static_cast<int>(c.padding.rule) << ", dilation " << c.dilation
               << ", groups " << c.groups << ", channels last " << c.is_channels_last;
  }
};

/// `ins` and `outs` count the channels of one group.
struct Sizes {
  Index batch, ins, outs, length, kernel;

  pb::Shape x(const Call& c) const {
    return c.is_channels_last ? pb::Shape{batch, length, c.groups * ins} : pb::Shape{batch, c.groups * ins, length};
  }
  pb::Shape weight(const Call& c) const {
    return c.is_transposed ? pb::Shape{c.groups * ins, outs, kernel} : pb::Shape{c.groups * outs, ins, kernel};
  }
};

void check_every_mode(const Call& call, const Sizes& sizes, bool has_bias = true) {
  INFO(call);
  check_op(call, input(sizes.x(call)), weight(sizes.weight(call)),
           weight({call.groups * sizes.outs}).only_if(has_bias));
}

/// The kernels in every type and layout against the definition, for sizes too large for finite differences.
void check_kernels(const Call& call, const Sizes& sizes) {
  INFO(call, ", input ", sizes.x(call), ", weight ", sizes.weight(call));
  const auto exact = [](const pb::Shape& shape) {
    return pb::cast<double>(pb::cast<pb::half>(pb::cast<pb::bfloat16>(random_values(shape))));
  };
  const std::vector<Argument> arguments{
      {exact(sizes.x(call))}, {exact(sizes.weight(call)), true}, {exact({call.groups * sizes.outs}), true}};
  const Subject op = subject_of<false, true, true>(call);
  Doubles dy;
  const Outcome expected = [&] {
    const pb::UseDefinitions definitions;
    return run_in_double(op, arguments, [&](const pb::Shape& shape) { return dy = exact(shape); });
  }();
  check_types(op, arguments, dy, expected);
}

pb::Tensor<> row(std::initializer_list<float> values) { return pb::Tensor<>::from({1, 1, std::ssize(values)}, values); }

TEST_CASE("convolutions agree with PyTorch") {
  for (const ReferenceCase& c : ReferenceCase::load("conv1d")) {
    const std::vector<double>& ends = c.numbers("padding");
    const std::array paddings{Padding(static_cast<Index>(ends[0]), static_cast<Index>(ends[1])), Padding::same,
                              Padding::causal};
    const Call call{
        c.flag("transposed"),  c.integer("stride"), paddings.at(pb::to_size(c.integer("rule"))),
        c.integer("dilation"), c.integer("groups"), c.has("output_padding") ? c.integer("output_padding") : 0};
    c.check(call, c.input("x"), c.weight("weight"), c.weight("bias"));
  }
}

TEST_CASE("conv1d gives no gradient to the remainder that a stride leaves") {
  for (const Index channels : {1, 8}) {  // both kernels; only the first output has a gradient
    for (Index length = 4; length <= 7; ++length) {
      const auto x = pb::slice(row({1, 2, 3, 4, NAN, NAN, NAN}), 2, 0, length);
      const auto out = pb::Conv1d{.stride = 4}.forward(x, pb::expand(row({10, 20, 30, 40}), {channels, 1, 4}));
      CHECK(near(out.output, std::vector<double>(pb::to_size(channels), 300)));
      const pb::Conv1dBackward<float> all = out.backward(pb::pad(row({1}), 1, 0, channels - 1));
      CHECK(same(*all.input, pb::slice(row({10, 20, 30, 40, 0, 0, 0}), 2, 0, length)));
      CHECK(near(pb::select(*all.weight, 0, 0), {1, 2, 3, 4}));
      CHECK(!all.bias);
    }
  }
}

TEST_CASE("conv1d with stride, dilation and padding") {
  const auto out =
      pb::Conv1d{.stride = 2, .padding = 1, .dilation = 3}.forward(row({1, 2, 3, 4, 5, 6, 7}), row({10, 20}));
  CHECK(near(out.output, {60, 120, 180}));
  const auto all = out.backward(row({1, 2, 3}));
  CHECK(near(*all.input, {0, 20, 20, 30, 40, 0, 60}));
  CHECK(near(*all.weight, {16, 34}));
  const auto frozen = out.backward(row({1, 2, 3}), {.weight = false});
  CHECK((frozen.input && !frozen.weight));
}

TEST_CASE("conv_transpose1d spreads each input over its stride") {
  const auto out = pb::ConvTranspose1d{.stride = 2}.forward(row({1, 2}), row({3, 5}));
  CHECK(near(out.output, {3, 5, 6, 10}));
  const pb::ConvTranspose1dBackward<float> all = out.backward(row({1, 2, 3, 4}));
  CHECK(near(*all.input, {13, 29}));
  CHECK(near(*all.weight, {7, 10}));
}

TEST_CASE("named paddings") {
  const auto x = row({1, 2, 3, 4}), w = row({100, 10, 1});
  CHECK(near(pb::conv1d(x, w), {123, 234}));
  CHECK(near(pb::conv1d(x, w, {.padding = {0, 1}}), {123, 234, 340}));
  CHECK(near(pb::conv1d(x, w, {.padding = Padding::same}), {12, 123, 234, 340}));
  CHECK(near(pb::conv1d(x, w, {.padding = Padding::causal}), {1, 12, 123, 234}));
  CHECK(near(pb::conv1d(x, w, {.stride = 2, .padding = Padding::same}), {123, 340}));
  CHECK(near(pb::conv1d(x, w, {.stride = 2, .padding = Padding::causal}), {1, 123}));
  const auto pair = row({1, 2}), wide = row({1, 10, 100, 1000});
  CHECK(near(pb::conv_transpose1d(pair, wide, {.stride = 2}), {1, 10, 102, 1020, 200, 2000}));
  CHECK(near(pb::conv_transpose1d(pair, wide, {.stride = 2, .padding = Padding::same}), {10, 102, 1020, 200}));
  CHECK(near(pb::conv_transpose1d(pair, wide, {.stride = 2, .padding = Padding::causal}), {1, 10, 102, 1020}));
  CHECK(near(pb::conv_transpose1d(pair, row({3}), {.stride = 2, .padding = Padding::same}), {3, 0, 6, 0}));
}

TEST_CASE("conv1d takes an input without a batch") {
  const auto x = random_values({3, 9}), w = random_values({4, 3, 2});
  CHECK(same(pb::conv1d(x, w), pb::squeeze(pb::conv1d(pb::unsqueeze(x, 0), w), 0)));
}

TEST_CASE("channels-last data stays channels-last") {
  const auto x = pb::transpose(random_values({2, 40, 32}));
  for (const Index groups : {1, 32}) {
    const auto out = pb::Conv1d{.padding = 1, .groups = groups}.forward(x, random_values({32, 32 / groups, 3}));
    CHECK(pb::transpose(out.output).is_contiguous());
    CHECK(pb::transpose(*out.backward(random_values({2, 32, 40})).input).is_contiguous());
  }
}

TEST_CASE("convolutions in every mode") {
  for (int i = 0; i < 24; ++i) {
    const std::array paddings{Padding(between(0, 3), between(0, 3)), Padding::same, Padding::causal};
    Call call{i % 2 == 1, between(1, 3), paddings.at(pb::to_size(between(0, 2))), between(1, 3), between(1, 3)};
    call.output_padding = between(0, call.stride - 1);
    call.is_channels_last = between(0, 1) == 1;
    const Index few = between(1, 3), many = i % 4 < 2 ? between(1, 2) : between(8, 9);
    const Sizes sizes{between(1, 2), call.is_transposed ? many : few, call.is_transposed ? few : many, between(7, 12),
                      between(1, 3)};
    check_every_mode(call, sizes, i % 3 != 0);
  }
}

TEST_CASE("convolutions of empty tensors") {
  for (const bool is_transposed : {false, true}) {
    const Call call{is_transposed, 2, Padding::causal};
    for (const Sizes& sizes : {Sizes{0, 2, 3, 5, 2}, {2, 0, 3, 5, 2}, {2, 3, 0, 5, 2}, {2, 2, 3, 0, 2}})
      check_every_mode(call, sizes);
  }
  check_every_mode({.padding = 2}, {2, 2, 3, 0, 2});
}

TEST_CASE("convolution kernels across every block boundary") {
  for (int variant = 0; variant < 4; ++variant) {
    const auto check = [&](Call call, Sizes sizes) {
      call.is_channels_last = variant % 2 == 1;
      call.is_transposed = variant >= 2;
      if (call.is_transposed) std::swap(sizes.ins, sizes.outs), sizes.length = sizes.length / call.stride + 1;
      check_kernels(call, sizes);
    };
    check({.stride = 2, .padding = 1}, {1, 197, 201, 45, 3});                 // ranges of channels
    check({.padding = {5, 2}, .dilation = 2}, {2, 7, 27, 2101, 3});           // blocks of positions
    check({.padding = 1}, {75, 5, 35, 7, 3});                                 // many short items
    check({.stride = 5}, {2, 1, 33, 1403, 10});                               // phases that share a product
    check({.stride = 18, .padding = 3}, {1, 2, 9, 1403, 20});                 // a stride wider than a register
    check({.padding = Padding::causal, .dilation = 70}, {1, 3, 17, 301, 3});  // a segment for each tap
    check({.padding = Padding::causal, .groups = 275}, {3, 1, 1, 85, 3});     // ranges of groups
    check({.padding = 15, .groups = 17}, {2, 1, 1, 301, 35});                 // a long kernel
    check({.stride = 2, .padding = 2, .groups = 2}, {1, 1, 2, 9001, 4});      // blocks of one long signal
    check({.padding = Padding::same, .dilation = 70, .groups = 19}, {1, 2, 1, 201, 2});
    check({.stride = 2, .padding = {3, 1}}, {2, 25, 31, 1103, 4});  // every other element, in whole registers
    check({.padding = 1, .groups = 3}, {2, 9, 8, 301, 3});          // groups that share cache lines
    check({.padding = 1}, {1, 70, 67, 13, 3});                      // unfolded, as are the rest
    check({.stride = 4, .padding = {1, 5}, .dilation = 6}, {2, 3, 130, 41, 5});
    check({.stride = 3, .dilation = 7}, {3, 5, 65, 19, 3});
    check({.stride = 19, .padding = 7}, {2, 1, 21, 1403, 37});
  }
}

TEST_CASE("convolutions name the rule that an argument breaks") {
  const auto x = pb::Tensor<>::zeros({8, 4, 128}), w = pb::Tensor<>::zeros({6, 4, 5});
  const auto back = pb::Tensor<>::zeros({4, 3, 5});
  CHECK_FAILS_WITH("conv1d: weight [16,3,5] needs 3 input channels, but input is [8,4,128]",
                   pb::conv1d(x, pb::Tensor<>::zeros({16, 3, 5})));
  CHECK_FAILS_WITH("needs a bias of [6], but it is [4]", pb::conv1d(x, w, pb::Tensor<>::zeros({4})));
  CHECK_FAILS_WITH("the input must be [batch,channels,length], but is [4]", pb::conv1d(pb::Tensor<>::zeros({4}), w));
  CHECK_FAILS_WITH("the weight must be [out,in/groups,kernel], but is [6,20]", pb::conv1d(x, pb::flatten(w, 1)));
  CHECK_FAILS_WITH("the kernel size must be from 1", pb::conv1d(x, pb::slice(w, 2, 0, 0)));
  CHECK_FAILS_WITH("the stride must be from 1", pb::conv1d(x, w, {.stride = 0}));
  CHECK_FAILS_WITH("the padding must be from 0", pb::conv1d(x, w, {.padding = {0, -1}}));
  CHECK_FAILS_WITH("the dilation must be from 1", pb::conv1d(x, w, {.dilation = pb::to_end}));
  CHECK_FAILS_WITH("the number of groups must be from 1", pb::conv1d(x, w, {.groups = 0}));
  CHECK_FAILS_WITH("does not divide into 4 groups", pb::conv1d(x, w, {.groups = 4}));
  CHECK_FAILS_WITH("spans 129 positions, but input [8,4,128] has only 128", pb::conv1d(x, w, {.dilation = 32}));
  CHECK_FAILS_WITH("the output is [8,6,124], but its gradient is [8,4,128]", pb::Conv1d{}.forward(x, w).backward(x));
  CHECK_FAILS_WITH("conv_transpose1d: weight [6,4,5] needs 6 input channels", pb::conv_transpose1d(x, w));
  CHECK_FAILS_WITH("less than the stride 2", pb::conv_transpose1d(x, back, {.stride = 2, .output_padding = 2}));
  CHECK_FAILS_WITH("give 132 positions", pb::conv_transpose1d(x, back, {.padding = 67}));
  CHECK_FAILS_WITH("more than 2^56 elements",
                   pb::conv_transpose1d(pb::expand(row({1}), {1, 4, Index{1} << 40}), back, {.stride = 1 << 30}));

  const auto out = pb::Conv1d{}.forward(x, w);
  w.assign(row({1}));
  CHECK_FAILS_WITH("has been written to", out.backward(out.output));
  w.set_requires_grad();
  const auto saved = pb::Conv1d{}.forward(x, w);
  CHECK_FAILS_WITH("[8,4,128] cannot have a tangent of shape [8,6,124]", saved.tangent(saved.output, {}, {}));
  const pb::Tape tape;
  CHECK_FAILS_WITH("not recorded", saved.backward(saved.output));
  CHECK_FAILS_WITH("not recorded", saved.tangent(x, {}, {}));
  CHECK_FAILS_WITH("not recorded", pb::Conv1d{}.forward(x, w));
}

}  // namespace testing::conv1d
