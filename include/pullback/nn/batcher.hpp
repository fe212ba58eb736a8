// Which items of a data set make up each batch. A batch is a pure function of the options and its position, so the
// whole state is one number, and no order is stored however many items there are.
#pragma once

#include <bit>
#include <pullback/backend/cpu/backend.hpp>
#include <pullback/core/share.hpp>
#include <pullback/core/tensor.hpp>

namespace pullback {

struct BatcherOptions {
  Index batch_size = 1;  // for each rank
  std::uint64_t seed = 0;
  bool shuffle = true;     // anew in each epoch
  bool drop_last = false;  // leaves out an epoch's last batch if it is not full
  /// Ranks with the same options take consecutive parts of one batch of `batch_size * ranks` items.
  Index rank = 0;
  Index ranks = 1;
};

namespace detail {

/// Where a random permutation of [0, size) sends `x`. A Feistel network permutes the numbers of some bit width;
/// repeating it until the result is below `size` permutes just those (Black and Rogaway, 2002).
inline Index permuted(Index x, Index size, RandomKey key) {
  constexpr int fewest_bits = 6;  // narrower networks favour some orders
  constexpr std::uint64_t rounds = 8;
  auto value = static_cast<std::uint64_t>(x);
  const int bits = std::max(static_cast<int>(std::bit_width(static_cast<std::uint64_t>(size - 1))), fewest_bits);
  do {
    for (std::uint64_t round = 0; round < rounds; ++round) {
      const int low_bits = round % 2 == 0 ? bits / 2 : bits - bits / 2, high_bits = bits - low_bits;
      const std::uint64_t low = value & ((std::uint64_t{1} << low_bits) - 1), high = value >> low_bits;
      value = low << high_bits | (high ^ key.bits(low * rounds + round) >> (64 - high_bits));
    }
  } while (value >= static_cast<std::uint64_t>(size));
  return static_cast<Index>(value);
}

}  // namespace detail

/// An endless sequence of batches of indices into `items` things. Each epoch visits every item once.
class Batcher {
 public:
  explicit Batcher(Index items, const BatcherOptions& options = {}) : items_(items), options_(options) {
    if (items < 1) fail("Batcher", "needs at least 1 item, but got ", items);
    if (options.batch_size < 1) fail("Batcher", "batch_size must be positive, but is ", options.batch_size);
    if (options.rank < 0 || options.rank >= options.ranks)
      fail("Batcher", "there is no rank ", options.rank, " among ", options.ranks);
    checked_size("Batcher", {items});
    const Index whole = checked_size("Batcher", {options.batch_size, options.ranks});
    batches_per_epoch_ = options.drop_last ? items / whole : ceil_div(items, whole);
    if (batches_per_epoch_ == 0) fail("Batcher", "drop_last leaves no batch of ", whole, " from ", items, " items");
  }

  /// The batch at `position`, counting on through the epochs. Ranks share a short batch as evenly as they can, and
  /// repeat nothing, so a rank's part of it may be empty.
  Tensor<std::int64_t> at(Index position) const {
    check_position(position);
    const Index whole = options_.batch_size * options_.ranks, start = position % batches_per_epoch_ * whole;
    const Share mine = share_of(std::min(whole, items_ - start), options_.rank, options_.ranks);
    auto batch = Tensor<std::int64_t>::empty({mine.count});
    // A stream of its own, unrelated to what an Rng with the same seed draws.
    const RandomKey key = Rng(options_.seed).split(~static_cast<std::uint64_t>(position / batches_per_epoch_)).draw();
    std::int64_t* indices = batch.data();
    for (Index i = 0, first = start + mine.first; i < mine.count; ++i)
      indices[i] = options_.shuffle ? detail::permuted(first + i, items_, key) : first + i;
    return batch;
  }

  Tensor<std::int64_t> next() {
    Tensor<std::int64_t> batch = at(position_);
    ++position_;
    return batch;
  }

  /// The number of batches taken so far.
  Index position() const { return position_; }
  void seek(Index position) {
    check_position(position);
    position_ = position;
  }

  /// The epoch of the next batch, from 0.
  Index epoch() const { return position_ / batches_per_epoch_; }
  Index batches_per_epoch() const { return batches_per_epoch_; }
  Index items() const { return items_; }
  const BatcherOptions& options() const { return options_; }

 private:
  static void check_position(Index position) {
    if (position < 0 || position == std::numeric_limits<Index>::max())
      fail("Batcher", "there is no batch at position ", position);
  }

  Index items_;
  BatcherOptions options_;
  Index batches_per_epoch_ = 0;
  Index position_ = 0;
};

}  // namespace pullback
