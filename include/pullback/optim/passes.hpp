// The two passes of an optimizer step, on a backend's fused kernels or else on its primitives.
#pragma once

#include <cmath>
#include <pullback/backend/plans/step.hpp>
#include <pullback/backend/plans/update.hpp>
#include <pullback/nn/parameters.hpp>

namespace pullback::detail {

template <class W>
struct ScaledSquare {
  W scale;
  template <class X>
  PULLBACK_HOST_DEVICE X operator()(X x) const {
    return (x * scale) * (x * scale);
  }
};

template <Wide W, class B>
void scaled_norms(std::span<const View> tensors, W scale, double* out) {
  if constexpr (HasFused<UpdatePlan, B>) {
    Fused<UpdatePlan, B>::template norms<W>(tensors, scale, out);
  } else {
    for (const View x : tensors) {
      const auto squares = Tensor<W, B>::empty(x.shape());
      BackendTraits<B>::template elementwise<W>(ScaledSquare<W>{scale}, std::array{x}, std::array{squares.view()});
      *out++ = std::sqrt(static_cast<double>(sum(squares).item()));
    }
  }
}

/// Of tensors that all hold one type.
template <class B>
void scaled_norms(std::span<const View> tensors, double scale, double* out) {
  if (tensors[0].type == DType::Float32) scaled_norms<float, B>(tensors, static_cast<float>(scale), out);
  else scaled_norms<double, B>(tensors, scale, out);
}

/// The L2 norm of each row-major tensor of float or double. It is finite if all the elements are.
template <class B>
void find_norms(std::span<const AnyTensor> tensors, double* norms) {
  const Scratch<View> views(std::ssize(tensors));
  const std::span<View> all(views.data(), tensors.size());
  for (std::size_t i = 0; i < all.size(); ++i) all[i] = tensors[i].view();
  for (std::size_t first = 0, end = 0; first < all.size(); first = end) {
    while (end < all.size() && all[end].type == all[first].type) ++end;
    scaled_norms<B>(all.subspan(first, end - first), 1, norms + first);
  }
  for (std::size_t i = 0; i < all.size(); ++i) {
    if (!std::isinf(norms[i])) continue;
    const double scale = overflow_scale(all[i].type);  // perhaps only the squares overflowed
    scaled_norms<B>(all.subspan(i, 1), scale, norms + i);
    norms[i] /= scale;
  }
}

inline double joint_norm(std::span<const double> norms) {
  double squares = 0, total = 0;
  for (const double norm : norms) squares += norm * norm;
  if (std::isnormal(squares)) return std::sqrt(squares);
  for (const double norm : norms) total = std::hypot(total, norm);
  return total;
}

/// `x` itself if it is row-major and holds `type`, else a copy that does. Never recorded.
template <class B>
AnyTensor row_major_as(const AnyTensor& x, DType type) {
  if (x.dtype() == type && x.is_contiguous()) return x;
  return Operand<float, B>(Unchecked{}, x).copied(type);
}

struct RefreshMaster {
  template <class X>
  PULLBACK_HOST_DEVICE X operator()(X parameter, X rounded_master, X master) const {
    return where(rounded_master == parameter, master, parameter);
  }
};

template <Wide W, class B, class F, std::size_t Moments>
void update_by_primitives(std::span<const TensorUpdate<F, Moments>> updates) {
  using Traits = BackendTraits<B>;
  for (const auto& [rule, inputs, outputs, narrow] : updates) {
    const View value = outputs[0];
    if (narrow) {
      const auto rounded = Operand<W, B>::empty(narrow.shape(), narrow.type);
      Traits::copy(value, rounded.view());
      Traits::template elementwise<W>(RefreshMaster{}, std::array{narrow, rounded.view(), value}, std::array{value});
    }
    Traits::template elementwise<W>(rule, inputs, outputs);
    if (narrow) Traits::copy(value, narrow);
  }
}

}  // namespace pullback::detail
