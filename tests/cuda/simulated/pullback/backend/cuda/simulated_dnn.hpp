// The stand-in for cuDNN: plain loops in double, which refuse what its documentation does.
#pragma once

#include <cmath>
#include <pullback/backend/cuda/device.hpp>

namespace pullback::cuda {

/// How many calls have come this way, for tests to check that theirs did.
inline Index dnn_calls = 0;

inline bool is_tf32_allowed() { return false; }

struct Array4Elements {
  Array4 array;
  Elements elements;

  Array4Elements(const Array4& layout, void* data)
      : array(layout), elements{static_cast<std::byte*>(data), layout.type} {
    if (reinterpret_cast<std::uintptr_t>(data) % dnn_alignment != 0 || std::ranges::min(array.strides) < 1 ||
        std::ranges::min(array.sizes) < 1)
      fail("cudnn", "an array is empty, misaligned, or does not step forwards");
  }

  Index at(Index a, Index b, Index c, Index d) const {
    return a * array.strides[0] + b * array.strides[1] + c * array.strides[2] + d * array.strides[3];
  }
  double operator()(Index a, Index b, Index c, Index d) const { return elements.get<double>(at(a, b, c, d)); }

  /// Sets each element to `f(a, b, c, d)`.
  template <class F>
  void fill(const F& f) const {
    const auto [as, bs, cs, ds] = array.sizes;
    for (Index i = 0; i < as * bs * cs * ds; ++i) {
      const Index a = i / ds / cs / bs, b = i / ds / cs % bs, c = i / ds % cs, d = i % ds;
      elements.set(at(a, b, c, d), f(a, b, c, d));
    }
  }
};

/// The sum of `f(i)` for i below `count`.
template <class F>
double sum_over(Index count, const F& f) {
  double total = 0;
  for (Index i = 0; i < count; ++i) total += f(i);
  return total;
}

inline bool can_attend(const FlashAttention& /*problem*/) { return true; }

inline void attend_by_loops(const FlashAttention& p, const std::vector<void*>& data) {
  const auto [batch, heads, queries, width] = p.query.sizes;
  const Index keys = p.keys(), group = heads / p.key.sizes[1];
  const Array4 per_query = Array4::dense(DType::Float32, {batch, heads, queries, 1});
  const Array4Elements q(p.query, data[0]), k(p.key, data[1]), v(p.value, data[2]), y(p.output, data[3]);
  const Array4Elements first(per_query, data[4]), second(per_query, data[5]);
  const Array4 scores = Array4::dense(DType::Float64, {batch, heads, queries, keys});
  const Scratch<double> room(batch * heads * queries * keys), more_room(batch * heads * queries * keys);
  const Array4Elements s(scores, room.data()), ds(scores, more_room.data());
  s.fill([&](Index b, Index h, Index i, Index j) {
    const Index behind = i + keys - queries - j;
    if ((p.most_behind >= 0 && behind > p.most_behind) || (p.most_ahead >= 0 && -behind > p.most_ahead))
      return -HUGE_VAL;
    return p.scale * sum_over(q.array.sizes[3], [&](Index d) { return q(b, h, i, d) * k(b, h / group, j, d); });
  });
  if (!p.is_backward) {
    first.fill([&](Index b, Index h, Index i, Index) {
      return *std::max_element(&room[s.at(b, h, i, 0)], &room[s.at(b, h, i, keys)]);
    });
  }
  s.fill([&](Index b, Index h, Index i, Index j) { return std::exp(s(b, h, i, j) - first(b, h, i, 0)); });
  if (!p.is_backward) {
    second.fill(
        [&](Index b, Index h, Index i, Index) { return sum_over(keys, [&](Index j) { return s(b, h, i, j); }); });
    return y.fill([&](Index b, Index h, Index i, Index d) {
      return sum_over(keys, [&](Index j) { return s(b, h, i, j) * v(b, h / group, j, d); }) / second(b, h, i, 0);
    });
  }
  const Array4Elements dy(p.doutput, data[6]);
  ds.fill([&](Index b, Index h, Index i, Index j) {
    const auto term = [&](Index d) { return dy(b, h, i, d) * (v(b, h / group, j, d) - y(b, h, i, d)); };
    return p.scale * s(b, h, i, j) * sum_over(p.value.sizes[3], term);
  });
  Array4Elements(p.dquery, data[7]).fill([&](Index b, Index h, Index i, Index d) {
    return sum_over(keys, [&](Index j) { return ds(b, h, i, j) * k(b, h / group, j, d); });
  });
  const auto collect = [&](const Array4Elements& weights, const Array4Elements& by_query, const Array4Elements& to) {
    to.fill([&](Index b, Index h, Index j, Index d) {
      return sum_over(group * p.queries(), [&](Index n) {
        const Index head = h * group + n % group;
        return weights(b, head, n / group, j) * by_query(b, head, n / group, d);
      });
    });
  };
  collect(ds, q, {p.dkey, data[8]}), collect(s, dy, {p.dvalue, data[9]});
}

inline void attend(const FlashAttention& p, std::span<void* const> arrays) {
  for (const Array4& x : {p.query, p.key, p.value, p.output})
    if (!is_narrow(x.type) || x.strides[3] != 1 || (x.sizes[3] | x.strides[0] | x.strides[1] | x.strides[2]) % 8 != 0)
      fail("cudnn", "attention needs dense rows of 16-bit elements, at multiples of 16 bytes");
  ++dnn_calls;
  Recording::queue([p, data = std::vector(arrays.begin(), arrays.end())] { attend_by_loops(p, data); });
}

inline bool can_convolve(const DenseConvolution& p) { return p.x.type == p.w.type && p.y.type == p.w.type; }

inline void convolve(const DenseConvolution& p, std::span<void* const> arrays) {
  const Array4Elements x(p.x, arrays[0]), w(p.w, arrays[1]), y(p.y, arrays[2]);
  const Index length = p.x.sizes[3], ins = p.w.sizes[1], taps = p.w.sizes[3],
              outs = p.y.sizes[1] / (p.x.sizes[1] / ins);
  if (p.left < 0 || p.right < 0 ||
      p.y.sizes[3] != (length + p.left + p.right - p.dilation * (taps - 1) - 1) / p.stride + 1)
    fail("cudnn", "the padding does not give the output's length");
  ++dnn_calls;
  Recording::queue([=] {
    const auto result = static_cast<std::size_t>(p.result);
    const Array4Elements out = std::array{x, w, y}[result];
    std::vector<double> sums(to_size(out.array.sizes[0] * out.array.strides[0]));
    for (Index n = 0; n < p.y.sizes[0] * p.y.sizes[1] * p.y.sizes[3]; ++n) {
      const Index b = n / p.y.sizes[3] / p.y.sizes[1], o = n / p.y.sizes[3] % p.y.sizes[1], t = n % p.y.sizes[3];
      for (Index m = 0; m < ins * taps; ++m) {
        const Index c = m / taps, k = m % taps, from = t * p.stride + k * p.dilation - p.left;
        if (from < 0 || from >= length) continue;
        const std::array at{x.at(b, o / outs * ins + c, 0, from), w.at(o, c, 0, k), y.at(b, o, 0, t)};
        sums[to_size(at[result])] += (result == 0 ? 1 : x.elements.get<double>(at[0])) *
                                     (result == 1 ? 1 : w.elements.get<double>(at[1])) *
                                     (result == 2 ? 1 : y.elements.get<double>(at[2]));
      }
    }
    out.fill([&](auto... i) { return sums[to_size(out.at(i...))] + (p.adds_to_result ? out(i...) : 0); });
  });
}

}  // namespace pullback::cuda
