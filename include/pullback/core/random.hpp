// Counter-based random numbers: each value is a pure function of a key and its position, so it is the same on any
// backend and at any thread count.
#pragma once

#include <array>
#include <pullback/core/journal.hpp>

namespace pullback {

/// Names one endless sequence of random words.
struct RandomKey {
  std::uint64_t seed = 0;
  std::uint64_t draw = 0;

  /// Words 4 `block` to 4 `block` + 3 of the sequence: Philox4x32-10 (Salmon et al., 2011).
  PULLBACK_HOST_DEVICE constexpr std::array<std::uint32_t, 4> words(std::uint64_t block) const {
    std::array<std::uint32_t, 4> x{low(block), high(block), low(draw), high(draw)};
    PULLBACK_UNROLL
    for (std::uint32_t round = 0; round < 10; ++round) {
      const std::uint64_t a = std::uint64_t{0xD2511F53} * x[0];
      const std::uint64_t b = std::uint64_t{0xCD9E8D57} * x[2];
      x = {high(b) ^ x[1] ^ (low(seed) + round * 0x9E3779B9), low(b),
           high(a) ^ x[3] ^ (high(seed) + round * 0xBB67AE85), low(a)};
    }
    return x;
  }

  /// The first 64 bits of a block.
  PULLBACK_HOST_DEVICE constexpr std::uint64_t bits(std::uint64_t block) const {
    const auto x = words(block);
    return std::uint64_t{x[1]} << 32 | x[0];
  }

  friend bool operator==(RandomKey, RandomKey) = default;

 private:
  PULLBACK_HOST_DEVICE static constexpr std::uint32_t low(std::uint64_t x) { return static_cast<std::uint32_t>(x); }
  PULLBACK_HOST_DEVICE static constexpr std::uint32_t high(std::uint64_t x) { return low(x >> 32); }
};

/// The i-th number in [0, 1) of a block's words, from as many top bits as W holds exactly: 24, or 26 and 27.
template <Wide W>
PULLBACK_HOST_DEVICE constexpr W unit_number(const std::array<std::uint32_t, 4>& words, std::size_t i) {
  const auto top = [&](std::size_t word, int bits) {
    return static_cast<W>(static_cast<std::int32_t>(words[word] >> (32 - bits)));
  };
  if constexpr (std::same_as<W, float>) return top(i, 24) * 0x1p-24F;
  else return top(2 * i, 26) * 0x1p-26 + top(2 * i + 1, 27) * 0x1p-53;
}

/// A generator. Its whole state is the key that it will hand out next.
class Rng {
 public:
  explicit Rng(std::uint64_t seed = 0) : next_{seed, 0} {}
  explicit Rng(RandomKey state) : next_(state) {}

  /// A fresh key. Each random op takes one, however many values it needs.
  RandomKey draw() {
    const RandomKey key = state();
    if (!is_recomputing()) ++next_.draw;
    return key;
  }

  /// An independent generator for each `stream`. This one does not advance.
  Rng split(std::uint64_t stream) const {
    const RandomKey key = state();
    return Rng(RandomKey{key.seed, ~key.draw}.bits(stream));
  }

  /// One integer in [0, bound). Its bias is under bound / 2^64.
  Index below(Index bound) {
    if (bound < 1) fail("Rng::below", "the bound must be positive, but is ", bound);
    return static_cast<Index>(draw().bits(0) % static_cast<std::uint64_t>(bound));
  }

  /// One number in [0, 1).
  double uniform() { return static_cast<double>(draw().bits(0) >> 11) * 0x1p-53; }

  /// While `is_recomputing()`, the state as it was at this point of the first run.
  RandomKey state() const {
    if (detail::current_run == nullptr) return next_;
    const auto [seed, draw] = detail::current_run->key({next_.seed, next_.draw});
    return {seed, draw};
  }

  friend bool operator==(const Rng&, const Rng&) = default;

 private:
  RandomKey next_;
};

}  // namespace pullback
