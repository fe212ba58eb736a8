// The two passes of an optimizer step, on a backend's fused kernels or else on its primitives.
#pragma once

#include <cmath>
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

/// Sets the norms of those tensors that hold W.
template <Wide W, class B>
void norms_of_type(std::span<const AnyTensor> tensors, PoolVector<double>& norms) {
  PoolVector<View> views;
  views.reserve(tensors.size());
  for (const AnyTensor& x : tensors)
    if (x.dtype() == dtype_of<W>) views.push_back(x.view());
  if (views.empty()) return;
  const Scratch<double> found(std::ssize(views));
  scaled_norms<W, B>(views, 1, found.data());
  for (std::size_t i = 0, next = 0; i < tensors.size(); ++i) {
    if (tensors[i].dtype() != dtype_of<W>) continue;
    norms[i] = found.data()[next++];
    if (!std::isinf(norms[i])) continue;
    // Perhaps only the squares overflowed. At this scale, 2^56 squares of finite numbers have a finite sum.
    const W scale = std::ldexp(W{1}, -std::numeric_limits<W>::max_exponent / 2 - 29);
    scaled_norms<W, B>(std::span(&views[next - 1], 1), scale, &norms[i]);
    norms[i] /= scale;
  }
}

/// The L2 norm of each row-major tensor of float or double. It is finite if all the elements are.
template <class B>
PoolVector<double> norms_of(std::span<const AnyTensor> tensors) {
  PoolVector<double> norms(tensors.size());
  norms_of_type<float, B>(tensors, norms);
  norms_of_type<double, B>(tensors, norms);
  return norms;
}

inline double joint_norm(std::span<const double> norms) {
  double total = 0;
  for (const double norm : norms) total = std::hypot(total, norm);
  return total;
}

/// `x` itself if it is row-major and holds its Work type, else a copy that does. Never recorded.
template <class B>
AnyTensor dense_and_wide(const AnyTensor& x) {
  if (x.is_contiguous() && !is_narrow(x.dtype())) return x;
  return with_real<B>(x, [](const auto& real) -> AnyTensor { return real.copied(work_type(real.dtype())); });
}

struct RefreshMaster {
  template <class X>
  PULLBACK_HOST_DEVICE X operator()(X parameter, X rounded_master, X master) const {
    return where(rounded_master == parameter, master, parameter);
  }
};

template <Wide W, class B, class F, std::size_t Moments>
void run_updates(std::span<const TensorUpdate<F, Moments>> updates) {
  using Traits = BackendTraits<B>;
  if constexpr (HasFused<UpdatePlan, B>) {
    Fused<UpdatePlan, B>::template update<W>(updates);
  } else {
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
}

}  // namespace pullback::detail
