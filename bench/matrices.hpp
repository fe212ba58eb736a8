// What the general ops are timed on: a matrix that fits in the first cache, one that fits in the last, and one that
// does not.
#pragma once

#include <bench/support.hpp>
#include <pullback/ops/sampling.hpp>

namespace bench::matrices {

using pb::Tensor;

struct Size {
  const char* name;
  Index rows, cols;
};

inline constexpr std::array<Size, 3> sizes{{{"small", 16, 64}, {"medium", 256, 500}, {"large", 4000, 1024}}};

template <class T>
struct Data {
  Tensor<T> x, y;                    // [rows, cols]
  Tensor<T> across;                  // [rows, cols], transposed in memory
  Tensor<T> row, column;             // [cols], [rows, 1]
  Tensor<std::int32_t> ids, places;  // [rows] of rows, [rows, cols] of columns

  explicit Data(const Size& size) : Data(size.rows, size.cols) {}
  Data(Index rows, Index cols)
      : x(pb::normal<T>({rows, cols}, rng())),
        y(pb::normal<T>({rows, cols}, rng())),
        across(pb::transpose(pb::normal<T>({cols, rows}, rng()))),
        row(pb::normal<T>({cols}, rng())),
        column(pb::normal<T>({rows, 1}, rng())),
        ids(pb::randint({rows}, rng(), 0, rows)),
        places(pb::randint({rows, cols}, rng(), 0, cols)) {}
};

template <class T>
std::string row_name(const std::string& family, const std::string& op, const Size& size) {
  return family + "/" + op + "/" + size.name + (pb::Narrow<T> ? "/bf16" : "/f32");
}

}  // namespace bench::matrices
