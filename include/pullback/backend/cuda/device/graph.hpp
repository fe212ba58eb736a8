// Work that is captured once and replayed with one launch.
#pragma once

#include <concepts>
#include <pullback/backend/cuda/device/runtime.hpp>

namespace pullback::cuda {

/// The device work of one call of a function. Inputs and results live in tensors that were made beforehand and that
/// outlive the graph: the function reads and `assign`s them, and frees every tensor that it makes, and no other.
/// Host values, random keys among them, are frozen. No other thread may use the backend during the capture.
class Graph {
 public:
  /// Runs `f` on the host, but none of its work on the device.
  template <std::invocable F>
  explicit Graph(const F& f) {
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

  /// Queues the work.
  void replay() const { check(cudaGraphLaunch(executable_.get(), stream()), "cudaGraphLaunch"); }

 private:
  struct Destroy {
    void operator()(cudaGraph_t graph) const { static_cast<void>(cudaGraphDestroy(graph)); }
    void operator()(cudaGraphExec_t graph) const { static_cast<void>(cudaGraphExecDestroy(graph)); }
  };

  std::unique_ptr<CUgraphExec_st, Destroy> executable_;
};

}  // namespace pullback::cuda
