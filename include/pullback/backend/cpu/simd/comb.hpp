// Moving registers whose elements lie a few apart.
#pragma once

#include <pullback/backend/cpu/simd/memory.hpp>

PULLBACK_BEGIN_VECTOR_CODE
namespace pullback::cpu::inline PULLBACK_ISA {

#ifdef PULLBACK_AVX512_16_BIT
#define PULLBACK_HAS_COMB

/// Moves a register of 16-bit or 32-bit elements from or to every `step`-th element of memory, with one shuffle for
/// each part of the memory that they span. It touches no element between them.
template <class Unit>
class Comb {
 public:
  static constexpr Index size = 64 / sizeof(Unit), widest_step = 16;

  PULLBACK_NOINLINE constexpr explicit Comb(Index step) : parts_(to_size(ceil_div((size - 1) * step + 1, size))) {
    for (std::size_t lane = 0; lane < size; ++lane) {
      const std::size_t part = lane * to_size(step) / size, place = lane * to_size(step) % size;
      places_[lane] = static_cast<Unit>(place);
      owners_[part][place] = static_cast<Unit>(lane);
      in_register_[part] |= static_cast<Lanes>(1U << lane);
      in_memory_[part] |= static_cast<Lanes>(1U << place);
    }
  }

  PULLBACK_INLINE void gather(const Unit* from, Unit* dense) const {
    const __m512i places = _mm512_loadu_si512(places_.data());
    __m512i all = _mm512_setzero_si512();
    for (std::size_t i = 0; i < parts_; ++i, from += size) {
      __builtin_prefetch(from + 32 * size);  // AMD's prefetchers do not follow masked loads
      if constexpr (is_short)
        all =
            _mm512_mask_permutexvar_epi16(all, in_register_[i], places, _mm512_maskz_loadu_epi16(in_memory_[i], from));
      else
        all =
            _mm512_mask_permutexvar_epi32(all, in_register_[i], places, _mm512_maskz_loadu_epi32(in_memory_[i], from));
    }
    _mm512_storeu_si512(dense, all);
  }

  PULLBACK_INLINE void spread(const Unit* dense, Unit* to) const {
    const __m512i all = _mm512_loadu_si512(dense);
    for (std::size_t i = 0; i < parts_; ++i, to += size) {
      const __m512i owners = _mm512_loadu_si512(owners_[i].data());
      if constexpr (is_short) _mm512_mask_storeu_epi16(to, in_memory_[i], _mm512_permutexvar_epi16(owners, all));
      else _mm512_mask_storeu_epi32(to, in_memory_[i], _mm512_permutexvar_epi32(owners, all));
    }
  }

 private:
  static constexpr bool is_short = sizeof(Unit) == 2;
  using Lanes = std::conditional_t<is_short, __mmask32, __mmask16>;

  std::size_t parts_;                                         // of `size` elements each
  std::array<Unit, size> places_{};                           // of each lane, within its part
  std::array<std::array<Unit, size>, widest_step> owners_{};  // the lane at each place of each part
  std::array<Lanes, widest_step> in_register_{};              // the lanes of each part
  std::array<Lanes, widest_step> in_memory_{};                // and their places
};
#endif

}  // namespace pullback::cpu::inline PULLBACK_ISA
PULLBACK_END_VECTOR_CODE
