// The one short loop over dense rows that an elementwise functor compiles to.
#pragma once

#include <pullback/backend/cpu/simd_maths.hpp>

namespace pullback::cpu {

inline constexpr std::size_t max_operands = 24;

/// The elements of W in the widest register of any instruction set.
template <class W>
inline constexpr Index most_lanes = 64 / sizeof(W);

/// Rows of each operand, the outputs first. An absent output is null.
template <class W>
struct OperandRows {
  Index rows, cols;
  std::array<std::byte*, max_operands> data;
  std::array<Index, max_operands> row_strides;  // in bytes
  /// The bytes from one element to the next: those of W; 2 for bfloat16, if W is float; or 0 for a real number that
  /// stands for a whole row, and is stored `most_lanes` times. Branching on this costs less than a second pass.
  std::array<Index, max_operands> steps;

  std::byte* row(std::size_t operand, Index i) const { return data[operand] + i * row_strides[operand]; }
};

template <class W>
using FunctorLoop = void (*)(const void* functor, const OperandRows<W>&);

inline namespace PULLBACK_ISA {
namespace loop_detail {

template <class W>
PULLBACK_INLINE auto read(const std::byte* at, Index step, Index left) {
  if constexpr (std::same_as<W, float>) {
    if (step == sizeof(bfloat16)) return load(reinterpret_cast<const bfloat16*>(at), left);
  }
  if constexpr (Wide<W>) return load(reinterpret_cast<const W*>(at), left);
  else return *reinterpret_cast<const W*>(at);
}

template <class W, class Value>
PULLBACK_INLINE void write(std::byte* at, Index step, Index left, Value value) {
  if constexpr (std::same_as<W, float>) {
    if (step == sizeof(bfloat16)) return store(reinterpret_cast<bfloat16*>(at), value, left);
  }
  if constexpr (Wide<W>) store(reinterpret_cast<W*>(at), value, left);
  else *reinterpret_cast<W*>(at) = value;
}

/// What a functor gave for one output, as a number: a comparison counts as 1 or 0.
template <class W, class Result>
PULLBACK_INLINE auto as_number(const Result& result) {
  if constexpr (!Wide<W>) return static_cast<W>(result);
  else if constexpr (std::same_as<Result, Mask<W>>) return select(result, 1, 0);
  else return Pack<W>(result);
}

// Not PULLBACK_INLINE: in a large file, GCC 12 would then stop flattening before it reached the functor's parts.
template <class W, class F, std::size_t... In, std::size_t... Out>
void run_block(const F& functor, const OperandRows<W>& block, std::index_sequence<In...> /*inputs*/,
               std::index_sequence<Out...> /*outputs*/) {
  constexpr std::size_t outputs = sizeof...(Out);
  const F f = functor;  // a copy, which no store can alias
  const Index cols = block.cols;
  constexpr bool is_plain = !Wide<W> || requires { F::takes_plain_arrays; };
  const auto step_of = [&](std::size_t operand) { return is_plain ? Index{sizeof(W)} : block.steps[operand]; };
  const std::array<Index, outputs + sizeof...(In)> steps{step_of(Out)..., step_of(outputs + In)...};
  for (Index i = 0; i < block.rows; ++i) {
    const std::array<std::byte*, outputs + sizeof...(In)> rows{block.row(Out, i)..., block.row(outputs + In, i)...};
    const auto compute = [&](Index j) {
      const auto put = [&](std::size_t k, const auto& result) {
        if (outputs == 1 || rows[k] != nullptr)
          write<W>(rows[k] + j * steps[k], steps[k], cols - j, as_number<W>(result));
      };
      const auto results = f(read<W>(rows[outputs + In] + j * steps[outputs + In], steps[outputs + In], cols - j)...);
      if constexpr (requires { results[0]; }) (put(Out, results[Out]), ...);
      else put(0, results);
    };
    if constexpr (Wide<W>)
      for (Index j = 0; j < cols; j += lanes<W>) compute(j);
    else for_each_index<W>(cols, compute);
  }
}

}  // namespace loop_detail

template <class W, class F, std::size_t Inputs, std::size_t Outputs>
PULLBACK_FLATTEN void functor_loop(const void* functor, const OperandRows<W>& block) {
  static_assert(Inputs + Outputs <= max_operands, "too many operands for one elementwise pass");
#ifndef __CUDA_ARCH__  // nvcc's pass for the device refuses a pack in any functor that the device could run
  loop_detail::run_block(*static_cast<const F*>(functor), block, std::make_index_sequence<Inputs>{},
                         std::make_index_sequence<Outputs>{});
#endif
}

}  // namespace PULLBACK_ISA
}  // namespace pullback::cpu
