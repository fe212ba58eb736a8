// The CPU backend's primitives.
#pragma once

#include <pullback/backend/cpu/threads.hpp>
#include <pullback/core/backend.hpp>

// nvcc reads each file a second time, for the device. That pass needs no CPU kernel, and crashes on some.
#if defined(PULLBACK_COMPILED) || defined(__CUDA_ARCH__)
#define PULLBACK_OMITS_CPU_KERNELS
#include <pullback/backend/cpu/prebuilt.hpp>
#else
#include <pullback/backend/cpu/kernels.hpp>
#endif

namespace pullback {

struct Cpu {};

template <>
struct BackendTraits<Cpu> :
#ifdef PULLBACK_OMITS_CPU_KERNELS
    cpu::PrebuiltKernels
#else
    cpu::Kernels
#endif
{
  static constexpr const char* name = "cpu";

  static Counted<Storage> allocate(std::size_t bytes) { return Storage::on_host(bytes); }

  static void upload(const void* host, View out) { copy(on_host(host, out.type, *out.layout), out); }
  static void download(View in, void* host) {
    if (in.size() == 1) std::memcpy(host, in.data, to_size(size_of(in.type)));
    else copy(in, on_host(host, in.type, *in.layout));
  }
  static void fill(const void* element, View out) {
    if (out.size() == 1) std::memcpy(out.data, element, to_size(size_of(out.type)));
    else copy(on_host(element, out.type, Layout{}), out);
  }

  template <Element W, class F, std::size_t Inputs, std::size_t Outputs>
  static void elementwise(const F& f, const std::array<View, Inputs>& in, const std::array<View, Outputs>& out) {
    run_loop<W>(loop_of<W, F, Inputs, Outputs>(), &f, in, out);
  }

 private:
  static View on_host(const void* data, DType type, const Layout& layout) {
    return {static_cast<std::byte*>(const_cast<void*>(data)), type, &layout};
  }
};

}  // namespace pullback
