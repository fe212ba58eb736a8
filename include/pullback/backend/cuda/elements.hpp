// Memory as kernels read and write it. Element types are told apart at run time, by a branch that every thread takes
// alike, so that a kernel compiles once for all of them.
#pragma once

#include <limits>
#include <pullback/core/layout.hpp>

#ifdef __CUDACC__
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#define PULLBACK_DEVICE __device__
#else
#define PULLBACK_DEVICE
#endif

namespace pullback::cuda {

#ifdef __CUDACC__
using Bf16 = __nv_bfloat16;
using F16 = __half;
#else
using Bf16 = bfloat16;
using F16 = half;
#endif

/// A number that an integer type cannot hold saturates, and NaN becomes 0.
template <class To, class From>
PULLBACK_DEVICE To convert(From x) {
  if constexpr (std::same_as<To, From>) {
    return x;
  } else if constexpr (!Number<From>) {
    return convert<To>(static_cast<float>(x));
  } else if constexpr (!Number<To>) {
    return To(static_cast<float>(x));
  } else if constexpr (Integer<To> && (Wide<From> || sizeof(From) > sizeof(To))) {
    constexpr To least = std::numeric_limits<To>::min(), most = std::numeric_limits<To>::max();
    return x != x                          ? 0
           : x >= static_cast<From>(most)  ? most
           : x <= static_cast<From>(least) ? least
                                           : static_cast<To>(x);
  } else {
    return static_cast<To>(x);
  }
}

/// The elements that one thread takes at a time: one 16-byte access in float.
inline constexpr int quad = 4;

template <class T>
struct alignas(std::min<std::size_t>(quad * sizeof(T), 16)) Quad {
  T values[quad];

  PULLBACK_DEVICE T& operator[](int k) { return values[k]; }
  PULLBACK_DEVICE T operator[](int k) const { return values[k]; }
};

template <class T, class F>
PULLBACK_DEVICE Quad<T> quad_of(const F& f) {
  return {{f(0), f(1), f(2), f(3)}};
}

/// An array of any element type, addressed by offsets in elements. It is absent if it has no data.
struct Elements {
  std::byte* data = nullptr;
  DType type = DType::Float32;

  static Elements of(View view) { return {view.data, view.type}; }
  PULLBACK_DEVICE explicit operator bool() const { return data != nullptr; }

  template <class W>
  PULLBACK_DEVICE W get(Index offset) const {
    if (type == dtype_of<W>) return *at<W>(offset);
    if constexpr (std::same_as<W, float>) {
      if (type == DType::BFloat16) return convert<W>(*at<Bf16>(offset));
    }
    return get_any<W>(*this, offset);
  }

  template <class W>
  PULLBACK_DEVICE void set(Index offset, W value) const {
    if (type == dtype_of<W>) *at<W>(offset) = value;
    else set_any(*this, offset, value);
  }

  /// The first four of the `left` elements at `offset`, `offset + stride` and so on. Any past the end are zero.
  template <class W>
  PULLBACK_DEVICE Quad<W> get(Index offset, Index stride, Index left) const {
    if (stride == 1 && left >= quad) {
      if (holds_quad<W>(dtype_of<W>, offset)) return read<W, W>(offset);
      if constexpr (std::same_as<W, float>) {
        if (holds_quad<Bf16>(DType::BFloat16, offset)) return read<W, Bf16>(offset);
        if (holds_quad<F16>(DType::Float16, offset)) return read<W, F16>(offset);
      }
    }
    return get_each<W>(*this, offset, stride, left);
  }

  template <class W>
  PULLBACK_DEVICE void set(Index offset, Index stride, Index left, Quad<W> values) const {
    if (stride == 1 && left >= quad) {
      if (holds_quad<W>(dtype_of<W>, offset)) return write<W>(offset, values);
      if constexpr (std::same_as<W, float>) {
        if (holds_quad<Bf16>(DType::BFloat16, offset)) return write<Bf16>(offset, values);
        if (holds_quad<F16>(DType::Float16, offset)) return write<F16>(offset, values);
      }
    }
    set_each(*this, offset, stride, left, values);
  }

 private:
  template <class S>
  PULLBACK_DEVICE S* at(Index offset) const {
    return reinterpret_cast<S*>(data) + offset;
  }

  template <class S>
  PULLBACK_DEVICE bool holds_quad(DType of, Index offset) const {
    return type == of && reinterpret_cast<std::uintptr_t>(at<S>(offset)) % alignof(Quad<S>) == 0;
  }

  template <class W, class S>
  PULLBACK_DEVICE Quad<W> read(Index offset) const {
    const Quad<S> stored = *reinterpret_cast<const Quad<S>*>(at<S>(offset));
    return quad_of<W>([&](int k) { return convert<W>(stored[k]); });
  }

  template <class S, class W>
  PULLBACK_DEVICE void write(Index offset, Quad<W> values) const {
    *reinterpret_cast<Quad<S>*>(at<S>(offset)) = quad_of<S>([&](int k) { return convert<S>(values[k]); });
  }

  template <class F>
  PULLBACK_DEVICE auto with_element(Index offset, const F& f) const {
    switch (type) {
      case DType::Float32: return f(at<float>(offset));
      case DType::Float64: return f(at<double>(offset));
      case DType::BFloat16: return f(at<Bf16>(offset));
      case DType::Float16: return f(at<F16>(offset));
      case DType::Int32: return f(at<std::int32_t>(offset));
      case DType::Int64: return f(at<std::int64_t>(offset));
      default: return f(at<bool>(offset));
    }
  }

  // The rarer cases are calls, which keeps kernels small.
  template <class W>
  PULLBACK_NOINLINE PULLBACK_DEVICE static W get_any(Elements from, Index offset) {
    return from.with_element(offset, [](const auto* element) { return convert<W>(*element); });
  }
  template <class W>
  PULLBACK_NOINLINE PULLBACK_DEVICE static void set_any(Elements to, Index offset, W value) {
    to.with_element(offset, [value]<class S>(S* element) { *element = convert<S>(value); });
  }
  template <class W>
  PULLBACK_NOINLINE PULLBACK_DEVICE static Quad<W> get_each(Elements from, Index offset, Index stride, Index left) {
    return quad_of<W>([&](int k) { return k < left ? from.get<W>(offset + k * stride) : W{0}; });
  }
  template <class W>
  PULLBACK_NOINLINE PULLBACK_DEVICE static void set_each(Elements to, Index offset, Index stride, Index left,
                                                         Quad<W> values) {
    for (int k = 0; k < quad && k < left; ++k) to.set(offset + k * stride, values[k]);
  }
};

/// Elements in rows and columns, either of which a list may pick out.
struct Matrix {
  Elements elements;
  Index offset = 0, row_stride = 0, col_stride = 0;
  const std::int32_t *row_ids = nullptr, *col_ids = nullptr;

  /// The last two axes of a view.
  static Matrix of(View view) { return {Elements::of(view), 0, view.stride(-2), view.stride(-1)}; }

  PULLBACK_DEVICE Index at(Index row, Index col) const {
    return offset + (row_ids != nullptr ? row_ids[row] : row) * row_stride +
           (col_ids != nullptr ? col_ids[col] : col) * col_stride;
  }

  PULLBACK_DEVICE Matrix transposed() const { return {elements, offset, col_stride, row_stride, col_ids, row_ids}; }
  PULLBACK_DEVICE Matrix shifted(Index by) const {
    return {elements, offset + by, row_stride, col_stride, row_ids, col_ids};
  }
  PULLBACK_DEVICE Matrix from_row(Index row) const {
    if (row_ids == nullptr) return shifted(row * row_stride);
    return {elements, offset, row_stride, col_stride, row_ids + row, col_ids};
  }
  PULLBACK_DEVICE Matrix from_col(Index col) const { return transposed().from_row(col).transposed(); }
};

}  // namespace pullback::cuda
