#include <pullback/transforms/anomaly.hpp>
#include <pullback/transforms/checkpoint.hpp>
#include <pullback/transforms/dot.hpp>
#include <pullback/transforms/grad.hpp>
#include <pullback/transforms/profile.hpp>
#include <tests/support/probe.hpp>

namespace testing::debugging {

using Floats = pb::Tensor<>;

Verdict contains(const std::string& text, const std::string& part) {
  return {text.find(part) == std::string::npos ? "no " + part + " in " + text : ""};
}

TEST_CASE("anomaly detection names the op that first made a NaN or an infinity going forward") {
  const Floats x = leaf({2}, {1, 2});
  CHECK_NOTHROW(pb::log(x - 2));
  {
    const pb::DetectAnomalies detect;
    CHECK_FAILS_WITH("divide: the forward pass made an infinity in its output [2], from inputs [2] and []", x / 0);
    const pb::Tape tape;
    CHECK_FAILS_WITH("log: the forward pass at step 2 of the tape made a NaN in its output [2]",
                     pb::sin(pb::log(x * 2 - 3)));
    CHECK_FAILS_WITH("passed on a NaN", x * Floats::full({}, NAN));
    CHECK_FAILS_WITH("probe: the forward pass", [] {
      ProbeCalls calls;
      return Probe<>{&calls}(Floats::full({}, 3e38F));
    }());
    CHECK_FAILS_WITH("made an infinity in its tangent", pb::jvp([](const Floats& a) { return pb::sqrt(a - 1); }, x, x));
  }
  CHECK_NOTHROW(x / 0);
  const pb::DetectAnomalies nan_only({.infinities = false});
  CHECK_NOTHROW(x / 0);
}

TEST_CASE("anomaly detection names the op that first made one going back, inside a checkpoint too") {
  const Floats x = leaf({2}, {1, 2});
  const auto root = [](const Floats& a) { return pb::sqrt(a * 2 - 2); };
  const pb::DetectAnomalies detect;
  for (const bool checkpoints : {false, true}) {
    pb::Tape tape;
    const Floats loss = pb::sum(checkpoints ? pb::checkpoint(root, x) : root(x));
    CHECK_FAILS_WITH(
        "sqrt: the backward pass at step 2 of the tape made an infinity in the gradient of input 0 [2], from dy [2]",
        tape.backward(loss));
  }
}

TEST_CASE("anomaly detection lets a mask of infinities through") {
  const Floats x = leaf({2}, {0, 2});
  const pb::DetectAnomalies detect;
  pb::Tape tape;
  CHECK(near(tape.backward(pb::sum(pb::exp(pb::where(x > 1, -INFINITY, x) + x)))[x], {2, 0}));
}

TEST_CASE("the graph shows shapes, saved bytes and gradient norms") {
  const Floats x = Floats::from({2}, {3, 4}), w = leaf({2}, {1, 1});
  pb::Tape tape;
  const Floats y = w * x, loss = pb::sum(y * y);
  CHECK(contains(pb::to_dot(tape), R"(t0 [shape=ellipse, label="float [2]"])"));
  CHECK(pb::to_dot(tape, loss, {{"w", w}, {"loss", loss}}) == R"(digraph tape {
  label="3 steps keep 24 bytes";
  t0 [shape=ellipse, label="w\nfloat [2]\ngradient norm 36.7151"];
  t1 [shape=box, label="0: multiply\nfloat [2]\nsaves 16 bytes\ngradient norm 10"];
  t2 [shape=box, label="1: multiply\nfloat [2]\nsaves 8 bytes\ngradient norm 1.41421"];
  t3 [shape=box, label="loss\n2: sum\nfloat []\nsaves 0 bytes\ngradient norm 1"];
  t0 -> t1;
  t1 -> t2;
  t1 -> t2;
  t2 -> t3;
}
)");
  CHECK(near(tape.backward(loss)[w], {18, 32}));
  CHECK(contains(pb::to_dot(tape), "keep 0 bytes"));
}

TEST_CASE("a name in a graph stays text") {
  const Floats w = leaf({}, {1});
  pb::Tape tape;
  tape.watch(w);
  CHECK(contains(pb::to_dot(tape, {{"\"]; a -> b \\N &lt;\n\r\\", w}}),
                 R"(label="\"]; a -> b \\N &amp;lt;\n \\\nfloat []"])"));
}

TEST_CASE("a profile counts each op once, with its memory") {
  const Floats x = Floats::ones({1000});
  x.set_requires_grad();
  ProbeCalls calls;
  const pb::Profile profile;
  pb::Tape tape;
  const auto sine = [](const Floats& a) { return pb::sin(a); };
  tape.backward(pb::sum(pb::checkpoint(sine, Probe<>{&calls}(pb::reshape(x * x, {10, 100})))));

  std::vector<std::string> lines;
  for (const pb::OpProfile& row : profile.rows()) {
    lines.push_back(pb::detail::join(
        {row.op, " ", row.forward_calls, " ", row.backward_calls, " ", row.output_bytes, " ", row.saved_bytes}));
    CHECK(row.forward_seconds >= 0);
  }
  CHECK(std::ranges::is_sorted(profile.rows(), std::greater<>{}, &pb::OpProfile::seconds));
  std::ranges::sort(lines);
  CHECK((lines == std::vector<std::string>{"multiply 1 1 4000 4000", "probe 1 1 4000 4000", "reshape 1 1 0 0",
                                           "sin 2 1 8000 4000", "sum 1 1 4 0"}));
  CHECK(contains(pb::detail::join({profile}), "forward ms  backward ms"));
}

}  // namespace testing::debugging
