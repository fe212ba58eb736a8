// Adding each token's expert outputs together.
#pragma once

#include <pullback/backend/cpu/dense_rows.hpp>
#include <pullback/backend/plans/experts.hpp>

namespace pullback::cpu::inline PULLBACK_ISA {

/// to[t] = the sum over j < k of weights[t,j] rows[slots[t,j]], where null weights are ones. `to` is row-major.
template <Real From, Real To>
void combine_slots(const From* rows, Index row_stride, const std::int32_t* slots, const Work<To>* weights, Index k,
                   View to) {
  using W = Work<To>;
  const Index width = to.size(-1);
  for_each_row(to.shape().without(-1).product(), (k + 1) * width / 4, [=, out = to.as<To>()](Index token) {
    for_each_pack<W>(width, [&](Index j, Index left) {
      Pack<W> sum = 0;
      for (Index i = token * k; i < (token + 1) * k; ++i)
        sum = fma(load(rows + slots[i] * row_stride + j, left), weights != nullptr ? weights[i] : 1, sum);
      store(out + token * width + j, sum, left);
    });
  });
}

template <Real S, class W = Work<S>>
void combine_backward(View slots, View rows, const W* weights, View incoming, S* drows, W* dweights) {
  const DenseRows<S> sources(dweights != nullptr ? rows : View{}), dys(incoming);
  const Index width = rows.size(1), k = slots.size(-1);
  for_each_row(dys.count(), k * width / 2, [&, width, weights, drows](Index token) {
    const S* dy = dys[token];
    for (Index i = token * k; i < (token + 1) * k; ++i) {
      const Index slot = slots.as<std::int32_t>()[i];
      if (dweights != nullptr)
        dweights[i] = sum_over<W>(width, [dy, row = sources[slot]](Pack<W> sum, Index j, Index left) {
          return fma(load(dy + j, left), load(row + j, left), sum);
        });
      if (drows != nullptr)
        for_each_pack<W>(width, [dy, drow = drows + slot * width, weight = weights[i]](Index j, Index left) {
          store(drow + j, load(dy + j, left) * weight, left);
        });
    }
  });
}

}  // namespace pullback::cpu::inline PULLBACK_ISA

namespace pullback {

template <>
struct Fused<CombinePlan, Cpu> {
  template <Wide W>
  static void forward(const CombinePlan& plan, View rows, View weights, View y) {
    with_storage<W>(y.type, [&]<class S>(S) {
      const cpu::DenseRows<S> dense(rows);
      cpu::combine_slots<S, S>(dense[0], dense.stride(), plan.slots.as<std::int32_t>(), weights.as<W>(),
                               weights.size(-1), y);
    });
  }

  template <Wide W>
  static void backward(const CombinePlan& plan, View rows, View weights, View dy, View drows, View dweights) {
    with_storage<W>(rows.type, [&]<class S>(S) {
      cpu::combine_backward(plan.slots, rows, weights.as<W>(), dy, drows.as<S>(), dweights.as<W>());
    });
  }
};

}  // namespace pullback
