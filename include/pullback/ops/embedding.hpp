// Looking up rows of a table.
#pragma once

#include <pullback/autodiff/primitives.hpp>

namespace pullback {

/// The rows of `table` [V,H] that `ids` [...] name, as [...,H]. They are rounded to T if it is given, which is where
/// mixed precision starts. The table's gradient adds up in its Work type.
template <class T = void, TypedTensor X, IndexFor<X> I,
          Real Output = std::conditional_t<std::is_void_v<T>, typename X::ElementType, T>>
  requires std::same_as<Work<Output>, typename X::WorkType>
TensorLike<Output, X> embedding(const X& table, const I& ids) {
  if (table.rank() != 2) fail("embedding", "the table must be [entries,width], but is ", table.shape());
  const detail::Gather rows{detail::Positions::of_slices("embedding", 0, flatten(ids), table.shape()),
                            dtype_of<Output>};
  return {Unchecked{}, reshape(detail::linear_map(rows, table), ids.shape().appended(table.size(1)))};
}

}  // namespace pullback
