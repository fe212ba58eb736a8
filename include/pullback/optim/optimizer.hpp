// What all optimizers share: groups, state, and a step that checks everything before it changes anything.
#pragma once

#include <pullback/nn/parameters.hpp>
#include <pullback/optim/clip.hpp>
#include <pullback/optim/schedules.hpp>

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

namespace detail {

inline void require_nonnegative(std::string_view op, std::string_view name, double value) {
  if (!(value >= 0) || std::isinf(value)) fail(op, name, " must be finite and not negative, but is ", value);
}

/// The addresses from a parameter's first byte to just past its last.
struct AddressRange {
  std::intptr_t begin, end;
  const std::string* name;

  static AddressRange of(const NamedTensor& parameter) {
    const View view = parameter.tensor.view();
    const auto first = reinterpret_cast<std::intptr_t>(view.data);
    AddressRange range{first, first + size_of(view.type), &parameter.name};
    for (int axis = 0; axis < view.rank(); ++axis)
      (view.stride(axis) < 0 ? range.begin : range.end) +=
          (view.size(axis) - 1) * view.stride(axis) * size_of(view.type);
    return range;
  }
};

/// Parameters are updated at the same time, so one's update could undo that of another in the same memory.
inline void require_apart(std::string_view op, std::vector<AddressRange> spans) {
  std::ranges::sort(spans, {}, &AddressRange::begin);
  for (std::size_t i = 1; i < spans.size(); ++i)
    if (spans[i].begin < spans[i - 1].end)
      fail(op, "the parameters '", *spans[i - 1].name, "' and '", *spans[i].name, "' overlap in memory; ",
           "to tie them, make one tensor the parameter and take views of it while the tape is open");
}

/// A tensor that an optimizer keeps beside each parameter.
struct Moment {
  std::string_view name;
  bool is_kept = true;  // under the group's options
  double initial = 0;
};

/// What is done to each element of a gradient before a rule sees it.
template <class W>
struct Conditioning {
  W factor, limit;

  template <class X>
  PULLBACK_HOST_DEVICE X operator()(X gradient) const {
    const X scaled = gradient * factor, most = limit;
    return where(scaled > most, most, where(scaled < -most, -most, scaled));
  }
};

}  // namespace detail

/// Any optimizer on backend B.
template <class B = Cpu>
class Optimizer {
 public:
  Optimizer(const Optimizer&) = delete;
  Optimizer& operator=(const Optimizer&) = delete;
  virtual ~Optimizer() = default;

  /// Updates every parameter, or throws and changes nothing. Returns the gradients' norm before clipping.
  /// `loss_scale` is a factor in the gradients that is to be taken out.
  double step(const Gradients& gradients, double loss_scale = 1) { return *run(gradients, loss_scale, true); }

  /// As `step`, but where a gradient is not finite it returns nothing instead of throwing.
  std::optional<double> try_step(const Gradients& gradients, double loss_scale = 1) {
    return run(gradients, loss_scale, false);
  }

  /// The number of steps taken, which is what the schedule is called with.
  Index steps() const { return count_in(steps_); }

  std::size_t group_count() const { return rates_.size(); }

  /// The rate that the next step will use: the group's own, times the schedule.
  double lr(std::size_t group = 0) const { return rate_of(group).item() * schedule_factor(); }

  /// Sets every group's own rate.
  void set_lr(double lr) {
    for (std::size_t group = 0; group < group_count(); ++group) set_group_lr(group, lr);
  }
  void set_group_lr(std::size_t group, double lr) {
    detail::require_nonnegative(name_, "lr", lr);
    rate_of(group).assign(Tensor<double>::full({}, lr));
  }

  /// All of the state. Writing to these tensors restores it.
  void visit(auto&& member) {
    member("steps", steps_), member("lr", rates_);
    for (Slot& slot : slots_) {
      const auto show = [&](std::string_view part, const auto& tensor) {
        auto handle = tensor;
        member(slot.key + '.' + std::string(part), handle);
      };
      const auto show_real = [&](std::string_view part, const AnyTensor& tensor) {
        if (tensor.defined()) detail::with_real<B>(tensor, [&](const auto& real) { show(part, real); });
      };
      show("step", slot.updates);
      show_real("master", slot.master);
      for (const NamedTensor& moment : slot.moments) show_real(moment.name, moment.tensor);
    }
  }

 protected:
  struct Slot {
    NamedTensor parameter;
    std::string key;  // of its state
    std::size_t group = 0;
    bool decays = true;
    Tensor<std::int64_t> updates = Tensor<std::int64_t>::zeros({});
    AnyTensor master{};      // of a 16-bit parameter
    NamedTensors moments{};  // undefined where they are not kept
  };

  /// One parameter's share of a step that has passed its checks. The tensors are row-major.
  struct Pending {
    Slot* slot;
    AnyTensor parameter, gradient;
    double lr;
    Index count;  // of this parameter's updates, this one included
  };

  Optimizer(std::string_view name, OptimizerOptions options) : name_(name), options_(std::move(options)) {
    detail::require_limit(name_, "clip_norm", options_.clip_norm);
    detail::require_limit(name_, "clip_value", options_.clip_value);
  }
  Optimizer(Optimizer&&) noexcept = default;
  Optimizer& operator=(Optimizer&&) noexcept = default;

  void add_slots(const NamedTensors& parameters, double lr, std::span<const detail::Moment> moments) {
    detail::require_nonnegative(name_, "lr", lr);
    std::unordered_set<TensorId> ids;
    std::unordered_set<std::string> keys;
    for (const Slot& slot : slots_) ids.insert(slot.parameter.tensor.id()), keys.insert(slot.key);
    std::vector<Slot> added;
    for (const NamedTensor& parameter : parameters) {
      detail::require_real_on<B>(name_, parameter);
      if (!ids.insert(parameter.tensor.id()).second) fail(name_, "the parameter '", parameter.name, "' is given twice");
      std::string key = parameter.name.empty() ? "state" : "state." + parameter.name;
      while (!keys.insert(key).second) key += '\'';  // two models may use the same names
      added.push_back(make_slot(parameter, std::move(key), moments));
    }
    std::vector<detail::AddressRange> spans;
    for (const std::vector<Slot>* slots : {&slots_, &added})
      for (const Slot& slot : *slots)
        if (slot.parameter.tensor.size() > 0) spans.push_back(detail::AddressRange::of(slot.parameter));
    detail::require_apart(name_, std::move(spans));
    slots_.insert(slots_.end(), added.begin(), added.end());
    rates_.push_back(Tensor<double>::full({}, lr));
  }

  /// Runs the update pass. It may throw only before it writes.
  virtual void update(std::span<const Pending> work, detail::Conditioning<double> conditioning) = 0;

 private:
  Slot make_slot(const NamedTensor& parameter, std::string key, std::span<const detail::Moment> moments) const {
    Slot slot{parameter, std::move(key), group_count(), !options_.decay_only || options_.decay_only(parameter)};
    detail::with_real<B>(parameter, [&]<class W>(const Operand<W, B>& x) {
      x.require_writable(name_);
      if (is_narrow(x.dtype())) slot.master = x.copied(dtype_of<W>);
      for (const auto& [name, is_kept, initial] : moments)
        slot.moments.push_back(
            {std::string(name), is_kept ? Tensor<W, B>::full(x.shape(), static_cast<W>(initial)) : Tensor<W, B>()});
    });
    return slot;
  }

  const Tensor<double>& rate_of(std::size_t group) const {
    if (group >= group_count()) fail(name_, "there is no group ", group, " among ", group_count());
    return rates_[group];
  }

  /// Counters can be loaded from a file, so they may hold anything.
  Index count_in(const Tensor<std::int64_t>& counter) const {
    const Index count = counter.item();
    if (count < 0 || count == std::numeric_limits<Index>::max()) fail(name_, "the state holds a step count of ", count);
    return count;
  }

  double schedule_factor() const { return options_.schedule ? options_.schedule(steps()) : 1; }

  /// The parameters that this step updates.
  PoolVector<Pending> gather(const Gradients& gradients) {
    if (slots_.empty()) fail(name_, "there are no parameters; does any tensor of the model require a gradient?");
    const double factor = schedule_factor();
    PoolVector<Pending> work;
    work.reserve(slots_.size());
    for (Slot& slot : slots_) {
      const auto& [name, parameter] = slot.parameter;
      const AnyTensor* gradient = gradients.find(parameter);
      if (gradient == nullptr && (options_.allow_missing || !parameter.requires_grad())) continue;
      if (gradient == nullptr)
        fail(name_, "the parameter '", name, "' got no gradient: the tape saw no path from it to the loss; ",
             "open the tape before using it, freeze it, or set allow_missing");
      const double lr = rates_[slot.group].item() * factor;
      detail::require_nonnegative(name_, "the scheduled lr", lr);
      const auto row_major = [](const auto& x) -> AnyTensor { return x.copied(x.dtype()); };
      work.push_back({&slot, parameter.is_contiguous() ? parameter : detail::with_real<B>(parameter, row_major),
                      detail::dense_and_wide<B>(*gradient), lr, count_in(slot.updates) + 1});
    }
    return work;
  }

  std::optional<double> run(const Gradients& gradients, double loss_scale, bool must_be_finite) {
    if (!(loss_scale > 0) || std::isinf(loss_scale))
      fail(name_, "the loss scale must be finite and positive, but is ", loss_scale);
    const NoGrad never_recorded;
    const Index taken = steps();
    const PoolVector<Pending> work = gather(gradients);
    PoolVector<AnyTensor> dense(work.size());
    std::ranges::transform(work, dense.begin(), &Pending::gradient);
    PoolVector<double> norms = detail::norms_of<B>(dense);
    for (std::size_t i = 0; i < work.size(); ++i) {
      norms[i] = gradients.whole_norm(work[i].slot->parameter.tensor.id(), norms[i], std::isfinite(options_.clip_norm));
      if (std::isfinite(norms[i])) continue;
      if (!must_be_finite) return std::nullopt;
      fail(name_, "the gradient of '", work[i].slot->parameter.name, "' is not finite at step ", taken,
           "; nothing was changed");
    }

    const double norm = detail::joint_norm(norms) / loss_scale;
    update(work, {detail::clipping_factor(norm, options_.clip_norm) / loss_scale, options_.clip_value});
    for (const Pending& done : work) {
      const AnyTensor& parameter = done.slot->parameter;
      if (done.parameter.id() != parameter.id())
        BackendTraits<B>::copy(done.parameter.view(), parameter.view_for_writing());
      *done.slot->updates.data() = done.count;
    }
    *steps_.data() = taken + 1;
    return norm;
  }

  std::string_view name_;
  OptimizerOptions options_;
  std::vector<Slot> slots_;
  // The counters and rates are on the host, whatever B is.
  std::vector<Tensor<double>> rates_;
  Tensor<std::int64_t> steps_ = Tensor<std::int64_t>::zeros({});
};

}  // namespace pullback
