// Two-dimensional views, and the one routine that copies, converts, gathers and transposes them.
#pragma once

#include <pullback/backend/cpu/simd.hpp>
#include <pullback/core/layout.hpp>

namespace pullback::cpu::inline PULLBACK_ISA {

struct Matrix {
  std::byte* data = nullptr;
  DType type = DType::Float32;
  Index rows = 0, cols = 0;
  Index row_stride = 0, col_stride = 1;  // in elements
  // If set, row i is the row_ids[i]-th in memory. Likewise for columns; at most one is set.
  const std::int32_t* row_ids = nullptr;
  const std::int32_t* col_ids = nullptr;

  template <Element T>
  static Matrix of(const T* data, Index rows, Index cols, Index row_stride) {
    return {reinterpret_cast<std::byte*>(const_cast<T*>(data)), dtype_of<T>, rows, cols, row_stride};
  }

  /// The last two axes of a view, `offset` elements in.
  static Matrix of(View view, Index offset = 0) {
    return {view.at(offset), view.type, view.size(-2), view.size(-1), view.stride(-2), view.stride(-1)};
  }

  std::byte* at(Index row, Index col) const {
    const Index i = row_ids != nullptr ? row_ids[row] : row;
    const Index j = col_ids != nullptr ? col_ids[col] : col;
    return data + (i * row_stride + j * col_stride) * size_of(type);
  }

  template <class T>
  T* row(Index i) const {
    return reinterpret_cast<T*>(at(i, 0));
  }

  Matrix transposed() const { return {data, type, cols, rows, col_stride, row_stride, col_ids, row_ids}; }

  Matrix row_range(Index first, Index count) const {
    Matrix part = *this;
    part.rows = count;
    if (row_ids != nullptr) part.row_ids += first;
    else part.data += first * row_stride * size_of(type);
    return part;
  }
  Matrix col_range(Index first, Index count) const { return transposed().row_range(first, count).transposed(); }

  /// Whether the elements of each row are next to each other.
  bool has_dense_rows() const { return (col_stride == 1 || cols == 1) && col_ids == nullptr; }

  /// Whether each row also ends where the next begins.
  bool is_contiguous() const {
    return col_stride == 1 && row_stride == cols && row_ids == nullptr && col_ids == nullptr;
  }

  /// A contiguous matrix with each `count` rows joined into one. Rows that are left over are dropped.
  Matrix joining_rows(Index count) const { return {data, type, rows / count, cols * count, cols * count}; }

  /// Whether this is a plain row-major matrix of `wanted`, apart from its row stride.
  bool is_plain(DType wanted) const { return type == wanted && has_dense_rows() && row_ids == nullptr; }
};

/// Converts as C++ does, except that a value outside an integer type saturates, and NaN becomes 0.
template <Element To, Element From>
To convert(From x) {
  if constexpr (Integer<To> && std::same_as<From, double>) {
    using Limits = std::numeric_limits<To>;
    if (std::isnan(x)) return 0;
    if (x >= static_cast<double>(Limits::max())) return Limits::max();
    return static_cast<To>(std::max(x, static_cast<double>(Limits::min())));
  } else if constexpr (std::same_as<To, From>) {
    return x;
  } else {
    return static_cast<To>(static_cast<Work<To>>(static_cast<Work<From>>(x)));
  }
}

namespace copy_detail {

#ifdef PULLBACK_HAS_COMB
/// For rows of at least a register, dense on one side and with a short step on the other. A row's last register
/// overlaps the one before it.
template <class From, class To>
PULLBACK_NOINLINE PULLBACK_FLATTEN void comb_rows(const Matrix& from, const Matrix& to) {
  const Index step = from.col_stride * to.col_stride, last = to.cols - lanes<float>;
  const auto each_register = [&](const auto& move) __attribute__((always_inline)) {
    for (Index i = 0, rows = to.rows; i < rows; ++i) {
      const From* source = from.row<From>(i);
      To* target = to.row<To>(i);
      for (Index j = 0; j < last; j += lanes<float>) move(source, target, j);
      move(source, target, last);
    }
  };
  const auto with = [&](const Comb& comb, Index by) __attribute__((always_inline)) {
    if (to.col_stride == 1)
      each_register([&](auto* source, To* target, Index j) { store(target + j, comb.load(source + j * by)); });
    else each_register([&](auto* source, To* target, Index j) { comb.store(target + j * by, load(source + j)); });
  };
  // The commonest step is compiled with its masks as constants.
  static constexpr Comb alternate(2);
  step == 2 ? with(alternate, 2) : with(Comb(step), step);
}
#endif

/// Compilers vectorise loops over plain integers, but not over bool or the 16-bit classes.
template <Element T>
using Bits = std::conditional_t<std::same_as<T, bool>, std::uint8_t, std::conditional_t<Narrow<T>, std::uint16_t, T>>;

/// One row. `from_step` and `to_step` may be constants, which lets the loop be vectorised.
template <Element From, Element To, class FromStep, class ToStep>
PULLBACK_INLINE void copy_row(const From* from, FromStep from_step, To* to, ToStep to_step, Index count) {
  const auto* source = reinterpret_cast<const Bits<From>*>(from);
  auto* target = reinterpret_cast<Bits<To>*>(to);
  for (Index j = 0; j < count; ++j) {
    const Bits<From> bits = source[j * from_step];
    if constexpr (std::same_as<From, To>) target[j * to_step] = bits;
    else if constexpr (std::same_as<From, bool> && !Narrow<To>) target[j * to_step] = static_cast<To>(bits);
    else if constexpr (std::same_as<To, bool>) target[j * to_step] = convert<To>(from[j * from_step]);
    else to[j * to_step] = convert<To>(from[j * from_step]);
  }
}

template <Index Step>
inline constexpr std::integral_constant<Index, Step> fixed_step;

/// Row by row. Neither side has column ids.
template <Element From, Element To>
void copy_rows(const Matrix& from, const Matrix& to) {
  constexpr bool in_packs = Real<From> && std::same_as<Work<From>, Work<To>>;
  // Flipped rows get a loop of their own, for the types that they usually have.
  constexpr bool is_common = in_packs && sizeof(From) <= 4 && (std::same_as<From, To> || std::same_as<To, float>);
  const Index cols = to.cols, from_step = from.col_stride, to_step = to.col_stride;
#ifdef PULLBACK_HAS_COMB
  if constexpr (in_packs && std::same_as<Work<To>, float>) {
    const auto [lesser, greater] = std::minmax(from_step, to_step);
    if (lesser == 1 && greater > 1 && greater <= Comb::widest_step && cols >= lanes<float>)
      return comb_rows<From, To>(from, to);
  }
#endif
  for (Index i = 0; i < to.rows; ++i) {
    const From* source = from.row<From>(i);
    To* target = to.row<To>(i);
    if constexpr (is_common) {
      if (to_step == 1 && from_step == -1) {
        copy_row(source, fixed_step<-1>, target, fixed_step<1>, cols);
        continue;
      }
    }
    if (to_step != 1 || (from_step != 1 && from_step != 0)) {
      copy_row(source, from_step, target, to_step, cols);
    } else if (from_step == 0) {
      if constexpr (Wide<To>) {
        const Pack<To> value = convert<To>(*source);
        for (Index j = 0; j < cols; j += lanes<To>) store(target + j, value, cols - j);
      } else {
        std::fill_n(reinterpret_cast<Bits<To>*>(target), cols, __builtin_bit_cast(Bits<To>, convert<To>(*source)));
      }
    } else if constexpr (std::same_as<From, To> && !Wide<To>) {
      std::memmove(target, source, to_size(cols) * sizeof(To));
    } else if constexpr (in_packs) {
      for (Index j = 0; j < cols; j += lanes<Work<To>>) store(target + j, load(source + j, cols - j), cols - j);
    } else {
      copy_row(source, fixed_step<1>, target, fixed_step<1>, cols);
    }
  }
}

using CopyRows = void (*)(const Matrix&, const Matrix&);

/// Null for the rare pairs of types that are converted by way of double.
inline CopyRows row_copier(DType from, DType to) {
  return with_element(from, [to]<class From>(From) {
    return with_element(to, []<class To>(To) -> CopyRows {
      constexpr auto has = []<class T>(T) { return std::same_as<From, T> || std::same_as<To, T>; };
      if constexpr (std::same_as<From, To> || has(double{}) || (has(float{}) && !Integer<From> && !Integer<To>) ||
                    (std::same_as<To, Index> && !Real<From>))
        return copy_rows<From, To>;
      return nullptr;
    });
  });
}

/// to = from^T, both with dense rows of W or of other values of W's size.
template <Wide W>
PULLBACK_NOINLINE void transpose(const Matrix& from, const Matrix& to) {
  constexpr Index side = lanes<W>;
  const Index rows = from.rows, cols = from.cols, to_stride = to.row_stride;
  const std::int32_t* const to_ids = to.row_ids;
  W* const target = reinterpret_cast<W*>(to.data);
  for (Index i = 0; i < rows; i += side) {
    std::array<const W*, side> sources;
    for (Index r = 0; r < side; ++r) sources[to_size(r)] = from.row<W>(std::min(i + r, rows - 1));
    for (Index j = 0; j < cols; j += side) {
      Square<W> square;
      const auto move_square = [&](Index rows_left, Index cols_left, auto row_of) __attribute__((always_inline)) {
        PULLBACK_UNROLL
        for (Index r = 0; r < side; ++r) square.set(r, load(sources[to_size(r)] + j, cols_left));
        square.transpose();
        PULLBACK_UNROLL
        for (Index c = 0; c < side; ++c)
          if (c < cols_left) store(target + row_of(j + c) * to_stride + i, square.get(c), rows_left);
      };
      if (i + side <= rows && j + side <= cols && to_ids == nullptr) move_square(side, side, std::identity{});
      else move_square(rows - i, cols - j, [to_ids](Index c) { return to_ids != nullptr ? to_ids[c] : c; });
    }
  }
}

}  // namespace copy_detail

inline void copy(const Matrix& from, const Matrix& to);

namespace copy_detail {

/// Copies in blocks by way of a buffer of W, whose rows run along the rows of `to`, or across them.
template <Wide W>
PULLBACK_NOINLINE void copy_through(const Matrix& from, const Matrix& to, bool across) {
  constexpr Index side = 256 / sizeof(W);
  alignas(64) std::array<W, side * side> buffer;
  // Squares, or longer blocks where the matrix is thin.
  const Index width = std::min(to.cols, side * side / std::min(side, to.rows)), height = side * side / width;
  for (Index i = 0; i < to.rows; i += height) {
    for (Index j = 0; j < to.cols; j += width) {
      const Index rows = std::min(height, to.rows - i), cols = std::min(width, to.cols - j);
      const Matrix block = across ? Matrix::of(buffer.data(), cols, rows, rows).transposed()
                                  : Matrix::of(buffer.data(), rows, cols, cols);
      copy(from.row_range(i, rows).col_range(j, cols), block);
      copy(block, to.row_range(i, rows).col_range(j, cols));
    }
  }
}

}  // namespace copy_detail

/// to = from, for any two types and layouts of one shape.
inline void copy(const Matrix& from, const Matrix& to) {
  using namespace copy_detail;
  if (to.rows == 0 || to.cols == 0) return;
  const Matrix from_t = from.transposed(), to_t = to.transposed();
  // Make the target's rows the direction in which it is written.
  const auto is_better = [](const Matrix& a, const Matrix& b) {
    const auto rank = [](const Matrix& m) {
      return m.col_ids != nullptr ? 0 : m.cols == 1 ? 1 : m.col_stride == 1 ? 3 : 2;
    };
    return rank(a) > rank(b);
  };
  if (is_better(to_t, to)) return copy(from_t, to_t);

  if (to.rows > 1 && from.is_contiguous() && to.is_contiguous())
    return copy(from.joining_rows(to.rows), to.joining_rows(to.rows));

  const CopyRows copier = row_copier(from.type, to.type);
  const bool is_crossed = to.col_stride == 1 && from_t.has_dense_rows() && !from.has_dense_rows() &&
                          (from.col_stride != 0 || from.col_ids != nullptr) && std::min(to.rows, to.cols) >= 4;
  if (is_crossed && is_real(from.type) && work_type(from.type) == work_type(to.type)) {
    if (from.type == DType::Float64) return transpose<double>(from_t, to);
    if (from.type != to.type || is_narrow(to.type)) return copy_through<float>(from, to, is_narrow(from.type));
    return transpose<float>(from_t, to);
  }
  if (copier == nullptr) return copy_through<double>(from, to, false);
  if (from.col_ids == nullptr) return copier(from, to);
  for (Index j = 0; j < to.cols; ++j) {
    const Matrix column{from.at(0, j), from.type, from.rows, 1, from.row_stride};
    if (to.row_ids == nullptr) copier(column.transposed(), to_t.row_range(j, 1));
    else copier(column, to.col_range(j, 1));
  }
}

/// A matrix as plain rows of W: in place where it is that already, else copied to `buffer`, of rows * cols elements.
template <Element W>
Matrix as_plain(const Matrix& matrix, W* buffer) {
  if (matrix.is_plain(dtype_of<W>)) return matrix;
  const Matrix plain = Matrix::of(buffer, matrix.rows, matrix.cols, matrix.cols);
  copy(matrix, plain);
  return plain;
}

}  // namespace pullback::cpu::inline PULLBACK_ISA
