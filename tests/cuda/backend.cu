// What the op tests do not reach: sizes that take several passes or tiles, late errors, and the device's own features.
// The CPU backend gives the expected values.
#include <pullback/ops/dropout.hpp>
#include <pullback/optim/adam.hpp>
#include <tests/cuda/transfers.hpp>
#include <tests/docs/cuda.hpp>

namespace testing::cuda_backend {

using Ids = pb::Tensor<std::int32_t>;

pb::Rng rng(1);

Ids random_ids(const pb::Shape& shape, double end) { return pb::cast<std::int32_t>(pb::uniform(shape, rng, 0, end)); }

TEST_CASE("transfers of any size keep every value") {
  for (const Index size : {0, 1, 1000, 1001, 5'000'000}) {
    const auto x = pb::normal({size}, rng);
    CHECK(same(down(up(x)), x));
  }
  const auto large = pb::Tensor<std::int64_t>::full({3}, (Index{1} << 60) + 1);
  CHECK(pb::flip(up(large), 0).to_vector() == large.to_vector());
  const auto x = leaf({1}, {1});
  const pb::Tape tape;
  CHECK_FAILS_WITH("a transfer is not recorded", up(x));
}

TEST_CASE("a key gives the same random numbers as on the CPU") {
  const pb::RandomKey key{5, 7};
  CHECK(same(down(pb::detail::unit_uniform<float, Cuda>({1023}, key)),
             pb::detail::unit_uniform<float, pb::Cpu>({1023}, key)));
  CHECK(same(down(pb::detail::unit_uniform<double, Cuda>({33}, key)),
             pb::detail::unit_uniform<double, pb::Cpu>({33}, key)));
}

TEST_CASE("reductions of several passes") {
  const auto x = pb::uniform({70, 3, 9001}, rng);
  for (const pb::Axes& axes : {pb::Axes(), pb::Axes(0), pb::Axes(2), pb::Axes{0, 2}, pb::Axes{0, 1}}) {
    check_alike(1e-5, [&](const auto& v) { return pb::sum(v, axes); }, x);
    check_alike(0, [&](const auto& v) { return pb::max(pb::flip(pb::transpose(v), 1), axes); }, x);
  }
}

TEST_CASE("short and long rows sort stably") {
  for (const Index width : {256, 257, 3000}) {
    auto x = pb::cast<float>(random_ids({3, width}, 50)) - 25;
    x.data()[1] = NAN, x.data()[2] = -0.0F, x.data()[5] = -INFINITY, x.data()[7] = -NAN;
    for (const pb::Order order : {pb::Order::Ascending, pb::Order::Descending})
      check_alike(0, [&](const auto& v) { return pb::top_k_indices(v, width - 1, 1, order); }, x);
  }
}

TEST_CASE("repeated indices add up in order") {
  const auto add = [](const auto& x, const auto& ids, const auto& source) { return pb::index_add(x, 0, ids, source); };
  check_alike(0, add, pb::Tensor<>::zeros({9, 33}), random_ids({2000}, 8), pb::normal({2000, 33}, rng));
}

template <class T>
void check_products() {
  const double tolerance = tolerance_of(pb::dtype_of<T>);
  const auto product = [](const auto& a, const auto& b) { return pb::matmul(pb::transpose(a), pb::slice(b, -1, 1)); };
  check_alike(tolerance, product, pb::normal<T>({2, 1, 65, 33}, rng), pb::normal<T>({3, 65, 18}, rng));
  check_alike(tolerance, product, pb::normal<T>({37, 131}, rng), pb::normal<T>({2, 37, 71}, rng));

  // Groups of several tiles, and some with no rows.
  const auto ids = random_ids({500}, 3) * 2;
  const auto x = pb::normal<T>({500, 70}, rng), w = pb::normal<T>({6, 130, 70}, rng),
             dy = pb::normal<T>({500, 130}, rng);
  const auto run = [&]<class B>(B) {
    const auto input = pb::copy_to<B>(x), weight = pb::copy_to<B>(w);
    pb::Tape tape;
    tape.watch(input), tape.watch(weight);
    const auto y = pb::grouped_linear(input, pb::RowGroups<B>(pb::copy_to<B>(ids), 6), weight);
    const pb::Gradients gradients = tape.backward(y, pb::copy_to<B>(dy));
    return std::array<pb::AnyTensor, 3>{down(pb::detach(y)), down(gradients[input]), down(gradients[weight])};
  };
  const auto actual = run(Cuda{}), expected = run(pb::Cpu{});
  for (std::size_t i = 0; i < actual.size(); ++i) CHECK(close(actual[i], expected[i], tolerance));
}

TEST_CASE("dense and grouped products") {
  check_products<float>();
  check_products<pb::bfloat16>();
}

TEST_CASE("a plain lambda runs in map, with its gradient") {
  const auto x = up(pb::Tensor<pb::bfloat16>::from({2}, {1, 3}));
  pb::Tape tape;
  tape.watch(x);
  const auto y = pb::map([](auto v) { return (v * v + 1024) - 1024; }, x);  // rounding between the ops would show
  CHECK(near(down(pb::detach(y)), {1, 9}));
  CHECK(near(down(tape.backward(pb::sum(y))[x]), {2, 6}));
}

template <class I>
constexpr bool indexes_the_device = requires(pb::Tensor<float, Cuda> x, I ids) { pb::gather(x, 0, ids); };
static_assert(indexes_the_device<pb::Tensor<std::int32_t, Cuda>> && !indexes_the_device<Ids>);

TEST_CASE("a bad id is reported once, at the next wait") {
  const auto x = up(pb::Tensor<>::from({2}, {5, 6}));
  const auto ids = up(Ids::from({3}, {1, 1'000'000'000, 0}));
  pb::cuda::check_ids_at_once(false);
  const auto y = pb::index_select(x, 0, ids);
  CHECK_FAILS_WITH("index_select: index 1000000000 at position 1 is out of range for axis 0 of [2]", y.to_vector());
  CHECK(near(down(y), {6, 0, 5}));
  const pb::RowGroups<Cuda> groups(ids, 2);
  CHECK_FAILS_WITH("row 1 has id 1000000000, but the ids here run from 0 to 1", pb::cuda::wait());
  CHECK(near(down(groups.offsets()), {0, 2, 3}));
  pb::cuda::check_ids_at_once();
}

TEST_CASE("AdamW takes the same steps as on the CPU") {
  std::vector<pb::Tensor<>> starts;
  for (Index i = 0; i < 50; ++i) starts.push_back(pb::normal({i == 7 ? 20'001 : i}, rng));
  const auto run = [&]<class B, class T>(B, T) {
    std::vector<pb::Tensor<T, B>> model;
    for (const auto& start : starts) model.emplace_back(pb::copy_to<B>(pb::cast<T>(start))).set_requires_grad();
    pb::AdamW<B> optimizer(pb::parameters(model), {.lr = 0.1}, {.clip_norm = 1});
    std::vector<double> norms;
    for (int step = 0; step < 3; ++step) {
      pb::Tape tape;
      const auto all = pb::concat(model);
      norms.push_back(optimizer.step(tape.backward(pb::sum(all * all))));
      model[3].assign(pb::Tensor<T, B>::ones({}));  // which a master copy must follow
    }
    return std::array<pb::AnyTensor, 2>{down(pb::concat(model)), pb::Tensor<double>::from({3}, norms)};
  };
  const auto check = [&]<class T>(T type) {
    const auto actual = run(Cuda{}, type), expected = run(pb::Cpu{}, type);
    for (std::size_t i = 0; i < actual.size(); ++i) CHECK(close(actual[i], expected[i], tolerance_of(pb::dtype_of<T>)));
  };
  check(float{});
  check(pb::bfloat16{});
}

/// Least squares through dropout, with two groups and a schedule.
struct Trainer {
  using Matrix = pb::Tensor<float, Cuda>;

  pb::Rng generator{3};
  Matrix w = parameter({8, 4}), b = parameter({4}), x = Matrix::ones({5, 8}), loss;
  pb::AdamW<Cuda> optimizer{
      {{"w", w}}, {.lr = 0.1}, {.schedule = pb::WarmupCosine{.warmup = 2, .total = 9}, .clip_norm = 1}};

  Trainer() { optimizer.add_group({{"b", b}}, {.lr = 0.3}); }

  Matrix parameter(const pb::Shape& shape) {
    const Matrix values = up(pb::normal(shape, generator));
    values.set_requires_grad();
    return values;
  }

  pb::Gradients gradients() {
    pb::Tape tape;
    const Matrix y = pb::matmul(pb::dropout(x, 0.5, generator), w) + b;
    loss = pb::sum(y * y);
    return tape.backward(loss);
  }
  void step() { optimizer.step(gradients()); }

  bool equals(const Trainer& other) const {
    const auto equal = [](const pb::AnyTensor& mine, const pb::AnyTensor& theirs) {
      const auto numbers = [](const pb::AnyTensor& any) {
        if (any.body().backend == std::string_view("cpu")) return values_of(any);
        return pb::Tensor<double, Cuda>(pb::Operand<float, Cuda>(pb::Unchecked{}, any).copied(pb::DType::Float64))
            .to_vector();
      };
      return numbers(mine) == numbers(theirs);
    };
    return equal(w, other.w) && equal(b, other.b) && optimizer.steps() == other.optimizer.steps() &&
           std::ranges::equal(pb::state(optimizer), pb::state(other.optimizer), equal);
  }
};

TEST_CASE("a refused step, and those after it, change nothing and throw at the next wait") {
  Trainer trainer, twin;
  trainer.step(), twin.step();
  const pb::Gradients good = twin.gradients();
  pb::Gradients same_good, bad;
  same_good.set(trainer.w, good[twin.w]), same_good.set(trainer.b, good[twin.b]);
  bad = same_good;
  bad.set(trainer.b, up(pb::Tensor<>::from({4}, {1, 2, NAN, 4})));

  trainer.optimizer.step(bad), trainer.optimizer.step(same_good);
  CHECK_FAILS_WITH("adamw: the gradient of 'b' is not finite at step 1", pb::cuda::wait());
  CHECK(trainer.equals(twin));
  CHECK(!trainer.optimizer.try_step(bad));
  CHECK(trainer.equals(twin));

  pb::cuda::check_ids_at_once(false);
  pb::index_select(trainer.x, 0, up(Ids::from({1}, {5})));
  pb::cuda::check_ids_at_once();
  CHECK_FAILS_WITH("out of range", static_cast<double>(trainer.optimizer.step(same_good)));
  CHECK(trainer.optimizer.try_step(same_good) == twin.optimizer.step(good).tensor.item());
  CHECK(trainer.equals(twin));

  using Count = pb::Tensor<std::int64_t, Cuda>;
  const pb::NamedTensors state = pb::state(trainer.optimizer);
  Count(state[0].tensor).assign(Count::full({}, 7));
  CHECK(trainer.optimizer.steps() == 7);
  Count(state[3].tensor).assign(Count::full({}, -4));
  CHECK_FAILS_WITH("a step count of -4", trainer.optimizer.try_step(same_good));
}

TEST_CASE("huge gradients are finite") {
  const auto w = up(pb::Tensor<>::zeros({2}));
  pb::Gradients gradients;
  gradients.set(w, up(pb::Tensor<>::from({2}, {3e30F, 4e30F})));
  CHECK(pb::gradient_norm<Cuda>(gradients) == doctest::Approx(5e30));
  CHECK(pb::AdamW<Cuda>(pb::state(w)).step(gradients) == doctest::Approx(5e30));
}

TEST_CASE("replays of a whole step give the bits of ordinary steps") {
  Trainer plain, replayed;
  const pb::cuda::Graph graph([&] { replayed.step(), replayed.step(); }, replayed.generator);
  CHECK(replayed.equals(plain));
  for (int round = 0; round < 3; ++round) {
    const auto batch = up(pb::normal({5, 8}, rng));
    for (Trainer* each : {&plain, &replayed}) each->x.assign(batch), each->optimizer.set_group_lr(1, 0.1 * round);
    plain.step(), plain.step(), graph.replay();
    CHECK(replayed.equals(plain));
    CHECK(replayed.generator == plain.generator);
    if (round == 0) CHECK(replayed.loss.item() == plain.loss.item());
    if (round == 1) plain.step(), replayed.step();
  }

  replayed.x.assign(replayed.x * NAN);
  graph.replay();
  CHECK_FAILS_WITH("'w' is not finite at step 7", pb::cuda::wait());
  CHECK(replayed.equals(plain));

  pb::Tape tape;
  const auto stale = pb::sum(replayed.w * replayed.w);
  replayed.x.assign(plain.x);
  graph.replay();
  CHECK_FAILS_WITH("has been written to since", tape.backward(stale));
}

TEST_CASE("a graph refuses to wait, and to repeat random numbers") {
  Trainer trainer, twin;
  CHECK_FAILS_WITH("cannot wait", pb::cuda::Graph([&] { trainer.step(), trainer.loss.item(); }, trainer.generator));
  CHECK(trainer.generator == twin.generator);
  CHECK_FAILS_WITH("as in Graph(f, rng)", pb::cuda::Graph([&] { trainer.step(); }));
  CHECK(trainer.equals(twin));
}

#ifdef __CUDACC__
TEST_CASE("running out of memory leaves the tensors usable") {
  const auto x = pb::Tensor<float, Cuda>::ones({4});
  CHECK_FAILS_WITH("cannot allocate", pb::Tensor<float, Cuda>::empty({Index{1} << 40}));
  CHECK(pb::sum(x).item() == 4);
}

TEST_CASE("floats keep all their bits in a product unless TF32 is allowed") {
  const auto a = pb::Tensor<float, Cuda>::full({256, 256}, 1 + 0x1p-14F),
             ones = pb::Tensor<float, Cuda>::ones({256, 256});
  CHECK(pb::max(pb::matmul(a, ones)).item() == 256 + 0x1p-6F);
  pb::cuda::allow_tf32();
  CHECK(pb::max(pb::matmul(a, ones)).item() == 256);
  pb::cuda::allow_tf32(false);
}
#endif

}  // namespace testing::cuda_backend
