// For kernels that work row by row in the activations' own type, converting in registers.
#pragma once

#include <pullback/backend/cpu/tiles.hpp>

namespace pullback::cpu::inline PULLBACK_ISA {

/// The rows along a view's last axis as arrays of S: in place if they are that already, else in a copy.
template <Element S>
class DenseRows {
 public:
  PULLBACK_NOINLINE explicit DenseRows(View view) : data_(view.as<S>()) {
    if (!view) return;
    starts_ = view.layout->without(-1);
    count_ = starts_.shape.product();
    if (view.type != dtype_of<S> || (view.stride(-1) != 1 && view.size(-1) > 1)) {
      const Layout dense = Layout::row_major(view.shape());
      data_ = copy_.emplace(view.size()).data();
      copy(view, {reinterpret_cast<std::byte*>(copy_->data()), dtype_of<S>, &dense});
      starts_ = dense.without(-1);
    }
    if (const std::optional<Layout> flat = starts_.reshaped({count_})) stride_ = flat->strides[0];
  }

  Index count() const { return count_; }
  /// The distance between rows, for a view of two axes.
  Index stride() const { return stride_.value_or(0); }

  const S* operator[](Index i) const {
    return data_ + (stride_ ? i * *stride_ : offset_of(i, starts_.shape, starts_.strides, starts_.shape.size()));
  }

 private:
  const S* data_;
  Index count_ = 0;
  std::optional<Index> stride_;  // if the rows are evenly spaced
  Layout starts_;
  std::optional<Scratch<S>> copy_;
};

/// Calls `f(i)` for `count` independent rows, each of which takes one core about `cycles`.
template <class F>
void for_each_row(Index count, Index cycles, const F& f) {
  const Chunks chunks = Chunks::balanced(count, 8192 / (cycles + 8));
  Crew(chunks.count(), count * (cycles + 8)).run([&](Index chunk, int) PULLBACK_FLATTEN {
    const F own = f;  // a store cannot alias what this copy captured, so that stays in registers
    for (Index i = chunks.begin(chunk), end = chunks.end(chunk); i < end; ++i) own(i);
  });
}

/// Calls `f(j, left)` for each pack of a row. `left`, for `load` and `store`, is a constant in all but the last call.
template <Wide W, class F>
PULLBACK_INLINE void for_each_pack(Index width, const F& f) {
  Index j = 0;
  for (; j + lanes<W> <= width; j += lanes<W>) f(j, lanes<W>);
  if (j < width) f(j, width - j);
}

/// A longer row is added up in runs. Terms that are alike all round the same way, so one sum's error grows with each.
template <Wide W>
inline constexpr Index longest_sum = 512 * lanes<W>;

/// The sum of `part(first, count)` over the runs of a row.
template <Wide W, class F>
PULLBACK_INLINE W sum_of_runs(Index width, const F& part) {
  constexpr Index run = longest_sum<W> / 4;  // as a part may have one chain, where `sum_over` has four
  double total = 0;
  for (Index first = 0; first < width; first += run) total += part(first, std::min(run, width - first));
  return static_cast<W>(total);
}

/// The sum of the lanes that `sum = add(sum, j, left)` gathers over the packs of a row.
template <Wide W, class F>
PULLBACK_INLINE W sum_over(Index width, const F& add) {
  constexpr Index step = lanes<W>;
  Pack<W> a = 0;
  Index j = 0;
  if (width >= 4 * step) {
    Pack<W> b = 0, c = 0, d = 0;  // four chains hide the latency of each step
    Pack<W> earlier_runs = 0;
    for (; j + 4 * step <= width; j += 4 * step) {
      if (j > 0 && j % longest_sum<W> == 0) [[unlikely]]
        earlier_runs += (a + b) + (c + d), a = b = c = d = 0;
      a = add(a, j, step);
      b = add(b, j + step, step);
      c = add(c, j + 2 * step, step);
      d = add(d, j + 3 * step, step);
    }
    a = (a + b) + (c + d);
    if (width > longest_sum<W>) [[unlikely]]
      a += earlier_runs;
  }
  for (; j < width; j += step) a = add(a, j, width - j);
  return sum_of_lanes(a);
}

}  // namespace pullback::cpu::inline PULLBACK_ISA
