// Bringing any matrix into the form in which the micro-kernel reads its left or right factor.
#pragma once

#include <pullback/backend/cpu/matrix.hpp>
#include <pullback/backend/cpu/micro_kernel.hpp>

namespace pullback::cpu::inline PULLBACK_ISA {

/// `depth` steps, in units.
template <Unit E>
constexpr Index units(Index depth) {
  return ceil_div(depth, unit_depth<E>);
}

/// Whether each row of `a` [rows, depth] is a run of whole units as it lies.
template <Unit E>
bool has_unit_rows(const Matrix& a) {
  return a.type == unit_type<E> && a.has_dense_rows() && a.cols % unit_depth<E> == 0;
}

/// Copies `a` [rows, depth] to rows of units, `row_units` apart. An odd depth of pairs ends in a zero.
template <Unit E>
PULLBACK_NOINLINE void pack_rows(const Matrix& a, E* to, Index row_units) {
  copy(a, {reinterpret_cast<std::byte*>(to), unit_type<E>, a.rows, a.cols, row_units * unit_depth<E>});
  if constexpr (!Wide<E>) {
    if (a.cols % 2 != 0)
      for (Index i = 0; i < a.rows; ++i) to[i * row_units + a.cols / 2].second = bfloat16(0.0F);
  }
}

namespace packing_detail {

/// Reads each row of `b`, which holds T, in one sweep. Each strip of columns goes `strip` units after the last.
template <Unit E, class T, class S = Sum<E>>
PULLBACK_NOINLINE void sweep_rows(const Matrix& b, S* to, Index step, Index strip) {
  for (Index k = 0, depth = b.rows, cols = b.cols; k < depth; k += unit_depth<E>, to += step) {
    const T *first = b.row<T>(k), *second = !Wide<E> && k + 1 < depth ? b.row<T>(k + 1) : nullptr;
    const auto units_at = [=](Index j, Index left) __attribute__((always_inline)) {
      const Pack<S> low = load(first + j, left);
      if constexpr (Wide<E>) {
        return low;
      } else {
        const Pack<S> high = second != nullptr ? load(second + j, left) : 0;
        if constexpr (Narrow<T>) return from_bits<S>(bits_of(low) >> 16 | bits_of(high));  // rounded already
        else return pair_up(low, high);
      }
    };
    S* part = to;
    Index j = 0;
    for (; j + strip_cols<E> <= cols; j += strip_cols<E>, part += strip) {
      PULLBACK_UNROLL
      for (Index i = 0; i < strip_cols<E>; i += lanes<S>) store(part + i, units_at(j + i, lanes<S>));
    }
    for (; j < cols; j += lanes<S>, part += lanes<S>) store(part, units_at(j, cols - j));
  }
}

/// Packs `b` if it has dense rows of one of the usual types.
template <Unit E, class S = Sum<E>>
bool packs_by_rows(const Matrix& b, E* to, Index step, Index strip) {
  using Short = std::conditional_t<std::same_as<S, float>, bfloat16, S>;
  if (!b.has_dense_rows() || (b.type != dtype_of<S> && b.type != dtype_of<Short>)) return false;
  (b.type == dtype_of<S> ? sweep_rows<E, S> : sweep_rows<E, Short>)(b, reinterpret_cast<S*>(to), step, strip);
  return true;
}

/// Pairs that are neighbours in memory already are transposed as 32-bit words.
template <class E>
void pair_up_columns(const Matrix& b, float* to, Index step) {
  constexpr Index cols = lanes<float>, depth = 512;
  alignas(64) std::array<float, cols * depth / 2> buffer;  // an array of pairs would be zeroed
  for (Index j = 0; j < b.cols; j += cols) {
    for (Index k = 0; k < b.rows; k += depth) {
      const Matrix part =
          b.col_range(j, std::min(cols, b.cols - j)).row_range(k, std::min(depth, b.rows - k)).transposed();
      Matrix words{part.data, DType::Float32, part.rows, units<E>(part.cols), part.row_stride / 2, 1, part.row_ids};
      if (part.type != DType::BFloat16 || !part.has_dense_rows() || part.cols % 2 != 0 || part.row_stride % 2 != 0) {
        pack_rows(part, reinterpret_cast<E*>(buffer.data()), depth / 2);
        words = Matrix::of(buffer.data(), words.rows, words.cols, depth / 2);
      }
      copy_detail::transpose<float>(words, Matrix::of(to + k / 2 * step + j, words.cols, words.rows, step));
    }
  }
}

}  // namespace packing_detail

/// Copies `b` [depth, cols] to units<E>(depth) rows, `step` apart, each padded with zeros to a whole number of packs.
template <Unit E>
PULLBACK_NOINLINE void pack_right(const Matrix& b, E* to, Index step) {
  using S = Sum<E>;
  if (packing_detail::packs_by_rows(b, to, step, strip_cols<E>)) return;
  S* const words = reinterpret_cast<S*>(to);
  if (b.cols % lanes<S> != 0)
    for (Index k = 0; k < units<E>(b.rows); ++k) store(words + k * step + b.cols / lanes<S> * lanes<S>, Pack<S>(0));
  if constexpr (Wide<E>) copy(b, Matrix::of(to, b.rows, b.cols, step));
  else packing_detail::pair_up_columns<E>(b, words, step);
}

/// Packs `b` [depth, cols] strip by strip, so that the kernel streams through it, and points `p` at that layout.
/// `to` has room for units<E>(depth) * round_up(cols, strip_cols<E>).
template <Unit E>
PULLBACK_NOINLINE void pack_strips(const Matrix& b, E* to, Product<E>& p) {
  p.b_step = strip_cols<E>;
  p.b_strip = units<E>(b.rows) * strip_cols<E>;
  if (packing_detail::packs_by_rows(b, to, p.b_step, p.b_strip)) return;
  for (Index j = 0; j < b.cols; j += strip_cols<E>, to += p.b_strip)
    pack_right(b.col_range(j, std::min(strip_cols<E>, b.cols - j)), to, p.b_step);
}

/// The units that `pack_left` may need for a [rows, depth].
template <Unit E>
constexpr Index left_room(Index rows, Index depth) {
  return round_up(rows, lanes<Sum<E>>) * round_up(units<E>(depth), lanes<Sum<E>>);
}

/// Makes `a` [rows, depth] readable as a left factor, in place or in `buffer`, and gives `p` its strides.
template <Unit E>
const std::byte* pack_left(const Matrix& a, E* buffer, Product<E>& p) {
  constexpr auto unit_bytes = static_cast<Index>(sizeof(E));
  const Index element_bytes = size_of(a.type);
  // Stepping through the depth touches a new cache line each time, which is fine only while they all stay in L1.
  const bool is_compact = Wide<E> && a.col_ids == nullptr && std::abs(a.col_stride) * a.cols * element_bytes <= 32768;
  if (a.row_ids == nullptr && (has_unit_rows<E>(a) || (is_compact && a.type == unit_type<E>))) {
    p.a_row_bytes = a.row_stride * element_bytes;
    p.a_step_bytes = a.col_stride * unit_bytes;
    return a.data;
  }
  if (!a.has_dense_rows() && a.transposed().has_dense_rows()) {
    const Index step = round_up(a.rows, lanes<Sum<E>>);
    pack_right(a.transposed(), buffer, step);
    p.a_row_bytes = unit_bytes;
    p.a_step_bytes = step * unit_bytes;
  } else {
    const Index row_units = units<E>(a.cols);
    pack_rows(a, buffer, row_units);
    p.a_row_bytes = row_units * unit_bytes;
    p.a_step_bytes = unit_bytes;
  }
  return reinterpret_cast<const std::byte*>(buffer);
}

}  // namespace pullback::cpu::inline PULLBACK_ISA
