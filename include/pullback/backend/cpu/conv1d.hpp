// Convolution and its transpose on the CPU: the choice of kernel, and the cases that need none.
#pragma once

#include <pullback/backend/cpu/backend.hpp>
#include <pullback/backend/cpu/conv1d/dense.hpp>
#include <pullback/backend/cpu/conv1d/dense_gradient.hpp>
#include <pullback/backend/cpu/conv1d/depthwise.hpp>
#include <pullback/backend/cpu/conv1d/unfolded.hpp>

namespace pullback {
namespace cpu::inline PULLBACK_ISA::conv {

/// The strided side's channels are the lanes of the dense weight gradient; a few would leave most of them idle.
inline bool has_narrow_groups(const Conv1dPlan& plan, View weight) { return weight.size(0) / plan.groups < 8; }

template <Wide W>
void sum_channels(View dy, View dbias) {
  const Layout kept = Layout::row_major({1, dy.size(1), 1});
  if (dy.size() == 0) fill_with_bias({}, dbias);
  else reduce<W, Reduction::Sum>(dy, {dbias.data, dbias.type, &kept});
}

/// `extras` are for narrow groups only.
template <Wide W>
PULLBACK_NOINLINE void run(const Pass& pass, const Extras& extras, DType precision) {
  const Stencil stencil(pass.plan, pass.weight.size(2), pass.out.size(2));
  // A stride can step over some outputs of a transposed convolution.
  if (extras.has_output && stencil.phases() < stencil.out_step) fill_with_bias(pass.bias, pass.out);
  if (has_narrow_groups(pass.plan, pass.weight)) Depthwise<W>(pass, stencil, extras).run();
  else with_unit<W>(precision, [&]<class E>(E) { Dense<E>(pass, stencil).run(); });
}

template <Wide W>
void forward(const Conv1dPlan& plan, View x, View weight, View bias, View y) {
  const View wide = plan.is_transposed ? y : x, strided = plan.is_transposed ? x : y;
  if (x.size() == 0 || y.size() == 0) fill_with_bias(bias, y);
  else if (Unfolded<W>::suits(plan, weight, strided))
    Unfolded<W>(plan, wide, weight, strided, x.type).forward(plan.is_transposed, x, bias, y);
  else run<W>({plan, x, weight, bias, y}, {}, x.type);
}

template <Wide W>
void backward(const Conv1dPlan& plan, View x, View weight, View dy, View dx, View dweight, View dbias) {
  const Pass to_input{plan.transposed(), dy, weight, {}, dx ? dx : x};
  const View wide = plan.is_transposed ? dy : x, strided = plan.is_transposed ? x : dy;
  if (x.size() == 0 || dy.size() == 0) {
    fill_with_bias({}, dx);
    fill_with_bias({}, dweight);
  } else if (has_narrow_groups(plan, weight) && (dx || dweight)) {
    return run<W>(to_input, {x, dweight, dbias, static_cast<bool>(dx)}, x.type);
  } else if ((dx || dweight) && Unfolded<W>::suits(plan, weight, strided)) {
    Unfolded<W>(plan, wide, weight, strided, x.type).backward(plan.is_transposed, x, dy, dx, dweight);
  } else {
    if (dx) run<W>(to_input, {}, x.type);
    if (dweight) {
      const Pass pass = plan.is_transposed ? Pass{plan.transposed(), dy, dweight, {}, x}
                                           : Pass{plan, x, dweight, std::exchange(dbias, {}), dy};
      with_unit<W>(x.type, [&]<class E>(E) { DenseGradient<E>(pass).run(); });
    }
  }
  if (dbias) sum_channels<W>(dy, dbias);
}

}  // namespace cpu::inline PULLBACK_ISA::conv

template <>
struct Fused<Conv1dPlan, Cpu> {
  template <Wide W>
  static constexpr auto forward = cpu::conv::forward<W>;
  template <Wide W>
  static constexpr auto backward = cpu::conv::backward<W>;
};

}  // namespace pullback
