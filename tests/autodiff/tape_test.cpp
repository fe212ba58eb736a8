// The rules of tensors, tapes, gradients and threads.
#include <pthread.h>

#include <future>
#include <pullback/nn/parameters.hpp>
#include <set>
#include <tests/support/probe.hpp>
#include <thread>

namespace testing::tape_rules {

using Floats = pb::Tensor<>;

TEST_CASE("a copy of a tensor shares its data and identity, and assign writes through views") {
  const Floats x = Floats::from({2, 2}, {1, 2, 3, 4});
  Floats twin = x;
  CHECK(twin.id() == x.id());
  twin.data()[0] = 9;
  pb::select(pb::transpose(x), 0, 1).assign(Floats::from({2}, {7, 8}));
  CHECK(near(x, {9, 7, 3, 8}));
  x.assign(pb::transpose(x));
  CHECK(near(x, {9, 3, 7, 8}));
}

TEST_CASE("a write that would hide something from a tape is an error, and changes nothing") {
  const Floats w = leaf({2}, {1, 2}), buffer = Floats::zeros({2});
  pb::Tape tape;
  const Floats y = w * 3;
  CHECK_FAILS_WITH("is a result on an open tape", y.assign(buffer));
  CHECK_FAILS_WITH("tracks the source", buffer.assign(y));
  CHECK_FAILS_WITH("tracks the source", buffer.assign(w));
  CHECK(near(y, {3, 6}));
  CHECK(near(buffer, {0, 0}));
  buffer.assign(pb::detach(y));
  CHECK(!tape.tracks(buffer));
}

TEST_CASE("a saved tensor that was written to is an error in backward") {
  Floats w = leaf({1}, {3});
  const Floats view = pb::reshape(w, {1, 1});
  pb::Tape tape;
  const Floats y = w * w;
  SUBCASE("by assign") { w.assign(Floats::full({}, 5)); }
  SUBCASE("through a view") { view.assign(Floats::full({}, 5)); }
  SUBCASE("through data") { *w.data() = 5; }
  CHECK_FAILS_WITH("has been written to since", tape.backward(y));
}

TEST_CASE("a tape tracks leaves, watched tensors and what is computed from them") {
  const Floats w = leaf({}, {2}), x = Floats::full({}, 3), constant = Floats::full({}, 5);
  pb::Tape tape;
  tape.watch(x);
  CHECK(!tape.tracks(constant * constant));
  CHECK(!tape.tracks(pb::detach(w) * constant));
  {
    const pb::NoGrad paused;
    CHECK(!tape.tracks(w * x));
  }
  const pb::Gradients gradients = tape.backward(w * x * constant);
  CHECK(gradients.size() == 2);
  CHECK(near(gradients[w], {15}));
  CHECK(near(gradients[x], {10}));
  CHECK_FAILS_WITH("this tape is closed", tape.watch(constant));
}

TEST_CASE("an intermediate result has a gradient if it is watched or listed") {
  const Floats w = leaf({2}, {1, 2});
  pb::Tape tape;
  const Floats first = w * 3, second = first * first, loss = pb::sum(second + first);
  tape.watch(first);
  const pb::Gradients watched = tape.backward(loss, {.keep = true});
  CHECK(near(watched[first], {7, 13}));
  CHECK(near(watched[w], {21, 39}));
  CHECK(!watched.contains(second));
  const pb::Gradients listed = tape.backward(loss, {.wrt = {second, loss}});
  CHECK(listed.size() == 2);
  CHECK(near(listed[second], {1, 1}));
  CHECK(near(listed[loss], {1}));
}

TEST_CASE("an op records on each open tape that tracks an input, whichever closes first") {
  const Floats w = leaf({}, {3}), x = Floats::full({}, 2);
  auto first = std::make_unique<pb::Tape>();
  pb::Tape second(pb::Tape::Tracks::WatchedOnly), third;
  second.watch(x);
  const Floats square = w * w, y = square * x;
  CHECK(!second.tracks(square));
  CHECK(near(first->backward(y)[w], {12}));
  first.reset();
  CHECK(near(second.backward(y)[x], {9}));
  CHECK(near(third.backward(y * w)[w], {54}));
}

TEST_CASE("an enclosing tape records a backward pass") {
  const Floats x = leaf({}, {2});
  pb::Tape outer;
  pb::Tape middle;
  pb::Tape inner;
  const Floats first = inner.backward(x * x * x * x)[x], second = middle.backward(first)[x];
  CHECK(near(first, {32}));
  CHECK(near(second, {48}));
  CHECK(near(outer.backward(second)[x], {48}));
}

TEST_CASE("dy seeds a non-scalar, and keep allows another call") {
  const Floats w = leaf({2}, {1, 2}), dy = Floats::from({2}, {10, 100});
  pb::Tape tape;
  const Floats y = w * w + w;
  CHECK_FAILS_WITH("the loss must have one element, but its shape is [2]", tape.backward(y));
  CHECK_FAILS_WITH("dy is [3], but y is [2]", tape.backward(y, Floats::ones({3})));
  CHECK(near(tape.backward(y, dy, {.keep = true})[w], {30, 500}));
  CHECK(near(tape.backward(y, dy)[w], {30, 500}));
  CHECK(near(dy, {10, 100}));
  CHECK_FAILS_WITH("an earlier backward freed this tape's results", tape.backward(y, dy));
}

TEST_CASE("wrt computes only the gradients that it lists") {
  const Floats a = leaf({}, {1}), b = leaf({}, {2});
  ProbeCalls on_a, on_b;
  pb::Tape tape;
  const pb::Gradients gradients = tape.backward(Probe<>{&on_a}(a)*Probe<>{&on_b}(b), {.wrt = b});
  CHECK(!gradients.contains(a));
  CHECK(near(gradients[b], {4}));
  CHECK(on_a.backward == 0);
  CHECK(on_b.backward == 1);
}

TEST_CASE("a loss made outside the tape is an error, and results are constants on later tapes") {
  const Floats w = leaf({}, {3});
  const Floats before = w * w;
  Floats earlier;
  {
    const pb::Tape tape;
    earlier = w * w;
  }
  pb::Tape tape;
  CHECK_FAILS_WITH("this tape did not record the loss", tape.backward(before));
  CHECK_FAILS_WITH("this tape did not record the loss", tape.backward(earlier));
  CHECK(near(tape.backward(earlier * w)[w], {9}));
}

TEST_CASE("a typed forward refuses a tracked tensor") {
  const Floats w = leaf({}, {3});
  ProbeCalls calls;
  CHECK(near(Probe<>{&calls}.forward(w).output, {6}));
  const pb::Tape tape;
  CHECK_FAILS_WITH("an open tape tracks an argument", Probe<>{&calls}.forward(w));
}

TEST_CASE("an exception leaves the thread's tapes consistent") {
  const Floats w = leaf({2}, {1, 2});
  pb::Tape tape;
  const Floats y = w * w;
  CHECK_FAILS_WITH("do not broadcast", [&] {
    const pb::Tape inner;
    const pb::NoGrad paused;
    return y * Floats::ones({3});
  }());
  CHECK_FAILS_WITH("stop", [&] {
    pb::Tape inner;
    return inner.backward(pb::sum(w * w),
                          {.on_ready = [](pb::TensorId, const pb::AnyTensor&) { pb::fail("test", "stop"); }});
  }());
  CHECK(near(tape.backward(pb::sum(y * w))[w], {3, 12}));
  CHECK(!pb::is_tracked("test", w));
}

TEST_CASE("on_ready reports each gradient once, as soon as it is final") {
  const Floats early = leaf({}, {2}), late = leaf({}, {3}), unused = leaf({}, {4});
  ProbeCalls calls;
  pb::Tape tape;
  const Floats aside = unused * 2, y = Probe<>{&calls}(early * early) * late * late * early;
  std::vector<std::tuple<pb::TensorId, double, int>> seen;
  const auto note = [&](pb::TensorId id, const pb::AnyTensor& gradient) {
    seen.emplace_back(id, values_of(gradient)[0], calls.backward);
  };
  CHECK(tape.backward(y, {.on_ready = note}).size() == 2);
  CHECK((seen == decltype(seen){{late.id(), 96, 0}, {early.id(), 216, 1}}));
}

TEST_CASE("an op that asks never to be skipped runs with its true dy, or with zeros") {
  const Floats a = leaf({2}, {1, 2}), b = leaf({2}, {3, 4});
  ProbeCalls unused, unwanted, skippable;
  pb::Tape tape;
  Probe<true>{&unused}(a);
  Probe<>{&skippable}(a);
  tape.backward(pb::sum(Probe<true>{&unwanted}(a) * 5 * b), {.wrt = b});
  CHECK(skippable.backward == 0);
  CHECK(near(unused.dy, {0, 0}));
  CHECK(near(unwanted.dy, {15, 20}));
}

TEST_CASE("sixty doublings give 2^60 at once") {
  const Floats x = leaf({}, {1});
  pb::Tape tape;
  Floats y = x;
  for (int i = 0; i < 60; ++i) y = y + y;
  CHECK(tape.backward(y)[x].item() == 0x1p60F);
}

TEST_CASE("a million steps need no more than a small stack") {
  const auto count = [](void* result) -> void* {
    const Floats x = leaf({}, {0});
    for (const bool differentiates : {false, true}) {
      pb::Tape tape;
      Floats y = x;
      for (int i = 0; i < 1'000'000; ++i) y = y + 1;
      if (differentiates) *static_cast<std::array<float, 2>*>(result) = {y.item(), tape.backward(y)[x].item()};
    }
    return nullptr;
  };
  std::array<float, 2> result{};
  pthread_attr_t small_stack;
  pthread_attr_init(&small_stack);
  pthread_attr_setstacksize(&small_stack, std::size_t{256} << 10);
  pthread_t thread{};
  REQUIRE(pthread_create(&thread, &small_stack, count, &result) == 0);
  pthread_join(thread, nullptr);
  pthread_attr_destroy(&small_stack);
  CHECK(result[0] == 1e6F);
  CHECK(result[1] == 1);
  pb::release_memory();
}

TEST_CASE("tapes that are dropped unused leave nothing behind") {
  const Floats w = Floats::ones({300});  // over a kilobyte, so that the pool counts it
  w.set_requires_grad();
  Floats carried = w * w;
  const auto steps = [&](int count) {
    for (int i = 0; i < count; ++i) {
      const pb::Tape tape;
      carried = carried * w * w;
    }
    return pb::memory_use();
  };
  const pb::MemoryUse early = steps(10), late = steps(100'000);
  CHECK(late.live < early.live + 2048);
  CHECK(late.held == early.held);
  CHECK(w.shared_body().is_unique());
}

TEST_CASE("nothing is saved without a tape, and backward frees as it goes") {
  const Floats x = Floats::ones({1 << 16});
  x.set_requires_grad();
  constexpr std::size_t each = 4 << 16;
  const auto chain = [&] {
    Floats y = x;
    for (int i = 0; i < 20; ++i) y = pb::sin(y);
    return pb::sum(y);
  };
  const std::size_t before = pb::memory_use().live;
  pb::reset_peak_memory();
  chain();
  CHECK(pb::memory_use().peak < before + 3 * each);
  pb::Tape tape;
  const Floats loss = chain();
  CHECK(pb::memory_use().live > before + 19 * each);
  tape.backward(loss, {.on_ready = [&](auto&&...) { CHECK(pb::memory_use().live < before + 2 * each); }});
  CHECK(pb::memory_use().peak < before + 22 * each);
}

TEST_CASE("steps of random lengths hold at most twice the largest step's peak") {
  pb::release_memory();
  const std::size_t held_before = pb::memory_use().held;
  const Floats w = Floats::ones({64});
  w.set_requires_grad();
  pb::Rng lengths(7);
  pb::poison_new_memory(false);
  std::size_t most_held = 0;
  for (int step = 0; step < 10'000; ++step) {
    // Mostly short, with a long one now and then.
    const pb::Index length = 1 + lengths.below(step % 100 == 99 ? 20'000 : 100);
    pb::Tape tape;
    tape.backward(pb::sum(Floats::ones({length, 64}) * w * w));
    most_held = std::max(most_held, pb::memory_use().held);
  }
  pb::poison_new_memory(true);
  CHECK(most_held - held_before <= 2 * pb::memory_use().peak);
}

TEST_CASE("gradients of 16-bit tensors add up in float") {
  const auto x = leaf<pb::bfloat16>({}, {1});
  pb::Tape tape;
  Floats total = Floats::zeros({});
  for (int i = 0; i < 1024; ++i) total = total + pb::cast<float>(x * x);
  const Floats gradient = tape.backward(total)[x];
  CHECK(gradient.item() == 2048);
}

TEST_CASE("Gradients is a value with lookup, iteration, union and scaling") {
  const Floats a = leaf({2}, {1, 2}), b = leaf({2}, {3, 4}), c = leaf({2}, {5, 6});
  const auto of_product = [](const Floats& x, const Floats& y) {
    pb::Tape tape;
    return tape.backward(pb::sum(x * y));
  };
  const pb::Gradients first = of_product(a, b), second = of_product(b, c);
  CHECK(!first.contains(c));
  CHECK_FAILS_WITH("the tape saw no path from it", first[c]);
  CHECK_FAILS_WITH("needs set_requires_grad()", first[Floats::ones({2})]);

  pb::Gradients all = first;
  all += second;
  all *= 10;
  all += all;
  CHECK(near(all[a], {60, 80}));
  CHECK(near(all[b], {120, 160}));
  CHECK(near((all / 20)[c], {3, 4}));
  CHECK(near(first[a], {3, 4}));
  CHECK(near(first[b], {1, 2}));
  CHECK(near(second[c], {3, 4}));
  std::vector<pb::TensorId> ids;
  for (const auto& [id, gradient] : all) ids.push_back(id);
  CHECK((ids == std::vector{a.id(), b.id(), c.id()}));
  CHECK_FAILS_WITH("cannot have a gradient of shape [3]", all.set(a, Floats::ones({3})));
}

TEST_CASE("returned gradients share memory with nothing") {
  const Floats a = leaf({2}, {1, 2}), b = leaf({2}, {3, 4}), dy = Floats::ones({2});
  pb::Tape tape;
  const pb::Gradients gradients = tape.backward(a + b, dy);
  gradients[a].assign(Floats::zeros({}));
  CHECK(near(gradients[b], {1, 1}));
  CHECK(near(dy, {1, 1}));
}

TEST_CASE("ids are never reused, on any thread") {
  const auto make_ids = [] {
    std::vector<pb::TensorId> ids(3000);
    std::ranges::generate(ids, [] { return Floats::empty({}).id(); });
    return ids;
  };
  auto elsewhere = std::async(std::launch::async, make_ids);
  std::set<pb::TensorId> all;
  for (const auto& ids : {make_ids(), elsewhere.get()}) all.insert(ids.begin(), ids.end());
  CHECK(all.size() == 6000);
}

TEST_CASE("threads read one model on tapes of their own, and free each other's tensors") {
  const Floats w = leaf({2}, {1, 2});
  const pb::Tape unrelated;
  std::vector<std::future<Floats>> results;
  results.reserve(8);
  for (int thread = 0; thread < 8; ++thread)
    results.push_back(std::async(std::launch::async, [&w, thread] {
      pb::Gradients total;
      for (int i = 0; i < 200; ++i) {
        pb::Tape tape;
        total += tape.backward(pb::sum(w * w * thread));
      }
      return total[w];
    }));
  for (double thread = 0; auto& result : results) {
    CHECK(near(result.get(), {400 * thread, 800 * thread}));
    ++thread;
  }
  CHECK(unrelated.steps().empty());
}

TEST_CASE("a result that is live on another thread's tape is an error") {
  const Floats w = leaf({}, {3});
  pb::Tape tape;
  const Floats y = w * w;
  const auto elsewhere = [](const std::function<void()>& f) { std::async(std::launch::async, f).get(); };
  CHECK_FAILS_WITH("live on another thread's tape", elsewhere([&] { y * 2; }));
  CHECK_FAILS_WITH("live on another thread's tape", elsewhere([&] { pb::Tape().watch(y); }));
  CHECK_FAILS_WITH("belongs to the thread that opened it", elsewhere([&] { tape.backward(y); }));
  CHECK_NOTHROW(elsewhere([&] { pb::detach(y) * 2; }));
  CHECK(near(tape.backward(y)[w], {6}));
  CHECK_NOTHROW(elsewhere([&] { y * 2; }));
}

TEST_CASE("a result is live until the last tape that recorded it closes") {
  const Floats w = leaf({}, {3});
  for (std::size_t last = 0; last < 3; ++last) {
    std::array<std::optional<pb::Tape>, 3> tapes;
    for (auto& tape : tapes) tape.emplace();
    const Floats y = w * 2;
    const pb::Tape later;
    const auto use_elsewhere = [&] { std::async(std::launch::async, [&] { y * 2; }).get(); };
    for (std::size_t i = 0; i < 3; ++i)
      if (i != last) tapes[i].reset();
    CHECK_FAILS_WITH("live on another thread's tape", use_elsewhere());
    tapes[last].reset();
    CHECK_NOTHROW(use_elsewhere());
  }
}

TEST_CASE("gradients flow through the clone of a result or a watched tensor, and a leaf's clone is a new leaf") {
  const Floats x = leaf({}, {3}), watched = Floats::ones({});
  pb::Tape tape;
  tape.watch(watched);
  const Floats twin = pb::clone(x);
  const pb::Gradients gradients = tape.backward(x + pb::clone(x * x) + twin * 10 + pb::clone(watched) * 4);
  CHECK(near(gradients[x], {7}));
  CHECK(near(gradients[twin], {10}));
  CHECK(near(gradients[watched], {4}));
}

TEST_CASE("a tape that opens between a forward pass and its backward pass sees the leaf that the slope depends on") {
  const Floats x = leaf({}, {0.5});
  pb::Tape inner;
  const Floats y = pb::exp(x);
  pb::Tape outer;
  CHECK(near(outer.backward(inner.backward(y)[x])[x], {std::exp(0.5)}));
}

TEST_CASE("exp's gradient does not depend on what is later written over its output") {
  const Floats x = leaf({}, {0.5});
  pb::Tape tape;
  Floats y = pb::exp(x);
  *y.data() = 0;
  CHECK(near(tape.backward(y)[x], {std::exp(0.5)}));
}

TEST_CASE("map takes a closure that has been in a tuple") {
  const std::tuple held([scale = 3.0F](auto a) { return a * scale; });
  CHECK(near(pb::map(std::get<0>(held), Floats::ones({})), {3}));
}

TEST_CASE("a generator's streams are repeatable and differ from it and from each other") {
  pb::Rng rng(5);
  CHECK(rng.split(1) == rng.split(1));
  CHECK(rng == pb::Rng(5));
  const std::set<double> firsts{rng.split(0).uniform(), rng.split(1).uniform(), rng.split(0).split(0).uniform(),
                                rng.uniform(), rng.split(0).uniform()};
  CHECK(firsts.size() == 5);
  CHECK_FAILS_WITH("the bound must be positive", rng.below(0));
}

TEST_CASE("the generator is Philox4x32-10") {
  // The known answer for a zero counter and key, from the Random123 library.
  CHECK((pb::RandomKey{}.words(0) == std::array<std::uint32_t, 4>{0x6627e8d5, 0xe169c58d, 0xbc57ac4c, 0x9b00dbd8}));
}

}  // namespace testing::tape_rules
