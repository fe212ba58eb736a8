// Matrix products: single, batched and grouped. Each becomes a list of products for the threads to share.
#pragma once

#include <pullback/backend/cpu/matmul/schedule.hpp>
#include <pullback/backend/cpu/matmul/tiny.hpp>
#include <pullback/backend/cpu/tiles.hpp>
#include <pullback/core/backend.hpp>

namespace pullback::cpu::inline PULLBACK_ISA {

/// Computes the Gemm `product(i)` for each i below `count`, with factors that may be rounded to T. Any thread may call
/// `product`, and more than once.
template <Real T, class F>
void multiply_each(Index count, const F& product) {
  matmul_detail::multiply_all(matmul_detail::Products::of(count, product), matmul_detail::pair_kernel<T>());
}

namespace matmul_detail {

/// Into how many parts to cut the depth. Where it is long and c is small, blocks of c would be too few, and would each
/// pack the same factors. Shape alone decides, as this orders the sums.
inline Index depth_parts(const Gemm& g) {
  constexpr Index least_depth = 2048, least_parts = 4, most_parts = 64, most_sums = Index{2} << 20;
  if (g.a.cols < least_parts * least_depth) return 1;
  const Index parts = std::min(g.a.cols / least_depth, most_sums / (g.c.rows * g.c.cols));
  return parts < least_parts ? 1 : std::min(parts, most_parts);
}

template <Wide W>
PULLBACK_NOINLINE void multiply_in_parts(const Gemm& g, Index count, PairKernel<W> pairs) {
  const Index size = g.c.rows * g.c.cols;
  const Chunks parts{g.a.cols, round_up(ceil_div(g.a.cols, count), 64)};
  const Scratch<W> sums(parts.count() * size);
  const auto part = [&](Index i) { return Matrix::of(sums.data() + i * size, g.c.rows, g.c.cols, g.c.cols); };
  const auto product = [&](Index i) {
    const Gemm factors = g.through(parts.begin(i), parts.size(i));
    return Gemm{factors.a, factors.b, part(i), i == 0 ? g.bias : Matrix{}};
  };
  multiply_all(Products::of(parts.count(), product), pairs);
  const Chunks rows{g.c.rows, ceil_div(4096, g.c.cols)};
  Crew(rows.count(), parts.count() * size / 4).run([&](Index chunk, int) {
    const Matrix total = part(0).row_range(rows.begin(chunk), rows.size(chunk));
    W* const first = reinterpret_cast<W*>(total.data);
    for (Index j = 0, end = total.rows * total.cols, terms = parts.count(); j < end; j += lanes<W>) {
      Pack<W> sum = 0;
      for (Index i = 0; i < terms; ++i) sum += load(first + i * size + j, end - j);
      store(first + j, sum, end - j);
    }
    copy(total, g.c.row_range(rows.begin(chunk), total.rows));
  });
}

/// `first` is the first product of the batch.
template <Wide W>
PULLBACK_NOINLINE void multiply_batch(const Gemm& first, View a, View b, View out, PairKernel<W> pairs) {
  std::array<View, 3> starts{out, a, b};
  std::array<Layout, 3> layouts;
  for (std::size_t i = 0; i < 3; ++i) starts[i].layout = &(layouts[i] = starts[i].layout->without(-1).without(-1));
  const Space batch(starts);
  const auto product = [&](Index i) {
    Gemm g = first;
    const std::array data{&g.c.data, &g.a.data, &g.b.data};
    for (std::size_t k = 0; k < 3; ++k)
      *data[k] = starts[k].at(offset_of(i, batch.shape(), batch.strides(k), batch.shape().size()));
    return g;
  };
  Products products = Products::of(batch.shape().product(), product);
  products.are_alike = true;
  const Chunks runs{batch.shape()[-1], tiny_run<W>(first)};  // along the last axis, products are evenly spaced
  if (!is_tiny<W>(first) || runs.total < lanes<W>) return multiply_all(products, pairs);

  const Steps steps{batch.strides(1)[-1], batch.strides(2)[-1], batch.strides(0)[-1]};
  const Crew crew(products.count / runs.total * runs.count(), products.count * elements_of(first) / 2);
  const PerWorker<W> buffers(crew, elements_of(first) * runs.length);
  crew.run([&](Index task, int worker) {
    const Index run = task % runs.count();
    multiply_tiny(products[task / runs.count() * runs.total + runs.begin(run)], runs.size(run), steps, buffers[worker]);
  });
}

template <Wide W>
void multiply_views(View a, View b, View bias, View out, PairKernel<W> pairs) {
  const Index size = out.size();
  if (size == 0) return;
  const Gemm g{Matrix::of(a), Matrix::of(b), Matrix::of(out),
               bias ? Matrix{bias.data, bias.type, 1, bias.size(0), 0, bias.stride(0)} : Matrix{}};
  if (size > g.c.rows * g.c.cols) multiply_batch(g, a, b, out, pairs);
  else if (const Index parts = depth_parts(g); parts > 1) multiply_in_parts(g, parts, pairs);
  else multiply_all(Products::of(1, [&g](Index) { return g; }), pairs);
}

}  // namespace matmul_detail

/// Factors may be rounded to T. `bias` is absent or [N].
template <Real T>
void matmul(View a, View b, View bias, View out) {
  matmul_detail::multiply_views(a, b, bias, out, matmul_detail::pair_kernel<T>());
}

/// Group g's rows of `all`, where `offsets` says which part of `order` lists them. A null order is 0, 1, 2 and so on.
inline Matrix group_rows(Matrix all, View offsets, const std::int32_t* order, Index g) {
  const auto* bounds = offsets.as<const std::int32_t>() + g;
  all.row_ids = order;
  return all.row_range(bounds[0], bounds[1] - bounds[0]);
}
inline Matrix group_rows(View all, GroupsView groups, Index g) {
  return group_rows(Matrix::of(all), groups.offsets, groups.order.as<const std::int32_t>(), g);
}

/// Matrix g of a view with three axes.
inline Matrix group_matrix(View all, Index g) { return Matrix::of(all, g * all.stride(0)); }

template <Real T>
void grouped_matmul(GroupedProduct kind, View a, View b, GroupsView groups, View out) {
  multiply_each<T>(groups.offsets.size(0) - 1, [&](Index g) {
    const Matrix rows = group_rows(a, groups, g);
    return kind == GroupedProduct::Project ? Gemm{rows, group_matrix(b, g), group_rows(out, groups, g)}
                                           : Gemm{rows.transposed(), group_rows(b, groups, g), group_matrix(out, g)};
  });
}

}  // namespace pullback::cpu::inline PULLBACK_ISA
