// Bytes between ranks. This is the only file that calls MPI.
#pragma once

#include <mpi.h>
#include <sched.h>

#include <cstdio>
#include <cstdlib>
#include <list>
#include <pullback/backend/cpu/threads.hpp>
#include <span>
#include <vector>

namespace pullback::distributed::detail {

inline void check(int status) {
  if (status == MPI_SUCCESS) return;
  std::array<char, MPI_MAX_ERROR_STRING> text{};
  int length = 0;
  MPI_Error_string(status, text.data(), &length);
  fail("MPI", std::string_view(text.data(), to_size(length)));
}

/// A private duplicate of a communicator, on which every rank starts the same operations in the same order.
///
/// Once all ranks have opened it, no wait outlasts a rank. A rank that finalises MPI tells the next one how many
/// operations it started; if that one is waiting for a later one, which can then never finish, it ends the job.
class Channel {
 public:
  /// An operation that has been started, in pieces small enough for MPI's `int` counts.
  struct Pending {
    Index number;
    PoolVector<MPI_Request> requests{};
  };

  Channel(MPI_Comm ranks, Index piece_bytes) : piece_bytes_(piece_bytes) {
    check(MPI_Comm_dup(ranks, &comm_));
    check(MPI_Comm_set_errhandler(comm_, MPI_ERRORS_RETURN));
    check(MPI_Comm_rank(comm_, &rank_));
    check(MPI_Comm_size(comm_, &size_));
    check(MPI_Irecv(&previous_started_, 1, MPI_INT64_T, previous(), farewell_tag, comm_, &farewell_));
  }
  Channel(const Channel&) = delete;
  Channel& operator=(const Channel&) = delete;

  int rank() const { return rank_; }
  int size() const { return size_; }
  MPI_Comm handle() const { return comm_; }
  Index bytes_sent() const { return bytes_sent_; }

  /// In place, over all ranks.
  template <class T>
    requires Wide<T> || std::same_as<T, std::int64_t>
  Pending start_reduce(std::span<T> values, MPI_Op op = MPI_SUM) {
    MPI_Datatype type = std::same_as<T, float> ? MPI_FLOAT : std::same_as<T, double> ? MPI_DOUBLE : MPI_INT64_T;
    Pending pending{++started_};
    bytes_sent_ += 2 * static_cast<Index>(values.size_bytes()) * (size_ - 1) / size_;  // as a ring sends them
    for_each_piece(values, pending, [&](T* data, int count, MPI_Request* request) {
      return MPI_Iallreduce(MPI_IN_PLACE, data, count, type, op, comm_, request);
    });
    return pending;
  }

  template <class T>
  void reduce(std::span<T> values, MPI_Op op = MPI_SUM) {
    Pending pending = start_reduce(values, op);
    wait(pending);
  }

  void broadcast(std::span<std::byte> bytes, int root) {
    Pending pending{++started_};
    if (rank_ == root) bytes_sent_ += std::ssize(bytes);
    for_each_piece(bytes, pending, [&](std::byte* data, int count, MPI_Request* request) {
      return MPI_Ibcast(data, count, MPI_BYTE, root, comm_, request);
    });
    wait(pending);
  }

  /// Rank r gets the next `sent[r]` units of `from`, and gives the next `received[r]` of `to`.
  void exchange(const std::byte* from, std::span<const Index> sent, std::byte* to, std::span<const Index> received,
                Index unit) {
    Pending pending{++started_};
    for (int peer = 0; peer < size_; ++peer) {
      const std::span out(from, to_size(sent[to_size(peer)] * unit));
      const std::span in(to, to_size(received[to_size(peer)] * unit));
      for_each_piece(in, pending, [&](std::byte* data, int count, MPI_Request* request) {
        return MPI_Irecv(data, count, MPI_BYTE, peer, data_tag, comm_, request);
      });
      for_each_piece(out, pending, [&](const std::byte* data, int count, MPI_Request* request) {
        return MPI_Isend(data, count, MPI_BYTE, peer, data_tag, comm_, request);
      });
      if (peer != rank_) bytes_sent_ += std::ssize(out);
      from += out.size(), to += in.size();
    }
    wait(pending);
  }

  /// Lets MPI move an operation along, which it does only while it is being called.
  static void advance(Pending& pending) {
    int is_done = 0;
    check(
        MPI_Testall(static_cast<int>(pending.requests.size()), pending.requests.data(), &is_done, MPI_STATUSES_IGNORE));
  }

  void wait(Pending& pending) {
    for (MPI_Request& request : pending.requests) {
      while (request != MPI_REQUEST_NULL) {
        if (farewell_ == MPI_REQUEST_NULL && previous_started_ < pending.number) abandon();
        std::array either{request, farewell_};
        int which = 0;
        check(MPI_Waitany(2, either.data(), &which, MPI_STATUS_IGNORE));
        request = either[0], farewell_ = either[1];
      }
    }
  }

  /// Leaving takes both steps, the first on every channel before the second on any.
  void say_farewell() const { MPI_Send(&started_, 1, MPI_INT64_T, (rank_ + 1) % size_, farewell_tag, comm_); }
  void hear_farewell() { MPI_Wait(&farewell_, MPI_STATUS_IGNORE); }

 private:
  static constexpr int data_tag = 0, farewell_tag = 1;

  int previous() const { return (rank_ + size_ - 1) % size_; }

  [[noreturn]] void abandon() const {
    std::fprintf(stderr, "pullback: rank %d has left the job, but rank %d is still waiting for it\n", previous(),
                 rank_);
    MPI_Abort(comm_, EXIT_FAILURE);
    std::abort();
  }

  template <class T, class Start>
  void for_each_piece(std::span<T> all, Pending& pending, const Start& start) const {
    const std::size_t most = to_size(piece_bytes_) / sizeof(T);
    for (std::size_t first = 0; first < all.size(); first += most)
      check(start(all.data() + first, static_cast<int>(std::min(most, all.size() - first)),
                  &pending.requests.emplace_back()));
  }

  MPI_Comm comm_ = MPI_COMM_NULL;
  int rank_ = 0, size_ = 1;
  Index piece_bytes_;
  Index started_ = 0, previous_started_ = 0, bytes_sent_ = 0;
  MPI_Request farewell_ = MPI_REQUEST_NULL;
};

/// Starts MPI, to be finalised at exit, unless the program has.
inline void require_mpi() {
  int has_started = 0, has_ended = 0, threading = 0;
  check(MPI_Initialized(&has_started));
  check(MPI_Finalized(&has_ended));
  if (has_ended != 0) fail("Communicator", "MPI has been finalised, and cannot start again");
  if (has_started != 0) return;
  check(MPI_Init_thread(nullptr, nullptr, MPI_THREAD_FUNNELED, &threading));
  std::atexit([] {
    if (int is_over = 0; MPI_Finalized(&is_over) == MPI_SUCCESS && is_over == 0) MPI_Finalize();
  });
}

/// A channel that stays open until MPI is finalised, by the library or by the program.
PULLBACK_SHARED inline Channel& open_channel(MPI_Comm ranks, Index piece_bytes) {
  using Channels = std::list<Channel>;
  static Channels* const channels = [] {
    // MPI_Finalize begins by deleting the attributes of MPI_COMM_SELF, while MPI still works.
    const auto close_all = [](MPI_Comm, int, void* attribute, void*) -> int {
      for (const Channel& channel : *static_cast<Channels*>(attribute)) channel.say_farewell();
      for (Channel& channel : *static_cast<Channels*>(attribute)) channel.hear_farewell();
      return MPI_SUCCESS;
    };
    auto* all = new Channels;
    int key = 0;
    check(MPI_Comm_create_keyval(MPI_COMM_NULL_COPY_FN, close_all, &key, nullptr));
    check(MPI_Comm_set_attr(MPI_COMM_SELF, key, all));
    return all;
  }();
  return channels->emplace_back(ranks, piece_bytes);
}

/// This rank's share of the cores that it may use: ranks on one host that may use the same ones divide them.
inline int share_of_cores(MPI_Comm ranks) {
  MPI_Comm host = MPI_COMM_NULL;
  int neighbours = 0;
  check(MPI_Comm_split_type(ranks, MPI_COMM_TYPE_SHARED, 0, MPI_INFO_NULL, &host));
  check(MPI_Comm_size(host, &neighbours));
  int rivals = neighbours;
#ifdef __linux__
  cpu_set_t mine{};
  sched_getaffinity(0, sizeof mine, &mine);
  std::vector<cpu_set_t> all(to_size(neighbours));
  check(MPI_Allgather(&mine, sizeof mine, MPI_BYTE, all.data(), sizeof mine, MPI_BYTE, host));
  for (cpu_set_t& theirs : all) {
    CPU_AND(&theirs, &theirs, &mine);
    rivals -= CPU_COUNT(&theirs) == 0 ? 1 : 0;
  }
#endif
  check(MPI_Comm_free(&host));
  return std::max(cpu::usable_cores() / std::max(rivals, 1), 1);
}

}  // namespace pullback::distributed::detail
