// Typed tensor handles.
#pragma once

#include <cmath>
#include <cstring>
#include <limits>
#include <optional>
#include <pullback/core/backend.hpp>
#include <pullback/core/level.hpp>
#include <span>
#include <utility>
#include <vector>

namespace pullback {

/// Marks a conversion from an untyped handle whose type the caller knows.
struct Unchecked {};

namespace detail {

/// `value` as a T. Throws if T is an integer type that cannot hold its whole part.
template <Element T, class Value>
T checked_element(std::string_view op, Value value) {
  if constexpr (Integer<T> && Narrow<Value>) {
    return checked_element<T>(op, static_cast<float>(value));
  } else {
    if constexpr (Integer<T> && Number<Value>) {
      bool fits = false;
      if constexpr (std::integral<Value>) {
        fits = std::in_range<T>(+value);
      } else {
        constexpr auto least = static_cast<Value>(std::numeric_limits<T>::min());  // exact, unlike the greatest
        fits = std::trunc(value) >= least && value < -least;
      }
      if (!fits) fail(op, "the value ", +value, " does not fit in ", dtype_of<T>);
    }
    return static_cast<T>(value);
  }
}

}  // namespace detail

/// A tensor whose arithmetic is done in W. For float that is a tensor of float, bfloat16 or half, told apart at run
/// time. Derivative rules are written on operands, so that they compile once for all three.
template <Element W, class B = Cpu>
class Operand : public AnyTensor {
 public:
  using WorkType = W;
  using BackendType = B;

  Operand() = default;
  Operand(std::nullopt_t /*absent*/) {}
  template <std::derived_from<Operand> X>
  Operand(const std::optional<X>& x) : AnyTensor(x ? AnyTensor(*x) : AnyTensor()) {}
  Operand(Unchecked /*tag*/, AnyTensor x) : AnyTensor(std::move(x)) {}

  /// Uninitialised elements. `layout` has no gaps.
  PULLBACK_NOINLINE static Operand empty(const Layout& layout, DType type) {
    const Index bytes = checked_size("tensor", layout.shape) * size_of(type);
    Counted<Storage> storage = BackendTraits<B>::allocate(to_size(bytes));
    std::byte* data = storage->data;
    return {Unchecked{}, AnyTensor(std::move(storage), data, layout, type, BackendTraits<B>::name)};
  }
  PULLBACK_NOINLINE static Operand empty(const Shape& shape, DType type) {
    checked_size("tensor", shape);
    return empty(Layout::row_major(shape), type);
  }

  PULLBACK_NOINLINE static Operand zeros(const Shape& shape, DType type) {
    Operand x = empty(shape, type);
    const std::uint64_t zero_of_any_type = 0;
    BackendTraits<B>::fill(&zero_of_any_type, x.view());
    return x;
  }

  /// Overwrites the elements, through a view too, with those of `source`, broadcast and rounded. Never recorded.
  void assign(const Operand& source) const {
    if (!broadcasts_to(source.shape(), shape()))
      fail("assign", "the source ", source.shape(), " does not broadcast to the target ", shape());
    if (pullback::is_tracked("assign", source))
      fail("assign", "a write is not recorded, but an open tape tracks the source; assign detach(source) instead");
    require_writable("assign");
    // A source that shares memory with the target could be overwritten before it is read.
    const Operand safe = may_overlap(source) ? source.copied(source.dtype()) : source;
    BackendTraits<B>::copy(safe.view(), view_for_writing());
  }

  /// A row-major copy with elements of `type`. Never recorded.
  PULLBACK_NOINLINE Operand copied(DType type) const {
    Operand copy = empty(shape(), type);
    BackendTraits<B>::copy(view(), copy.view());
    return copy;
  }

  /// Throws unless writing to the elements is well defined and hides nothing from a tape.
  PULLBACK_NOINLINE void require_writable(std::string_view op) const {
    if (layout().repeats()) fail(op, "cannot write to a broadcast view ", shape(), ", whose elements share memory");
    if (pullback::is_tracked(op, *this) && body().recorded_on != 0 && !requires_grad())
      fail(op, "a write is not recorded, but the target ", shape(), " is a result on an open tape");
  }
};

template <Element T = float, class B = Cpu>
class Tensor : public Operand<Work<T>, B> {
  using Base = Operand<Work<T>, B>;

 public:
  using ElementType = T;

  Tensor() = default;
  Tensor(std::nullopt_t /*absent*/) {}
  Tensor(Unchecked tag, AnyTensor x) : Base(tag, std::move(x)) {}

  /// The typed form of an untyped handle. Throws if it holds something else.
  explicit Tensor(const AnyTensor& x) : Base(Unchecked{}, x) {
    if (x.dtype() != dtype_of<T> || x.backend() != BackendTraits<B>::name)
      fail("tensor", "asked for ", dtype_of<T>, " on ", BackendTraits<B>::name, ", but this tensor holds ", x.dtype(),
           " on ", x.backend());
  }

  /// Uninitialised elements.
  static Tensor empty(const Shape& shape) { return {Unchecked{}, Base::empty(shape, dtype_of<T>)}; }
  static Tensor zeros(const Shape& shape) { return {Unchecked{}, Base::zeros(shape, dtype_of<T>)}; }
  static Tensor ones(const Shape& shape) { return full(shape, 1); }
  PULLBACK_NOINLINE static Tensor full(const Shape& shape, Work<T> value) {
    Tensor x = empty(shape);
    const auto element = static_cast<T>(value);
    BackendTraits<B>::fill(&element, x.view());
    return x;
  }

  /// Copies `values`, which are in row-major order, converting them to T. Throws if an integer T cannot hold one.
  template <std::ranges::sized_range Values>
    requires std::constructible_from<T, std::ranges::range_value_t<Values>>
  static Tensor from(const Shape& shape, const Values& values) {
    using Value = std::ranges::range_value_t<Values>;
    const auto count = static_cast<Index>(std::ranges::size(values));
    if (count != checked_size("Tensor::from", shape))
      fail("Tensor::from", "the shape ", shape, " needs ", shape.product(), " values, but ", count, " were given");
    Tensor x = empty(shape);
    if constexpr (std::ranges::contiguous_range<Values> && std::same_as<Value, T>) {
      BackendTraits<B>::upload(std::ranges::data(values), x.view());
    } else {
      const Scratch<T> converted(count);
      std::ranges::transform(values, converted.data(),
                             [](Value value) { return detail::checked_element<T>("Tensor::from", value); });
      BackendTraits<B>::upload(converted.data(), x.view());
    }
    return x;
  }
  static Tensor from(const Shape& shape, std::initializer_list<Work<T>> values) {
    return from(shape, std::span(values.begin(), values.size()));
  }

  /// The elements of a contiguous tensor, in the backend's memory. Asking a non-const tensor counts as a write.
  const T* data() const { return contiguous_view().template as<T>(); }
  T* data() {
    contiguous_view();
    return this->view_for_writing().template as<T>();
  }

  /// The elements in row-major order.
  std::vector<T> to_vector() const {
    const Base dense = this->is_contiguous() ? Base(*this) : this->copied(dtype_of<T>);
    const Scratch<T> values(this->size());  // std::vector<bool> has no data()
    BackendTraits<B>::download(dense.view(), values.data());
    return std::vector<T>(values.data(), values.data() + this->size());  // braces would make two bools of them
  }

  /// The only element.
  PULLBACK_NOINLINE T item() const {
    if (this->size() != 1) fail("item", "needs a tensor of one element, but the shape is ", this->shape());
    T value{};
    BackendTraits<B>::download(this->view(), &value);
    return value;
  }

 private:
  View contiguous_view() const {
    if (!this->is_contiguous())
      fail("data", "the view ", this->shape(), " with strides ", this->strides(), " is not row-major; ",
           "use contiguous(x) or to_vector()");
    return this->view();
  }
};

/// A weight or bias for activations of type T: a tensor of T or of Work<T>, or an optional one.
template <Real T, class B = Cpu>
using Weight = std::type_identity_t<Operand<Work<T>, B>>;

template <class X>
concept AnyOperand = std::derived_from<X, Operand<typename X::WorkType, typename X::BackendType>>;
template <class X>
concept RealOperand = AnyOperand<X> && Real<typename X::WorkType>;
template <class X>
concept IndexOperand = AnyOperand<X> && Integer<typename X::WorkType>;
/// Indices that X's kernels can read: they are on its backend.
template <class I, class X>
concept IndexFor = IndexOperand<I> && std::same_as<typename I::BackendType, typename X::BackendType>;
template <class X>
concept TypedTensor = AnyOperand<X> && requires { typename X::ElementType; };

/// X without its storage type.
template <AnyOperand X>
using OperandOf = Operand<typename X::WorkType, typename X::BackendType>;

/// A tensor of T on X's backend.
template <Element T, AnyOperand X>
using TensorLike = Tensor<T, typename X::BackendType>;

/// What a sum over X is.
template <AnyOperand X>
using WorkTensor = TensorLike<typename X::WorkType, X>;

template <AnyOperand X>
using TraitsOf = BackendTraits<typename X::BackendType>;

/// The same elements as a constant: a new tensor that shares x's memory and that nothing tracks.
template <AnyOperand X>
X detach(const X& x) {
  return X(Unchecked{}, x.aliased(x.layout()));
}

}  // namespace pullback
