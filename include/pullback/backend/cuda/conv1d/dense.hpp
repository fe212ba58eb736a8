// Dense convolution on cuDNN. Each pass says whether it ran.
#pragma once

#include <pullback/backend/cuda/dnn_operand.hpp>
#include <pullback/backend/plans/conv1d.hpp>

namespace pullback::cuda::conv::dense {

using Result = DenseConvolution::Result;

/// Below this many multiplications, finding a plan would take longer than all the calls that use it.
inline constexpr Index least_work = 1 << 20;

/// y is the strided side. `bias` is for the result, if that is not the weight. The result has the factors' type, which
/// rules out the weight's gradient in a 16-bit convolution.
inline bool run(const Conv1dPlan& plan, Result result, View x, View w, View y, View bias) {
  const DType type = (result == Result::X ? y : x).type;
  if (type == DType::Float64 || std::array<View, 3>{x, w, y}[static_cast<std::size_t>(result)].type != type ||
      x.size() == 0 || y.size() == 0 || y.size() < least_work / (w.size(1) * w.size(2)))
    return false;
  // The padding that gives y its length. Where there is a choice, it is the same on both sides, as more engines take.
  const Index least = (y.size(2) - 1) * plan.stride + (w.size(2) - 1) * plan.dilation + 1 - x.size(2) - plan.left;
  const auto fits = [&](Index right) { return right >= least && right < least + plan.stride; };
  const Index right = fits(plan.left) ? plan.left : std::max<Index>(least, 0);
  if (plan.left < 0 || !fits(right) ||
      !std::in_range<std::int32_t>(x.size(2) + plan.left + right + plan.stride + plan.dilation))
    return false;

  const bool channels_run_fastest = is_channels_last(*(result == Result::X ? y : x).layout);
  const auto operand = [&](View view) {
    return DnnOperand(view, type, Layout::ordered(view.shape(), channels_run_fastest ? Dims{0, 2, 1} : Dims{0, 1, 2}));
  };
  std::array operands{operand(x), operand(w), operand(y)};
  std::array<Array4, 3> arrays;
  for (std::size_t i = 0; i < arrays.size(); ++i) {
    const auto& [shape, strides] = operands[i].layout();
    if (!is_within_dnn_range(operands[i].layout())) return false;
    arrays[i] = {operands[i].type(),
                 {shape[0], shape[1], 1, shape[2]},
                 {strides[0], strides[1], shape[2] * strides[2], strides[2]}};
  }
  const DenseConvolution problem{result,
                                 arrays[0],
                                 arrays[1],
                                 arrays[2],
                                 plan.stride,
                                 plan.dilation,
                                 plan.left,
                                 right,
                                 is_narrow(type) || is_tf32_allowed(),
                                 static_cast<bool>(bias)};
  if (!can_convolve(problem)) return false;

  DnnOperand& out = operands[static_cast<std::size_t>(result)];
  std::array<void*, 3> data{};
  for (std::size_t i = 0; i < data.size(); ++i)
    data[i] = (&operands[i] == &out ? out.output() : operands[i].input()).data;
  if (bias) {
    const Layout column{{bias.size(0), 1}, {bias.stride(0), 0}};
    copy(with_layout(bias, column), out.output());
  }
  convolve(problem, data);
  out.finish();
  return true;
}

inline bool forward(const Conv1dPlan& plan, View x, View weight, View bias, View y) {
  return plan.is_transposed ? run(plan, Result::X, y, weight, x, bias) : run(plan, Result::Y, x, weight, y, bias);
}

inline bool weight_gradient(const Conv1dPlan& plan, View x, View dy, View dweight) {
  return plan.is_transposed ? run(plan, Result::W, dy, dweight, x, {}) : run(plan, Result::W, x, dweight, dy, {});
}

}  // namespace pullback::cuda::conv::dense
