// Vector loops over elements that are not computed with as packs: integers, masks, and bits that are only moved.
#pragma once

#include <cstring>
#include <pullback/backend/cpu/simd/shuffles.hpp>

PULLBACK_BEGIN_VECTOR_CODE
namespace pullback::cpu::inline PULLBACK_ISA {

/// Calls `f(j)` for each j below `count`. No call may read memory that another writes. At -O2, GCC vectorises only a
/// loop of fixed length, so the inner one fills a register of T, the narrowest type that `f` touches.
template <class T, class F>
PULLBACK_INLINE void for_each_index(Index count, const F& f) {
  constexpr Index step = std::max(sizeof(Packet<float>), sizeof(T)) / sizeof(T);
  Index j = 0;
  for (; j + step <= count; j += step) {
#if defined(__GNUC__) && !defined(__clang__) && !defined(__CUDACC__)
#pragma GCC ivdep
#pragma GCC unroll 1  // at -O3, unrolling would come before vectorising
#endif
    for (Index k = 0; k < step; ++k) f(j + k);
  }
  for (; j < count; ++j) f(j);
}

/// A register of unsigned integers, with the compiler's operators.
template <class Unit>
struct Raw {
  static constexpr Index bytes = std::max<Index>(sizeof(Packet<float>), 16), size = bytes / Index{sizeof(Unit)};
  // NOLINTNEXTLINE(modernize-use-using): GCC needs this form
  typedef Unit Vector __attribute__((vector_size(bytes)));
  Vector v;

  static Raw load(const void* from) {
    Raw x;
    std::memcpy(&x.v, from, bytes);
    return x;
  }
  void store(void* to) const { std::memcpy(to, &v, bytes); }

  Raw reversed() const {
    return [this]<int... Lane>(std::integer_sequence<int, Lane...>) {
      Raw x;
      pick_lanes<(size - 1 - Lane)...>(x.v, v, v);
      return x;
    }(std::make_integer_sequence<int, size>{});
  }
};

/// As memcpy, which takes longer to choose its method than this does to copy a row.
PULLBACK_INLINE void copy_bytes(const std::byte* from, std::byte* to, Index count) {
  using Bytes = Raw<std::uint32_t>;
  if (count < Bytes::bytes) {
#ifdef PULLBACK_AVX512_16_BIT
    const __mmask64 mask = (__mmask64{1} << count) - 1;
    _mm512_mask_storeu_epi8(to, mask, _mm512_maskz_loadu_epi8(mask, from));
#else
    std::memmove(to, from, to_size(count));
#endif
    return;
  }
  // The stores between the first and the last are aligned.
  const Index last = count - Bytes::bytes;
  Bytes::load(from).store(to);
  for (Index j = Bytes::bytes - static_cast<Index>(reinterpret_cast<std::uintptr_t>(to) % Bytes::bytes); j < last;
       j += Bytes::bytes)
    Bytes::load(from + j).store(to + j);
  Bytes::load(from + last).store(to + last);
}

}  // namespace pullback::cpu::inline PULLBACK_ISA
PULLBACK_END_VECTOR_CODE
