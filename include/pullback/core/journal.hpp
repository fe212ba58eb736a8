// Running a function again as if for the first time, as checkpoints and Jacobians do.
#pragma once

#include <pullback/core/id.hpp>
#include <pullback/core/pool_vector.hpp>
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
  struct Read {
    TensorId id;
    std::uint64_t version;
    bool may_move;  // its first read may be in an update that later runs skip, so any of its reads may come first
  };

  std::string_view op_;
  Notes notes_;
  PoolVector<Key> keys_;
  PoolVector<Read> reads_;      // in order of id
  PoolVector<TensorId> order_;  // in order of time: each read that may be a tensor's first in a later run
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

  /// Code that asks may go on to do what later runs skip.
  bool ask_if_within_repeat() {
    has_asked_ = true;
    return is_repeat_ || (outer_ != nullptr && outer_->ask_if_within_repeat());
  }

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
    const Read* place = std::partition_point(journal_.reads_.begin(), journal_.reads_.end(),
                                             [id](const Read& read) { return read.id < id; });
    const bool is_known = place != journal_.reads_.end() && place->id == id;
    if (!is_repeat_) {
      if (!is_known) place = journal_.reads_.insert(place, Read{id, version, has_asked_});
      if (!is_known || (place->may_move && journal_.order_.back() != id)) journal_.order_.push_back(id);
      return;
    }
    if (!is_known)  // even one that the first run made: a cache cannot be told from updated state
      fail(journal_.op_, "the function now reads a tensor of shape ", shape, " that it did not read at first; ",
           "pass state as an argument, and fill caches beforehand");
    if (place->version != version)
      fail(journal_.op_, "a tensor of shape ", shape, " that the function read has been written to since; call ",
           "backward first, and skip the function's own updates while is_recomputing()");
    if (std::exchange(was_read_[to_size(place - journal_.reads_.begin())], 1) == 0) require_in_order(id, shape);
  }

 private:
  /// Tensors that have changed places are all known and unwritten, so only their order gives them away.
  void require_in_order(TensorId id, const Shape& shape) {
    while (reads_passed_ < journal_.order_.size())
      if (journal_.order_[reads_passed_++] == id) return;
    fail(journal_.op_, "the function now reads a tensor of shape ", shape, " in another order than at first; ",
         "pass the tensors that change places as arguments");
  }

  Journal& journal_;
  bool is_repeat_ = journal_.is_complete_;
  PoolVector<int> was_read_ = PoolVector<int>(journal_.reads_.size());  // in this run, for each of the journal's reads
  TensorId first_made_ = dividing_id();
  Run* outer_ = std::exchange(current_run, this);
  bool has_asked_ = false;
  std::size_t keys_used_ = 0, reads_passed_ = 0;
};

}  // namespace detail

/// Whether the calling code has run before and is being repeated, for a checkpoint's backward pass or a Jacobian's
/// next sweep. Code that updates state, such as running statistics, skips the update then.
inline bool is_recomputing() { return detail::current_run != nullptr && detail::current_run->ask_if_within_repeat(); }

}  // namespace pullback
