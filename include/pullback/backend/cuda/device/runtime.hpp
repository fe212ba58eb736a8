// The process's one stream, its pool of device memory, and waiting.
#pragma once

#include <cuda_runtime.h>

#include <mutex>
#include <pullback/backend/cuda/memory.hpp>
#include <pullback/backend/cuda/tasks.hpp>

namespace pullback::cuda {

inline void check(cudaError_t status, std::string_view call) {
  if (status == cudaSuccess) return;
  static_cast<void>(cudaGetLastError());  // or the next launch would report it again
  fail("cuda", call, " failed: ", cudaGetErrorString(status));
}

/// Whether there is a driver and a GPU.
inline bool is_available() {
  int devices = 0;
  if (cudaGetDeviceCount(&devices) == cudaSuccess) return devices > 0;
  static_cast<void>(cudaGetLastError());
  return false;
}

struct Context {
  cudaStream_t stream = nullptr;
  cudaStream_t side_stream = nullptr;  // for allocations that a graph must not capture
  cudaMemPool_t pool = nullptr;
  Fault* fault = nullptr;  // in host memory that kernels can write to
  std::mutex fault_mutex;

  Context() {
    cudaMemPoolProps properties{};
    properties.allocType = cudaMemAllocationTypePinned;
    properties.location.type = cudaMemLocationTypeDevice;
    check(cudaGetDevice(&properties.location.id), "cudaGetDevice");
    for (cudaStream_t* made : {&stream, &side_stream})
      check(cudaStreamCreateWithFlags(made, cudaStreamNonBlocking), "cudaStreamCreateWithFlags");
    check(cudaMemPoolCreate(&pool, &properties), "cudaMemPoolCreate");
    // By default a pool gives its memory back at every wait.
    std::uint64_t kept = std::numeric_limits<std::uint64_t>::max();
    check(cudaMemPoolSetAttribute(pool, cudaMemPoolAttrReleaseThreshold, &kept), "cudaMemPoolSetAttribute");
    void* memory = nullptr;
    check(cudaHostAlloc(&memory, sizeof(Fault), cudaHostAllocMapped), "cudaHostAlloc");
    fault = new (memory) Fault;
  }
};

/// Made on first use and never destroyed, as tensors with static storage may outlive it.
PULLBACK_SHARED inline Context& context() {
  static Context* const made = new Context;
  return *made;
}

/// The stream that all work is queued on, from any thread.
inline cudaStream_t stream() { return context().stream; }

inline Fault* fault() { return context().fault; }

/// Waits for all queued work, and throws if any of it failed or met a bad id or gradient.
inline void wait() {
  require_not_capturing();
  check(cudaStreamSynchronize(stream()), "work on the device");
  const std::lock_guard lock(context().fault_mutex);
  throw_fault(*fault());
}

/// Gives the memory that the pool keeps for reuse back to the driver.
inline void release_memory() {
  require_not_capturing();
  check(cudaStreamSynchronize(stream()), "work on the device");
  check(cudaMemPoolTrimTo(context().pool, 0), "cudaMemPoolTrimTo");
}

/// Memory that work queued from now on may use. It returns to the pool once the work queued before its release is done.
inline Counted<Storage> new_block(std::size_t bytes) {
  Counted<Storage> storage(new (PoolAllocator<Storage>{}.allocate(1)) Storage);
  storage->dispose = [](Storage* header) {
    // A destructor cannot throw. This fails once the runtime has shut down, or after a failure that `wait` reports.
    if (header->data != nullptr && cudaFreeAsync(header->data, stream()) != cudaSuccess)
      static_cast<void>(cudaGetLastError());
    PoolAllocator<Storage>{}.deallocate(header, 1);
  };
  void* memory = nullptr;
  const cudaStream_t order = is_capturing() ? context().side_stream : stream();
  const auto is_out_of_memory = [&] {
    const cudaError_t status = cudaMallocFromPoolAsync(&memory, std::max<std::size_t>(bytes, 1), context().pool, order);
    if (status != cudaErrorMemoryAllocation) return check(status, "cudaMallocFromPoolAsync"), false;
    static_cast<void>(cudaGetLastError());
    return true;
  };
  if (is_out_of_memory() && (is_capturing() || (release_memory(), is_out_of_memory())))
    fail("memory", "cannot allocate ", bytes, " bytes on the GPU");
  storage->data = static_cast<std::byte*>(memory);
  if (is_capturing()) check(cudaStreamSynchronize(order), "cudaStreamSynchronize");
  return storage;
}

inline Counted<Storage> allocate(std::size_t bytes) { return lease(bytes, new_block); }

inline void download(const std::byte* from, void* host, std::size_t bytes) {
  require_not_capturing();
  check(cudaMemcpyAsync(host, from, bytes, cudaMemcpyDeviceToHost, stream()), "cudaMemcpyAsync");
  wait();
}

}  // namespace pullback::cuda
