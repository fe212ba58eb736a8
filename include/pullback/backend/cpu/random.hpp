// Uniform random numbers from a key.
#pragma once

#include <pullback/backend/cpu/threads.hpp>
#include <pullback/core/layout.hpp>
#include <pullback/core/random.hpp>

namespace pullback::cpu::inline PULLBACK_ISA {

/// Fills a row-major view of W.
template <Wide W>
void random_uniform(RandomKey key, View out) {
  // A fixed number of blocks at a time, which compilers vectorise across blocks.
  constexpr std::size_t blocks = 64, per_block = 16 / sizeof(W);
  constexpr Index batch = blocks * per_block;
  const Chunks chunks{out.size(), 16 * batch};
  Crew(chunks.count(), 2 * out.size()).run([&](Index chunk, int) PULLBACK_FLATTEN {
    std::array<W, batch> values;
    for (Index first = chunks.begin(chunk); first < chunks.end(chunk); first += batch) {
      for (std::size_t block = 0; block < blocks; ++block) {
        const std::array<std::uint32_t, 4> words = key.words(to_size(first) / per_block + block);
        PULLBACK_UNROLL
        for (std::size_t i = 0; i < per_block; ++i) {
          // As many of the top bits as the type holds exactly: 24, or 26 and 27.
          const auto top = [&](std::size_t word, int bits) {
            return static_cast<W>(static_cast<std::int32_t>(words[word] >> (32 - bits)));
          };
          if constexpr (std::same_as<W, float>) values[block * per_block + i] = top(i, 24) * 0x1p-24F;
          else values[block * per_block + i] = top(2 * i, 26) * 0x1p-26 + top(2 * i + 1, 27) * 0x1p-53;
        }
      }
      std::copy_n(values.data(), std::min(batch, chunks.end(chunk) - first), out.as<W>() + first);
    }
  });
}

}  // namespace pullback::cpu::inline PULLBACK_ISA
