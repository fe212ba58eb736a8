// An optimizer's step, with no wait. Each pass is one launch over a table of all the tensors, with a team for each
// piece.
#pragma once

#include <cmath>
#include <pullback/backend/cuda/backend.hpp>
#include <pullback/backend/plans/step.hpp>

namespace pullback {
namespace cuda::update {

inline constexpr Index piece_length = most_per_team;

/// A tensor's place among the pieces of all.
struct Extent {
  Index first_piece, size;

  PULLBACK_HOST_DEVICE Index end_piece() const { return first_piece + ceil_div(size, piece_length); }
};

/// Jobs on the device, each with an `extent`.
template <class Job>
struct Jobs {
  const Job* all;
  Index count;

  struct Piece {
    Index job, begin, size;
  };
  PULLBACK_DEVICE Piece operator[](Index piece) const {
    const Index job = first_past(count, [&](Index i) { return all[i].extent.end_piece() > piece; });
    const Index begin = (piece - all[job].extent.first_piece) * piece_length, left = all[job].extent.size - begin;
    return {job, begin, left < piece_length ? left : piece_length};
  }
};

template <class Job>
Index pieces_of(const PoolVector<Job>& jobs) {
  return jobs.empty() ? 0 : jobs.back().extent.end_piece();
}

struct Measured {
  Extent extent;
  Elements elements;
  double whole_norm = -1;
  const Index* updates = nullptr;
  const char* name = nullptr;
};

/// The norm of two norms. It is not finite if either is not.
struct Join {
  PULLBACK_DEVICE double operator()(double a, double b) const { return std::hypot(a, b); }
};

template <class W>
PULLBACK_DEVICE double norm_of_row(const Team& team, const Row& x) {
  const auto scaled_norm = [&](W scale) {
    const W squares = sum_row<W>(team, x.width, [&](Index j) {
      const Quad<W> values = x.quad_at<W>(j);
      return quad_of<W>([&](int k) { return (values[k] * scale) * (values[k] * scale); });
    });
    return std::sqrt(static_cast<double>(squares)) / scale;
  };
  const double plain = scaled_norm(1);
  constexpr auto small = static_cast<W>(pullback::detail::overflow_scale(dtype_of<W>));
  return std::isinf(plain) ? scaled_norm(small) : plain;
}

/// Each tensor's norm, which is finite if all its elements are.
template <class Job>
Table<double> measure(Jobs<Job> jobs, Index pieces) {
  const Table<double> piece_norms(to_size(pieces)), norms(to_size(jobs.count));
  double *const of_piece = piece_norms.data(), *const of_tensor = norms.data();
  for_each_row(pieces, piece_length, [=] PULLBACK_DEVICE(Index i, const Team& team) {
    const auto piece = jobs[i];
    const Row x{jobs.all[piece.job].elements, piece.begin, 1, piece.size};
    const double norm = x.elements.type == DType::Float32 ? norm_of_row<float>(team, x) : norm_of_row<double>(team, x);
    if (team.lane == 0) of_piece[i] = norm;
  });
  for_each_row(jobs.count, piece_length, [=] PULLBACK_DEVICE(Index i, const Team& team) {
    const Job& job = jobs.all[i];
    double norm = 0;
    for (Index piece = job.extent.first_piece + team.lane; piece < job.extent.end_piece(); piece += team.size)
      norm = Join{}(norm, of_piece[piece]);
    norm = team.reduce(norm, Join{});
    if (team.lane == 0) of_tensor[i] = job.whole_norm < 0 ? norm : job.whole_norm;
  });
  return norms;
}

/// Waits.
template <class W>
void norms(std::span<const View> tensors, W scale, double* out) {
  PoolVector<Measured> jobs;
  for (const View x : tensors) jobs.push_back({{pieces_of(jobs), x.size()}, Elements::of(x)});
  const Table<Measured> table(jobs);
  const Table<double> found = measure(Jobs<Measured>{table.data(), std::ssize(jobs)}, pieces_of(jobs));
  download(reinterpret_cast<const std::byte*>(found.data()), out, jobs.size() * sizeof(double));
  for (double& norm : std::span<double>(out, jobs.size())) norm *= scale;
}

/// A copy that outlives every optimizer, as an error that names a parameter may.
inline const char* lasting(std::string_view name) {
  static std::mutex mutex;
  static auto* const names = new std::set<std::string, std::less<>>;
  const std::lock_guard lock(mutex);
  const auto found = names->find(name);
  return (found != names->end() ? found : names->emplace(name).first)->c_str();
}

/// One team finds the first tensor that is wrong, and the norm of all.
struct Judge {
  Jobs<Measured> jobs;
  const double* norms;
  const Index* steps;
  double loss_scale, clip_norm;
  bool must_be_finite;
  Rule rule;
  Fault* fault;
  StepVerdict* verdict;

  PULLBACK_DEVICE void operator()(Index /*row*/, const Team& team) const {
    using pullback::detail::is_step_count;
    double norm = 0;
    Index wrong = jobs.count;
    for (Index i = team.lane; i < jobs.count; i += team.size) {
      norm = Join{}(norm, norms[i]);
      if (i < wrong && !(std::isfinite(norms[i]) && is_step_count(*jobs.all[i].updates))) wrong = i;
    }
    norm = team.reduce(norm, Join{});
    wrong = team.reduce(wrong, Combine{Reduction::Min});
    if (team.lane != 0) return;
    *verdict = StepVerdict::of(norm, loss_scale, clip_norm);
    if (wrong < jobs.count || is_pending(fault)) verdict->is_taken = 0;
    if (wrong == jobs.count) return;
    const Measured& job = jobs.all[wrong];
    Rule broken = rule;
    broken.parameter = job.name;
    if (!is_step_count(*job.updates)) broken.kind = Rule::Kind::StepCount;
    if (must_be_finite || broken.kind == Rule::Kind::StepCount) report(fault, broken, *job.updates, *steps);
  }
};

template <class Plan>
void check(const Plan& plan, StepVerdict* verdict) {
  PoolVector<Measured> measured;
  for (const auto& [gradient, updates, name, whole_norm] : plan.gradients)
    measured.push_back({{pieces_of(measured), gradient.size()},
                        Elements::of(gradient),
                        whole_norm,
                        updates.template as<Index>(),
                        lasting(name)});
  const Table<Measured> table(measured);
  const Jobs<Measured> jobs{table.data(), std::ssize(measured)};
  const Table<double> found = measure(jobs, pieces_of(measured));
  for_each_row(1, piece_length,
               Judge{jobs, found.data(), plan.steps.template as<Index>(), plan.loss_scale, plan.clip_norm,
                     plan.must_be_finite, Rule{Rule::Kind::FiniteGradient}.of(plan.op), fault(), verdict});
}

/// The counts travel as a kernel's arguments: the parameters have changed by now, so nothing may be allocated.
struct Advance {
  std::array<Index*, 480> counts;
  const StepVerdict* verdict;

  PULLBACK_DEVICE void operator()(Index i) const {
    if (verdict->is_taken != 0) ++*counts[to_size(i)];
  }
};

template <class Plan>
void count(const Plan& plan, const StepVerdict* verdict) {
  Advance advance{{plan.steps.template as<Index>()}, verdict};
  std::size_t filled = 1;
  for (const StepGradient& part : plan.gradients) {
    if (filled == advance.counts.size()) for_each(static_cast<Index>(std::exchange(filled, 0)), advance);
    advance.counts[filled++] = part.updates.as<Index>();
  }
  for_each(static_cast<Index>(filled), advance);
}

/// A TensorUpdate as a kernel sees it.
template <class W, class Recipe, std::size_t Moments>
struct Updated {
  using Functor = typename Recipe::Functor;

  Extent extent;
  Recipe recipe;
  std::array<std::byte*, 2 + Moments> inputs{};
  std::array<std::byte*, 1 + Moments> outputs{};
  Elements narrow;

  Updated(Index first_piece, const TensorUpdate<Recipe, Moments>& update)
      : extent{first_piece, update.inputs[0].size()}, recipe(update.rule), narrow(Elements::of(update.narrow)) {
    std::ranges::transform(update.inputs, inputs.begin(), &View::data);
    std::ranges::transform(update.outputs, outputs.begin(), &View::data);
  }

  PULLBACK_DEVICE void run_quad(const Functor& rule, Index j) const {
    const Index left = extent.size - j;
    Quad<W> values[2 + Moments];
    PULLBACK_UNROLL
    for (std::size_t n = 0; n < 2 + Moments; ++n)
      values[n] = Elements{inputs[n], dtype_of<W>}.template get<W>(j, 1, left);
    if (narrow) {
      const Quad<W> seen = narrow.get<W>(j, 1, left), master = values[0];
      values[0] = quad_of<W>([&](int k) { return rounded(master[k]) == seen[k] ? master[k] : seen[k]; });
    }
    PULLBACK_UNROLL
    for (int k = 0; k < quad; ++k) {
      const auto results = apply_at<1 + Moments>(rule, values, k, std::make_index_sequence<2 + Moments>{});
      for (std::size_t n = 0; n < 1 + Moments; ++n) values[n][k] = results[n];
    }
    PULLBACK_UNROLL
    for (std::size_t n = 0; n < 1 + Moments; ++n)
      if (outputs[n] != nullptr) Elements{outputs[n], dtype_of<W>}.set(j, 1, left, values[n]);
    if (narrow) narrow.set(j, 1, left, values[0]);
  }

  PULLBACK_DEVICE W rounded(W x) const {
    return narrow.type == DType::BFloat16 ? convert<W>(convert<Bf16>(x)) : convert<W>(convert<F16>(x));
  }
};

/// The update pass, with all the memory that it needs.
template <class Job>
class Pass {
 public:
  Pass(const PoolVector<Job>& jobs, const StepVerdict* verdict)
      : count_(std::ssize(jobs)), pieces_(pieces_of(jobs)), verdict_(verdict), jobs_(jobs), functors_(jobs.size()) {}

  void run() const {
    using Functor = typename Job::Functor;
    const Jobs<Job> jobs{jobs_.data(), count_};
    const StepVerdict* const verdict = verdict_;
    Functor* const functors = functors_.data();
    for_each(count_, [=] PULLBACK_DEVICE(Index i) {
      if (verdict->is_taken != 0) functors[i] = jobs.all[i].recipe();
    });
    for_each_row(pieces_, piece_length, [=] PULLBACK_DEVICE(Index i, const Team& team) {
      if (verdict->is_taken == 0) return;
      const auto piece = jobs[i];
      const Job job = jobs.all[piece.job];  // copies, which no store can alias
      const Functor rule = functors[piece.job];
      for_each_quad(team, piece.size, [&](Index j) { job.run_quad(rule, piece.begin + j); });
    });
  }

 private:
  Index count_, pieces_;
  const StepVerdict* verdict_;
  Table<Job> jobs_;
  Table<typename Job::Functor> functors_;
};

}  // namespace cuda::update

/// For `gradient_norm` alone, as optimizers take the StepPlan.
template <>
struct Fused<UpdatePlan, Cuda> {
  template <Wide W>
  static constexpr auto norms = cuda::update::norms<W>;
};

template <>
struct Fused<StepPlan, Cuda> {
  template <std::same_as<StepPlan> Plan>  // so that only a program with an optimizer compiles the kernels
  static void check(const Plan& plan, StepVerdict* verdict) {
    cuda::update::check(plan, verdict);
  }
  template <std::same_as<StepPlan> Plan>
  static void count(const Plan& plan, const StepVerdict* verdict) {
    cuda::update::count(plan, verdict);
  }

  template <Wide W, class Recipe, std::size_t Moments>
  static auto prepare(std::span<const TensorUpdate<Recipe, Moments>> updates, const StepVerdict* verdict) {
    PoolVector<cuda::update::Updated<W, Recipe, Moments>> jobs;
    for (const auto& update : updates) jobs.emplace_back(cuda::update::pieces_of(jobs), update);
    return cuda::update::Pass(jobs, verdict);
  }

  template <class T, class Fill>
  static cuda::Refreshed<T> refreshed(std::size_t count, const Fill& fill) {
    return {count, fill};
  }

  static Index errors_thrown() { return cuda::late_errors; }
};

}  // namespace pullback
