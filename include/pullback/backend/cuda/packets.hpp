// For kernels that must keep up with memory. They know their element type when they are compiled, so that no branch
// stands between a thread's loads, and all of those are in flight at once.
#pragma once

#include <pullback/backend/cuda/space.hpp>

namespace pullback::cuda {

/// N neighbours, aligned as a whole, that move in as few accesses as they can. An access is at most 16 bytes.
template <class S, int N>
struct alignas(std::min<std::size_t>(N * sizeof(S), 16)) Packet {
  static constexpr int length = N;

  std::uint32_t words[N * sizeof(S) / 4];  // as elements, each would take a register, however short it is

  /// `is_there` may be false beyond an edge, which reads as zeros.
  PULLBACK_DEVICE static Packet load(const S* from, Index offset, bool is_there) {
    Packet packet{};
    if (is_there) packet = *reinterpret_cast<const Packet*>(from + offset);
    return packet;
  }

  /// Element k becomes `f(k)`.
  template <class F>
  PULLBACK_DEVICE static void store(S* to, const F& f) {
    S values[N];
    PULLBACK_UNROLL
    for (int k = 0; k < N; ++k) values[k] = convert<S>(f(k));
    Packet packet;
    memcpy(&packet, values, sizeof(packet));
    *reinterpret_cast<Packet*>(to) = packet;
  }

  PULLBACK_DEVICE float operator[](int k) const {
    const std::uint32_t word = words[k * static_cast<int>(sizeof(S)) / 4];
    if constexpr (std::same_as<S, float>) return from_bits<float>(word);
    else if constexpr (std::same_as<S, Bf16>) return from_bits<float>(k % 2 == 0 ? word << 16 : word & 0xffff0000);
    else return convert<float>(from_bits<F16>(static_cast<std::uint16_t>(k % 2 == 0 ? word : word >> 16)));
  }

 private:
  template <class T, class Bits>
  PULLBACK_DEVICE static T from_bits(Bits bits) {
    T value;
    memcpy(static_cast<void*>(&value), &bits, sizeof(value));
    return value;
  }
};

/// Whether a view of `type` is whole packets of `length` along `axis`, each aligned as a Packet is.
inline bool is_in_packets(View view, DType type, int axis, Index length) {
  const Index bytes = std::min<Index>(length * size_of(type), 16);
  for (int other = 0; other < view.rank(); ++other)
    if (other != axis && view.size(other) > 1 && view.stride(other) * size_of(type) % bytes != 0) return false;
  return view.type == type && view.stride(axis) == 1 && view.size(axis) % length == 0 &&
         reinterpret_cast<std::uintptr_t>(view.data) % to_size(bytes) == 0;
}

/// Calls `f(S{})` for a type whose Work type is float.
template <class F>
void with_stored(DType type, const F& f) {
  type == DType::BFloat16 ? f(Bf16{}) : type == DType::Float16 ? f(F16{}) : f(float{});
}

}  // namespace pullback::cuda
