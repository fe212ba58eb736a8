// The part of recording an op that does not depend on its types, and so is compiled once.
#pragma once

#include <pullback/autodiff/sweep.hpp>
#include <pullback/autodiff/tape.hpp>

namespace pullback::detail {

/// The node of a recorded op. It serves sweeps as well as tapes.
class AnyOpNode : public Node {
 public:
  /// The output's tangent, from one for each real input. Each is undefined where it is zero.
  virtual AnyTensor tangent(std::span<AnyTensor> tangents) const = 0;
  virtual Node* copy_to(Arena& arena) const = 0;

  void copy_handles() const final {
    Arena arena;
    copy_to(arena)->~Node();
  }
};

/// One op's passage through the thread's levels. They are paused from construction until `resume`.
class Recorder {
 public:
  PULLBACK_NOINLINE Recorder(std::string_view op, InputList inputs, bool is_reported)
      : op_(op), inputs_(inputs), first_(first_tracking()), observation_(is_reported) {}
  Recorder(const Recorder&) = delete;
  Recorder& operator=(const Recorder&) = delete;
  PULLBACK_NOINLINE ~Recorder() {
    if (node_ != nullptr) node_->~AnyOpNode();
  }

  void resume() { pause_.end(); }

  /// Whether any level tracks an input.
  bool needs_node() const { return first_ != nullptr; }

  /// Memory for the node, on the first tape that will keep it.
  PULLBACK_NOINLINE void* room(std::size_t bytes) {
    for (Level* level = first_; level != nullptr; level = next_tracking(level->inner())) {
      home_ = level->mode() == Level::Mode::Reverse ? static_cast<Tape*>(level) : nullptr;
      if (home_ != nullptr && home_->deferral_ == nullptr) return home_->arena_.allocate(bytes);
    }
    home_ = nullptr;
    return spare_.allocate(bytes);
  }

  /// Takes the node, if one is needed, and visits the levels that track an input, from the outermost inwards.
  PULLBACK_NOINLINE void finish(AnyOpNode* node, AnyTensor& output, const GradientRules* rules, bool never_skip) {
    node_ = node;
    // An input that was passed straight through needs an identity of its own as the output.
    for (const AnyTensor* input : inputs_)
      if (needs_node() && input->shared_body().get() == output.shared_body().get())
        output = output.aliased(output.layout());

    const Tape* innermost = nullptr;
    for (Level* level = first_; level != nullptr; level = next_tracking(level->inner())) {
      if (level->mode() == Level::Mode::Forward) {
        carry_tangent(*static_cast<Sweep*>(level), *node, output);
        continue;
      }
      Tape& tape = *static_cast<Tape*>(level);
      Step& step = tape.add_step(op_, never_skip, inputs_, output, rules);
      step.node = &tape == home_              ? std::exchange(node_, nullptr)
                  : tape.deferral_ != nullptr ? tape.deferral_->stand_in(tape.arena_)
                                              : node->copy_to(tape.arena_);
      innermost = &tape;
    }
    if (observation_) [[unlikely]]
      report(output, rules, innermost);
  }

 private:
  /// The first running level from `level` inwards that tracks an input.
  Level* next_tracking(Level* level) const { return level == nullptr ? nullptr : search_from(level); }
  PULLBACK_NOINLINE Level* search_from(Level* level) const {
    for (; level != nullptr; level = level->inner())
      for (const AnyTensor* x : inputs_)
        if (!level->is_paused() && x->defined() && level->tracks(*x)) return level;
    return nullptr;
  }

  Level* first_tracking() const {
    for (const AnyTensor* x : inputs_) {
      if (!x->defined()) continue;
      require_reachable(op_, *x);
      x->note_read();  // a kernel may never look at it
    }
    return next_tracking(thread_levels.outermost);
  }

  PULLBACK_NOINLINE void carry_tangent(const Sweep& sweep, const AnyOpNode& node, const AnyTensor& output) const {
    PoolVector<AnyTensor> tangents;
    for (const AnyTensor* x : inputs_) tangents.push_back(sweep.tangent_of(*x));
    Pause this_and_inner(sweep.serial());  // only the levels further out see how this tangent is computed
    const AnyTensor tangent = node.tangent(tangents);
    this_and_inner.end();
    sweep.attach(op_, output, tangent);
  }

  [[gnu::cold]] PULLBACK_NOINLINE void report(const AnyTensor& output, const GradientRules* rules,
                                              const Tape* innermost) const {
    ForwardEvent event{op_, inputs_, output, rules};
    if (innermost != nullptr) {
      event.place = std::ssize(innermost->steps_) - 1;
      event.node = innermost->steps_.back().node;
    }
    observation_.report(event);
  }

  std::string_view op_;
  InputList inputs_;
  Level* first_;
  Observation observation_;
  Pause pause_;
  Tape* home_ = nullptr;
  Arena spare_;                // holds a node that no tape keeps
  AnyOpNode* node_ = nullptr;  // until a tape has taken it
};

}  // namespace pullback::detail
