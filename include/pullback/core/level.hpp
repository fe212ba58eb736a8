// Levels of differentiation. Each open tape, and each forward-mode sweep, is a level on its thread.
#pragma once

#include <algorithm>
#include <limits>
#include <pullback/core/any_tensor.hpp>

namespace pullback::detail {

class Level;

/// A thread's open levels, linked from the first opened to the last.
struct ThreadLevels {
  Level* outermost = nullptr;
};

PULLBACK_SHARED inline constinit thread_local ThreadLevels thread_levels;

// Under the process lock: the levels open on any thread, and how many have ever been opened.
PULLBACK_SHARED inline constinit Level* process_levels = nullptr;
PULLBACK_SHARED inline constinit std::uint64_t levels_opened = 0;

/// Open from construction until `close` or destruction, which need not come in the reverse order of opening.
class PULLBACK_VISIBLE Level {
 public:
  enum class Mode : std::uint8_t { Forward, Reverse };

  Level(const Level&) = delete;
  Level& operator=(const Level&) = delete;
  virtual ~Level() { unlink(); }

  /// Whether this level differentiates through `x`, which is defined.
  virtual bool tracks(const AnyTensor& x) const = 0;

  Mode mode() const { return mode_; }
  std::uint64_t serial() const { return serial_; }
  Level* inner() const { return inner_; }
  bool is_open() const { return thread_ != nullptr; }
  bool is_paused() const { return pauses_ > 0; }

  /// Stops recording for good.
  void close() {
    if (is_open() && thread_ != &thread_levels) fail("tape", "an open tape belongs to the thread that opened it");
    unlink();
  }

  /// Whether the outermost or the innermost level that recorded a result, or one between them, is still open.
  static bool has_open_recorder(const Body& body) {
    const auto lock = lock_process();
    for (const Level* level = process_levels; level != nullptr; level = level->next_in_process_)
      if (level->thread_ == body.recorder && level->serial_ >= body.recorded_on &&
          level->reach_from(body) <= body.inner_reach)
        return true;
    return false;
  }

 protected:
  PULLBACK_NOINLINE explicit Level(Mode mode) : mode_(mode) {
    *link_to(nullptr, thread_->outermost, &Level::inner_) = this;
    const auto lock = lock_process();
    serial_ = ++levels_opened;
    next_in_process_ = std::exchange(process_levels, this);
  }

  /// Notes on a new result that this level recorded it. True if no level further out did.
  bool claim(const AnyTensor& result) const {
    Body& body = result.body();
    if (body.recorded_on != 0) {
      body.inner_reach = reach_from(body);
      return false;
    }
    body.recorded_on = serial_;
    body.recorder = thread_;
    return true;
  }

 private:
  friend class Pause;

  std::uint32_t reach_from(const Body& body) const {
    constexpr std::uint64_t most = std::numeric_limits<std::uint32_t>::max();
    return static_cast<std::uint32_t>(std::min(serial_ - body.recorded_on, most));
  }

  static Level** link_to(const Level* level, Level*& first, Level* Level::* next) {
    Level** link = &first;
    while (*link != level) link = &((*link)->*next);
    return link;
  }

  PULLBACK_NOINLINE void unlink() {
    if (!is_open()) return;
    const auto lock = lock_process();  // other threads read `thread_` under it
    *link_to(this, std::exchange(thread_, nullptr)->outermost, &Level::inner_) = inner_;
    *link_to(this, process_levels, &Level::next_in_process_) = next_in_process_;
  }

  Mode mode_;
  int pauses_ = 0;
  std::uint64_t serial_ = 0;
  ThreadLevels* thread_ = &thread_levels;
  Level* inner_ = nullptr;
  Level* next_in_process_ = nullptr;
};

/// For the length of a scope, pauses the open levels from serial number `first` inwards. Levels opened later run.
class Pause {
 public:
  explicit Pause(std::uint64_t first = 0) : first_(first), last_(add(1, std::numeric_limits<std::uint64_t>::max())) {}
  Pause(const Pause&) = delete;
  Pause& operator=(const Pause&) = delete;
  ~Pause() { end(); }

  /// Ahead of the scope's end.
  void end() {
    if (last_ != 0) add(-1, std::exchange(last_, 0));
  }

 private:
  std::uint64_t add(int pauses, std::uint64_t last) const {
    std::uint64_t reached = 0;
    for (Level* level = thread_levels.outermost; level != nullptr; level = level->inner_) {
      if (level->serial_ < first_ || level->serial_ > last) continue;
      level->pauses_ += pauses;
      reached = level->serial_;
    }
    return reached;
  }

  std::uint64_t first_;
  std::uint64_t last_;
};

[[gnu::cold]] PULLBACK_NOINLINE inline void check_foreign(std::string_view op, const Body& body) {
  if (body.library != &unclaimed_id)
    fail(op, "this tensor was made by another copy of pullback in this process; ",
         "link the executable with -rdynamic, so that libraries loaded with dlopen share its copy");
  if (Level::has_open_recorder(body))
    fail(op, "a tensor of shape ", body.layout.shape,
         " is live on another thread's tape; pass detach(x) between threads");
}

/// Throws if a level that this thread cannot see may be tracking `x`, as an op on it would lose the gradient.
inline void require_reachable(std::string_view op, const AnyTensor& x) {
  const Body& body = x.body();
  if (body.library != &unclaimed_id || (body.recorded_on != 0 && body.recorder != &thread_levels))
    check_foreign(op, body);
}

/// Whether a running level of this thread differentiates through `x`.
PULLBACK_NOINLINE inline bool is_tracked(std::string_view op, const AnyTensor& x) {
  if (!x.defined()) return false;
  require_reachable(op, x);
  for (const Level* level = thread_levels.outermost; level != nullptr; level = level->inner())
    if (!level->is_paused() && level->tracks(x)) return true;
  return false;
}

}  // namespace pullback::detail

namespace pullback {

/// For the length of a scope, nothing is recorded on the tapes that are open now, and no tangent is carried.
class NoGrad {
  detail::Pause pause_;
};

/// Whether an op on these tensors would be recorded or carry a tangent.
template <std::derived_from<AnyTensor>... Tensors>
bool is_tracked(std::string_view op, const Tensors&... tensors) {
  return (detail::is_tracked(op, tensors) || ...);
}

/// For code that runs kernels directly, which no tape can follow.
template <std::derived_from<AnyTensor>... Tensors>
void require_untracked(std::string_view op, const Tensors&... tensors) {
  if (is_tracked(op, tensors...))
    fail(op, "the typed forward and backward are not recorded, but an open tape tracks an argument; ",
         "call the recording function, or detach the argument");
}

}  // namespace pullback
