// Trading time for memory: running a function again during backward, in place of keeping what its ops saved.
//
// The ops are recorded as usual, so the tape knows every tensor that they read or made, but their nodes are stand-ins.
// The first of these that backward reaches runs the function on a fresh tape, and each then borrows its twin's node.
#pragma once

#include <functional>
#include <memory>
#include <pullback/autodiff/primitives.hpp>
#include <tuple>

namespace pullback {
namespace detail {

/// A call that can be repeated. The segments of all tapes share it.
class Repeatable {
 public:
  Repeatable() = default;
  Repeatable(const Repeatable&) = delete;
  Repeatable& operator=(const Repeatable&) = delete;
  virtual ~Repeatable() = default;

  virtual void call() const = 0;

  Journal journal{"checkpoint", Journal::Notes::KeysAndReads};
};

template <class F, class... Arguments>
class RepeatableCall final : public Repeatable {
 public:
  explicit RepeatableCall(F f, const Arguments&... arguments) : f_(std::move(f)), arguments_(arguments...) {}

  /// On copies, as a call may change the function's members and its arguments.
  void call() const override {
    F f(f_);
    std::tuple<Arguments...> arguments(arguments_);
    (void)std::apply(f, arguments);
  }

 private:
  F f_;
  std::tuple<Arguments...> arguments_;
};

/// The steps that one tape records during one checkpointed call. Its stand-ins own it. `Call` is always
/// Repeatable: as a parameter, it keeps a program without checkpoints from compiling this.
template <class Call>
class Segment final : public Deferral, public std::enable_shared_from_this<Segment<Call>> {
 public:
  class Recording;

  Segment(Tape& tape, std::shared_ptr<Call> call) : tape_(tape), call_(std::move(call)), first_(tape.steps_.size()) {
    for (const Level* level = &tape; level != nullptr; level = level->inner())
      if (!level->is_paused()) last_witness_ = level->serial();
  }

  Node* stand_in(Arena& arena) override {
    return new (arena.allocate(sizeof(StandIn))) StandIn(this->shared_from_this(), count_++);
  }

 private:
  class StandIn final : public Node {
   public:
    StandIn(std::shared_ptr<Segment> segment, std::size_t place) : segment_(std::move(segment)), place_(place) {}
    ~StandIn() override { segment_->free_twin(place_); }

    void prepare() const override { segment_->twin(place_).prepare(); }
    void copy_handles() const override {}
    void backward(AnyTensor dy, const Outflow& to) const override {
      segment_->twin(place_).backward(std::move(dy), to);
      segment_->free_twin(place_);  // also when the tape is kept
    }

   private:
    std::shared_ptr<Segment> segment_;
    std::size_t place_;
  };

  std::span<const Step> steps() const { return tape_.steps().subspan(first_, count_); }

  const Node& twin(std::size_t place) {
    if (!again_ || again_->steps_[place].node == nullptr) recompute();
    return *again_->steps_[place].node;
  }

  void free_twin(std::size_t place) {
    if (again_) again_->steps_[place].free();
  }

  PULLBACK_NOINLINE void recompute() try {
    // The levels that saw the first run see this one too, as they may be recording the backward pass that uses it.
    const Pause opened_later(last_witness_ + 1);
    Tape& again = again_.emplace(Tape::Tracks::WatchedOnly);
    for (const Step& step : steps())
      for (const SlotIndex input : step.inputs)
        if (input != no_slot) again.track(tape_.slots_[to_size(input)]);
    const std::size_t known = again.slots_.size();
    {
      const Journal::Run run(call_->journal);
      call_->call();
    }
    again.close();
    require_same_steps(again, known);
  } catch (...) {
    again_.reset();
    throw;
  }

  /// The first `known` slots of `again` stand for tensors that the first run used.
  void require_same_steps(const Tape& again, std::size_t known) const {
    if (again.steps_.size() != count_)
      fail("checkpoint", "the function recorded ", count_, " ops at first, but ", again.steps_.size(),
           " when it ran again");
    for (std::size_t i = 0; i < count_; ++i) {
      const Step &first = steps()[i], &second = again.steps_[i];
      const Shape &was = tape_.slots_[to_size(first.output)].shape, &is = again.slots_[to_size(second.output)].shape;
      if (first.op != second.op || first.inputs.size() != second.inputs.size() || was != is)
        fail("checkpoint", "the function's op ", i, " was ", first.op, ' ', was, " at first, but ", second.op, ' ', is,
             " when it ran again");
      for (std::size_t j = 0; j < first.inputs.size(); ++j) {
        const SlotIndex before = first.inputs[j], now = second.inputs[j];
        if (before != no_slot && now != no_slot && to_size(now) < known &&
            tape_.slots_[to_size(before)].id != again.slots_[to_size(now)].id)
          fail("checkpoint", "the function's op ", i, ", ", first.op, ", took another tensor when it ran again");
      }
    }
  }

  Tape& tape_;
  std::shared_ptr<Call> call_;
  std::size_t first_, count_ = 0;
  std::uint64_t last_witness_ = 0;  // the serial number of the innermost level that saw the first run
  std::optional<Tape> again_;
};

/// The scope of a first run: a segment on each tape that can do without the call's saved results.
template <class Call>
class Segment<Call>::Recording {
 public:
  static bool is_needed() {
    bool any = false;
    for_each_candidate([&](const Tape& /*tape*/) { any = true; });
    return any;
  }

  explicit Recording(std::shared_ptr<Call> call) : call_(std::move(call)) {
    for_each_candidate(
        [&](Tape& tape) { segments_.push_back(std::allocate_shared<Segment>(PoolAllocator<Segment>{}, tape, call_)); });
    for (const auto& segment : segments_) segment->tape_.deferral_ = segment.get();
  }
  Recording(const Recording&) = delete;
  Recording& operator=(const Recording&) = delete;
  ~Recording() {
    for (const auto& segment : segments_) segment->tape_.deferral_ = nullptr;
  }

 private:
  /// A tape outside a running sweep also records the tangents' arithmetic, which would not recur once that has ended.
  template <class F>
  static void for_each_candidate(const F& f) {
    Level* first = thread_levels.outermost;
    for (Level* level = first; level != nullptr; level = level->inner())
      if (level->mode() == Level::Mode::Forward && !level->is_paused()) first = level->inner();
    for (Level* level = first; level != nullptr; level = level->inner())
      if (!level->is_paused() && static_cast<Tape*>(level)->deferral_ == nullptr) f(*static_cast<Tape*>(level));
  }

  std::shared_ptr<Call> call_;
  PoolVector<std::shared_ptr<Segment>> segments_;
  Journal::Run run_{call_->journal};
};

}  // namespace detail

/// Calls `f(arguments...)`, and has backward call it again in place of keeping what its ops saved. The second call is
/// made on copies of `f` and the arguments, so whatever `f` refers to must live until then.
template <class F, class... Arguments>
  requires std::invocable<F&, Arguments&...> && std::copy_constructible<std::decay_t<F>>
std::invoke_result_t<F&, Arguments&...> checkpoint(F&& f, Arguments&&... arguments) {
  using Call = detail::RepeatableCall<std::decay_t<F>, std::decay_t<Arguments>...>;
  using Recording = typename detail::Segment<typename Call::Repeatable>::Recording;
  std::optional<Recording> recording;
  if (Recording::is_needed()) recording.emplace(std::allocate_shared<Call>(PoolAllocator<Call>{}, f, arguments...));
  return std::invoke(f, arguments...);
}

}  // namespace pullback
