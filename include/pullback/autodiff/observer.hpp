// The hook through which debugging tools see ops run. With no tool in scope it costs an op one load and a branch.
#pragma once

#include <pullback/autodiff/tape_storage.hpp>
#include <pullback/core/clock.hpp>

namespace pullback::detail {

using InputList = std::span<const AnyTensor* const>;

struct ForwardEvent {
  std::string_view op;
  InputList inputs;  // the real ones; absent ones are undefined
  const AnyTensor& output;
  const GradientRules* rules;  // the output's
  Index place = -1;            // on the innermost tape that recorded the op, if any did
  const Node* node = nullptr;  // on that tape
  double seconds = 0;
};

/// A step has added its gradients to the sums in its inputs' slots.
struct BackwardEvent {
  const Step& step;
  Index place;
  std::span<const Slot> slots;
  const AnyTensor& dy;
  double seconds = 0;
};

class Observer;

struct ThreadObservers {
  Observer* first = nullptr;
  bool is_inside_op = false;
};

PULLBACK_SHARED inline constinit thread_local ThreadObservers thread_observers;

/// Sees the ops of its thread for as long as it lives, but not the ops that those are made of.
class PULLBACK_VISIBLE Observer {
 public:
  Observer(const Observer&) = delete;
  Observer& operator=(const Observer&) = delete;
  virtual ~Observer() {
    Observer** link = first_;
    while (*link != this) link = &(*link)->next_;
    *link = next_;
  }

 protected:
  Observer() = default;

 private:
  friend class Observation;

  virtual void see(const ForwardEvent& event) = 0;
  virtual void see(const BackwardEvent& event) = 0;

  Observer** first_ = &thread_observers.first;
  Observer* next_ = std::exchange(*first_, this);
};

/// The scope of one op in one direction. True if it should be reported.
class Observation {
 public:
  explicit Observation(bool counts = true) {
    if (is_wanted() && counts) [[unlikely]]
      begin();
  }
  Observation(const Observation&) = delete;
  Observation& operator=(const Observation&) = delete;
  ~Observation() {
    if (is_on_) thread_observers.is_inside_op = false;
  }

  static bool is_wanted() { return thread_observers.first != nullptr && !thread_observers.is_inside_op; }

  explicit operator bool() const { return is_on_; }

  template <class Event>
  PULLBACK_NOINLINE void report(Event event) const {
    event.seconds = seconds_since(start_);
    for (Observer* observer = thread_observers.first; observer != nullptr; observer = observer->next_)
      observer->see(event);
  }

 private:
  PULLBACK_NOINLINE void begin() {
    is_on_ = thread_observers.is_inside_op = true;
    start_ = now();
  }

  bool is_on_ = false;
  Nanoseconds start_ = 0;
};

}  // namespace pullback::detail
