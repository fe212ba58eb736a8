// An optimizer's passes. One launch covers a batch of tensors, whose descriptions travel as its arguments.
#pragma once

#include <cmath>
#include <pullback/backend/cuda/backend.hpp>
#include <pullback/backend/plans/update.hpp>
#include <span>

namespace pullback {
namespace cuda::update {

/// Jobs, each with a `size` and cut into pieces of `Length` elements, as many as fit in a kernel's arguments.
template <class Job, Index Length>
struct Batch {
  static constexpr std::size_t capacity = 3900 / (sizeof(Job) + sizeof(Index));

  std::array<Job, capacity> jobs;
  std::array<Index, capacity + 1> first_pieces{};

  /// Takes the first of `all`. Spare places repeat a job, and get no pieces.
  explicit Batch(std::span<const Job> all) : jobs(padded(all, std::make_index_sequence<capacity>{})) {
    for (std::size_t i = 0; i < capacity; ++i)
      first_pieces[i + 1] = first_pieces[i] + (i < all.size() ? ceil_div(all[i].size, Length) : 0);
  }

  Index pieces() const { return first_pieces.back(); }

  struct Piece {
    const Job& job;
    Index begin;
  };
  PULLBACK_DEVICE Piece operator[](Index piece) const {
    const auto i = to_size(first_past(capacity, [&](Index job) { return first_pieces[to_size(job) + 1] > piece; }));
    return {jobs[i], (piece - first_pieces[i]) * Length};
  }

 private:
  template <std::size_t... I>
  static std::array<Job, capacity> padded(std::span<const Job> all, std::index_sequence<I...> /*places*/) {
    return {all[I < all.size() ? I : 0]...};
  }
};

struct Measured {
  Elements elements;
  Index size;
};

/// Waits, once, for the sums of the pieces' squares.
template <class W>
void norms(std::span<const View> tensors, W scale, double* out) {
  using Tensors = Batch<Measured, most_per_team>;
  PoolVector<Measured> jobs;
  Index pieces = 0;
  for (const View x : tensors) jobs.push_back({Elements::of(x), x.size()}), pieces += ceil_div(x.size(), most_per_team);
  const Buffer partials({pieces}, dtype_of<W>);
  W* sums = partials.as<W>();
  for (std::size_t first = 0; first < jobs.size(); first += Tensors::capacity) {
    const Tensors batch{std::span(jobs).subspan(first)};
    for_each_row(batch.pieces(), most_per_team, [=] PULLBACK_DEVICE(Index i, const Team& team) {
      const auto piece = batch[i];
      const Index left = piece.job.size - piece.begin;
      const Row x{piece.job.elements, piece.begin, 1, left < most_per_team ? left : most_per_team};
      const W total = sum_row<W>(team, x.width, [&](Index j) {
        const Quad<W> values = x.quad_at<W>(j);
        return quad_of<W>([&](int k) { return (values[k] * scale) * (values[k] * scale); });
      });
      if (team.lane == 0) sums[i] = total;
    });
    sums += batch.pieces();
  }
  const Scratch<W> found(pieces);
  download(partials.view().data, found.data(), to_size(pieces) * sizeof(W));
  const W* next = found.data();
  for (const Measured& job : jobs) {
    double total = 0;
    for (Index begin = 0; begin < job.size; begin += most_per_team) total += *next++;
    *out++ = std::sqrt(total);
  }
}

/// A TensorUpdate as a kernel sees it.
template <class W, class F, std::size_t Moments>
struct Updated {
  F rule;
  std::array<std::byte*, 2 + Moments> inputs{};
  std::array<std::byte*, 1 + Moments> outputs{};
  Elements narrow;
  Index size;

  explicit Updated(const TensorUpdate<F, Moments>& update)
      : rule(update.rule), narrow(Elements::of(update.narrow)), size(update.inputs[0].size()) {
    std::ranges::transform(update.inputs, inputs.begin(), &View::data);
    std::ranges::transform(update.outputs, outputs.begin(), &View::data);
  }

  PULLBACK_DEVICE void run_quad(Index j) const {
    Quad<W> values[2 + Moments];
    PULLBACK_UNROLL
    for (std::size_t n = 0; n < 2 + Moments; ++n)
      values[n] = Elements{inputs[n], dtype_of<W>}.template get<W>(j, 1, size - j);
    if (narrow) {
      const Quad<W> seen = narrow.get<W>(j, 1, size - j), master = values[0];
      values[0] = quad_of<W>([&](int k) { return rounded(master[k]) == seen[k] ? master[k] : seen[k]; });
    }
    PULLBACK_UNROLL
    for (int k = 0; k < quad; ++k) {
      const auto results = apply_at<1 + Moments>(rule, values, k, std::make_index_sequence<2 + Moments>{});
      for (std::size_t n = 0; n < 1 + Moments; ++n) values[n][k] = results[n];
    }
    PULLBACK_UNROLL
    for (std::size_t n = 0; n < 1 + Moments; ++n)
      if (outputs[n] != nullptr) Elements{outputs[n], dtype_of<W>}.set(j, 1, size - j, values[n]);
    if (narrow) narrow.set(j, 1, size - j, values[0]);
  }

  PULLBACK_DEVICE W rounded(W x) const {
    return narrow.type == DType::BFloat16 ? convert<W>(convert<Bf16>(x)) : convert<W>(convert<F16>(x));
  }
};

template <class Job>
struct UpdateKernel {
  Batch<Job, quad> batch;

  PULLBACK_DEVICE void operator()(Index i) const {
    const auto piece = batch[i];
    piece.job.run_quad(piece.begin);
  }
};

}  // namespace cuda::update

template <>
struct Fused<UpdatePlan, Cuda> {
  template <Wide W>
  static void norms(std::span<const View> tensors, W scale, double* out) {
    cuda::update::norms<W>(tensors, scale, out);
  }

  template <Wide W, class F, std::size_t Moments>
  static void update(std::span<const TensorUpdate<F, Moments>> updates) {
    using Job = cuda::update::Updated<W, F, Moments>;
    using Batch = cuda::update::Batch<Job, cuda::quad>;
    const PoolVector<Job> jobs(updates.begin(), updates.end());
    for (std::size_t first = 0; first < jobs.size(); first += Batch::capacity) {
      const cuda::update::UpdateKernel<Job> kernel{Batch(std::span(jobs).subspan(first))};
      cuda::for_each(kernel.batch.pieces(), kernel);
    }
  }
};

}  // namespace pullback
