// Views, with no copy, between CPU tensors and Eigen matrices or any memory that the caller owns.
#pragma once

#include <pullback/autodiff/primitives.hpp>

namespace pullback {

/// A tensor over the caller's memory, with strides in elements. The memory must outlive the tensor, its copies and
/// views, and any tape that saved one of them; and a write that bypasses the tensor is one that no tape can notice.
template <Element T>
Tensor<T> borrow(T* data, const Shape& shape, const Dims& strides) {
  if (strides.size() != shape.size())
    fail("borrow", "the shape ", shape, " needs a stride for each axis, but got ", strides);
  if (checked_size("borrow", shape) > 0 && data == nullptr)
    fail("borrow", "the shape ", shape, " needs memory, but the pointer is null");
  return {Unchecked{}, AnyTensor(Storage::borrowing(data), reinterpret_cast<std::byte*>(data), {shape, strides},
                                 dtype_of<T>, BackendTraits<Cpu>::name)};
}

/// The same over a row-major array, such as a std::vector or a std::span, whose size must be the shape's.
template <std::ranges::contiguous_range Range>
  requires std::ranges::borrowed_range<Range> && std::ranges::sized_range<Range> &&
           Element<std::remove_reference_t<std::ranges::range_reference_t<Range>>>
Tensor<std::ranges::range_value_t<Range>> borrow(Range&& values, const Shape& shape) {
  if (std::ranges::ssize(values) != checked_size("borrow", shape))
    fail("borrow", "the shape ", shape, " needs ", shape.product(), " values, but there are ",
         std::ranges::ssize(values));
  return borrow(std::ranges::data(values), shape, Layout::row_major(shape).strides);
}

/// An Eigen matrix, array, map or block whose elements can be written and will outlast the expression.
template <class M, class Plain = std::remove_reference_t<M>>
concept BorrowableMatrix =
    std::derived_from<Plain, Eigen::DenseBase<Plain>> &&
    (std::is_lvalue_reference_v<M> || !std::derived_from<Plain, Eigen::PlainObjectBase<Plain>>) &&
    requires(Plain& matrix) {
      { matrix.data() } -> std::same_as<typename Plain::Scalar*>;
    };

/// The same over an Eigen object, in either storage order. A type that is always a vector gives one axis.
template <BorrowableMatrix M>
Tensor<typename std::remove_reference_t<M>::Scalar> borrow(M&& matrix) {
  if constexpr (std::remove_reference_t<M>::IsVectorAtCompileTime)
    return borrow(matrix.data(), {matrix.size()}, {matrix.innerStride()});
  else return borrow(matrix.data(), {matrix.rows(), matrix.cols()}, {matrix.rowStride(), matrix.colStride()});
}

/// An Eigen view of a tensor's elements, which are T or const T.
template <class T,
          class Matrix = Eigen::Matrix<std::remove_const_t<T>, Eigen::Dynamic, Eigen::Dynamic, Eigen::RowMajor>>
using EigenView = Eigen::Map<std::conditional_t<std::is_const_v<T>, const Matrix, Matrix>, Eigen::Unaligned,
                             Eigen::Stride<Eigen::Dynamic, Eigen::Dynamic>>;

namespace detail {

template <class T>
EigenView<T> eigen_view(const AnyTensor& x) {
  if (x.rank() > 2) fail("as_eigen", "needs at most two axes, but the shape is ", x.shape());
  const Layout matrix = x.rank() == 2 ? x.layout() : Layout{{x.size(), 1}, {x.rank() == 1 ? x.strides()[0] : 1, 1}};
  return {(std::is_const_v<T> ? x.view() : x.view_for_writing()).template as<T>(),
          matrix.shape[0],
          matrix.shape[1],
          {matrix.strides[0], matrix.strides[1]}};
}

}  // namespace detail

/// A read-only view of a matrix of any strides, or of a vector as one column. It does not keep the memory alive.
template <Element T>
EigenView<const T> as_eigen(const Tensor<T>& x) {
  return detail::eigen_view<const T>(x);
}

/// A view to write through. Asking for it counts as a write, which is never recorded.
template <Element T>
EigenView<T> as_mutable_eigen(const Tensor<T>& x) {
  x.require_writable("as_mutable_eigen");
  return detail::eigen_view<T>(x);
}

}  // namespace pullback
