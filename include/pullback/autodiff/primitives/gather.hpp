// Reading and adding at positions that an index tensor gives. Indices are int32 or int64, from 0.
#pragma once

#include <pullback/autodiff/primitives/arithmetic.hpp>

namespace pullback {
namespace detail {

/// Positions along one axis, broadcast to the shape of the side that they index from.
struct Positions {
  std::string_view op;  // for messages
  int axis;
  Saved<AnyTensor> index;

  /// `index` has the rank of `others`, and along each axis but `axis` its size is 1 or that of `others`.
  static Positions along(std::string_view op, Index axis, const AnyTensor& index, const Shape& others) {
    const int along = checked_axis(op, axis, others);
    if (index.rank() != others.size() || !broadcasts_to(index.shape().without(along), others.without(along)))
      fail(op, "the index ", index.shape(), " must match ", others, ", or be 1, on each axis but ", axis);
    return {op, along, index.aliased(index.layout().broadcast(others.with(along, index.shape()[along])))};
  }

  /// `ids` is a list of whole slices.
  static Positions of_slices(std::string_view op, Index axis, const AnyTensor& ids, const Shape& others) {
    if (ids.rank() != 1) fail(op, "the ids must have one axis, but their shape is ", ids.shape());
    const int along = checked_axis(op, axis, others);
    const Dims strides = Dims::filled(others.size(), 0).with(along, ids.strides()[0]);
    return {op, along, ids.aliased({others.with(along, ids.size()), strides})};
  }
};

struct ScatterSum;

struct Gather {
  static constexpr std::string_view name = "gather";
  Positions at;
  std::optional<DType> type{};  // of the output, if not the input's

  template <class X>
  X compute(const X& x) const {
    const AnyTensor& index = at.index.get(at.op);
    X y = X::empty(index.shape(), type.value_or(x.dtype()));
    TraitsOf<X>::gather(at.op, x.view(), at.axis, index.view(), y.view());
    return y;
  }
  template <class X, class Transposed = ScatterSum>
  X transposed(const X& dy, const Shape& input) const {
    return linear_map(Transposed{at, input[at.axis]}, dy);
  }
  template <class X>
  void add_transposed(const X& dy, View total) const {
    TraitsOf<X>::template scatter_add<typename X::WorkType>(at.op, dy.view(), at.axis, at.index.get(at.op).view(),
                                                            total);
  }
};

/// Adds the input to zeros that have `size` along the axis. The result is a sum, so it has the Work type.
struct ScatterSum {
  static constexpr std::string_view name = "scatter_add";
  Positions at;
  Index size;

  template <class X>
  X compute(const X& x) const {
    X y = X::zeros(x.shape().with(at.axis, size), dtype_of<typename X::WorkType>);
    Gather{at}.add_transposed(x, y.view());
    return y;
  }
  template <class X>
  X transposed(const X& dy, const Shape& /*input*/) const {
    return linear_map(Gather{at}, dy);
  }
};

template <class X>
struct AddAtResult;

/// Adds `source` to a copy of `x`, in one pass less than a sum with a ScatterSum takes.
struct AddAt {
  static constexpr std::string_view name = "scatter_add";
  static constexpr bool closed = true;
  Positions at;

  template <class X>
  AddAtResult<X> forward(const X& x, const X& source) const {
    const X total = x.copied(dtype_of<typename X::WorkType>);
    Gather{at}.add_transposed(source, total.view());
    return {total.dtype() == x.dtype() ? total : total.copied(x.dtype()), at, x.shape()[at.axis]};
  }
};

template <class X>
struct AddAtResult {
  using Wanted = BinaryWanted;

  X output;
  Positions at;
  Index size;

  BinaryBackward<X> backward(const X& dy, Wanted wanted = {}) const {
    return {dy, wanted.second ? std::optional(linear_map(Gather{at}, dy)) : std::nullopt};
  }
  X tangent(const X& dx, const X& dsource) const {
    return add_defined(dx, dsource.defined() ? linear_map(ScatterSum{at, size}, dsource) : X());
  }
};

template <AnyOperand X>
X add_at(const X& x, const Positions& at, const OperandOf<X>& source) {
  const Shape& expected = at.index.get(at.op).shape();
  if (!broadcasts_to(source.shape(), expected))
    fail(at.op, "the source ", source.shape(), " does not broadcast to the ", expected, " positions that are indexed");
  const OperandOf<X>& target = x;
  const OperandOf<X> terms = expand(source, expected);
  if constexpr (RealOperand<X>) return X(Unchecked{}, record(AddAt{at}, target, terms));
  else return X(Unchecked{}, AddAt{at}.forward(target, terms).output);
}

}  // namespace detail

/// y[..., i, ...] = x[..., index[..., i, ...], ...] along `axis`. The index broadcasts along the other axes.
template <AnyOperand X, IndexFor<X> I>
X gather(const X& x, Axis axis, const I& index) {
  return detail::linear_map_like(detail::Gather{detail::Positions::along("gather", axis, index, x.shape())}, x);
}

/// The slices of `x` along `axis` that the one-dimensional `ids` list.
template <AnyOperand X, IndexFor<X> I>
X index_select(const X& x, Axis axis, const I& ids) {
  return detail::linear_map_like(detail::Gather{detail::Positions::of_slices("index_select", axis, ids, x.shape())}, x);
}

/// `x` with each element of `source` added at the position that `gather` would read it from.
template <AnyOperand X, IndexFor<X> I>
X scatter_add(const X& x, Axis axis, const I& index, const OperandOf<X>& source) {
  return detail::add_at(x, detail::Positions::along("scatter_add", axis, index, x.shape()), source);
}

/// `x` with slice i of `source` added to its slice ids[i].
template <AnyOperand X, IndexFor<X> I>
X index_add(const X& x, Axis axis, const I& ids, const OperandOf<X>& source) {
  return detail::add_at(x, detail::Positions::of_slices("index_add", axis, ids, x.shape()), source);
}

}  // namespace pullback
