// Reverse mode: a list of saved results, walked once from the end.
#pragma once

#include <functional>
#include <pullback/autodiff/observer.hpp>

namespace pullback {
namespace detail {
class Recorder;
template <class Call>
class Segment;
struct Purpose;
inline Purpose for_gradients(const AnyTensor& dy, const bool* wanted, AnyTensor* gradients);
}  // namespace detail

/// The tensors that `backward` differentiates with respect to: a braced list, or a range such as `parameters(model)`.
class Targets {
 public:
  /// Every tensor that requires a gradient or was watched.
  Targets() = default;
  Targets(const AnyTensor& tensor) : Targets({tensor}) {}
  Targets(std::initializer_list<AnyTensor> tensors)
      : Targets(std::span<const AnyTensor>(tensors.begin(), tensors.size())) {}
  template <std::ranges::input_range Range>
    requires std::convertible_to<std::ranges::range_reference_t<const Range>, const AnyTensor&>
  Targets(const Range& tensors) : is_listed_(true) {
    for (const AnyTensor& tensor : tensors) listed_.push_back(tensor);
  }

 private:
  friend class Tape;
  bool is_listed_ = false;
  PoolVector<AnyTensor> listed_;
};

struct BackwardOptions {
  Targets wrt{};
  bool keep = false;  // keeps the saved results, so that `backward` can be called again
  /// Called with each returned gradient as soon as nothing more will be added to it.
  std::function<void(TensorId, const AnyTensor&)> on_ready{};
};

/// Records the ops of its thread, from its construction to its first `backward`.
class Tape final : public detail::Level {
 public:
  enum class Tracks : std::uint8_t { LeavesAndWatched, WatchedOnly };

  explicit Tape(Tracks tracks = Tracks::LeavesAndWatched)
      : Level(Mode::Reverse), tracks_leaves_(tracks == Tracks::LeavesAndWatched) {}
  Tape(const Tape&) = delete;
  Tape& operator=(const Tape&) = delete;
  PULLBACK_NOINLINE ~Tape() override {
    for (detail::Step& step : steps_) step.free();
  }

  /// Tracks `x` from here on, and returns its gradient. `x` may be an intermediate result.
  template <RealOperand X>
  void watch(const X& x) {
    watch_any(x);
  }

  bool tracks(const AnyTensor& x) const override { return is_leaf(x) || find(x) != detail::no_slot; }

  /// The gradients of a tensor of one element.
  template <RealOperand X>
  Gradients backward(const X& loss, const BackwardOptions& options = {});

  /// The gradients of sum(y * dy), with dy held constant.
  template <RealOperand X>
  Gradients backward(const X& y, const OperandOf<X>& dy, const BackwardOptions& options = {}) {
    return run(y, dy, detail::rules_of<X>(), options);
  }

  /// For a process with no loss of its own, which others still wait for: runs the ops that are never skipped, and
  /// carries back the gradients that they bring.
  Gradients backward_without_loss(const BackwardOptions& options = {}) { return run({}, {}, nullptr, options); }

  /// For tools that show a tape.
  std::span<const detail::Step> steps() const { return steps_; }
  std::span<const detail::Slot> slots() const { return slots_; }

 private:
  friend class detail::Recorder;
  template <class Call>
  friend class detail::Segment;
  friend detail::Purpose detail::for_gradients(const AnyTensor&, const bool*, AnyTensor*);
  using SlotIndex = detail::SlotIndex;

  PULLBACK_NOINLINE void watch_any(const AnyTensor& x) {
    if ((!is_open() || is_paused()) && is_recomputing()) return;  // the first run has watched it
    if (!is_open()) fail("watch", "this tape is closed; watch a tensor before using it");
    detail::require_reachable("watch", x);
    slots_[to_size(slot_of(x))].is_target = true;
  }

  bool is_leaf(const AnyTensor& x) const { return tracks_leaves_ && x.requires_grad(); }

  SlotIndex find(const AnyTensor& x) const {
    const detail::Body& body = x.body();
    return body.recorded_on == serial() ? body.slot : table_.find(body.id);
  }

  SlotIndex add_slot(const AnyTensor& x) { return add_slot(x.id(), x.shape(), x.dtype()); }
  SlotIndex add_slot(TensorId id, const Shape& shape, DType type) {
    slots_.reserve(8);
    slots_.emplace_back(id, shape, type);
    return static_cast<SlotIndex>(slots_.size() - 1);
  }

  /// Tracks the tensor that another tape's slot stands for.
  void track(const detail::Slot& other) {
    if (table_.find(other.id) == detail::no_slot) table_.insert(other.id, add_slot(other.id, other.shape, other.type));
  }

  PULLBACK_NOINLINE SlotIndex slot_of(const AnyTensor& x) {
    SlotIndex slot = find(x);
    if (slot == detail::no_slot) table_.insert(x.id(), slot = add_slot(x));
    if (is_leaf(x)) slots_[to_size(slot)].is_target = true;
    return slot;
  }

  /// The step has no node yet.
  detail::Step& add_step(std::string_view op, bool never_skip, detail::InputList inputs, const AnyTensor& output,
                         const detail::GradientRules* rules) {
    auto* const slots = static_cast<SlotIndex*>(arena_.allocate(inputs.size() * sizeof(SlotIndex)));
    for (std::size_t i = 0; i < inputs.size(); ++i) {
      slots[i] = inputs[i]->defined() && tracks(*inputs[i]) ? slot_of(*inputs[i]) : detail::no_slot;
      if (slots[i] != detail::no_slot && slots_[to_size(slots[i])].first_use < 0)
        slots_[to_size(slots[i])].first_use = static_cast<std::int32_t>(steps_.size());
    }
    const SlotIndex slot = add_slot(output);
    slots_.back().rules = rules;
    if (claim(output)) output.body().slot = slot;
    else table_.insert(output.id(), slot);
    steps_.reserve(8);
    return steps_.emplace_back(detail::Step{op, nullptr, {slots, inputs.size()}, slot, never_skip});
  }

  /// Marks the slots whose gradients are returned, and those that lie on a path from one.
  void plan(const Targets& wrt) {
    for (detail::Slot& slot : slots_) {
      slot.is_returned = slot.is_needed = slot.is_target && !wrt.is_listed_;
      slot.is_finished = false;
      slot.gradient = {};
    }
    for (const AnyTensor& x : wrt.listed_)
      if (const SlotIndex i = find(x); i != detail::no_slot)
        slots_[to_size(i)].is_returned = slots_[to_size(i)].is_needed = true;
    for (const detail::Step& step : steps_)
      if (must_run(step)) slots_[to_size(step.output)].is_needed = true;
  }

  bool must_run(const detail::Step& step) const {
    bool is_needed = step.never_skip;
    for (const SlotIndex i : step.inputs)
      is_needed = is_needed || (i != detail::no_slot && slots_[to_size(i)].is_needed);
    return is_needed;
  }

  PULLBACK_NOINLINE Gradients run(const AnyTensor& y, const AnyTensor& dy, const detail::GradientRules* rules,
                                  const BackwardOptions& options) {
    if (is_spent_) fail("backward", "an earlier backward freed this tape's results; pass {.keep = true} to that one");
    if (deferral_ != nullptr) fail("backward", "cannot run inside a checkpoint that this tape is recording");
    if (y.defined() && !tracks(y))
      fail("backward", "this tape did not record the loss: it was computed while the tape was not open, ",
           "or from no tensor that requires a gradient");
    if (rules != nullptr && dy.shape() != y.shape()) fail("backward", "dy is ", dy.shape(), ", but y is ", y.shape());
    close();
    const SlotIndex seeded = y.defined() ? slot_of(y) : detail::no_slot;
    plan(options.wrt);
    if (seeded != detail::no_slot) {
      slots_[to_size(seeded)].gradient = dy;
      slots_[to_size(seeded)].rules = rules;
    }
    is_spent_ = !options.keep;

    PoolVector<detail::Slot*> finished;
    const auto finish = [&](detail::Slot& slot) {
      if (slot.is_returned && slot.gradient.defined()) hand_over(slot, finished, options);
    };
    for (detail::Slot& slot : slots_)
      if (slot.first_use < 0) finish(slot);
    for (auto i = static_cast<std::int32_t>(steps_.size()); i-- > 0;) {
      detail::Step& step = steps_[to_size(i)];
      run_step(step);
      if (!options.keep) step.free();
      for (const SlotIndex input : step.inputs)
        if (input != detail::no_slot && slots_[to_size(input)].first_use == i) finish(slots_[to_size(input)]);
    }

    detail::heap_sort(finished, [](const detail::Slot* a, const detail::Slot* b) { return a->id < b->id; });
    Gradients gradients;
    for (detail::Slot* slot : finished) gradients.entry_for(slot->id, slot->rules) = std::move(slot->gradient);
    return gradients;
  }

  /// Once for each slot, though an op may have read it twice.
  PULLBACK_NOINLINE static void hand_over(detail::Slot& slot, PoolVector<detail::Slot*>& finished,
                                          const BackwardOptions& options) {
    if (std::exchange(slot.is_finished, true)) return;
    slot.rules->finish(slot.gradient);
    finished.push_back(&slot);
    if (options.on_ready) options.on_ready(slot.id, slot.gradient);
  }

  void run_step(const detail::Step& step) {
    detail::Slot& output = slots_[to_size(step.output)];
    AnyTensor dy = output.is_returned ? output.gradient : std::move(output.gradient);
    if (!dy.defined() && step.never_skip) dy = output.rules->zeros(output.shape);
    if (!dy.defined() || step.node == nullptr || !must_run(step)) return;
    const detail::Outflow to(step.op, step.inputs, slots_.data());
    if (!detail::Observation::is_wanted()) [[likely]]
      return step.node->backward(std::move(dy), to);
    step.node->prepare();
    const detail::Observation observation;
    step.node->backward(dy, to);
    observation.report(detail::BackwardEvent{step, &step - steps_.data(), slots_, dy});
  }

  bool tracks_leaves_;
  bool is_spent_ = false;
  detail::Deferral* deferral_ = nullptr;  // set while a checkpoint's function runs
  detail::Arena arena_;
  PoolVector<detail::Step> steps_;
  PoolVector<detail::Slot> slots_;
  detail::SlotTable table_;
};

// This stands outside the class, so that users of pullback::compiled do not instantiate it.
template <RealOperand X>
Gradients Tape::backward(const X& loss, const BackwardOptions& options) {
  if (loss.size() != 1)
    fail("backward", "the loss must have one element, but its shape is ", loss.shape(),
         "; reduce it, or pass its gradient as a second argument");
  return backward(loss, WorkTensor<X>::ones(loss.shape()), options);
}

}  // namespace pullback
