#include <pullback/transforms/checkpoint.hpp>
#include <pullback/transforms/gradcheck.hpp>
#include <tests/support/check_op.hpp>
#include <tests/support/probe.hpp>

namespace testing::checkpoints {

using Floats = pb::Tensor<>;
using Doubles = pb::Tensor<double>;
using Block = std::function<Floats(const Floats&)>;

Floats drop_half(const Floats& x, pb::Rng& rng) { return pb::where(pb::uniform(x.shape(), rng) < 0.5, 0, x * 2); }

TEST_CASE("a checkpoint repeats its random numbers, and leaves the generator as a plain call does") {
  const Floats x = Floats::ones({64});
  x.set_requires_grad();
  pb::Rng rng(1), plain(1);
  const Block dropout = [&](const Floats& a) {
    pb::Rng stream = rng.split(7);
    return drop_half(drop_half(a, rng), stream);
  };
  const Block nested = [&](const Floats& a) { return pb::checkpoint(dropout, drop_half(a, rng)); };
  pb::Tape tape;
  const Floats y = pb::checkpoint(nested, pb::checkpoint(dropout, x) + x);
  rng.draw();
  CHECK(same(tape.backward(pb::sum(y))[x], y));
  CHECK(pb::sum(y).item() > 0);
  for (int i = 0; i < 4; ++i) plain.draw();
  CHECK(rng == plain);
}

TEST_CASE("a checkpoint gives the very gradients of a plain call, for whatever it captures or lets out") {
  const auto gradients = [](bool checkpoints) {
    const Floats x = leaf({3}, {1, 2, 3}), w = leaf({3}, {0.5F, -1, 2});
    pb::Tape tape;
    const Floats scaled = w * 3;
    Floats aside;
    const auto block = [&](const Floats& a, int factor) {
      const Floats inner = pb::sin(a * w);
      tape.watch(inner);
      if (!pb::is_recomputing()) aside = inner;
      return std::pair(inner * scaled * factor, pb::cast<double>(pb::sum(inner * inner)));
    };
    const auto [y, extra] = checkpoints ? pb::checkpoint(block, x, 2) : block(x, 2);
    const pb::Gradients all = tape.backward(pb::sum(y * aside) + pb::cast<float>(extra));
    return pb::concat({all[x], all[w], all[aside]});
  };
  CHECK(same(gradients(true), gradients(false)));
}

TEST_CASE("a checkpoint runs again once for each backward that needs it") {
  const Floats x = leaf({}, {3}), other = leaf({}, {1});
  ProbeCalls calls;
  const Block block = [&](const Floats& a) { return pb::sin(Probe<>{&calls}(a * a)); };
  pb::Tape tape;
  const Floats y = pb::checkpoint(block, x) * other;
  tape.backward(y, {.wrt = other, .keep = true});
  CHECK(calls.forward == 1);
  for (const int runs : {2, 3}) {
    CHECK(near(tape.backward(y, {.keep = runs == 2})[x], {12 * std::cos(18.0)}));
    CHECK(calls.forward == runs);
  }
  CHECK(calls.define == 0);
}

TEST_CASE("state in a checkpoint is never updated twice") {
  const Floats x = leaf({}, {3}), count = Floats::zeros({});
  bool is_careful = true;
  const Block block = [&](const Floats& a) {
    if (!is_careful || !pb::is_recomputing()) count.assign(count + 1);
    return a * a;
  };
  pb::Tape careful;
  CHECK(near(careful.backward(pb::checkpoint(block, pb::checkpoint(block, x)))[x], {108}));
  CHECK(near(count, {2}));
  is_careful = false;
  pb::Tape careless;
  CHECK_FAILS_WITH("while is_recomputing()", careless.backward(pb::checkpoint(block, x)));
  CHECK(near(count, {3}));
  CHECK(!pb::is_recomputing());
}

TEST_CASE("state that a checkpoint replaces is an error, unless it is an argument") {
  const Floats x = leaf({}, {3});
  Floats scale = Floats::full({}, 2);
  const auto block = [](const Floats& a, Floats& state) { return a * std::exchange(state, state * 5); };
  pb::Tape passed;
  CHECK(near(passed.backward(pb::checkpoint(block, x, scale))[x], {2}));
  CHECK(near(scale, {10}));
  pb::Tape captured;
  CHECK_FAILS_WITH("did not read at first", captured.backward(pb::checkpoint([&] { return block(x, scale); })));
}

TEST_CASE("a checkpoint whose function would compute something else is an error") {
  const Floats x = leaf({2}, {1, 2}), w = leaf({2}, {3, 4}), limit = Floats::ones({2});
  Floats frozen = Floats::ones({2});
  const auto ids = pb::Tensor<std::int32_t>::from({2}, {1, 0});
  pb::Rng rng;
  int extra_ops = 0, draws = 0;
  bool uses_sine = true;
  const Block block = [&](const Floats& a) {
    Floats y = pb::where(limit > 0, pb::index_select(a + w + frozen, 0, ids + 0), 0);
    for (int i = 0; i < extra_ops; ++i) y = y + 1;
    for (int i = 0; i < draws; ++i) rng.draw();
    return uses_sine ? pb::sin(y) : pb::cos(y);
  };
  pb::Tape tape;
  const Floats loss = pb::sum(pb::checkpoint([&](const Floats& a) { return pb::checkpoint(block, a); }, x));
  std::string_view message = "checkpoint: a tensor of shape [2] that the function read has been written to";
  SUBCASE("its argument") { x.assign(limit); }
  SUBCASE("a parameter") { w.assign(limit); }
  SUBCASE("a constant") { frozen.assign(limit); }
  SUBCASE("a tensor that it only compares") { limit.assign(frozen); }
  SUBCASE("integers") { ids.assign(ids * 0); }
  SUBCASE("another tensor") { frozen = Floats::zeros({2}), message = "that it did not read at first"; }
  SUBCASE("more ops") { extra_ops = 1, message = "recorded 5 ops at first, but 6"; }
  SUBCASE("another op") { uses_sine = false, message = "was sin [2] at first, but cos [2]"; }
  SUBCASE("more draws") { draws = 1, message = "drew 0 random keys at first"; }
  CHECK_FAILS_WITH(message, tape.backward(loss));
  CHECK(!pb::is_tracked("test", x));
}

TEST_CASE("tensors that change places under a checkpoint are an error") {
  const Floats x = leaf({}, {2});
  for (const bool are_leaves : {false, true}) {
    Floats a = Floats::full({}, 3), b = Floats::full({}, 5);
    a.set_requires_grad(are_leaves), b.set_requires_grad(are_leaves);
    pb::Tape tape;
    const Floats y = pb::checkpoint([&] {
      if (are_leaves) CHECK(pb::is_recomputing() != tape.is_open());  // asking loosens the order of reads
      return (x * a + b) * a;
    });
    std::swap(a, b);
    CHECK_FAILS_WITH(are_leaves ? "took another tensor" : "in another order", tape.backward(y));
  }
}

TEST_CASE("a skipped update may read a checkpoint's tensors in any order") {
  const Floats x = leaf({}, {2}), w = leaf({}, {3});
  float seen = 0;
  const Block block = [&](const Floats& a) {
    if (!pb::is_recomputing()) seen += w.item();
    return pb::square(a) * w;
  };
  pb::Tape tape;
  CHECK(near(tape.backward(pb::checkpoint([&] { return pb::checkpoint(block, x); }))[x], {12}));
  CHECK(seen == 3);
}

TEST_CASE("each run of a checkpoint starts from the function and the arguments as they first were") {
  const Floats x = leaf({}, {2});
  auto block = [k = 1](const Floats& a, int& n) mutable { return a * a * (k *= 2) * ++n; };
  pb::Tape tape;
  const Floats y = pb::checkpoint(block, x, 0);
  for (int run = 0; run < 3; ++run) CHECK(near(tape.backward(y, {.keep = true})[x], {8}));
}

TEST_CASE("either of two tapes can record the other's backward pass through a checkpoint") {
  const Floats x = leaf({}, {2});
  const Block square = [](const Floats& a) { return a * a; };
  const Block flat = [&](const Floats& a) { return square(square(a)); };
  const Block nested = [&](const Floats& a) { return pb::checkpoint(square, pb::checkpoint(square, a)); };
  for (const Block& fourth_power : {flat, nested}) {
    for (const bool is_outer_first : {false, true}) {
      pb::Tape outer, inner;
      const Floats slope = (is_outer_first ? outer : inner).backward(pb::checkpoint(fourth_power, x))[x];
      CHECK(near(slope, {32}));
      CHECK(near((is_outer_first ? inner : outer).backward(slope)[x], {48}));
    }
  }
}

TEST_CASE("a checkpoint that throws leaves the tape recording as usual") {
  const Floats x = leaf({}, {3});
  pb::Tape tape;
  CHECK_FAILS_WITH("cannot run inside a checkpoint", pb::checkpoint([&] { return tape.backward(x * x); }));
  CHECK(near(tape.backward(x * x)[x], {6}));
}

TEST_CASE("checkpoints work in every mode, around and inside transforms") {
  using Pairwise = std::function<Doubles(const Doubles&, const Doubles&)>;
  const Pairwise block = [](const Doubles& x, const Doubles& w) {
    return pb::checkpoint([w](const Doubles& a) { return pb::map([](auto b) { return b * pb::tanh(b); }, a * w); }, x);
  };
  const Pairwise gradient = [&](const Doubles& x, const Doubles& w) {
    return pb::grad([&](const Doubles& a) { return pb::sum(block(a, w)); })(x);
  };
  const Pairwise tangent = [&](const Doubles& x, const Doubles& w) {
    return pb::jvp(block, std::tuple(x, w), std::tuple(w, x)).second;
  };
  for (const Pairwise& f : {block, gradient, tangent}) {
    const Pairwise around = [&](const Doubles& x, const Doubles& w) { return pb::checkpoint(f, x, w); };
    for (const Pairwise& checked : {f, around}) CHECK(pb::gradcheck(checked, random_values({3}), random_values({3})));
  }
}

TEST_CASE("checkpointing each of 16 blocks cuts the peak at least fourfold") {
  const Floats x = Floats::ones({1 << 14});
  x.set_requires_grad();
  const Block block = [](Floats y) {
    for (int i = 0; i < 8; ++i) y = pb::sin(y);
    return y;
  };
  const auto peak = [&](bool checkpoints) {
    const std::size_t before = pb::memory_use().live;
    pb::reset_peak_memory();
    pb::Tape tape;
    Floats y = x;
    for (int i = 0; i < 16; ++i) y = checkpoints ? pb::checkpoint(block, y) : block(y);
    tape.backward(pb::sum(y));
    return pb::memory_use().peak - before;
  };
  CHECK(4 * peak(true) < peak(false));
}

}  // namespace testing::checkpoints
