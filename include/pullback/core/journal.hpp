// Running a function again as if for the first time, as checkpoints and Jacobians do.
#pragma once

#include <pullback/core/id.hpp>
#include <pullback/core/pool.hpp>
#include <pullback/core/shape.hpp>
#include <utility>

namespace pullback {
namespace detail {

/// What the first run of a function took from outside: random keys, and tensors at some version.
class Journal {
 public:
  using Key = std::array<std::uint64_t, 2>;
  enum class Notes : std::uint8_t { Keys, KeysAndReads };
  class Run;

  Journal(std::string_view op, Notes notes) : op_(op), notes_(notes) {}

 private:
  using Read = std::pair<TensorId, std::uint64_t>;

  std::string_view op_;
  Notes notes_;
  PoolVector<Key> keys_;
  PoolVector<Read> reads_;  // in order of id
  bool is_complete_ = false;
};

PULLBACK_SHARED inline constinit thread_local Journal::Run* current_run = nullptr;

/// The scope of one run. The first writes the journal, and later ones follow it.
class Journal::Run {
 public:
  explicit Run(Journal& journal) : journal_(journal) {}
  Run(const Run&) = delete;
  Run& operator=(const Run&) = delete;
  ~Run() {
    current_run = outer_;
    journal_.is_complete_ = true;
  }

  bool is_within_repeat() const { return is_repeat_ || (outer_ != nullptr && outer_->is_within_repeat()); }

  /// The key to use, given the one that a generator holds now.
  PULLBACK_NOINLINE Key key(Key live) {
    if (!is_repeat_) return journal_.keys_.emplace_back(outer_ == nullptr ? live : outer_->key(live));
    if (keys_used_ == journal_.keys_.size())
      fail(journal_.op_, "the function drew ", keys_used_, " random keys at first, but more when it ran again");
    return journal_.keys_[keys_used_++];
  }

  PULLBACK_NOINLINE void read(TensorId id, std::uint64_t version, const Shape& shape) {
    if (id > first_made_) return;
    if (!is_repeat_ && outer_ != nullptr) outer_->read(id, version, shape);
    if (journal_.notes_ == Notes::Keys) return;
    const auto place = std::ranges::lower_bound(journal_.reads_, id, {}, &Read::first);
    const bool is_known = place != journal_.reads_.end() && place->first == id;
    if (!is_repeat_) {
      if (!is_known) journal_.reads_.emplace(place, id, version);
    } else if (is_known && place->second != version) {
      fail(journal_.op_, "a tensor of shape ", shape, " that the function read has been written to since; call ",
           "backward first, and skip the function's own updates while is_recomputing()");
    } else if (!is_known) {  // even one that the first run made: a cache cannot be told from updated state
      fail(journal_.op_, "the function now reads a tensor of shape ", shape, " that it did not read at first; ",
           "pass state as an argument, and fill caches beforehand");
    }
  }

 private:
  Journal& journal_;
  bool is_repeat_ = journal_.is_complete_;
  TensorId first_made_ = dividing_id();
  Run* outer_ = std::exchange(current_run, this);
  std::size_t keys_used_ = 0;
};

}  // namespace detail

/// Whether the calling code has run before and is being repeated, for a checkpoint's backward pass or a Jacobian's
/// next sweep. Code that updates state, such as running statistics, skips the update then.
inline bool is_recomputing() { return detail::current_run != nullptr && detail::current_run->is_within_repeat(); }

}  // namespace pullback
