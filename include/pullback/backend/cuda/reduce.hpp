// Sums, maxima and minima over any axes, and running sums. The order of the terms depends only on the shapes.
#pragma once

#include <pullback/backend/cuda/elementwise.hpp>

namespace pullback::cuda {

/// One step of a reduction. A NaN on either side is passed on.
struct Combine {
  Reduction kind;

  template <class W>
  PULLBACK_DEVICE W operator()(W total, W x) const {
    if (kind == Reduction::Sum) return static_cast<W>(total + x);
    return (kind == Reduction::Max ? x <= total : x >= total) || total != total ? total : x;
  }
};

/// Reduces a row that a team shares, whose terms from j on are the quad `terms(j)`. `start` changes no result.
template <class W, class Terms>
PULLBACK_DEVICE W reduce_row(const Team& team, Index width, Reduction kind, W start, const Terms& terms) {
  const Combine combine{kind};
  Quad<W> totals{{start, start, start, start}};
  for_each_quad(team, width, [&](Index j) {
    const Quad<W> values = terms(j);
    totals = quad_of<W>([&](int k) { return j + k < width ? combine(totals[k], values[k]) : totals[k]; });
  });
  return team.reduce(combine(combine(totals[0], totals[1]), combine(totals[2], totals[3])), combine);
}

template <class W, class Terms>
PULLBACK_DEVICE W sum_row(const Team& team, Index width, const Terms& terms) {
  return reduce_row(team, width, Reduction::Sum, W{0}, terms);
}

// One pass reduces at most this many elements for each team or thread, and later passes reduce the partial results.
// That bounds the rounding error, and keeps the device busy when the results are few.
inline constexpr Index most_per_team = 8192, most_per_thread = 32;

/// `in` is not empty.
template <class W>
void reduce(Reduction kind, View in, View out) {
  Shape reduced = in.shape();
  for (int axis = 0; axis < in.rank(); ++axis) reduced[axis] /= out.size(axis);
  const auto terms = Space<1>::in_memory_order(reduced, {in.layout->strides});
  const Layout dense = Layout::row_major(out.shape());
  // A team takes terms that are neighbours in memory. Otherwise it is the results that neighbouring threads take.
  const bool by_teams = std::abs(terms.strides[0][0]) <= 1 && terms.sizes[0] >= most_per_thread;
  const Index length = by_teams ? most_per_team : most_per_thread, parts = ceil_div(terms.count, length);

  std::optional<Buffer> partials;
  if (parts > 1) partials.emplace(Shape{parts, out.size()}, dtype_of<W>);
  const auto results =
      Space<2>::in_memory_order(out.shape(), {in.layout->strides, (partials ? dense : *out.layout).strides});
  const Elements from = Elements::of(in), to = Elements::of(partials ? partials->view() : out);
  const auto reduce_part = [=] PULLBACK_DEVICE(Index task, int lane, int lanes) {
    const Division place = divide(task, results.count);
    const Index start = results.offsets(place.remainder)[0];
    const Index first = place.quotient * length, end = first + length < terms.count ? first + length : terms.count;
    W total = kind == Reduction::Sum ? W{0} : from.get<W>(start + terms.offsets(first)[0]);
    for (Index i = first + lane; i < end; i += lanes)
      total = Combine{kind}(total, from.get<W>(start + terms.offsets(i)[0]));
    return total;
  };
  const auto store = [=] PULLBACK_DEVICE(Index task, W total) {
    const Division place = divide(task, results.count);
    to.set(place.quotient * results.count + results.offsets(place.remainder)[1], total);
  };
  if (by_teams) {
    for_each_row(parts * results.count, std::min(terms.count, length),
                 [=] PULLBACK_DEVICE(Index task, const Team& team) {
                   const W total = team.reduce(static_cast<W>(reduce_part(task, team.lane, team.size)), Combine{kind});
                   if (team.lane == 0) store(task, total);
                 });
  } else {
    for_each(parts * results.count, [=] PULLBACK_DEVICE(Index task) { store(task, reduce_part(task, 0, 1)); });
  }
  if (!partials) return;
  // The parts take the place of an axis that was reduced.
  const auto axis = std::ranges::max_element(reduced) - reduced.begin();
  const Layout stacked{out.shape().with(axis, parts), dense.strides.with(axis, out.size())};
  reduce<W>(kind, with_layout(partials->view(), stacked), out);
}

/// Sums `in`, which may be empty, over the axes along which `out` would broadcast to it.
template <class W>
void sum_into(View in, View out) {
  Layout padded = *out.layout;
  while (padded.shape.size() < in.rank()) padded = {padded.shape.inserted(0, 1), padded.strides.inserted(0, 0)};
  in.size() == 0 ? fill_with(W{0}, out) : reduce<W>(Reduction::Sum, in, with_layout(out, padded));
}

/// Running sums along `axis`, each kept in double and rounded once. A thread takes a run of a line. It starts from the
/// running sum of the earlier runs' totals, which are scanned in the same way.
template <class W>
void scan(View in, int axis, View out) {
  using Total = std::conditional_t<Wide<W>, double, W>;
  if (in.size() == 0) return;
  const Rows from(in, axis), to(out, axis);
  const bool is_dense = std::abs(from.first.stride) == 1;
  // Lines that lie side by side, and fill the device by themselves, stay whole.
  const Index run = !is_dense && from.count() >= resident_threads ? from.width() : most_per_thread;
  const Index runs = ceil_div(from.width(), run);
  const Buffer totals({runs > 1 ? from.count() : 0, runs}, dtype_of<Total>);
  Total* const total_of = totals.as<Total>();
  const auto pass = [=] PULLBACK_DEVICE(Index task, bool writes) {
    // Neighbouring threads take what is near in memory.
    const Division place = divide(task, is_dense ? runs : from.count());
    const Index line = is_dense ? place.quotient : place.remainder, part = is_dense ? place.remainder : place.quotient;
    const Row terms = from[line], sums = to[line];
    Total total = writes && part > 0 ? total_of[line * runs + part - 1] : Total{0};
    for (Index j = part * run; j < std::min((part + 1) * run, terms.width); j += quad) {
      const Quad<W> values = terms.quad_at<W>(j);
      const Quad<Total> running = quad_of<Total>([&](int k) { return total += values[k]; });
      if (writes) sums.set_quad<W>(j, [&](int k) { return convert<W>(running[k]); });
    }
    if (!writes) total_of[line * runs + part] = total;
  };
  if (runs > 1) {
    for_each(from.count() * runs, [=] PULLBACK_DEVICE(Index task) { pass(task, false); });
    scan<Total>(totals.view(), 1, totals.view());
  }
  for_each(from.count() * runs, [=] PULLBACK_DEVICE(Index task) { pass(task, true); });
}

}  // namespace pullback::cuda
