// Measuring and clipping gradients. An optimizer's `clip_norm` and `clip_value` do the same with no extra pass.
#pragma once

#include <pullback/optim/passes.hpp>

namespace pullback {
namespace detail {

inline void require_limit(std::string_view op, std::string_view name, double limit) {
  if (!(limit > 0)) fail(op, name, " must be positive, but is ", limit);
}

template <class B>
void require_all_on(std::string_view op, const Gradients& gradients) {
  for (const auto& [id, gradient] : gradients)
    if (!is_real_on<B>(gradient))
      fail(op, "was called for ", BackendTraits<B>::name, ", but a gradient is on ", gradient.backend());
}

template <class W>
struct ClampFinite {
  static constexpr std::string_view name = "clip_by_value";
  W limit;
  template <class X>
  PULLBACK_HOST_DEVICE X operator()(const X& x) const {
    return where(pullback::abs(x) == std::numeric_limits<W>::infinity(), x, minimum(maximum(x, -limit), limit));
  }
};

}  // namespace detail

/// The L2 norm of all the gradients together. It is finite if all their elements are.
template <class B = Cpu>
double gradient_norm(const Gradients& gradients) {
  detail::require_all_on<B>("gradient_norm", gradients);
  PoolVector<AnyTensor> dense;
  for (const auto& [id, gradient] : gradients)
    dense.push_back(detail::row_major_as<B>(gradient, work_type(gradient.dtype())));
  PoolVector<double> norms(dense.size());
  detail::find_norms<B>(dense, norms.data());
  for (std::size_t i = 0; i < norms.size(); ++i) norms[i] = gradients.whole_norm(gradients.begin()[i].id, norms[i]);
  return detail::joint_norm(norms);
}

/// Scales the gradients down to a joint norm of at most `limit`, and returns the norm that they had. If that is not
/// finite they are left as they are, for the optimizer to report.
template <class B = Cpu>
double clip_by_norm(Gradients& gradients, double limit) {
  detail::require_limit("clip_by_norm", "the limit", limit);
  const double norm = gradient_norm<B>(gradients), factor = StepVerdict::of(norm, 1, limit).factor;
  if (std::isfinite(norm) && factor < 1) gradients *= factor;
  return norm;
}

/// Clamps each element to [-limit, limit]. Infinities and NaN stay, for the optimizer to report.
template <class B = Cpu>
void clip_by_value(Gradients& gradients, double limit) {
  detail::require_limit("clip_by_value", "the limit", limit);
  detail::require_all_on<B>("clip_by_value", gradients);
  gradients.transform([&](const AnyTensor& gradient) {
    return detail::with_real<B>(gradient, [&]<class W>(const Operand<W, B>& x) -> AnyTensor {
      return map(detail::ClampFinite<W>{static_cast<W>(limit)}, x);
    });
  });
}

}  // namespace pullback
