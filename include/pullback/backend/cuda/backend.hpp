// The CUDA backend's primitives. Include cuda.hpp instead, so that every file sees the same fused kernels.
#pragma once

#include <pullback/backend/cuda/indexing.hpp>
#include <pullback/backend/cuda/matmul.hpp>
#include <pullback/backend/cuda/reduce.hpp>

namespace pullback {

struct Cuda {};

template <>
struct BackendTraits<Cuda> {
  static constexpr const char* name = "cuda";
  static constexpr bool is_device = true;

  static Counted<Storage> allocate(std::size_t bytes) { return cuda::allocate(bytes); }

  static void upload(const void* host, View out) { cuda::upload(host, out.data, bytes_of(out)); }
  static void download(View in, void* host) { cuda::download(in.data, host, bytes_of(in)); }
  static void fill(const void* element, View out) { cuda::fill(element, out); }
  static void copy(View in, View out) { cuda::copy(in, out); }

  template <Wide W>
  static void random_uniform(RandomKey key, View out) {
    cuda::random_uniform<W>(key, out);
  }

  template <Element W, class F, std::size_t Inputs, std::size_t Outputs>
  static void elementwise(const F& f, const std::array<View, Inputs>& in, const std::array<View, Outputs>& out) {
    cuda::elementwise<W>(f, in, out);
  }
  template <Element W, Reduction Kind>
  static void reduce(View in, View out) {
    cuda::reduce<W>(Kind, in, out);
  }
  template <Element W>
  static void scan(View in, int axis, View out) {
    cuda::scan<W>(in, axis, out);
  }

  template <Real T>
  static void matmul(View a, View b, View bias, View out) {
    cuda::matmul<Work<T>>(a, b, bias, out, dtype_of<T>);
  }
  template <Real T>
  static void grouped_matmul(GroupedProduct kind, View a, View b, GroupsView groups, View out) {
    cuda::grouped_matmul<Work<T>>(kind, a, b, groups, out, dtype_of<T>);
  }
  static void group(std::string_view op, View ids, Index first, GroupsView groups) {
    cuda::group(op, ids, first, groups);
  }

  static void gather(std::string_view op, View in, int axis, View index, View out) {
    cuda::gather(op, in, axis, index, out);
  }
  template <Element W>
  static void scatter_add(std::string_view op, View in, int axis, View index, View out) {
    cuda::scatter_add<W>(op, in, axis, index, out);
  }
  template <Element W>
  static void argsort(View in, int axis, bool descending, View out) {
    cuda::argsort<W>(in, axis, descending, out);
  }

 private:
  static std::size_t bytes_of(View view) { return to_size(view.size() * size_of(view.type)); }
};

static_assert(Backend<Cuda>);

}  // namespace pullback
