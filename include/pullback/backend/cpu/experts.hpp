// Expert projections, and whole blocks of SwiGLU experts. The products read tokens where they lie, with no sorted copy.
#pragma once

#include <pullback/backend/cpu/combine.hpp>
#include <pullback/backend/cpu/matmul.hpp>
#include <pullback/backend/cpu/simd_maths.hpp>

namespace pullback::cpu::inline PULLBACK_ISA {
namespace experts_detail {

/// The sizes of one call of a SwiGLU block, and which rows each expert has.
class Block {
 public:
  Block(GroupsView groups, const SwiGluExpertsViews& arguments)
      : experts(arguments.down.size(0)),
        count(groups.order.size()),
        k(arguments.weights.size(1)),
        width(arguments.input.size(1)),
        inner(arguments.down.size(2)),
        order(groups.order.as<std::int32_t>()),
        slots(count),
        tokens_(count),
        offsets_(groups.offsets) {
    for (std::int32_t slot = 0; slot < count; ++slot) {
      slots[order[slot]] = slot;
      tokens_[slot] = order[slot] / static_cast<std::int32_t>(k);
    }
  }

  /// Expert e's rows of a matrix that has one for each token.
  Matrix by_token(View all, Index e) const { return group_rows(Matrix::of(all), offsets_, tokens_.data(), e); }
  /// Expert e's rows of a dense matrix that has one for each slot.
  template <class T>
  Matrix by_slot(const T* all, Index cols, Index e) const {
    return group_rows(Matrix::of(all, count, cols, cols), offsets_, nullptr, e);
  }

  Index experts, count, k, width, inner;  // E, M, k, H, I
  const std::int32_t* order;              // the assignment in each slot
  Scratch<std::int32_t> slots;            // the slot of each assignment

 private:
  Scratch<std::int32_t> tokens_;
  View offsets_;
};

template <class W>
Pack<W> sigmoid(Pack<W> x) {
  return 1 / (1 + exp(-x));
}

template <Real S, class W = Work<S>>
void forward(GroupsView groups, const SwiGluExpertsViews& arguments, S* hidden, View y) {
  const Block block(groups, arguments);
  const Index inner = block.inner, width = block.width;
  multiply_each<S>(block.experts, [&](Index e) {
    return Gemm{block.by_token(arguments.input, e), group_matrix(arguments.gate_up, e).transposed(),
                block.by_slot(hidden, 2 * inner, e)};
  });
  const Scratch<S> active(block.count * inner);
  for_each_row(block.count, inner, [=, out = active.data()](Index slot) {
    const S *gates = hidden + 2 * inner * slot, *ups = gates + inner;
    for_each_pack<W>(inner, [&](Index j, Index left) {
      const Pack<W> gate = load(gates + j, left);
      store(out + slot * inner + j, gate * sigmoid(gate) * load(ups + j, left), left);
    });
  });
  const Scratch<W> outputs(block.count * width);
  multiply_each<S>(block.experts, [&](Index e) {
    return Gemm{block.by_slot(active.data(), inner, e), group_matrix(arguments.down, e).transposed(),
                block.by_slot(outputs.data(), width, e)};
  });
  combine_slots<W, S>(outputs.data(), width, block.slots.data(), arguments.weights.as<W>(), block.k, y);
}

/// A routing weight scales its expert's output, or equally the activations a = silu(gate) up before the down
/// projection. So its gradient is a . (dy down), and the experts' outputs need not be kept.
template <Real S, class W = Work<S>>
void backward(GroupsView groups, const SwiGluExpertsViews& arguments, const S* hidden, View dy,
              const SwiGluExpertsViews& gradients) {
  using P = Pack<W>;
  const Block block(groups, arguments);
  const Index inner = block.inner, width = block.width;
  const Scratch<W> sums(block.count * std::max(inner, width));  // dy down, and later each slot's share of dx
  multiply_each<S>(block.experts, [&](Index e) {
    return Gemm{block.by_token(dy, e), group_matrix(arguments.down, e), block.by_slot(sums.data(), inner, e)};
  });

  const Scratch<S> weighted(block.count * inner), dhidden(block.count * 2 * inner);
  for_each_row(block.count, 2 * inner, [&, inner](Index slot) {
    const W weight = arguments.weights.as<W>()[block.order[slot]];
    const S *gates = hidden + 2 * inner * slot, *ups = gates + inner;
    S *dgates = dhidden.data() + 2 * inner * slot, *dups = dgates + inner, *active = weighted.data() + inner * slot;
    const W* dactive = sums.data() + inner * slot;
    P dweight = 0;
    for_each_pack<W>(inner, [&](Index j, Index left) {
      const P gate = load(gates + j, left), up = load(ups + j, left), slope = load(dactive + j, left);
      const P open = sigmoid(gate), silu = gate * open, scaled = slope * weight;
      dweight = fma(slope, silu * up, dweight);
      store(active + j, silu * up * weight, left);
      store(dgates + j, scaled * up * fma(silu, 1 - open, open), left);
      store(dups + j, scaled * silu, left);
    });
    if (gradients.weights) gradients.weights.as<W>()[block.order[slot]] = sum_of_lanes(dweight);
  });

  multiply_each<S>(3 * block.experts, [&](Index i) {
    const Index e = i / 3;
    const Matrix slopes = block.by_slot(dhidden.data(), 2 * inner, e);
    if (i % 3 == 0 && gradients.input)
      return Gemm{slopes, group_matrix(arguments.gate_up, e), block.by_slot(sums.data(), width, e)};
    if (i % 3 == 1 && gradients.gate_up)
      return Gemm{slopes.transposed(), block.by_token(arguments.input, e), group_matrix(gradients.gate_up, e)};
    if (i % 3 == 2 && gradients.down)
      return Gemm{block.by_token(dy, e).transposed(), block.by_slot(weighted.data(), inner, e),
                  group_matrix(gradients.down, e)};
    return Gemm{};
  });
  if (gradients.input) combine_slots<W, S>(sums.data(), width, block.slots.data(), nullptr, block.k, gradients.input);
}

}  // namespace experts_detail
}  // namespace pullback::cpu::inline PULLBACK_ISA

namespace pullback {

template <>
struct Fused<ExpertProjectionPlan, Cpu> {
  template <Wide W>
  static void forward(const ExpertProjectionPlan& plan, View x, View weight, View bias, View y) {
    const cpu::Rows biases(bias);
    const auto product = [&](Index g) {
      return cpu::Gemm{cpu::group_rows(x, plan.groups, g), cpu::group_matrix(weight, g).transposed(),
                       cpu::group_rows(y, plan.groups, g), biases[g]};
    };
    with_storage<W>(x.type, [&]<class T>(T) { cpu::multiply_each<T>(weight.size(0), product); });
  }
};

template <>
struct Fused<SwiGluExpertsPlan, Cpu> {
  template <Wide W>
  static void forward(const SwiGluExpertsPlan& plan, const SwiGluExpertsViews& arguments, View hidden, View y) {
    with_storage<W>(y.type,
                    [&]<class S>(S) { cpu::experts_detail::forward(plan.groups, arguments, hidden.as<S>(), y); });
  }

  template <Wide W>
  static void backward(const SwiGluExpertsPlan& plan, const SwiGluExpertsViews& arguments, View hidden, View dy,
                       const SwiGluExpertsViews& gradients) {
    with_storage<W>(hidden.type, [&]<class S>(S) {
      cpu::experts_detail::backward(plan.groups, arguments, hidden.as<const S>(), dy, gradients);
    });
  }
};

}  // namespace pullback
