// The one short loop over dense rows that an elementwise functor compiles to.
#pragma once

#include <pullback/backend/cpu/simd_maths.hpp>

namespace pullback::cpu {

inline constexpr std::size_t max_operands = 24;

/// How the loop reaches an operand. It branches on this, which costs less than a second pass or a second copy of the
/// code.
enum class Access : std::uint8_t {
  Plain,
  Repeated,  // one W for the whole row
  BFloat16
};

/// Rows of each operand, the outputs first. An absent output is null.
template <class W>
struct OperandRows {
  Index rows, cols;
  std::array<W*, max_operands> data;
  std::array<Index, max_operands> row_strides;  // in bytes
  std::array<Access, max_operands> access{};

  W* row(std::size_t operand, Index i) const {
    return reinterpret_cast<W*>(reinterpret_cast<std::byte*>(data[operand]) + i * row_strides[operand]);
  }
};

template <class W>
using FunctorLoop = void (*)(const void* functor, const OperandRows<W>&);

inline namespace PULLBACK_ISA {
namespace loop_detail {

template <class W>
PULLBACK_INLINE auto read(const W* row, Access access, Index j, Index left) {
  if constexpr (Wide<W>) {
    if (access == Access::Plain) return load(row + j, left);
    if constexpr (std::same_as<W, float>) {
      if (access == Access::BFloat16) return load(reinterpret_cast<const bfloat16*>(row) + j, left);
    }
    return Pack<W>(*row);
  } else {
    return row[j];
  }
}

template <class W, class Value>
PULLBACK_INLINE void write(W* row, Access access, Index j, Index left, Value value) {
  if constexpr (std::same_as<W, float>) {
    if (access == Access::BFloat16) return store(reinterpret_cast<bfloat16*>(row) + j, value, left);
  }
  if constexpr (Wide<W>) store(row + j, value, left);
  else row[j] = value;
}

/// What a functor gave for one output, as a number: a comparison counts as 1 or 0.
template <class W, class Result>
PULLBACK_INLINE auto as_number(const Result& result) {
  if constexpr (!Wide<W>) return static_cast<W>(result);
  else if constexpr (std::same_as<Result, Mask<W>>) return select(result, 1, 0);
  else return Pack<W>(result);
}

template <class W, class F, std::size_t... In, std::size_t... Out>
PULLBACK_INLINE void run_block(const F f, const OperandRows<W>& block, std::index_sequence<In...> /*inputs*/,
                               std::index_sequence<Out...> /*outputs*/) {
  constexpr std::size_t outputs = sizeof...(Out);
  const Index cols = block.cols;
  const std::array<Access, outputs + sizeof...(In)> access{block.access[Out]..., block.access[outputs + In]...};
  for (Index i = 0; i < block.rows; ++i) {
    const std::array<W*, outputs> to{block.row(Out, i)...};
    const std::array<const W*, sizeof...(In)> from{block.row(outputs + In, i)...};
    for (Index j = 0; j < cols; j += Wide<W> ? lanes<W> : 1) {
      const auto put = [&](W* row, Access how, const auto& result) {
        if (outputs == 1 || row != nullptr) write(row, how, j, cols - j, as_number<W>(result));
      };
      const auto results = f(read(from[In], access[outputs + In], j, cols - j)...);
      if constexpr (requires { results[0]; }) (put(to[Out], access[Out], results[Out]), ...);
      else put(to[0], access[0], results);
    }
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
