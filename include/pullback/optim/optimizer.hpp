// What all optimizers share: groups, state, and a step that checks everything before it changes anything.
#pragma once

#include <pullback/core/fingerprint.hpp>
#include <pullback/optim/clip.hpp>
#include <pullback/optim/slots.hpp>
#include <pullback/optim/step_clock.hpp>

namespace pullback {

/// The options that hold for all of an optimizer's groups.
struct OptimizerOptions {
  static constexpr double no_limit = std::numeric_limits<double>::infinity();

  Selector decay_only{};         // the parameters that weight decay applies to, such as `is_matrix`; by default all
  Schedule schedule{};           // multiplies every learning rate
  double clip_norm = no_limit;   // of all the optimizer's gradients together
  double clip_value = no_limit;  // of each element, after `clip_norm`
  bool allow_missing = false;    // passes over a parameter that has no gradient, instead of throwing
};

/// A number that a device may still be computing. Reading it as a double waits.
template <class B>
struct Awaited {
  Tensor<double, B> tensor;

  operator double() const { return tensor.item(); }
};

/// Any optimizer on backend B.
template <class B = Cpu>
class Optimizer {
 public:
  using Norm = std::conditional_t<detail::QueuesSteps<B>, Awaited<B>, double>;

  Optimizer(const Optimizer&) = delete;
  Optimizer& operator=(const Optimizer&) = delete;
  virtual ~Optimizer();

  /// Updates every parameter, or throws and changes nothing. Returns the gradients' norm before clipping.
  /// `loss_scale` is a factor in the gradients that is to be taken out. A GPU's step waits for nothing: there, a
  /// gradient that is not finite throws at the next wait, and no step is taken until then.
  Norm step(const Gradients& gradients, double loss_scale = 1) { return *run(gradients, loss_scale, true); }

  /// As `step`, but where a gradient is not finite it returns nothing instead of throwing.
  std::optional<double> try_step(const Gradients& gradients, double loss_scale = 1) {
    return run(gradients, loss_scale, false);
  }

  /// The number of steps taken, which is what the schedule is called with.
  Index steps() const { return clock_.steps(); }

  std::size_t group_count() const { return clock_.rates.size(); }

  /// The rate that the next step will use: the group's own, times the schedule.
  double lr(std::size_t group = 0) const { return rate_of(group).item() * clock_.factor(); }

  /// Sets every group's own rate.
  void set_lr(double lr) {
    for (std::size_t group = 0; group < group_count(); ++group) set_group_lr(group, lr);
  }
  void set_group_lr(std::size_t group, double lr) {
    detail::require_nonnegative(clock_.name, "lr", lr);
    *rate_of(group).view_for_writing().template as<double>() = lr;
  }

  /// All of the state. Writing to these tensors restores it.
  void visit(auto&& member) {
    member("steps", clock_.count), member("lr", clock_.rates);
    detail::SlotTable keys;  // by fingerprint
    for (const Slot& slot : slots_) {
      std::string key = slot.parameter.name.empty() ? "state" : "state." + slot.parameter.name;
      while (keys.find(fingerprint(key)) != detail::no_slot) key += '\'';  // two models may use the same names
      keys.insert(fingerprint(key), 0);
      const auto show = [&](std::string_view part, auto handle) { member(key + '.' + std::string(part), handle); };
      const auto show_real = [&](std::string_view part, const AnyTensor& tensor) {
        if (tensor.defined()) detail::with_real<B>(tensor, [&](const auto& real) { show(part, real); });
      };
      show("step", detail::StepCount<B>(Unchecked{}, slot.updates));
      show_real("master", slot.master);
      for (std::size_t i = 0; i < slot.moments.size(); ++i) show_real(slot.moment_names[i], slot.moments[i]);
    }
  }

 protected:
  using Slot = detail::ParameterSlot;

  /// The parameters that a step updates. The tensors are row-major.
  struct Batch {
    PoolVector<const Slot*> slots;
    PoolVector<AnyTensor> parameters, gradients;
  };

  /// Where the numbers of a step are. If it is queued they are on the device, and the verdict may yet be no.
  struct Terms {
    const StepVerdict* verdict;
    const double* rates;  // by group
    double clip_value;
    AnyTensor factor{};  // the verdict's, if the step is queued
  };

  Optimizer(std::string_view name, OptimizerOptions options);
  Optimizer(Optimizer&&) noexcept = default;
  Optimizer& operator=(Optimizer&&) noexcept = default;

  [[gnu::cold]] void add_slots(const NamedTensors& parameters, double lr, std::span<const detail::Moment> moments);

  /// Runs the update pass. It may throw only before it writes.
  virtual void update(const Batch& batch, const Terms& terms) = 0;

 private:
  const Tensor<double>& rate_of(std::size_t group) const {
    if (group >= group_count()) fail(clock_.name, "there is no group ", group, " among ", group_count());
    return clock_.rates[group];
  }

  Batch gather(const Gradients& gradients) const {
    Batch batch;
    batch.slots.reserve(slots_.size()), batch.parameters.reserve(slots_.size()), batch.gradients.reserve(slots_.size());
    for (const Slot& slot : slots_) {
      const auto& [name, parameter] = slot.parameter;
      const AnyTensor* gradient = gradients.find(parameter);
      if (gradient == nullptr && (options_.allow_missing || !parameter.requires_grad())) continue;
      if (gradient == nullptr)
        fail(clock_.name, "the parameter '", name, "' got no gradient: the tape saw no path from it to the loss; ",
             "open the tape before using it, freeze it, or set allow_missing");
      batch.slots.push_back(&slot);
      batch.parameters.push_back(detail::row_major_as<B>(parameter, parameter.dtype()));
      batch.gradients.push_back(detail::row_major_as<B>(*gradient, work_type(gradient->dtype())));
    }
    return batch;
  }

  std::optional<Norm> run(const Gradients& gradients, double loss_scale, bool must_be_finite);

  std::optional<double> run_now(const Gradients& gradients, double loss_scale, bool must_be_finite) {
    const Index taken = steps();
    const Batch batch = gather(gradients);
    const Scratch<double> rates(std::ssize(clock_.rates)), norms(std::ssize(batch.slots));
    clock_.schedule_rates(rates.data());
    detail::find_norms<B>(batch.gradients, norms.data());
    for (double* norm = norms.data(); const Slot* slot : batch.slots) {
      detail::checked_count(clock_.name, detail::only_element<Index>(slot->updates));
      *norm = whole_norm(gradients, *slot, *norm);
      if (std::isfinite(*norm++)) continue;
      if (!must_be_finite) return std::nullopt;
      detail::fail_not_finite(clock_.name, slot->parameter.name, taken);
    }
    const StepVerdict verdict =
        StepVerdict::of(detail::joint_norm({norms.data(), batch.slots.size()}), loss_scale, options_.clip_norm);
    apply(batch, {&verdict, rates.data(), options_.clip_value});
    for (const Slot* slot : batch.slots) ++*slot->updates.view_for_writing().as<Index>();
    ++*clock_.count.view_for_writing().template as<Index>();
    return verdict.norm;
  }

  std::optional<Awaited<B>> queue(const Gradients& gradients, double loss_scale, bool must_be_finite)
    requires detail::QueuesSteps<B>
  {
    using Device = Fused<StepPlan, B>;
    const Batch batch = gather(gradients);
    PoolVector<StepGradient> parts;
    for (const AnyTensor* gradient = batch.gradients.data(); const Slot* slot : batch.slots)
      parts.push_back({gradient++->view(), slot->updates.view_for_writing(), slot->parameter.name,
                       whole_norm(gradients, *slot, -1)});
    const StepPlan plan{clock_.name, parts, clock_.count.view(), loss_scale, options_.clip_norm, must_be_finite};
    const auto found = Tensor<double, B>::empty({3});
    const auto field = [&](std::size_t offset) {
      return found.aliased({}, static_cast<Index>(offset / sizeof(double)));
    };
    auto* const verdict = found.view().template as<StepVerdict>();
    try {
      const auto rates = Device::template refreshed<double>(group_count(), clock_);
      Device::check(plan, verdict);
      if (!must_be_finite && Tensor<double, B>(field(offsetof(StepVerdict, is_taken))).item() == 0)
        return clock_.doubt_forecast(), std::nullopt;
      apply(batch, {verdict, rates.data(), options_.clip_value, field(offsetof(StepVerdict, factor))});
      Device::count(plan, verdict);
    } catch (...) {
      clock_.doubt_forecast();
      throw;
    }
    return Awaited<B>{Tensor<double, B>(field(offsetof(StepVerdict, norm)))};
  }

  double whole_norm(const Gradients& gradients, const Slot& slot, double own) const {
    return gradients.whole_norm(slot.id, own, std::isfinite(options_.clip_norm));
  }

  void apply(const Batch& batch, const Terms& terms) {
    update(batch, terms);
    for (const AnyTensor* updated = batch.parameters.data(); const Slot* slot : batch.slots) {
      if (updated->id() != slot->id) BackendTraits<B>::copy(updated->view(), slot->parameter.tensor.view_for_writing());
      ++updated;
    }
  }

  OptimizerOptions options_;  // less the schedule, which the clock has
  detail::StepClock<B> clock_;
  PoolVector<Slot> slots_;
};

// These stand outside the class, so that users of pullback::compiled do not instantiate them.

template <class B>
Optimizer<B>::Optimizer(std::string_view name, OptimizerOptions options)
    : options_(std::move(options)), clock_(name, std::move(options_.schedule)) {
  detail::require_limit(name, "clip_norm", options_.clip_norm);
  detail::require_limit(name, "clip_value", options_.clip_value);
}

template <class B>
PULLBACK_NOINLINE Optimizer<B>::~Optimizer() = default;

template <class B>
void Optimizer<B>::add_slots(const NamedTensors& parameters, double lr, std::span<const detail::Moment> moments) {
  const std::string_view name = clock_.name;
  detail::require_nonnegative(name, "lr", lr);
  const std::size_t before = slots_.size();
  try {
    for (const NamedTensor& parameter : parameters) {
      detail::require_real_on<B>(name, parameter);
      Slot slot{parameter};
      slot.group = group_count();
      slot.decays = !options_.decay_only || options_.decay_only(parameter);
      slot.updates = detail::StepCount<B>::zeros({});
      detail::add_state<B>(name, slot, moments);
      slots_.push_back(std::move(slot));
    }
    detail::require_apart(name, slots_);
    clock_.rates.push_back(Tensor<double>::full({}, lr));
  } catch (...) {
    while (slots_.size() > before) slots_.pop_back();
    throw;
  }
}

template <class B>
std::optional<typename Optimizer<B>::Norm> Optimizer<B>::run(const Gradients& gradients, double loss_scale,
                                                             bool must_be_finite) {
  if (!(loss_scale > 0) || std::isinf(loss_scale))
    fail(clock_.name, "the loss scale must be finite and positive, but is ", loss_scale);
  if (slots_.empty()) fail(clock_.name, "there are no parameters; does any tensor of the model require a gradient?");
  const NoGrad never_recorded;
  if constexpr (detail::QueuesSteps<B>) return queue(gradients, loss_scale, must_be_finite);
  else return run_now(gradients, loss_scale, must_be_finite);
}

}  // namespace pullback
