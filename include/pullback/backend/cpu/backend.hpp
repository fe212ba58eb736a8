// The CPU backend's primitives. Its fused kernels each specialise `Fused` beside their code.
#pragma once

#include <pullback/backend/cpu/elementwise.hpp>
#include <pullback/backend/cpu/indexing.hpp>
#include <pullback/backend/cpu/matmul.hpp>
#include <pullback/backend/cpu/random.hpp>
#include <pullback/backend/cpu/reduce.hpp>
#include <pullback/backend/cpu/sort.hpp>
#include <pullback/core/backend.hpp>

namespace pullback {

struct Cpu {};

template <>
struct BackendTraits<Cpu> {
  static constexpr const char* name = "cpu";

  static Counted<Storage> allocate(std::size_t bytes) { return Storage::on_host(bytes); }

  static void upload(const void* host, View out) { cpu::copy(on_host(host, out.type, *out.layout), out); }
  static void download(View in, void* host) {
    if (in.size() == 1) std::memcpy(host, in.data, to_size(size_of(in.type)));
    else cpu::copy(in, on_host(host, in.type, *in.layout));
  }
  static void fill(const void* element, View out) {
    if (out.size() == 1) std::memcpy(out.data, element, to_size(size_of(out.type)));
    else cpu::copy(on_host(element, out.type, Layout{}), out);
  }
  static void copy(View in, View out) { cpu::copy(in, out); }

  template <Wide W>
  static void random_uniform(RandomKey key, View out) {
    cpu::random_uniform<W>(key, out);
  }

  template <Element W, class F, std::size_t Inputs, std::size_t Outputs>
  static void elementwise(const F& f, const std::array<View, Inputs>& in, const std::array<View, Outputs>& out) {
    cpu::elementwise<W>(f, in, out);
  }
  template <Element W>
  static void reduce(Reduction kind, View in, View out) {
    cpu::reduce<W>(kind, in, out);
  }
  template <Element W>
  static void scan(View in, int axis, View out) {
    cpu::scan<W>(in, axis, out);
  }

  template <Wide W>
  static void matmul(View a, View b, View bias, View out, DType precision) {
    cpu::matmul<W>(a, b, bias, out, precision);
  }
  template <Wide W>
  static void grouped_matmul(GroupedProduct kind, View a, View b, GroupsView groups, View out, DType precision) {
    cpu::grouped_matmul<W>(kind, a, b, groups, out, precision);
  }
  static void group(std::string_view op, View ids, Index first, GroupsView groups) {
    cpu::group(op, ids, first, groups);
  }

  static void gather(std::string_view op, View in, int axis, View index, View out) {
    cpu::gather(op, in, axis, index, out);
  }
  template <Element W>
  static void scatter_add(std::string_view op, View in, int axis, View index, View out) {
    cpu::scatter_add<W>(op, in, axis, index, out);
  }
  template <Element W>
  static void argsort(View in, int axis, bool descending, View out) {
    cpu::argsort<W>(in, axis, descending, out);
  }

 private:
  static View on_host(const void* data, DType type, const Layout& layout) {
    return {static_cast<std::byte*>(const_cast<void*>(data)), type, &layout};
  }
};

static_assert(Backend<Cpu>);

}  // namespace pullback
