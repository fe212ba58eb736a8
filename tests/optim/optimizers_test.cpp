#include <fstream>
#include <nlohmann/json.hpp>
#include <pullback/optim/adagrad.hpp>
#include <pullback/optim/adam.hpp>
#include <pullback/optim/loss_scaler.hpp>
#include <pullback/optim/muon.hpp>
#include <pullback/optim/rms_prop.hpp>
#include <pullback/optim/sgd.hpp>
#include <tests/support/check.hpp>

namespace testing::optimizers {

constexpr pb::Index steps = 100;
constexpr double infinity = std::numeric_limits<double>::infinity();

std::vector<double> from_pytorch(const std::string& name) {
  static const auto all = nlohmann::json::parse(std::ifstream(PULLBACK_SOURCE_DIR "/tests/reference/optimizers.json"));
  return all.at(name).get<std::vector<double>>();
}

/// The same numbers as `wave` in optimizers.py.
template <class T = float>
pb::Tensor<T> wave(const pb::Shape& shape, double frequency, double phase) {
  std::vector<double> values(pb::to_size(shape.product()));
  for (std::size_t i = 0; i < values.size(); ++i) values[i] = std::sin(static_cast<double>(i * i) * frequency + phase);
  return pb::Tensor<T>::from(shape, values);
}

template <class T = float>
struct Problem {
  std::vector<pb::Tensor<T>> tensors;

  explicit Problem(const std::vector<pb::Shape>& shapes = {{3, 6}, {5}}) {
    for (const pb::Shape& shape : shapes) {
      tensors.push_back(wave<T>(shape, 0.7, static_cast<double>(tensors.size())));
      tensors.back().set_requires_grad();
    }
  }

  void visit(auto&& member) { member("w", tensors); }

  pb::Gradients gradients(pb::Index step, std::size_t count = 2) const {
    using W = pb::Work<T>;
    pb::Gradients all;
    for (std::size_t i = 0; i < count; ++i) {
      const double phase = static_cast<double>(i) + 0.1 * static_cast<double>(step);
      all.set(tensors[i], pb::cast<W>(tensors[i]) + wave<W>(tensors[i].shape(), 0.3, phase));
    }
    return all;
  }

  void train(pb::Optimizer<>& optimizer, pb::Index until = steps) const {
    while (optimizer.steps() < until) optimizer.step(gradients(optimizer.steps()));
  }

  pb::Tensor<T> values() const { return pb::concat({pb::flatten(tensors[0]), pb::flatten(tensors[1])}); }
};

template <class Optimizer>
void check_follows(const std::string& name, const typename Optimizer::Options& options = {},
                   const pb::OptimizerOptions& shared = {}) {
  INFO(name);
  const Problem<double> exact;
  const Problem<float> single;
  Optimizer first(pb::parameters(exact), options, shared), second(pb::parameters(single), options, shared);
  exact.train(first), single.train(second);
  CHECK(near(exact.values(), from_pytorch(name), 1e-10));
  CHECK(near(single.values(), from_pytorch(name), 1e-5));
}

template <class M>
bool same_state(const M& a, const M& b) {
  const auto equal = [](const pb::NamedTensor& x, const pb::NamedTensor& y) { return x.name == y.name && same(x, y); };
  return std::ranges::equal(pb::state(a), pb::state(b), equal);
}

void load(const pb::NamedTensors& from, const pb::NamedTensors& to) {
  for (std::size_t i = 0; i < from.size(); ++i)
    pb::BackendTraits<pb::Cpu>::copy(from[i].tensor.view(), to.at(i).tensor.view_for_writing());
}

template <class T>
pb::Gradients uniform_gradient(const pb::Tensor<T>& x, pb::Work<T> value) {
  pb::Gradients gradients;
  gradients.set(x, pb::Tensor<pb::Work<T>>::full(x.shape(), value));
  return gradients;
}

TEST_CASE("each optimizer follows PyTorch's for 100 steps") {
  check_follows<pb::Sgd<>>("sgd");
  check_follows<pb::Sgd<>>("sgd momentum", {.lr = 0.02, .momentum = 0.9, .dampening = 0.2, .weight_decay = 0.1});
  check_follows<pb::Sgd<>>("sgd nesterov", {.lr = 0.02, .momentum = 0.8, .nesterov = true});
  check_follows<pb::Adam<>>("adam");
  check_follows<pb::Adam<>>("adam amsgrad",
                            {.lr = 0.02, .betas = {0.8, 0.9}, .eps = 1e-3, .weight_decay = 0.1, .amsgrad = true});
  check_follows<pb::AdamW<>>("adamw");
  check_follows<pb::AdamW<>>("adamw recipe", {.lr = 0.03, .weight_decay = 0.1},
                             {.decay_only = pb::is_matrix,
                              .schedule = pb::WarmupCosine{.warmup = 10, .total = 100, .floor = 0.1},
                              .clip_norm = 3,
                              .clip_value = 0.8});
  check_follows<pb::RmsProp<>>("rms_prop");
  check_follows<pb::RmsProp<>>("rms_prop centered",
                               {.lr = 0.003, .alpha = 0.9, .weight_decay = 0.1, .momentum = 0.5, .centered = true});
  check_follows<pb::Adagrad<>>("adagrad");
  check_follows<pb::Adagrad<>>("adagrad decay",
                               {.lr = 0.1, .lr_decay = 0.05, .weight_decay = 0.1, .initial_accumulator_value = 0.5});
}

TEST_CASE("Muon follows PyTorch's for 100 steps") {
  const auto trained = []<class T>(T, const pb::MuonOptions& options) {
    const Problem<T> problem({{3, 6}, {5, 2}});
    pb::Muon optimizer(pb::parameters(problem), options);
    problem.train(optimizer);
    return problem.values();
  };
  CHECK(near(trained(double{}, {.lr = 0.02}), from_pytorch("muon exact"), 1e-9));
  const pb::MuonOptions plain{
      .lr = 0.02, .momentum = 0.8, .nesterov = false, .ns_steps = 3, .scaling = pb::MuonScaling::MatchRmsAdamW};
  CHECK(near(trained(double{}, plain), from_pytorch("muon exact plain"), 1e-9));
  // Parameters move by up to 0.1 here, in directions that both sides compute in bfloat16.
  CHECK(near(trained(float{}, {}), from_pytorch("muon"), 1e-3));
}

TEST_CASE("Muon takes a stack as its separate matrices") {
  const auto stack = wave<double>({2, 4, 3}, 0.7, 0), last = pb::copy(pb::select(stack, 0, 1));
  const auto slopes = wave<double>({2, 4, 3}, 0.3, 1);
  pb::Gradients gradients;
  gradients.set(stack, slopes), gradients.set(last, pb::select(slopes, 0, 1));
  pb::Muon(pb::state(std::vector{stack, last}), {.lr = 0.1, .stacked = true}).step(gradients);
  CHECK(close(pb::select(stack, 0, 1), last, 1e-12));
  CHECK_FAILS_WITH("but 'w.1' is [5]", pb::Muon(pb::parameters(Problem())));
}

TEST_CASE("groups have their own options, and are clipped together") {
  const Problem<double> fused, apart;
  const auto make = [](const Problem<double>& problem, const pb::OptimizerOptions& shared) {
    const auto [matrices, rest] = pb::partition(pb::parameters(problem), pb::is_matrix);
    pb::AdamW optimizer(matrices, {.lr = 0.01}, shared);
    optimizer.add_group(rest, {.lr = 0.05, .betas = {0.5, 0.6}});
    return optimizer;
  };
  pb::AdamW<> clipping = make(fused, {.clip_norm = 3, .clip_value = 0.8}), plain = make(apart, {});
  for (pb::Index step = 0; step < steps; ++step) {
    pb::Gradients gradients = apart.gradients(step);
    CHECK(clipping.step(fused.gradients(step)) == doctest::Approx(pb::clip_by_norm(gradients, 3)));
    pb::clip_by_value(gradients, 0.8);
    plain.step(gradients);
  }
  CHECK(near(fused.values(), from_pytorch("adamw groups"), 1e-10));
  CHECK(near(apart.values(), from_pytorch("adamw groups"), 1e-10));
  plain.set_group_lr(1, 0.5);
  CHECK((plain.lr(0) == 0.01 && plain.lr(1) == 0.5));
  CHECK_FAILS_WITH("no group 2", plain.lr(2));
}

TEST_CASE("each schedule follows PyTorch's for 100 steps") {
  const auto follows = [](const std::string& name, const pb::Schedule& schedule) {
    std::vector<double> factors(steps);
    for (pb::Index step = 0; step < steps; ++step) factors[pb::to_size(step)] = schedule(step);
    return near(pb::Tensor<double>::from({steps}, factors), from_pytorch(name), 1e-10);
  };
  CHECK(follows("warmup cosine", pb::WarmupCosine{.warmup = 10, .total = 100, .floor = 0.1}));
  CHECK(follows("warmup polynomial", pb::WarmupPolynomial{.warmup = 5, .total = 80, .power = 2}));
  CHECK(follows("linear ramp", pb::LinearRamp{.from = 0.9, .to = 0.2, .steps = 60}));
  CHECK(follows("step decay", pb::StepDecay{.every = 30, .gamma = 0.5}));
  CHECK(follows("exponential decay", pb::StepDecay{.gamma = 0.97}));
  CHECK(follows("multi-step decay", pb::MultiStepDecay{.milestones = {10, 40, 40, 77}, .gamma = 0.5}));
  CHECK(follows("cosine restarts", pb::CosineRestarts{.period = 7, .growth = 2, .floor = 0.1}));
  CHECK(follows("even restarts", pb::CosineRestarts{.period = 30}));
  CHECK(follows("one cycle", pb::OneCycle{.total = steps}));
  CHECK(pb::WarmupInverseSqrt{.warmup = 4}(15) == 0.5);
  CHECK(pb::WarmupPolynomial{.warmup = 2, .hold = 4, .total = 10, .floor = 0.5}(8) == 0.75);
  CHECK(pb::WarmupCosine{.warmup = 10, .total = 20, .floor = 0.25}(1000) == 0.25);
  CHECK_FAILS_WITH("total must be at least 1", pb::WarmupCosine{.warmup = 10}(0));
  CHECK_FAILS_WITH("warmup must be at least 0", pb::WarmupCosine{.warmup = -1, .total = 5}(0));
  CHECK_FAILS_WITH("hold must be at least 0", pb::WarmupPolynomial{.hold = -1, .total = 5}(0));
  CHECK_FAILS_WITH("the step must be at least 0", pb::StepDecay{}(-1));
}

TEST_CASE("a missing gradient is an error that names the parameter, unless allowed or frozen") {
  const Problem<double> problem;
  pb::AdamW strict(pb::parameters(problem));
  CHECK_FAILS_WITH("adamw: the parameter 'w.1' got no gradient", strict.step(problem.gradients(0, 1)));

  pb::AdamW lenient(pb::parameters(problem), {.lr = 0.01}, {.allow_missing = true});
  for (pb::Index step = 0; step < steps; ++step) lenient.step(problem.gradients(step, step % 3 == 0 ? 1 : 2));
  CHECK(near(problem.values(), from_pytorch("adamw missing"), 1e-10));

  problem.tensors[1].set_requires_grad(false);
  CHECK_NOTHROW(strict.step(problem.gradients(0, 1)));
}

TEST_CASE("a gradient that is not finite changes nothing") {
  const Problem<> problem({{3, 6}, {40'000}}), twin = pb::clone(problem);
  pb::AdamW optimizer(pb::parameters(problem), {}, {.clip_value = 1}),
      other(pb::parameters(twin), {}, {.clip_value = 1});
  problem.train(optimizer, 2), twin.train(other, 2);
  for (const float bad : {NAN, INFINITY, -INFINITY}) {
    pb::Gradients gradients = problem.gradients(2);
    gradients[problem.tensors[1]].data()[39'999] = bad;
    pb::clip_by_value(gradients, 1);
    CHECK(!std::isfinite(pb::clip_by_norm(gradients, 1)));
    CHECK_FAILS_WITH("the gradient of 'w.1' is not finite at step 2", optimizer.step(gradients));
    CHECK(!optimizer.try_step(gradients));
    CHECK((same_state(problem, twin) && same_state(optimizer, other)));
  }
}

TEST_CASE("huge gradients are finite, and Adam recovers from them") {
  const auto w = leaf({2}, {0, 0});
  pb::Gradients gradients;
  gradients.set(w, pb::Tensor<>::from({2}, {3e30F, 4e30F}));
  CHECK(pb::Sgd(pb::parameters(w), {.lr = 1}, {.clip_norm = 1}).step(gradients) == doctest::Approx(5e30));
  CHECK(near(w, {-0.6, -0.8}));
  CHECK(pb::gradient_norm(uniform_gradient(leaf<double>({4}, {0, 0, 0, 0}), 1e300)) == doctest::Approx(2e300));

  pb::Adam adam(pb::parameters(w));
  adam.step(gradients);
  for (const pb::NamedTensor& x : pb::state(adam)) CHECK(std::isfinite(values_of(x).front()));
}

TEST_CASE("a step is not recorded, ignores others' gradients, and invalidates what was saved") {
  const auto w = leaf({}, {3}), foreign = leaf({}, {1});
  pb::Sgd optimizer(pb::parameters(w), {.lr = 1});
  pb::Tape tape;
  const auto y = w * w;
  optimizer.step(uniform_gradient(w, -2) + uniform_gradient(foreign, NAN));
  CHECK((w.item() == 5 && foreign.item() == 1));
  CHECK_FAILS_WITH("has been written to since", tape.backward(y));
}

TEST_CASE("strided, tied, empty and mixed parameters are each updated once") {
  const auto whole = pb::Tensor<>::zeros({3, 4}), columns = pb::slice(whole, 1, 0, 4, 2);
  const auto exact = leaf<double>({1}, {1});
  const auto none = leaf({0}, {});
  columns.set_requires_grad();
  pb::Sgd optimizer(pb::parameters(std::vector{columns, columns, none}), {.lr = 1});
  optimizer.add_group(pb::parameters(std::vector{exact}), {.lr = 0.5});
  pb::Gradients gradients = uniform_gradient(exact, 1) + uniform_gradient(none, 1);
  gradients.set(columns, pb::expand(pb::Tensor<>::from({2}, {1, 2}), {3, 2}));
  CHECK(optimizer.step(gradients) == doctest::Approx(4));
  CHECK(near(whole, {-1, 0, -2, 0, -1, 0, -2, 0, -1, 0, -2, 0}));
  CHECK(exact.item() == 0.5);
  CHECK(pb::state(optimizer).back().name == "state.0'.step");
}

TEST_CASE_TEMPLATE("16-bit parameters lose no updates, and can be assigned to", T, pb::bfloat16, pb::half) {
  const auto w = pb::Tensor<T>::ones({19});
  w.set_requires_grad();
  pb::Sgd optimizer(pb::parameters(w), {.lr = 1e-4});
  const pb::Gradients gradients = uniform_gradient(w, 1);
  for (int i = 0; i < 1000; ++i) optimizer.step(gradients);
  CHECK(near(w, std::vector(19, 0.9), 2e-3));
  pb::slice(pb::detach(w), 0, 18).assign(pb::Tensor<>::full({}, 4));
  for (int i = 0; i < 1000; ++i) optimizer.step(gradients);
  CHECK(near(pb::slice(w, 0, 17), {0.8, 3.9}, 2e-3));
}

TEST_CASE("writing into the state resumes a run bit for bit") {
  const auto make = [](const Problem<pb::bfloat16>& problem) {
    return pb::AdamW(pb::parameters(problem), {}, {.schedule = pb::WarmupCosine{.warmup = 3, .total = 10}});
  };
  const Problem<pb::bfloat16> whole, resumed;
  pb::AdamW<> first = make(whole), second = make(resumed);
  first.set_lr(0.02);
  whole.train(first, 5);
  load(pb::state(first), pb::state(second));
  load(pb::state(whole), pb::state(resumed));
  whole.train(first, 10), resumed.train(second, 10);
  CHECK((same_state(whole, resumed) && same_state(first, second)));
}

TEST_CASE("a step gives the same bits at any thread count") {
  const Problem<> serial({{300, 701}, {50'001}}), parallel = pb::clone(serial);
  const int before = pb::num_threads();
  for (const Problem<>* problem : {&serial, &parallel}) {
    pb::set_num_threads(problem == &serial ? 1 : 3);
    pb::AdamW optimizer(pb::parameters(*problem), {}, {.clip_norm = 1});
    problem->train(optimizer, 3);
  }
  pb::set_num_threads(before);
  CHECK(same_state(serial, parallel));
}

TEST_CASE("moments skip the subnormals, and the caller keeps its floating-point mode") {
  const auto w = leaf({1}, {1});
  pb::Adam optimizer(pb::parameters(w), {.betas = {0.5, 0.5}});
  const pb::NamedTensor square = pb::state(optimizer).back();
  optimizer.step(uniform_gradient(w, 1));
  for (int i = 0; i < 135; ++i) optimizer.step(uniform_gradient(w, 0));
  CHECK(square.name == "state.exp_avg_sq");
  CHECK(std::fpclassify(pb::Tensor<>(square.tensor).item()) != FP_SUBNORMAL);
  const volatile float least = std::numeric_limits<float>::min();
  CHECK(std::fpclassify(least / 2) == FP_SUBNORMAL);
}

TEST_CASE("the loss scale follows PyTorch's, and skipped steps change nothing") {
  const auto w = leaf<double>({}, {0});
  pb::Sgd optimizer(pb::parameters(w), {.lr = 1});
  pb::LossScaler scaler({.growth_interval = 4});
  std::vector<double> scales;
  for (pb::Index step = 0; step < steps; ++step) {
    const bool overflows = step % 7 == 6 || step % 11 == 0;
    pb::Tape tape;
    const auto norm = scaler.step(optimizer, tape.backward(scaler.scale(w * (overflows ? infinity : 1))));
    CHECK(norm == (overflows ? std::nullopt : std::optional(1.0)));
    scales.push_back(scaler.value());
  }
  CHECK(scales == from_pytorch("loss scales"));
  CHECK(w.item() == -static_cast<double>(optimizer.steps()));

  pb::LossScaler hopeless({.initial_scale = 2, .min_scale = 1});
  CHECK(!hopeless.step(optimizer, uniform_gradient(w, infinity)));
  CHECK_FAILS_WITH("is not finite", hopeless.step(optimizer, uniform_gradient(w, infinity)));
}

TEST_CASE("optimizers refuse bad options and parameters") {
  const pb::NamedTensors all = pb::parameters(Problem());
  CHECK_FAILS_WITH("lr must be finite and not negative, but is -1", pb::Sgd(all, {.lr = -1}));
  CHECK_FAILS_WITH("nesterov needs momentum", pb::Sgd(all, {.nesterov = true}));
  CHECK_FAILS_WITH("betas must be at least 0 and below 1, but is 1", pb::Adam(all, {.betas = {0.9, 1}}));
  CHECK_FAILS_WITH("eps must be positive", pb::Adam(all, {.eps = 0}));
  CHECK_FAILS_WITH("clip_norm must be positive", pb::Adam(all, {}, {.clip_norm = 0}));
  CHECK_FAILS_WITH("'w.0' is given twice", pb::Adam(all).add_group(all, {}));
  const auto whole = pb::Tensor<>::zeros({4});
  CHECK_NOTHROW(pb::Adam(pb::state(pb::chunk<2>(pb::flip(whole, 0), 0))));
  const auto none = pb::Tensor<>::zeros({0}), other = pb::Tensor<>::zeros({0});
  CHECK_NOTHROW(pb::Adam(pb::state(std::vector{none, whole, other})));
  CHECK_FAILS_WITH("is given twice", pb::Adam(pb::state(std::vector{none, other, whole, none})));
  CHECK_FAILS_WITH("'1' and '0' overlap", pb::Adam(pb::state(std::vector{pb::slice(whole, 0, 3), pb::flip(whole, 0)})));
  pb::Adam damaged(all);
  pb::Tensor<std::int64_t>(pb::state(damaged).front().tensor).data()[0] = -1;
  CHECK_FAILS_WITH("a step count of -1", damaged.step({}));
  CHECK_FAILS_WITH("holds int32", pb::Adam(pb::state(pb::Tensor<std::int32_t>::zeros({1}))));
  CHECK_FAILS_WITH("there are no parameters", pb::Adam(pb::NamedTensors()).step({}));
}

}  // namespace testing::optimizers
