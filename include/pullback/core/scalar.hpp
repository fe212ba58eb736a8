// Element types, at compile time and at run time.
#pragma once

#include <pullback/core/config.hpp>

// Eigen's CUDA mode has no packets on the host, and gives `half` another definition than other files see.
#if defined(__CUDACC__) && !defined(EIGEN_NO_CUDA)
#define EIGEN_NO_CUDA
#endif

PULLBACK_BEGIN_VECTOR_CODE
#include <Eigen/Core>
PULLBACK_END_VECTOR_CODE

#ifdef EIGEN_CUDACC
#error "under nvcc, include pullback before Eigen, or compile with -DEIGEN_NO_CUDA"
#endif

#if !EIGEN_VERSION_AT_LEAST(3, 4, 0)
#error "pullback needs Eigen 3.4 or later"
#endif

#include <array>
#include <concepts>
#include <cstddef>
#include <cstdint>
#include <string_view>
#include <type_traits>

namespace pullback {

using Index = std::int64_t;
using Eigen::bfloat16;
using Eigen::half;

template <class T>
concept Narrow = std::same_as<T, bfloat16> || std::same_as<T, half>;
template <class T>
concept Wide = std::same_as<T, float> || std::same_as<T, double>;
template <class T>
concept Real = Narrow<T> || Wide<T>;
template <class T>
concept Integer = std::same_as<T, std::int32_t> || std::same_as<T, std::int64_t>;
template <class T>
concept Element = Real<T> || Integer<T> || std::same_as<T, bool>;

/// A plain number that stands beside a tensor or a packet, as in `2 * x`.
template <class T>
concept Number = std::is_arithmetic_v<T>;

/// The type that arithmetic on T is done in. Sums, statistics and weight gradients are kept in it.
template <Element T>
using Work = std::conditional_t<Narrow<T>, float, T>;

enum class DType : std::uint8_t { Float32, Float64, BFloat16, Float16, Int32, Int64, Bool };

template <Element T>
inline constexpr DType dtype_of = std::same_as<T, float>          ? DType::Float32
                                  : std::same_as<T, double>       ? DType::Float64
                                  : std::same_as<T, bfloat16>     ? DType::BFloat16
                                  : std::same_as<T, half>         ? DType::Float16
                                  : std::same_as<T, std::int32_t> ? DType::Int32
                                  : std::same_as<T, std::int64_t> ? DType::Int64
                                                                  : DType::Bool;

constexpr bool is_narrow(DType type) { return type == DType::BFloat16 || type == DType::Float16; }
constexpr bool is_real(DType type) { return type <= DType::Float16; }
constexpr DType work_type(DType type) { return is_narrow(type) ? DType::Float32 : type; }

constexpr Index size_of(DType type) {
  constexpr std::array<Index, 7> bytes{4, 8, 2, 2, 4, 8, 1};
  return bytes[static_cast<std::size_t>(type)];
}

constexpr std::string_view name_of(DType type) {
  constexpr std::array<std::string_view, 7> names{"float", "double", "bfloat16", "half", "int32", "int64", "bool"};
  return names[static_cast<std::size_t>(type)];
}

/// Calls `f(T{})` with the element type T that `type` stands for.
template <class F>
decltype(auto) with_element(DType type, F&& f) {
  switch (type) {
    case DType::Float32: return f(float{});
    case DType::Float64: return f(double{});
    case DType::BFloat16: return f(bfloat16{});
    case DType::Float16: return f(half{});
    case DType::Int32: return f(std::int32_t{});
    case DType::Int64: return f(std::int64_t{});
    default: return f(bool{});
  }
}

/// As `with_element`, among the types that compute in W.
template <Wide W, class F>
decltype(auto) with_storage([[maybe_unused]] DType type, const F& f) {
  if constexpr (std::same_as<W, float>) {
    if (type == DType::BFloat16) return f(bfloat16{});
    if (type == DType::Float16) return f(half{});
  }
  return f(W{});
}

constexpr Index ceil_div(Index a, Index b) { return (a + b - 1) / b; }
constexpr Index round_up(Index a, Index multiple) { return ceil_div(a, multiple) * multiple; }

/// An index as the standard containers take it.
constexpr std::size_t to_size(Index i) { return static_cast<std::size_t>(i); }

}  // namespace pullback
