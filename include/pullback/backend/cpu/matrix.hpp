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

// Every program compiles the code below. So elements are either moved, by their size alone, or converted, between
// dense rows alone. What needs both goes by way of a buffer.
namespace copy_detail {

/// Calls `f(source, target)` for each pair of rows. Neither side has column ids.
template <class From, class To, class F>
PULLBACK_INLINE void for_each_pair(const Matrix& from, const Matrix& to, const F& f) {
  const auto rows_of = []<class T>(const Matrix& m, T* first) {
    return [first, stride = m.row_stride, ids = m.row_ids](Index i) {
      return first + (ids != nullptr ? ids[i] : i) * stride;
    };
  };
  const auto source = rows_of(from, reinterpret_cast<const From*>(from.data));
  const auto target = rows_of(to, reinterpret_cast<To*>(to.data));
  for (Index i = 0, rows = to.rows; i < rows; ++i) f(source(i), target(i));
}

#ifdef PULLBACK_HAS_COMB
template <class Unit>
inline constexpr Comb<Unit> alternate(2);
#endif

/// Whether rows of this many elements, dense on one side and `step` apart on the other, can be moved in registers.
inline bool can_comb([[maybe_unused]] DType type, [[maybe_unused]] Index cols, [[maybe_unused]] Index step) {
#ifdef PULLBACK_HAS_COMB
  const Index bytes = size_of(type);
  return (bytes == 2 || bytes == 4) && cols * bytes >= 64 && step > 1 && step <= Comb<std::uint32_t>::widest_step;
#else
  return false;
#endif
}

/// Rows of one type, with any steps. Neither side has column ids.
template <class Unit>
PULLBACK_NOINLINE PULLBACK_FLATTEN void move_rows(const Matrix& from, const Matrix& to) {
  constexpr Index size = Raw<Unit>::size;
  const Index cols = to.cols, from_step = from.col_stride, to_step = to.col_stride;
  // A row's last register overlaps the one before it.
  const auto each_register = [&, last = cols - size](const auto& move) {
    for_each_pair<Unit, Unit>(from, to, [&](const Unit* source, Unit* target) {
      for (Index j = 0; j < cols; j += size) move(source, target, std::min(j, last));
    });
  };
  if (to_step == 1 && from_step == 0 && cols >= size) {
    return each_register([](const Unit* source, Unit* target, Index j) {
      Unit value;
      std::memcpy(&value, source, sizeof(Unit));
      Raw<Unit> all{};
      all.v += value;  // nvcc 13.0 crashes on `Vector{} + value`
      all.store(target + j);
    });
  }
  if constexpr (sizeof(Unit) == 2 || sizeof(Unit) == 4) {
    if (to_step == 1 && from_step == -1 && cols >= size) {
      return each_register([](const Unit* source, Unit* target, Index j) {
        Raw<Unit>::load(source - j - (size - 1)).reversed().store(target + j);
      });
    }
#ifdef PULLBACK_HAS_COMB
    if (std::min(from_step, to_step) == 1 && can_comb(to.type, cols, from_step * to_step)) {
      // The commonest step is compiled with its masks as constants.
      if (from_step == 2)
        return each_register(
            [](auto* source, Unit* target, Index j) { alternate<Unit>.gather(source + 2 * j, target + j); });
      const Comb<Unit> comb(from_step * to_step);
      return each_register([&](const Unit* source, Unit* target, Index j) {
        to_step == 1 ? comb.gather(source + j * from_step, target + j) : comb.spread(source + j, target + j * to_step);
      });
    }
#endif
  }
  for_each_pair<Unit, Unit>(from, to, [&](const Unit* source, Unit* target) {
    for (Index j = 0; j < cols; ++j) std::memcpy(target + j * to_step, source + j * from_step, sizeof(Unit));
  });
}

/// As `move_rows`, for any type.
PULLBACK_NOINLINE inline void move(const Matrix& from, const Matrix& to) {
  const Index bytes = size_of(to.type);
  if (from.has_dense_rows() && to.has_dense_rows()) {
    Matrix source = from, target = to;
    source.row_stride *= bytes, target.row_stride *= bytes;
    return for_each_pair<std::byte, std::byte>(
        source, target, [count = to.cols * bytes](const std::byte* in, std::byte* out) { copy_bytes(in, out, count); });
  }
  (bytes == 1   ? move_rows<std::uint8_t>
   : bytes == 2 ? move_rows<std::uint16_t>
   : bytes == 4 ? move_rows<std::uint32_t>
                : move_rows<std::uint64_t>)(from, to);
}

/// Compilers vectorise loops over bytes, but not over bool.
template <Element T>
using Stored = std::conditional_t<std::same_as<T, bool>, std::uint8_t, T>;

/// Dense rows.
template <Element From, Element To>
PULLBACK_FLATTEN void convert_rows(const Matrix& from, const Matrix& to) {
  using Source = Stored<From>;
  using Target = Stored<To>;
  for_each_pair<Source, Target>(from, to, [cols = to.cols](const Source* source, Target* target) {
    if constexpr (Narrow<From> || Narrow<To>) {
      for (Index j = 0; j < cols; j += lanes<float>) store(target + j, load(source + j, cols - j), cols - j);
    } else {
      for_each_index<std::conditional_t<sizeof(From) < sizeof(To), From, To>>(cols, [&](Index j) {
        if constexpr (std::same_as<From, bool>) target[j] = source[j];
        else target[j] = convert<To>(source[j]);
      });
    }
  });
}

struct Converter {
  DType from, to;
  void (*run)(const Matrix&, const Matrix&);
};

template <Element From, Element To>
inline constexpr Converter converter{dtype_of<From>, dtype_of<To>, convert_rows<From, To>};

/// The other pairs go by way of float or double, with the same result.
inline constexpr std::array converters{
    converter<bfloat16, float>,      converter<float, bfloat16>, converter<half, float>,
    converter<float, half>,          converter<bool, float>,     converter<float, bool>,
    converter<double, float>,        converter<float, double>,   converter<std::int32_t, Index>,
    converter<bool, Index>,          converter<double, bool>,    converter<std::int32_t, double>,
    converter<double, std::int32_t>, converter<Index, double>,   converter<double, Index>};

/// to = from^T, both with dense rows of W or of other values of W's size.
template <Wide W>
PULLBACK_NOINLINE void transpose(const Matrix& from, const Matrix& to) {
  constexpr Index side = lanes<W>;
  const Index rows = from.rows, cols = from.cols, to_stride = to.row_stride;
  const std::int32_t* const to_ids = to.row_ids;
  W* const target = reinterpret_cast<W*>(to.data);
  std::array<W, side * side> edge;  // a square that is not whole passes through this, so one body serves all
  for (Index i = 0; i < rows; i += side) {
    std::array<const W*, side> sources;
    for (Index r = 0; r < side; ++r) sources[to_size(r)] = from.row<W>(std::min(i + r, rows - 1));
    for (Index j = 0; j < cols; j += side) {
      const bool is_cut = j + side > cols;
      for (Index r = 0; is_cut && r < side; ++r) {
        store(&edge[to_size(r * side)], load(sources[to_size(r)] + j, cols - j));
        sources[to_size(r)] = &edge[to_size(r * side)];
      }
      Square<W> square;
      PULLBACK_UNROLL
      for (Index r = 0; r < side; ++r) square.set(r, load(sources[to_size(r)] + (is_cut ? 0 : j)));
      square.transpose();
      const bool is_whole = i + side <= rows && !is_cut && to_ids == nullptr;
      W* const first = is_whole ? target + j * to_stride + i : edge.data();
      PULLBACK_UNROLL
      for (Index c = 0; c < side; ++c) store(first + c * (is_whole ? to_stride : side), square.get(c));
      for (Index c = j, end = is_whole ? j : std::min(j + side, cols); c < end; ++c)
        store(target + (to_ids != nullptr ? to_ids[c] : c) * to_stride + i, load(first + (c - j) * side), rows - i);
    }
  }
}

/// Copies in blocks by way of a buffer of `type`, whose rows run along the rows of `to`, or across them.
template <auto Copy>
PULLBACK_NOINLINE void copy_through(DType type, const Matrix& from, const Matrix& to, bool across = false) {
  constexpr Index bytes = 16384;
  alignas(64) std::array<std::byte, bytes> buffer;
  // Squares, or longer blocks where the matrix is thin or nothing is transposed.
  const Index room = bytes / size_of(type);
  const Index width = std::min(to.cols, room / std::min<Index>(from.row_stride == 1 ? 64 : 1, to.rows));
  for (Index i = 0, height = room / width; i < to.rows; i += height) {
    for (Index j = 0; j < to.cols; j += width) {
      const Index rows = std::min(height, to.rows - i), cols = std::min(width, to.cols - j);
      const Matrix block{buffer.data(), type, rows, cols, across ? 1 : cols, across ? rows : 1};
      Copy(from.row_range(i, rows).col_range(j, cols), block);
      Copy(block, to.row_range(i, rows).col_range(j, cols));
    }
  }
}

/// How well it suits a target to be written row by row.
inline int ease_of_rows(const Matrix& m) {
  if (m.col_ids != nullptr) return 0;
  if (m.cols == 1 || (m.cols < 4 && m.rows >= 16)) return 1;
  return m.col_stride == 1 ? 3 : 2;
}

}  // namespace copy_detail

/// to = from, for any two types and layouts of one shape.
PULLBACK_NOINLINE inline void copy(const Matrix& source, const Matrix& target) {
  using namespace copy_detail;
  if (target.rows == 0 || target.cols == 0) return;
  Matrix from = source, to = target;
  const auto are_contiguous = [&] { return from.is_contiguous() && to.is_contiguous(); };
  if (!are_contiguous() && ease_of_rows(to.transposed()) > ease_of_rows(to))
    from = from.transposed(), to = to.transposed();
  if (are_contiguous()) from = from.joining_rows(to.rows), to = to.joining_rows(to.rows);

  const Matrix from_t = from.transposed();
  const bool is_crossed = to.col_stride == 1 && from_t.has_dense_rows() && !from.has_dense_rows() &&
                          (from.col_stride != 0 || from.col_ids != nullptr) && std::min(to.rows, to.cols) >= 4;
  // A few interleaved rows would leave most of a square idle.
  const bool is_thin = from.col_stride <= 8 && from.col_ids == nullptr && can_comb(from.type, to.cols, from.col_stride);
  if (is_crossed && !is_thin && is_real(from.type) && work_type(from.type) == work_type(to.type)) {
    if (from.type == DType::Float64) return transpose<double>(from_t, to);
    if (from.type == to.type && !is_narrow(to.type)) return transpose<float>(from_t, to);
    return copy_through<copy>(DType::Float32, from, to, is_narrow(from.type));
  }
  if (from.type == to.type) {
    if (from.col_ids == nullptr) return move(from, to);
    for (Index j = 0; j < to.cols; ++j) {
      const Matrix column{from.at(0, j), from.type, from.rows, 1, from.row_stride};
      if (to.row_ids == nullptr) move(column.transposed(), to.transposed().row_range(j, 1));
      else move(column, to.col_range(j, 1));
    }
    return;
  }
  if (!from.has_dense_rows()) return copy_through<copy>(from.type, from, to);
  if (!to.has_dense_rows()) return copy_through<copy>(to.type, from, to);
  for (const Converter& direct : converters)
    if (direct.from == from.type && direct.to == to.type) return direct.run(from, to);
  const bool by_float = is_narrow(from.type) || is_narrow(to.type) || from.type == DType::Bool;
  copy_through<copy>(by_float ? DType::Float32 : DType::Float64, from, to);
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
