// Tensors made from a formula, and the triangles of matrices.
#pragma once

#include <pullback/autodiff/primitives.hpp>

namespace pullback {
namespace detail {

/// f(0), f(1) and so on, each rounded once.
template <Element T, class B, class F>
Tensor<T, B> tabulate(std::string_view op, Index count, const F& f) {
  checked_size(op, {count});
  const Scratch<decltype(f(count))> values(count);
  for (Index i = 0; i < count; ++i) values[i] = f(i);
  return Tensor<T, B>::from({count}, std::span(values.data(), to_size(count)));
}

/// Integers are exact, and real numbers are worked out in double.
template <Element T>
using Bound = std::conditional_t<Integer<T>, Index, double>;

/// Compares each element's column less its row with `diagonal`, in a mask of [rows, cols].
template <class B, class Comparison>
Tensor<bool, B> by_diagonal(std::string_view op, Index rows, Index cols, Index diagonal, Comparison comparison) {
  checked_size(op, {rows, cols});
  const auto test = [&](Index i) { return comparison(i - rows, diagonal); };
  // One flag for each diagonal, seen through rows that each start one step further back.
  const Tensor<bool, B> flags = tabulate<bool, B>(op, rows + cols, test);
  return {Unchecked{}, flags.aliased({{rows, cols}, {-1, 1}}, rows)};
}

template <AnyOperand X, class Comparison>
X triangle(std::string_view op, const X& x, Index diagonal, Comparison comparison) {
  if (x.rank() < 2) fail(op, "needs at least two axes, but the shape is ", x.shape());
  const auto kept = by_diagonal<typename X::BackendType>(op, x.size(-2), x.size(-1), diagonal, comparison);
  return X(Unchecked{}, where(kept, x, 0));
}

}  // namespace detail

/// A row-major constant with the shape, element type and backend of `x`.
template <AnyOperand X>
X full_like(const X& x, typename X::WorkType value) {
  return X(Unchecked{}, expand(WorkTensor<X>::full({}, value), x.shape()).copied(x.dtype()));
}
template <AnyOperand X>
X zeros_like(const X& x) {
  return X(Unchecked{}, OperandOf<X>::zeros(x.shape(), x.dtype()));
}
template <AnyOperand X>
X ones_like(const X& x) {
  return full_like(x, 1);
}
template <AnyOperand X>
X empty_like(const X& x) {
  return X(Unchecked{}, OperandOf<X>::empty(x.shape(), x.dtype()));
}

/// start, start + step, and so on, short of `stop`.
template <Element T = float, class B = Cpu, Number Start, Number Stop, Number Step = int>
  requires(Real<T> || (Integer<T> && std::integral<std::common_type_t<Start, Stop, Step>>))
Tensor<T, B> arange(Start start, Stop stop, Step step = 1) {
  using Bound = detail::Bound<T>;
  const auto first = static_cast<Bound>(start), end = static_cast<Bound>(stop), stride = static_cast<Bound>(step);
  Index count = -1;  // unless it can be worked out
  if constexpr (Integer<T>) {
    if (Index span = 0;
        stride != 0 && !__builtin_sub_overflow(end, first, &span) && span != std::numeric_limits<Index>::min())
      count = span == 0 || (span < 0) != (stride < 0) ? 0 : span / stride + (span % stride != 0 ? 1 : 0);
    if (count > 0 && !(std::in_range<T>(first) && std::in_range<T>(first + (count - 1) * stride)))
      fail("arange", "the values from ", start, " to ", stop, " do not fit in ", dtype_of<T>);
  } else if (const double steps = std::ceil((end - first) / stride);
             std::isfinite(stride) && std::abs(steps) < 0x1p62) {
    count = std::max<Index>(static_cast<Index>(steps), 0);
  }
  if (count < 0) fail("arange", "cannot count from ", start, " to ", stop, " in steps of ", step);
  return detail::tabulate<T, B>("arange", count, [=](Index i) { return first + static_cast<Bound>(i) * stride; });
}

template <Element T = float, class B = Cpu, Number Stop>
Tensor<T, B> arange(Stop stop) {
  return arange<T, B>(0, stop);
}

/// `count` evenly spaced values, of which the first is exactly `start` and the last `stop`.
template <Real T = float, class B = Cpu>
Tensor<T, B> linspace(double start, double stop, Index count) {
  if (!std::isfinite(start) || !std::isfinite(stop))
    fail("linspace", "needs finite bounds, but got ", start, " and ", stop);
  return detail::tabulate<T, B>("linspace", count, [=](Index i) {
    return std::lerp(start, stop, static_cast<double>(i) / static_cast<double>(std::max<Index>(count - 1, 1)));
  });
}

/// The identity matrix; square unless `cols` is given.
template <Element T = float, class B = Cpu>
Tensor<T, B> eye(Index rows, std::optional<Index> cols = {}) {
  return {Unchecked{},
          detail::by_diagonal<B>("eye", rows, cols.value_or(rows), 0, std::equal_to<>{}).copied(dtype_of<T>)};
}

/// [..., classes], with a 1 at each id and 0 elsewhere.
template <Element T = float, IndexOperand I>
TensorLike<T, I> one_hot(const I& ids, Index classes) {
  using Counts = TensorLike<std::conditional_t<Real<T> || Integer<T>, Work<T>, std::int32_t>, I>;
  checked_size("one_hot", ids.shape().appended(classes));
  const I index = unsqueeze(ids, -1);
  const detail::ScatterSum scatter{detail::Positions::along("one_hot", -1, index, index.shape()), classes};
  return cast<T>(detail::linear_map(scatter, expand(Counts::ones({}), index.shape())));
}

/// True on and below a diagonal, which is above the main one if positive. With 0, this is a causal mask.
template <class B = Cpu>
Tensor<bool, B> tril_mask(Index rows, Index cols, Index diagonal = 0) {
  return copy(detail::by_diagonal<B>("tril_mask", rows, cols, diagonal, std::less_equal<>{}));
}

/// True on and above a diagonal.
template <class B = Cpu>
Tensor<bool, B> triu_mask(Index rows, Index cols, Index diagonal = 0) {
  return copy(detail::by_diagonal<B>("triu_mask", rows, cols, diagonal, std::greater_equal<>{}));
}

/// The matrices in the last two axes, with zeros above a diagonal.
template <AnyOperand X>
X tril(const X& x, Index diagonal = 0) {
  return detail::triangle("tril", x, diagonal, std::less_equal<>{});
}

/// The same, with zeros below a diagonal.
template <AnyOperand X>
X triu(const X& x, Index diagonal = 0) {
  return detail::triangle("triu", x, diagonal, std::greater_equal<>{});
}

}  // namespace pullback
