// Dense and grouped matrix products.
#pragma once

#include <pullback/backend/cuda/sort.hpp>

namespace pullback::cuda {

/// A factor as BLAS takes it: the view itself where its type and strides allow, else a copy.
class DenseFactor {
 public:
  DenseFactor(View view, const Shape& batch, DType type) : view_(view) {
    const Shape full = batch.appended(view.size(-2)).appended(view.size(-1));
    if (view.type == type && describe(full)) return;
    // One matrix for the whole batch is copied once.
    const bool is_shared = view.size() == view.size(-2) * view.size(-1);
    view_ = copy_.emplace(is_shared ? view.shape() : full, type).view();
    copy(view, view_);
    describe(full);
  }

  const DenseMatrices& matrices() const { return matrices_; }
  std::byte* matrix(Index i) const { return view_.at(i * matrices_.batch_stride); }

 private:
  bool describe(const Shape& full) {
    const Index rows = full[-2], cols = full[-1], batch = full.product() / (rows * cols);
    const Layout whole = view_.layout->broadcast(full);
    const std::optional<Layout> stack = whole.without(-1).without(-1).reshaped({batch});
    if (!stack || (batch > 1 && stack->strides[0] < 0)) return false;
    const auto fits = [&](bool is_row_major, Index lines, Index leading, Index length, Index step) {
      matrices_ = {is_row_major, lines == 1 ? length : leading, batch == 1 ? 0 : stack->strides[0]};
      return (length == 1 || step == 1) && matrices_.leading >= length;
    };
    return fits(true, rows, whole.strides[-2], cols, whole.strides[-1]) ||
           fits(false, cols, whole.strides[-1], rows, whole.strides[-2]);
  }

  View view_;
  std::optional<Buffer> copy_;
  DenseMatrices matrices_{};
};

/// Finds the part that each tile stands for, of a dense product that cuBLASLt has no algorithm for.
struct DenseTiles {
  static constexpr Index side = TileProduct::side;

  DenseProduct product;
  std::byte *a, *b, *c;

  PULLBACK_HOST_DEVICE Index down() const { return ceil_div(product.rows, side); }
  PULLBACK_HOST_DEVICE Index across() const { return ceil_div(product.cols, side); }

  PULLBACK_DEVICE TileProduct operator()(Index tile) const {
    const Index band = tile / across(), i = band / down(), row = band % down() * side, col = tile % across() * side;
    const auto matrix = [i](Elements elements, DenseMatrices lie) {
      const Matrix by_rows{elements, i * lie.batch_stride, lie.leading, 1};
      return lie.is_row_major ? by_rows : by_rows.transposed();
    };
    return {matrix({a, product.factors}, product.a).from_row(row),
            matrix({b, product.factors}, product.b).from_col(col),
            matrix({c, product.result}, {true, product.cols, product.rows * product.cols}).from_row(row).from_col(col),
            product.rows - row,
            product.cols - col,
            product.depth};
  }
};

/// `bias` is absent, or broadcasts to `out`.
template <class W>
void matmul(View a, View b, View bias, View out, DType precision) {
  if (out.size() == 0) return;
  if (a.size(-1) == 0) return bias ? copy(bias, out) : fill_with(W{0}, out);
  const DType type = is_narrow(precision) ? precision : dtype_of<W>;
  const Shape batch = out.shape().without(-1).without(-1);
  const DenseFactor left(a, batch, type), right(b, batch, type);

  // The bias is added before the one rounding.
  std::optional<Buffer> sums;
  if (!out.layout->is_row_major() || (out.type != dtype_of<W> && (bias || out.type != type)))
    sums.emplace(out.shape(), dtype_of<W>);
  const View c = sums ? sums->view() : out;
  constexpr Index longest_batch = 65'535;  // the extent of a grid's last axis
  for (Index first = 0; first < batch.product(); first += longest_batch) {
    const Index count = std::min(longest_batch, batch.product() - first);
    const DenseProduct product{count, c.size(-2), c.size(-1),      a.size(-1),
                               type,  c.type,     left.matrices(), right.matrices()};
    const DenseTiles tiles{product, left.matrix(first), right.matrix(first), c.at(first * c.size(-2) * c.size(-1))};
    if (!multiply(product, tiles.a, tiles.b, tiles.c))
      for_each_tile<W>(count * tiles.down() * tiles.across(), type, tiles);
  }
  if (bias) elementwise<W>(std::plus<>{}, std::array{c, bias}, std::array{out});
  else if (sums) copy(c, out);
}

/// Finds the part of a grouped product that each tile stands for.
struct GroupedTiles {
  static constexpr Index side = TileProduct::side;

  GroupedProduct kind;
  Matrix a, b, c;  // with the row order on those that have rows by group
  const std::int32_t* offsets;
  Index groups, group_stride;  // of the side that has a matrix for each group
  Index inner, cols;           // K and N

  PULLBACK_HOST_DEVICE Index across() const { return ceil_div(cols, side); }
  /// In a projection, group g's rows of tiles start here. That leaves room for a part tile at the end of each group,
  /// without a running sum over the groups.
  PULLBACK_DEVICE Index first_band(Index g) const { return offsets[g] / side + g; }

  PULLBACK_DEVICE TileProduct operator()(Index tile) const {
    const Index band = tile / across(), col = tile % across() * side;
    if (kind == GroupedProduct::Project) {
      const Index g = first_past(groups, [&](Index i) { return first_band(i) > band; }) - 1;
      const Index row = offsets[g] + (band - first_band(g)) * side;
      return {a.from_row(row),
              b.shifted(g * group_stride).from_col(col),
              c.from_row(row).from_col(col),
              offsets[g + 1] - row,
              cols - col,
              inner};
    }
    const Index g = band / ceil_div(inner, side), row = band % ceil_div(inner, side) * side;
    return {a.from_row(offsets[g]).transposed().from_row(row),
            b.from_row(offsets[g]).from_col(col),
            c.shifted(g * group_stride).from_row(row).from_col(col),
            inner - row,
            cols - col,
            offsets[g + 1] - offsets[g]};
  }
};

template <class W>
void grouped_matmul(GroupedProduct kind, View a, View b, GroupsView groups, View out, DType precision) {
  if (out.size() == 0) return;
  const bool projects = kind == GroupedProduct::Project;
  const Index count = groups.offsets.size(0) - 1;
  GroupedTiles tiles{kind,
                     Matrix::of(a),
                     Matrix::of(b),
                     Matrix::of(out),
                     groups.offsets.as<std::int32_t>(),
                     count,
                     (projects ? b : out).stride(0),
                     a.size(1),
                     out.size(-1)};
  tiles.a.row_ids = (projects ? tiles.c : tiles.b).row_ids = groups.order.as<std::int32_t>();
  const Index bands = projects ? a.size(0) / TileProduct::side + count : count * ceil_div(a.size(1), TileProduct::side);
  for_each_tile<W>(bands * tiles.across(), precision, tiles);
}

}  // namespace pullback::cuda
