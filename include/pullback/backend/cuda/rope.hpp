// Rotary position embedding, with a thread for each pair of features.
#pragma once

#include <pullback/backend/cuda/backend.hpp>
#include <pullback/backend/plans/rope.hpp>

namespace pullback {
namespace cuda {

template <class W>
void rope(const RopePlan& plan, View in, View cosines, View sines, View out) {
  const Rows xs(in), ys(out);
  const Index length = in.size(-2), pairs = in.size(-1) / 2;
  const Index spacing = plan.interleaved ? 2 : 1, apart = plan.interleaved ? 1 : pairs;
  const W sign = plan.backwards ? -1 : 1;
  const W *const cos = cosines.as<W>(), *const sin = sines.as<W>();
  for_each(xs.count() * pairs, [=] PULLBACK_DEVICE(Index i) {
    const Division place = divide(i, pairs);
    const Row x = xs[place.quotient], y = ys[place.quotient];
    const Index j = place.remainder * spacing, at = divide(place.quotient, length).remainder * x.width + j;
    // The second of a pair has the same cosine, and the opposite sine.
    const W a = x.get<W>(j), b = x.get<W>(j + apart), c = cos[at], s = sin[at] * sign;
    y.set(j, a * c + b * s);
    y.set(j + apart, b * c - a * s);
  });
}

}  // namespace cuda

template <>
struct Fused<RopePlan, Cuda> {
  template <Wide W>
  static constexpr auto forward = cuda::rope<W>;
};

}  // namespace pullback
