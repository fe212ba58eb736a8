// Views: the same memory under another shape. Gradients flow through them.
#pragma once

#include <limits>
#include <pullback/autodiff/primitives/cast.hpp>
#include <vector>

namespace pullback {

template <AnyOperand X>
X reshape(const X& x, Shape shape);
template <AnyOperand X>
X permute(const X& x, Dims order);
template <AnyOperand X>
X expand(const X& x, const Shape& shape);

namespace detail {

struct Reshape {
  static constexpr std::string_view name = "reshape";
  Shape shape;

  template <class X>
  X compute(const X& x) const {
    if (const std::optional<Layout> layout = x.layout().reshaped(shape)) return {Unchecked{}, x.aliased(*layout)};
    return {Unchecked{}, x.copied(x.dtype()).aliased(Layout::row_major(shape))};
  }
  template <class X>
  X transposed(const X& dy, const Shape& input) const {
    return input == shape ? dy : linear_map(Reshape{input}, dy);
  }
};

struct Permute {
  static constexpr std::string_view name = "permute";
  Dims order;

  template <class X>
  X compute(const X& x) const {
    Layout layout = x.layout();
    for (int i = 0; i < order.size(); ++i) {
      layout.shape[i] = x.shape()[order[i]];
      layout.strides[i] = x.strides()[order[i]];
    }
    return {Unchecked{}, x.aliased(layout)};
  }
  template <class X>
  X transposed(const X& dy, const Shape& /*input*/) const {
    Dims inverse = order;
    for (int i = 0; i < order.size(); ++i) inverse[order[i]] = i;
    return linear_map(Permute{inverse}, dy);
  }
};

/// Sums over the axes along which `shape` broadcasts to the input's.
struct SumTo {
  static constexpr std::string_view name = "sum";
  Shape shape;

  template <class X>
  X compute(const X& x) const {
    using W = typename X::WorkType;
    if (x.size() == 0) return X::zeros(shape, dtype_of<W>);
    X y = X::empty(shape, dtype_of<W>);
    Shape kept = shape;
    while (kept.size() < x.rank()) kept = kept.inserted(0, 1);
    const Layout layout = Layout::row_major(kept);
    TraitsOf<X>::template reduce<W, Reduction::Sum>(x.view(), {y.view().data, y.dtype(), &layout});
    return y;
  }
  template <class X>
  X transposed(const X& dy, const Shape& input) const {
    return expand(dy, input);
  }
};

struct Expand {
  static constexpr std::string_view name = "expand";
  Shape shape;

  template <class X>
  X compute(const X& x) const {
    return {Unchecked{}, x.aliased(x.layout().broadcast(shape))};
  }
  template <class X>
  X transposed(const X& dy, const Shape& input) const {
    return input == shape ? dy : linear_map(SumTo{input}, dy);
  }
};

struct Plus {
  template <class X>
  PULLBACK_HOST_DEVICE X operator()(X a, X b) const {
    return a + b;
  }
};

/// `count` positions along an axis, from `start` in steps of `step`.
struct Span {
  int axis;
  Index start, count, step = 1;

  Layout layout_in(const Layout& whole) const {
    return {whole.shape.with(axis, count), whole.strides.with(axis, count > 1 ? whole.strides[axis] * step : 1)};
  }
  AnyTensor of(const AnyTensor& x) const { return x.aliased(layout_in(x.layout()), start * x.strides()[axis]); }
};

struct Spread;

struct Slice {
  static constexpr std::string_view name = "slice";
  Span span;

  template <class X>
  X compute(const X& x) const {
    return {Unchecked{}, span.of(x)};
  }
  template <class X, class Transposed = Spread>
  X transposed(const X& dy, const Shape& input) const {
    return linear_map(Transposed{span, input[span.axis]}, dy);
  }
  template <class X>
  void add_transposed(const X& dy, View total) const {
    if (dy.size() == 0) return;
    const Layout layout = span.layout_in(*total.layout);
    const View part{total.at(span.start * total.stride(span.axis)), total.type, &layout};
    TraitsOf<X>::template elementwise<typename X::WorkType>(Plus{}, std::array{part, dy.view()}, std::array{part});
  }
};

/// Puts the input at a span of an axis of `size`, with zeros elsewhere.
struct Spread {
  static constexpr std::string_view name = "pad";
  Span span;
  Index size;

  template <class X>
  X compute(const X& x) const {
    X y = X::zeros(x.shape().with(span.axis, size), x.dtype());
    TraitsOf<X>::copy(x.view(), span.of(y).view());
    return y;
  }
  template <class X>
  X transposed(const X& dy, const Shape& /*input*/) const {
    return linear_map(Slice{span}, dy);
  }
};

}  // namespace detail

/// The same elements under a new identity.
template <AnyOperand X>
X alias(const X& x) {
  return detail::linear_map_like(detail::Reshape{x.shape()}, x);
}

/// One size may be -1, to be worked out. A view where strides allow, else a copy.
template <AnyOperand X>
X reshape(const X& x, Shape shape) {
  const Shape asked = shape;
  if (Index* open = std::ranges::find(shape, -1); open != shape.end()) {
    *open = 1;
    const Index rest = checked_size("reshape", shape);
    if (rest == 0) fail("reshape", "the -1 in ", asked, " could be any size, as another is 0");
    *open = x.size() / rest;
  }
  if (checked_size("reshape", shape) != x.size())
    fail("reshape", "the ", x.size(), " elements of ", x.shape(), " do not fit ", asked);
  return detail::linear_map_like(detail::Reshape{shape}, x);
}

/// Axis i of the result is axis order[i] of `x`.
template <AnyOperand X>
X permute(const X& x, Dims order) {
  const Dims asked = order;
  unsigned seen = 0;
  for (Index& axis : order) seen |= 1U << (axis = checked_axis("permute", axis, x.shape()));
  if (order.size() != x.rank() || seen + 1 != 1U << x.rank())
    fail("permute", "the order ", asked, " must name each axis of ", x.shape(), " once");
  return detail::linear_map_like(detail::Permute{order}, x);
}

/// Swaps two axes: by default, the last two.
template <AnyOperand X>
X transpose(const X& x, Axis first = -2, Axis second = -1) {
  Dims order;
  for (int axis = 0; axis < x.rank(); ++axis) order.push_back(axis);
  std::swap(order[checked_axis("transpose", first, x.shape())], order[checked_axis("transpose", second, x.shape())]);
  return detail::linear_map_like(detail::Permute{order}, x);
}

/// Broadcasts to `shape`, with no copy.
template <AnyOperand X>
X expand(const X& x, const Shape& shape) {
  checked_size("expand", shape);
  if (!broadcasts_to(x.shape(), shape)) fail("expand", "the shape ", x.shape(), " does not broadcast to ", shape);
  return x.shape() == shape ? x : detail::linear_map_like(detail::Expand{shape}, x);
}

/// Undoes a broadcast from `shape` by summing, as a gradient must. Returns `x` itself if it has that shape.
template <RealOperand X>
OperandOf<X> sum_to(const X& x, const Shape& shape) {
  if (x.shape() == shape) return x;
  if (!broadcasts_to(shape, x.shape())) fail("sum_to", "the shape ", shape, " does not broadcast to ", x.shape());
  return detail::linear_map(detail::SumTo{shape}, x);
}

/// As the `stop` of a slice: up to the last element.
inline constexpr Index to_end = std::numeric_limits<Index>::max();

/// x[start:stop:step] along `axis`, as in Python: negative bounds count from the end, and bounds are clamped.
template <AnyOperand X>
X slice(const X& x, Axis axis, Index start, Index stop = to_end, Index step = 1) {
  const int along = checked_axis("slice", axis, x.shape());
  if (step < 1) fail("slice", "the step must be positive, but is ", step, "; flip reverses an axis");
  const Index size = x.shape()[along];
  const auto bound = [size](Index i) { return std::clamp<Index>(i < 0 ? i + size : i, 0, size); };
  const Index length = bound(stop) - bound(start), count = length > 0 ? (length - 1) / step + 1 : 0;
  return detail::linear_map_like(detail::Slice{{along, bound(start), count, step}}, x);
}

template <AnyOperand X>
X flip(const X& x, Axis axis) {
  const int along = checked_axis("flip", axis, x.shape());
  return detail::linear_map_like(detail::Slice{{along, x.shape()[along] - 1, x.shape()[along], -1}}, x);
}

/// Inserts an axis of size 1, which becomes axis `axis` of the result.
template <AnyOperand X>
X unsqueeze(const X& x, Axis axis) {
  if (axis < -x.rank() - 1 || axis > x.rank()) fail("unsqueeze", "axis ", axis, " is out of range for ", x.shape());
  return reshape(x, x.shape().inserted(axis < 0 ? axis + x.rank() + 1 : Index{axis}, 1));
}

template <AnyOperand X>
X squeeze(const X& x, Axis axis) {
  if (x.shape()[checked_axis("squeeze", axis, x.shape())] != 1)
    fail("squeeze", "axis ", axis, " of ", x.shape(), " must have size 1");
  return reshape(x, x.shape().without(axis));
}

/// The elements at one position of `axis`, without that axis.
template <AnyOperand X>
X select(const X& x, Axis axis, Index position) {
  const Index size = x.shape()[checked_axis("select", axis, x.shape())];
  if (position < -size || position >= size)
    fail("select", "position ", position, " is out of range for axis ", axis, " of ", x.shape());
  return squeeze(slice(x, axis, position, position == -1 ? to_end : position + 1), axis);
}

/// Merges the axes from `first` to `last` into one.
template <AnyOperand X>
X flatten(const X& x, Axis first = 0, Axis last = -1) {
  if (x.rank() == 0) return reshape(x, {1});
  const int from = checked_axis("flatten", first, x.shape()), to = checked_axis("flatten", last, x.shape());
  if (from > to) fail("flatten", "axis ", first, " comes after axis ", last, " in ", x.shape());
  Shape shape = x.shape();
  for (int axis = to; axis > from; --axis) shape = shape.with(axis - 1, shape[axis - 1] * shape[axis]).without(axis);
  return reshape(x, shape);
}

/// N equal slices, for structured bindings: `auto [q, k, v] = chunk<3>(x, -1)`.
template <std::size_t N, AnyOperand X>
  requires(N > 0)
std::array<X, N> chunk(const X& x, Axis axis) {
  const Index size = x.shape()[checked_axis("chunk", axis, x.shape())], each = size / Index{N};
  if (size % Index{N} != 0) fail("chunk", "axis ", axis, " of ", x.shape(), " does not divide into ", N, " parts");
  std::array<X, N> parts;
  for (Index i = 0; i < Index{N}; ++i) parts[to_size(i)] = slice(x, axis, i * each, (i + 1) * each);
  return parts;
}

/// Consecutive slices of these sizes, which cover the axis.
template <AnyOperand X>
std::vector<X> split(const X& x, const std::vector<Index>& sizes, Axis axis = 0) {
  const Index size = x.shape()[checked_axis("split", axis, x.shape())];
  std::vector<X> parts;
  Index start = 0;
  for (const Index each : sizes) {
    if (each < 0 || each > size - start)
      fail("split", "a part of ", each, " at ", start, " does not fit axis ", axis, " of ", x.shape());
    parts.push_back(slice(x, axis, start, start + each));
    start += each;
  }
  if (start != size)
    fail("split", "the sizes add up to ", start, ", but axis ", axis, " of ", x.shape(), " has ", size);
  return parts;
}

}  // namespace pullback
