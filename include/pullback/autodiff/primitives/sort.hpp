// Sorting and selection. Ties go to the lower position, and NaN counts as the greatest value.
#pragma once

#include <limits>
#include <pullback/autodiff/primitives/gather.hpp>

namespace pullback {

enum class Order : std::uint8_t { Ascending, Descending };

template <AnyOperand X>
struct Sorted {
  X values;
  TensorLike<std::int32_t, X> indices;
};

namespace detail {

template <AnyOperand X>
TensorLike<std::int32_t, X> first_in_order(std::string_view op, const X& x, Index count, Index axis, Order order) {
  const int along = checked_axis(op, axis, x.shape());
  if (count < 0 || count > x.shape()[along])
    fail(op, "cannot take ", count, " elements along axis ", axis, " of ", x.shape());
  if (x.shape()[along] >= std::numeric_limits<std::int32_t>::max())
    fail(op, "positions are int32, which cannot count axis ", axis, " of ", x.shape());
  auto indices = TensorLike<std::int32_t, X>::empty(x.shape().with(along, count));
  TraitsOf<X>::template argsort<typename X::WorkType>(x.view(), along, order == Order::Descending, indices.view());
  return indices;
}

}  // namespace detail

template <AnyOperand X>
TensorLike<std::int32_t, X> argsort(const X& x, Axis axis = -1, Order order = Order::Ascending) {
  return detail::first_in_order("sort", x, x.shape()[checked_axis("sort", axis, x.shape())], axis, order);
}

template <AnyOperand X>
Sorted<X> sort(const X& x, Axis axis = -1, Order order = Order::Ascending) {
  const auto indices = argsort(x, axis, order);
  return {gather(x, axis, indices), indices};
}

/// The positions of the `k` greatest elements along `axis`, the greatest first; or of the least, if ascending.
template <AnyOperand X>
TensorLike<std::int32_t, X> top_k_indices(const X& x, Index k, Axis axis = -1, Order order = Order::Descending) {
  return detail::first_in_order("top_k", x, k, axis, order);
}

template <AnyOperand X>
Sorted<X> top_k(const X& x, Index k, Axis axis = -1, Order order = Order::Descending) {
  const auto indices = top_k_indices(x, k, axis, order);
  return {gather(x, axis, indices), indices};
}

}  // namespace pullback
