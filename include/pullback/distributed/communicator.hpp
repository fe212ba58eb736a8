// A group of ranks that compute together.
#pragma once

#include <pullback/core/fingerprint.hpp>
#include <pullback/core/share.hpp>
#include <pullback/distributed/transport.hpp>
#include <sstream>

namespace pullback::distributed {

struct CommunicatorOptions {
  Index piece_bytes = Index{1} << 30;  // larger messages go in pieces, as MPI counts in `int`
};

/// Copies refer to the same group. Every rank makes the same calls in the same order, from the thread that started MPI.
class Communicator {
 public:
  /// All the ranks of the job, or those of `ranks`. Starts MPI unless the program has, and lowers this rank's thread
  /// count to its share of the host's cores.
  explicit Communicator(MPI_Comm ranks = MPI_COMM_WORLD, const CommunicatorOptions& options = {}) {
    if (options.piece_bytes < 8 || options.piece_bytes > std::numeric_limits<int>::max())
      fail("Communicator", "piece_bytes must be from 8 to 2^31 - 1, but is ", options.piece_bytes);
    detail::require_mpi();
    channel_ = &detail::open_channel(ranks, options.piece_bytes);
    background_ = &detail::open_channel(ranks, options.piece_bytes);
    set_num_threads(std::min(cpu::team.size(), detail::share_of_cores(channel_->handle())));
  }

  int rank() const { return channel_->rank(); }
  int size() const { return channel_->size(); }

  /// The part of `total` things that belongs to a rank. Parts are consecutive, and differ in size by at most 1.
  Share share_of(Index total, int rank) const { return pullback::share_of(total, rank, size()); }
  Share share_of(Index total) const { return share_of(total, rank()); }

  /// Replaces each value with its sum over the ranks.
  void sum(std::span<double> values) const { channel_->reduce(values); }

  /// Throws on every rank, quoting the first line that differs, unless all of them pass the same text.
  void require_same(std::string_view op, std::string_view text) const {
    require_same(op, fingerprint(text), [&] { return std::string(text); });
  }

  /// The same for a text that `digest` stands for, and that `describe()` builds only if the ranks disagree.
  template <std::invocable Describe>
  void require_same(std::string_view op, std::uint64_t digest, const Describe& describe) const {
    const auto [greatest, inverse] = greatest_of({static_cast<Index>(digest), ~static_cast<Index>(digest)});
    if (greatest != ~inverse) report_disagreement(op, describe());
  }

  /// What this rank has sent so far.
  Index bytes_sent() const { return channel_->bytes_sent() + background_->bytes_sent(); }

  detail::Channel& channel() const { return *channel_; }
  /// For operations that run beside those of `channel`, in an order of their own.
  detail::Channel& background() const { return *background_; }

 private:
  [[noreturn]] void report_disagreement(std::string_view op, const std::string& text) const {
    const std::string first = text_of(0, text);
    const int other = static_cast<int>(greatest_of({first != text ? rank() : 0, 0})[0]);
    std::istringstream ours(first), theirs(text_of(other, text));
    for (std::string a, b;; a.clear(), b.clear())
      if (std::getline(ours, a), std::getline(theirs, b); a != b || (!ours && !theirs))
        fail(op, "the ranks disagree: rank 0 has \"", a, "\" where rank ", other, " has \"", b, '"');
  }

  std::array<Index, 2> greatest_of(std::array<Index, 2> values) const {
    channel_->reduce<Index>(values, MPI_MAX);
    return values;
  }

  std::string text_of(int root, std::string text) const {
    text.resize(to_size(greatest_of({rank() == root ? std::ssize(text) : 0, 0})[0]));
    channel_->broadcast(std::as_writable_bytes(std::span(text)), root);
    return text;
  }

  detail::Channel* channel_;
  detail::Channel* background_;
};

}  // namespace pullback::distributed
