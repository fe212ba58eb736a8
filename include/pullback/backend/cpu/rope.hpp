// Rotary position embedding, in one pass.
#pragma once

#include <pullback/backend/cpu/backend.hpp>
#include <pullback/backend/plans/rope.hpp>

namespace pullback {
namespace cpu::inline PULLBACK_ISA {

template <Wide W>
void rotate_rows(const RopePlan& plan, const Matrix& from, const W* cosines, const W* sines, Index table_step,
                 const Matrix& to) {
  const Index width = from.cols, part = plan.interleaved ? width : width / 2;
  const Pack<W> sign = plan.backwards ? -1 : 1;
  for (Index i = 0; i < from.rows; ++i, cosines += table_step, sines += table_step) {
    const W* x = from.row<W>(i);
    W* const y = to.row<W>(i);
    for (Index j = 0; j < part; j += lanes<W>) {
      const Index left = part - j;
      const Pack<W> a = load(x + j, left), c = load(cosines + j, left), s = load(sines + j, left) * sign;
      if (plan.interleaved) {
        store(y + j, fma(a, c, swap_neighbours(a) * s), left);
      } else {  // the second half has the same cosines, and opposite sines
        const Pack<W> b = load(x + part + j, left);
        store(y + j, fma(a, c, b * s), left);
        store(y + part + j, fma(b, c, -a * s), left);
      }
    }
  }
}

template <Wide W>
void rope(const RopePlan& plan, View x, View cosines, View sines, View y) {
  if (x.size() == 0) return;
  // A task's rows are positions. When decoding there is only one of those, and then they are heads.
  const int axis = x.rank() - (x.rank() > 2 && x.size(-2) == 1 ? 3 : 2);
  const Index length = x.size(axis), width = x.size(-1), table_step = axis == x.rank() - 2 ? width : 0;
  const Chunks rows = Chunks::balanced(length, 4096 / width);
  const Crew crew(x.size() / (length * width) * rows.count(), x.size() / width * (width + 16) / 2);
  const PerWorker<W> inputs(crew, rows.length * width), outputs(crew, rows.length * width);
  crew.run([&](Index task, int worker) {
    const Index chunk = task % rows.count(), first = rows.begin(chunk);
    const auto block = [&](View view) {
      const Index offset = offset_of(task / rows.count(), view.shape(), view.layout->strides, axis);
      return Matrix{view.at(offset), view.type, length, width, view.stride(axis), view.stride(-1)}.row_range(
          first, rows.size(chunk));
    };
    const Matrix target = block(y);
    const Matrix plain = target.is_plain(dtype_of<W>) ? target : Matrix::of(outputs[worker], target.rows, width, width);
    rotate_rows(plan, as_plain(block(x), inputs[worker]), cosines.as<W>() + first * table_step,
                sines.as<W>() + first * table_step, table_step, plain);
    if (plain.data != target.data) copy(plain, target);
  });
}

}  // namespace cpu::inline PULLBACK_ISA

template <>
struct Fused<RopePlan, Cpu> {
  template <Wide W>
  static constexpr auto forward = cpu::rope<W>;
};

}  // namespace pullback
