// Matrix products.
#pragma once

#include <pullback/autodiff/primitives/arithmetic.hpp>

namespace pullback {
namespace detail {

template <class X>
struct MatmulBackward {
  std::optional<X> first{}, second{}, bias{};
  auto by_input() { return std::tie(first, second, bias); }
};

struct MatmulWanted {
  bool first = true, second = true, bias = true;
};

template <class X>
struct MatmulResult;

/// A backend's product at one precision. The op holds it, so that a program compiles only those of its tensors' types.
using MatmulKernel = void (*)(View a, View b, View bias, View out);

template <Real T, class B>
void matmul_rounding_to(View a, View b, View bias, View out) {
  BackendTraits<B>::template matmul<T>(a, b, bias, out);
}

/// The product whose factors may be rounded to `type`, which an X holds.
template <RealOperand X>
MatmulKernel matmul_kernel([[maybe_unused]] DType type) {
  using B = typename X::BackendType;
  if constexpr (TypedTensor<X>) return matmul_rounding_to<typename X::ElementType, B>;
  else return with_storage<typename X::WorkType>(type, []<class T>(T) { return &matmul_rounding_to<T, B>; });
}

/// a b + bias, where either factor may be transposed. Callers have checked the shapes.
struct Matmul {
  static constexpr std::string_view name = "matmul";
  static constexpr bool closed = true;
  bool transposes_a, transposes_b;
  MatmulKernel kernel;
  DType type;  // of the output

  template <class X>
  MatmulResult<X> forward(const X& a, const X& b, const X& bias) const {
    Layout left = oriented(a, transposes_a);
    const Layout right = oriented(b, transposes_b);
    Layout out = output_layout(left.shape, right.shape);
    X y = X::empty(out, type);
    if (left.shape.size() > 2 && right.shape.size() == 2) fold_batch(left, out);
    kernel(View{a.view().data, a.dtype(), &left}, View{b.view().data, b.dtype(), &right}, bias.view(),
           View{y.view().data, type, &out});
    return {std::move(y), *this, a, b, bias.defined()};
  }

  static Layout oriented(const AnyTensor& x, bool transposes) {
    Layout layout = x.layout();
    if (transposes) {
      std::swap(layout.shape[-1], layout.shape[-2]);
      std::swap(layout.strides[-1], layout.strides[-2]);
    }
    return layout;
  }

  static Layout output_layout(const Shape& left, const Shape& right) {
    Shape shape = right.size() == 2
                      ? left
                      : broadcast_shapes(name, left.without(-1).without(-1), right.without(-1).without(-1))
                            .appended(left[-2])
                            .appended(0);
    shape[-1] = right[-1];
    checked_size(name, shape);
    return Layout::row_major(shape);
  }

  /// Against one matrix, a batch is more rows of one product, if its strides allow.
  static void fold_batch(Layout& left, Layout& out) {
    const std::optional<Layout> folded = left.reshaped({left.shape.without(-1).product(), left.shape[-1]});
    if (!folded) return;
    left = *folded;
    out = Layout::row_major({left.shape[0], out.shape[-1]});
  }
};

template <class X>
struct MatmulResult {
  using Wanted = MatmulWanted;
  static constexpr DType wide = dtype_of<typename X::WorkType>;

  X output;
  Matmul op;
  Saved<X> first, second;
  bool has_bias;

  MatmulBackward<X> backward(const X& dy, Wanted wanted = {}) const {
    const X &a = first.get(Matmul::name), &b = second.get(Matmul::name);
    const auto product = [&](const X& left, bool left_t, const X& right, bool right_t, DType type) {
      return record(Matmul{left_t, right_t, op.kernel, type}, left, right, X());
    };
    // A gradient that will be summed over a broadcast is not rounded first.
    const auto type_for = [&](const X& x) {
      bool has_whole_batch = x.rank() == dy.rank();
      for (int axis = 0; has_whole_batch && axis < x.rank() - 2; ++axis)
        has_whole_batch = x.shape()[axis] == dy.shape()[axis];
      return has_whole_batch ? x.dtype() : wide;
    };
    MatmulBackward<X> gradients;
    if (wanted.first) {
      const X da = op.transposes_a ? product(b, op.transposes_b, dy, true, type_for(a))
                                   : product(dy, false, b, !op.transposes_b, type_for(a));
      gradients.first = sum_to(da, a.shape());
    }
    if (wanted.second) {
      // One matrix for a whole batch is a weight: its gradient is one long product, and is not rounded.
      const bool is_weight = b.rank() == 2 && !op.transposes_a;
      const auto rows = [&](const X& x) { return is_weight && x.rank() > 2 ? flatten(x, 0, -2) : x; };
      const DType type = is_weight ? wide : type_for(b);
      const X db = op.transposes_b ? product(rows(dy), true, rows(a), op.transposes_a, type)
                                   : product(rows(a), !op.transposes_a, rows(dy), false, type);
      gradients.second = sum_to(db, b.shape());
    }
    if (wanted.bias && has_bias) gradients.bias = sum_to(dy, {dy.shape()[-1]});
    return gradients;
  }

  X tangent(const X& da, const X& db, const X& dbias) const {
    const X &a = first.get(Matmul::name), &b = second.get(Matmul::name);
    if (!da.defined() && !db.defined()) return expand(dbias, a.shape().with(-1, dbias.size()));
    X from_a = da.defined() ? record(op, da, b, dbias) : X();
    return add_defined(std::move(from_a), db.defined() ? record(op, a, db, da.defined() ? X() : dbias) : X());
  }
};

}  // namespace detail

/// As in NumPy: batch axes broadcast, and a vector counts as a row on the left and as a column on the right.
template <RealOperand X, RealOperand Y>
  requires Combinable<X, Y>
Promoted<X, Y> matmul(const X& a, const Y& b) {
  using Family = FamilyOf<X, Y>;
  if (a.rank() == 0 || b.rank() == 0 || a.shape()[-1] != b.shape()[b.rank() == 1 ? 0 : -2])
    fail("matmul", "cannot multiply ", a.shape(), " by ", b.shape(), ": the inner sizes must be the same");
  const DType type = detail::promoted_type(a, b);
  const Family left = a.rank() == 1 ? unsqueeze(a, 0) : a, right = b.rank() == 1 ? unsqueeze(b, 1) : b;
  Family y =
      record(detail::Matmul{false, false, detail::matmul_kernel<Promoted<X, Y>>(type), type}, left, right, Family());
  if (a.rank() == 1) y = squeeze(y, -2);
  if (b.rank() == 1) y = squeeze(y, -1);
  return {Unchecked{}, std::move(y)};
}

/// x w^T + bias, for x [...,K], w [N,K] and an optional bias [N].
template <RealOperand X>
X linear(const X& x, const OperandOf<X>& weight, const OperandOf<X>& bias = {}) {
  if (weight.rank() != 2) fail("linear", "the weight must be [out,in], but is ", weight.shape());
  if (x.rank() == 0 || x.shape()[-1] != weight.shape()[1])
    fail("linear", "weight ", weight.shape(), " needs ", weight.shape()[1], " input features, but input is ",
         x.shape());
  if (bias.defined() && (bias.rank() != 1 || bias.shape()[0] != weight.shape()[0]))
    fail("linear", "weight ", weight.shape(), " needs a bias of [", weight.shape()[0], "], but it is ", bias.shape());
  if (x.rank() == 1) return squeeze(linear(unsqueeze(x, 0), weight, bias), 0);
  const detail::Matmul op{false, true, detail::matmul_kernel<X>(x.dtype()), x.dtype()};
  return X(Unchecked{}, record(op, detail::lift<OperandOf<X>>(x), weight, bias));
}

}  // namespace pullback
