// Dense convolution and its two gradients, on cuDNN.
#pragma once

#include <pullback/backend/cuda/device/dnn/plan.hpp>

namespace pullback::cuda {
namespace dnn {

inline Plan plan_convolution(const DenseConvolution& p, const Target& target) {
  OpGraph graph;
  const Value x = graph.argument(p.x), w = graph.argument(p.w), y = graph.argument(p.y);
  const Descriptor& maths = graph.add(CUDNN_BACKEND_CONVOLUTION_DESCRIPTOR);
  maths.set(CUDNN_ATTR_CONVOLUTION_COMP_TYPE, CUDNN_TYPE_DATA_TYPE, CUDNN_DATA_FLOAT);
  maths.set(CUDNN_ATTR_CONVOLUTION_CONV_MODE, CUDNN_TYPE_CONVOLUTION_MODE, CUDNN_CROSS_CORRELATION);
  maths.set(CUDNN_ATTR_CONVOLUTION_SPATIAL_DIMS, CUDNN_TYPE_INT64, Index{2});
  maths.set(CUDNN_ATTR_CONVOLUTION_PRE_PADDINGS, std::array<Index, 2>{0, p.left});
  maths.set(CUDNN_ATTR_CONVOLUTION_POST_PADDINGS, std::array<Index, 2>{0, p.right});
  maths.set(CUDNN_ATTR_CONVOLUTION_DILATIONS, std::array<Index, 2>{1, p.dilation});
  maths.set(CUDNN_ATTR_CONVOLUTION_FILTER_STRIDES, std::array<Index, 2>{1, p.stride});
  maths.finalize();

  struct Names {
    cudnnBackendDescriptorType_t op;
    Descriptor::Name x, w, y, maths, alpha, beta;
  };
  constexpr std::array<Names, 3> by_result{
      Names{CUDNN_BACKEND_OPERATION_CONVOLUTION_BACKWARD_DATA_DESCRIPTOR, CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_DX,
            CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_W, CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_DY,
            CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_CONV_DESC, CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_ALPHA,
            CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_BETA},
      Names{CUDNN_BACKEND_OPERATION_CONVOLUTION_BACKWARD_FILTER_DESCRIPTOR,
            CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_X, CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_DW,
            CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_DY, CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_CONV_DESC,
            CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_ALPHA, CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_BETA},
      Names{CUDNN_BACKEND_OPERATION_CONVOLUTION_FORWARD_DESCRIPTOR, CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_X,
            CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_W, CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_Y,
            CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_CONV_DESC, CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_ALPHA,
            CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_BETA}};
  const Names& names = by_result[static_cast<std::size_t>(p.result)];
  const Descriptor& op = graph.add_op(names.op, {{names.x, x}, {names.w, w}, {names.y, y}});
  op.set(names.maths, maths);
  op.set(names.alpha, CUDNN_TYPE_FLOAT, 1.0F);
  op.set(names.beta, CUDNN_TYPE_FLOAT, p.adds_to_result ? 1.0F : 0.0F);
  // An engine that compiles a kernel for each shape would take seconds, and be no faster than the others.
  return {std::move(graph), target, Allowance{.tensor_cores = p.allows_tensor_cores}};
}

}  // namespace dnn

inline bool can_convolve(const DenseConvolution& problem) {
  return dnn::find_plan(dnn::library().convolutions, problem, dnn::plan_convolution) != nullptr;
}

/// The arrays are x, w and y.
inline void convolve(const DenseConvolution& problem, std::span<void* const> arrays) {
  dnn::run(*dnn::find_plan(dnn::library().convolutions, problem, dnn::plan_convolution), arrays);
}

}  // namespace pullback::cuda
