// Uniform random numbers from a key.
#pragma once

#include <pullback/backend/cpu/threads.hpp>
#include <pullback/core/layout.hpp>
#include <pullback/core/random.hpp>

namespace pullback::cpu::inline PULLBACK_ISA {

/// `count` of a key's uniform numbers, from the `first`-th on.
template <Wide W>
PULLBACK_NOINLINE PULLBACK_FLATTEN void random_uniform(RandomKey key, Index first, Index count, W* out) {
  // A fixed number of blocks at a time, which compilers vectorise across blocks.
  constexpr std::size_t blocks = 32, per_block = 16 / sizeof(W);
  constexpr Index batch = blocks * per_block;
  std::array<W, batch> values;
  while (count > 0) {
    for (std::size_t block = 0; block < blocks; ++block) {
      const std::array<std::uint32_t, 4> words = key.words(to_size(first) / per_block + block);
      PULLBACK_UNROLL
      for (std::size_t i = 0; i < per_block; ++i) values[block * per_block + i] = unit_number<W>(words, i);
    }
    const Index skipped = first % Index{per_block}, taken = std::min(count, batch - skipped);
    out = std::copy_n(values.data() + skipped, taken, out);
    first += taken, count -= taken;
  }
}

/// Fills a row-major view of W.
template <Wide W>
void random_uniform(RandomKey key, View out) {
  const Chunks chunks{out.size(), 4096};
  Crew(chunks.count(), 2 * out.size()).run([&](Index chunk, int) {
    random_uniform(key, chunks.begin(chunk), chunks.size(chunk), out.as<W>() + chunks.begin(chunk));
  });
}

}  // namespace pullback::cpu::inline PULLBACK_ISA
