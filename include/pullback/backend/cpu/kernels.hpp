// The kernels behind the CPU's primitives, compiled with their caller for its instruction set.
#pragma once

#include <pullback/backend/cpu/elementwise.hpp>
#include <pullback/backend/cpu/indexing.hpp>
#include <pullback/backend/cpu/matmul.hpp>
#include <pullback/backend/cpu/random.hpp>
#include <pullback/backend/cpu/reduce.hpp>
#include <pullback/backend/cpu/sort.hpp>
#include <pullback/backend/cpu/update.hpp>

namespace pullback::cpu::inline PULLBACK_ISA {

/// PrebuiltKernels has the same members.
struct Kernels {
  static constexpr bool are_prebuilt = false;
  static const char* instruction_set() { return PULLBACK_TEXT_OF(PULLBACK_ISA); }

  static constexpr void (*copy)(View, View) = cpu::copy;
  template <Wide W>
  static constexpr void (*random_uniform)(RandomKey, View) = cpu::random_uniform<W>;
  template <Element W, Reduction Kind>
  static constexpr auto reduce = cpu::reduce<W, Kind>;
  template <Element W>
  static constexpr auto scan = cpu::scan<W>;
  template <Real T>
  static constexpr auto matmul = cpu::matmul<T>;
  template <Real T>
  static constexpr auto grouped_matmul = cpu::grouped_matmul<T>;
  static constexpr auto group = cpu::group;
  static constexpr auto gather = cpu::gather;
  template <Element W>
  static constexpr auto scatter_add = cpu::scatter_add<W>;
  template <Element W>
  static constexpr auto argsort = cpu::argsort<W>;

  template <Element W, class F, std::size_t Inputs, std::size_t Outputs>
  static FunctorLoop<W> loop_of() {
    return functor_loop<W, F, Inputs, Outputs>;
  }
  template <Element W>
  static constexpr auto run_loop = elementwise_detail::run<W>;

  template <Wide W>
  static constexpr auto norms = cpu::norms<W>;
  static constexpr auto update = cpu::update;
};

}  // namespace pullback::cpu::inline PULLBACK_ISA
