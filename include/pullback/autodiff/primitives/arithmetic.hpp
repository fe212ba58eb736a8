// + - * / between tensors, and between a tensor and a number.
#pragma once

#include <pullback/autodiff/primitives/map.hpp>

namespace pullback {
namespace detail {

struct Minus {
  template <class X>
  PULLBACK_HOST_DEVICE X operator()(X a, X b) const {
    return a - b;
  }
};

template <class W>
struct ScaleAndShift {
  W scale, shift;
  template <class X>
  PULLBACK_HOST_DEVICE X operator()(X x) const {
    return x * scale + shift;
  }
};

struct Times {
  static constexpr std::string_view name = "multiply";
  static constexpr bool is_base_rule = true;
  template <class X>
  PULLBACK_HOST_DEVICE X operator()(X a, X b) const {
    return a * b;
  }
  template <std::size_t I, class X>
  PULLBACK_HOST_DEVICE X derivative(const X& t, const X& a, const X& b) const {
    return t * (I == 0 ? b : a);
  }
};

struct Over {
  static constexpr std::string_view name = "divide";
  static constexpr bool is_base_rule = true;
  template <class X>
  PULLBACK_HOST_DEVICE X operator()(X a, X b) const {
    return a / b;
  }
  template <std::size_t I, class X>
  PULLBACK_HOST_DEVICE X derivative(const X& t, const X& a, const X& b) const {
    if constexpr (I == 0) return t / b;
    else return -t * (a / b / b);
  }
};

// Sums and multiples are ops of their own, not maps, because their gradients need nothing saved.

template <class X>
struct AffineResult {
  X output;
  typename X::WorkType scale;

  X tangent(const X& dx) const { return scale == 1 ? dx : dx * scale; }
  UnaryBackward<X> backward(const X& dy) const { return {tangent(dy)}; }
};

template <class W>
struct Affine {
  static constexpr std::string_view name = "scale_and_shift";
  static constexpr bool closed = true;
  W scale = 1;
  W shift = -W{0};  // adding negative zero changes nothing, not even the sign of a zero

  template <class X>
  AffineResult<X> forward(const X& x) const {
    return {elementwise<X>(name, x.dtype(), ScaleAndShift<W>{scale, shift}, x), scale};
  }
};

template <class X>
struct AddResult {
  using Wanted = BinaryWanted;

  X output;
  bool subtracts;
  Shape first, second;

  BinaryBackward<X> backward(const X& dy, Wanted wanted = {}) const {
    BinaryBackward<X> gradients;
    if (wanted.first) gradients.first = sum_to(dy, first);
    if (wanted.second) gradients.second = subtracts ? -sum_to(dy, second) : sum_to(dy, second);
    return gradients;
  }

  X tangent(const X& da, const X& db) const {
    if (da.defined() && db.defined()) return subtracts ? da - db : da + db;
    return expand(da.defined() ? da : subtracts ? -db : db, broadcast_shapes("add", first, second));
  }
};

struct Add {
  static constexpr std::string_view name = "add";
  static constexpr bool closed = true;
  bool subtracts;
  DType type;

  template <class X>
  AddResult<X> forward(const X& a, const X& b) const {
    return {subtracts ? elementwise<X>("subtract", type, Minus{}, a, b) : elementwise<X>(name, type, Plus{}, a, b),
            subtracts, a.shape(), b.shape()};
  }
};

template <RealOperand X>
X affine(const X& x, Affine<typename X::WorkType> op) {
  return X(Unchecked{}, record(op, static_cast<const OperandOf<X>&>(x)));
}

template <bool Subtracts, class X, class Y>
Promoted<X, Y> add(const X& a, const Y& b) {
  using Family = FamilyOf<X, Y>;
  using W = typename Family::WorkType;
  constexpr W sign = Subtracts ? -1 : 1;
  if constexpr (!Real<W>) return map(std::conditional_t<Subtracts, Minus, Plus>{}, a, b);
  else if constexpr (Number<Y>) return affine(a, {.shift = sign * static_cast<W>(b)});
  else if constexpr (Number<X>) return affine(b, {.scale = sign, .shift = static_cast<W>(a)});
  else return {Unchecked{}, record(Add{Subtracts, promoted_type(a, b)}, lift<Family>(a), lift<Family>(b))};
}

template <class X, class Y>
concept Arithmetic = Combinable<X, Y> && !std::same_as<typename FamilyOf<X, Y>::WorkType, bool>;

}  // namespace detail

template <class X, class Y>
  requires detail::Arithmetic<X, Y>
Promoted<X, Y> operator+(const X& a, const Y& b) {
  return detail::add<false>(a, b);
}

template <class X, class Y>
  requires detail::Arithmetic<X, Y>
Promoted<X, Y> operator-(const X& a, const Y& b) {
  return detail::add<true>(a, b);
}

template <class X, class Y>
  requires detail::Arithmetic<X, Y>
Promoted<X, Y> operator*(const X& a, const Y& b) {
  using W = typename FamilyOf<X, Y>::WorkType;
  if constexpr (Real<W> && Number<Y>) return detail::affine(a, {.scale = static_cast<W>(b)});
  else if constexpr (Real<W> && Number<X>) return b * a;
  else return map(detail::Times{}, a, b);
}

/// For real tensors only: cast integers first.
template <class X, class Y>
  requires Combinable<X, Y> && RealOperand<FamilyOf<X, Y>>
Promoted<X, Y> operator/(const X& a, const Y& b) {
  return map(detail::Over{}, a, b);
}

template <class X>
  requires detail::Arithmetic<X, int>
X operator-(const X& x) {
  return x * -1;
}

// A Tensor has no `+=`: rebinding a parameter would silently cut it from its model. Operands have it, as `map` calls
// functors on them.
template <class X, class Y>
concept UpdatableBy = std::same_as<X, OperandOf<X>> && Combinable<X, Y>;

template <class X, class Y>
  requires UpdatableBy<X, Y>
X& operator+=(X& a, const Y& b) {
  return a = a + b;
}
template <class X, class Y>
  requires UpdatableBy<X, Y>
X& operator-=(X& a, const Y& b) {
  return a = a - b;
}
template <class X, class Y>
  requires UpdatableBy<X, Y>
X& operator*=(X& a, const Y& b) {
  return a = a * b;
}
template <class X, class Y>
  requires UpdatableBy<X, Y>
X& operator/=(X& a, const Y& b) {
  return a = a / b;
}

/// `total + term`, where either may be undefined, standing for zero. For tangent rules.
template <RealOperand X>
X add_defined(X total, const X& term) {
  if (!total.defined() || !term.defined()) return total.defined() ? total : term;
  if (!total.is_exclusive() || total.dtype() != term.dtype() || !broadcasts_to(term.shape(), total.shape()) ||
      is_tracked("add", total, term))
    return total + term;
  // Nothing else can see a temporary total, so its memory, which is still in cache, takes the sum.
  TraitsOf<X>::template elementwise<typename X::WorkType>(detail::Plus{}, std::array{total.view(), term.view()},
                                                          std::array{total.view()});
  return total;
}

namespace detail {

template <Wide W, class B>
struct GradientArithmetic {
  using X = Operand<W, B>;

  static bool is_reusable(const AnyTensor& x) {
    return x.dtype() == dtype_of<W> && x.is_exclusive() && !detail::is_tracked("backward", x);
  }

  static void add(AnyTensor& total, AnyTensor gradient) {
    if (!total.defined()) {
      total = std::move(gradient);
      return;
    }
    if (!is_reusable(total)) std::swap(total, gradient);
    if (is_reusable(total) && !detail::is_tracked("backward", gradient))
      BackendTraits<B>::template elementwise<W>(Plus{}, std::array{total.view(), gradient.view()},
                                                std::array{total.view()});
    else total = record(Add{false, dtype_of<W>}, X(Unchecked{}, total), X(Unchecked{}, gradient));
  }

  static void scale(AnyTensor& gradient, double factor) {
    const ScaleAndShift<W> times{static_cast<W>(factor), -W{0}};
    if (is_reusable(gradient))
      BackendTraits<B>::template elementwise<W>(times, std::array{gradient.view()}, std::array{gradient.view()});
    else gradient = X(Unchecked{}, gradient) * factor;
  }

  static void finish(AnyTensor& gradient) {
    const bool is_own = gradient.is_exclusive() || detail::is_tracked("backward", gradient);
    if (gradient.dtype() != dtype_of<W> || !gradient.is_contiguous() || !is_own)
      gradient = linear_map(Convert<W, W>{dtype_of<W>}, X(Unchecked{}, gradient));
  }

  static AnyTensor zeros(const Shape& shape) { return X::zeros(shape, dtype_of<W>); }

  static AnyTensor retype(const AnyTensor& x, DType type) { return pullback::retype(X(Unchecked{}, x), type); }

  static void download(const AnyTensor& x, double* host) {
    BackendTraits<B>::download(X(Unchecked{}, x).copied(DType::Float64).view(), host);
  }
};

template <Wide W, class B>
const GradientRules* gradient_rules() {
  using Rules = GradientArithmetic<W, B>;
  static constexpr GradientRules rules{Rules::add,   Rules::scale,  Rules::finish,
                                       Rules::zeros, Rules::retype, Rules::download};
  return &rules;
}

}  // namespace detail
}  // namespace pullback
