// Device work that is captured once and launched as a whole: a CUDA graph.
#pragma once

#include <memory>
#include <pullback/backend/cuda/device/blas.hpp>
#include <pullback/backend/cuda/device/dnn/plan.hpp>

namespace pullback::cuda {

class Recording {
 public:
  Recording() = default;

  /// Runs `f` on the host, but none of its work on the device.
  explicit Recording(const std::function<void()>& f) {
    blas_detail::library(), dnn::library();  // making a handle may wait for the whole device
    // In the relaxed mode, `f` may allocate on another stream, and load kernels.
    check(cudaStreamBeginCapture(stream(), cudaStreamCaptureModeRelaxed), "cudaStreamBeginCapture");
    cudaGraph_t graph = nullptr;
    try {
      f();
    } catch (...) {
      if (cudaStreamEndCapture(stream(), &graph) == cudaSuccess) static_cast<void>(cudaGraphDestroy(graph));
      static_cast<void>(cudaGetLastError());
      throw;
    }
    check(cudaStreamEndCapture(stream(), &graph), "cudaStreamEndCapture");
    const std::unique_ptr<CUgraph_st, Destroy> captured(graph);
    cudaGraphExec_t executable = nullptr;
    check(cudaGraphInstantiate(&executable, graph, 0), "cudaGraphInstantiate");
    executable_.reset(executable);
  }

  void launch() const { check(cudaGraphLaunch(executable_.get(), stream()), "cudaGraphLaunch"); }

 private:
  /// Launches that are still running finish first.
  struct Destroy {
    void operator()(cudaGraph_t graph) const { static_cast<void>(cudaGraphDestroy(graph)); }
    void operator()(cudaGraphExec_t graph) const { static_cast<void>(cudaGraphExecDestroy(graph)); }
  };

  std::unique_ptr<CUgraphExec_st, Destroy> executable_;
};

}  // namespace pullback::cuda
