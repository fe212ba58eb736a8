// Loading and storing packs whose elements lie a few apart.
#pragma once

#include <pullback/backend/cpu/simd/memory.hpp>

PULLBACK_BEGIN_VECTOR_CODE
namespace pullback::cpu::inline PULLBACK_ISA {

#ifdef PULLBACK_AVX512_16_BIT
#define PULLBACK_HAS_COMB

/// Moves a register of floats from or to every `step`-th element of memory, with one shuffle for each part of the
/// memory that they span. It touches no element between them.
class Comb {
 public:
  static constexpr Index widest_step = 16;

  constexpr explicit Comb(Index step) : parts_(to_size(ceil_div(15 * step + 1, 32))) {
    for (Index lane = 0; lane < 16; ++lane) {
      const auto part = to_size(lane * step / 32), place = to_size(lane * step % 32);
      places_[to_size(lane)] = static_cast<std::uint16_t>(place);
      owners_[part][place] = static_cast<std::uint16_t>(lane);
      in_register_[part] |= static_cast<__mmask16>(1U << lane);
      in_memory_[part] |= 1U << place;
    }
  }

  template <class S>
  PULLBACK_INLINE Pack<float> load(const S* from) const {
    const __m256i places = _mm256_loadu_epi16(places_.data());
    if constexpr (Narrow<S>) {
      __m512i all = _mm512_setzero_si512();
      for (std::size_t i = 0; i < parts_; ++i, from += 32)
        all = _mm512_mask_permutexvar_epi16(all, in_register_[i], _mm512_castsi256_si512(places),
                                            _mm512_maskz_loadu_epi16(in_memory_[i], from));
      return Pack<float>::of(packets::pcast<Packet<S>, Packet<float>>(_mm512_castsi512_si256(all)));
    } else {
      __m512 all = _mm512_setzero_ps();
      for (std::size_t i = 0; i < parts_; ++i, from += 32) {
        const __m512 low = _mm512_maskz_loadu_ps(half_of(i, 0), from),
                     high = _mm512_maskz_loadu_ps(half_of(i, 1), from + 16);
        all =
            _mm512_mask_mov_ps(all, in_register_[i], _mm512_permutex2var_ps(low, _mm512_cvtepu16_epi32(places), high));
      }
      return Pack<float>::of(all);
    }
  }

  template <class S>
  PULLBACK_INLINE void store(S* to, Pack<float> x) const {
    if constexpr (Narrow<S>) {
      std::array<S, 16> rounded;
      cpu::store(rounded.data(), x);
      const __m512i values = _mm512_castsi256_si512(_mm256_loadu_epi16(rounded.data()));
      for (std::size_t i = 0; i < parts_; ++i, to += 32)
        _mm512_mask_storeu_epi16(to, in_memory_[i],
                                 _mm512_permutexvar_epi16(_mm512_loadu_epi16(owners_[i].data()), values));
    } else {
      for (std::size_t i = 0; i < 2 * parts_; ++i, to += 16) {
        const __m512i owners = _mm512_cvtepu16_epi32(_mm256_loadu_epi16(&owners_[i / 2][i % 2 * 16]));
        _mm512_mask_storeu_ps(to, half_of(i / 2, i % 2), _mm512_permutexvar_ps(owners, x.v));
      }
    }
  }

 private:
  __mmask16 half_of(std::size_t part, std::size_t half) const {
    return static_cast<__mmask16>(in_memory_[part] >> 16 * half);
  }

  std::size_t parts_;                                      // of 32 elements each
  std::array<std::uint16_t, 16> places_{};                 // of each lane, within its part
  std::array<std::array<std::uint16_t, 32>, 8> owners_{};  // the lane at each place of each part
  std::array<__mmask16, 8> in_register_{};                 // the lanes of each part
  std::array<__mmask32, 8> in_memory_{};                   // and their places
};
#endif

}  // namespace pullback::cpu::inline PULLBACK_ISA
PULLBACK_END_VECTOR_CODE
