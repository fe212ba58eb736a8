// Whole blocks of SwiGLU experts, as grouped products over rows in slot order.
#pragma once

#include <cmath>
#include <pullback/backend/cuda/combine.hpp>

namespace pullback {
namespace cuda::experts {

/// The sizes of one call, and where each assignment goes.
template <class W>
class Block {
 public:
  Block(GroupsView groups, const SwiGluExpertsViews& arguments)
      : count(groups.order.size()),
        width(arguments.input.size(1)),
        inner(arguments.down.size(2)),
        order(groups.order.as<std::int32_t>()),
        sorted_{groups.offsets, {}},
        precision_(arguments.input.type),
        slots_(arguments.weights.shape(), DType::Int32) {
    for_each(count, Inversion{order, slots_.as<std::int32_t>()});
  }

  /// [M,H]: each slot's row of `tokens` [T,H].
  Buffer by_slot(View tokens) const {
    Buffer rows({count, width}, tokens.type);
    const Rows from(tokens), to(rows.view());
    const Index choices = slots_.view().size(1);
    const std::int32_t* const assignment = order;
    for_each_row(count, width, [=] PULLBACK_DEVICE(Index slot, const Team& team) {
      const Row x = from[assignment[slot] / choices], y = to[slot];
      for_each_quad(team, x.width, [&](Index j) {
        const Quad<W> values = x.quad_at<W>(j);
        y.set_quad<W>(j, [&](int k) { return values[k]; });
      });
    });
    return rows;
  }

  void product(GroupedProduct kind, View a, View b, View out) const {
    grouped_matmul<W>(kind, a, b, sorted_, out, precision_);
  }
  /// out[slot] = weights[its expert] rows[slot]
  void project(View rows, View weights, View out) const {
    const Layout flipped = transposed(*weights.layout);
    product(GroupedProduct::Project, rows, with_layout(weights, flipped), out);
  }
  void combine(View rows, View weights, View out) const { cuda::combine<W>({slots_.view()}, rows, weights, out); }

  Index count, width, inner;  // M, H, I
  const std::int32_t* order;  // the assignment in each slot

  struct Inversion {
    const std::int32_t* order;
    std::int32_t* slots;
    PULLBACK_DEVICE void operator()(Index slot) const { slots[order[slot]] = static_cast<std::int32_t>(slot); }
  };

 private:
  GroupsView sorted_;
  DType precision_;
  Buffer slots_;
};

template <class W>
PULLBACK_DEVICE W sigmoid(W x) {
  return 1 / (1 + std::exp(-x));
}

template <class W>
void forward(const SwiGluExpertsPlan& plan, const SwiGluExpertsViews& arguments, View hidden, View y) {
  const Block<W> block(plan.groups, arguments);
  const Index inner = block.inner;
  block.project(block.by_slot(arguments.input).view(), arguments.gate_up, hidden);
  const Buffer active({block.count, inner}, hidden.type), outputs({block.count, block.width}, dtype_of<W>);
  const Elements from = Elements::of(hidden), to = Elements::of(active.view());
  for_each(block.count * inner, [=] PULLBACK_DEVICE(Index i) {
    const Index at = i + divide(i, inner).quotient * inner;
    const W gate = from.get<W>(at);
    to.set(i, gate * sigmoid(gate) * from.get<W>(at + inner));
  });
  block.project(active.view(), arguments.down, outputs.view());
  block.combine(outputs.view(), arguments.weights, y);
}

/// A routing weight scales its expert's output, or equally the activations a = silu(gate) up before the down
/// projection. So its gradient is a . (dy down), and the experts' outputs need not be kept.
template <class W>
void backward(const SwiGluExpertsPlan& plan, const SwiGluExpertsViews& arguments, View hidden, View dy,
              const SwiGluExpertsViews& gradients) {
  const Block<W> block(plan.groups, arguments);
  const Index inner = block.inner;
  const Buffer doutputs = block.by_slot(dy), dactive({block.count, inner}, dtype_of<W>);
  const Buffer weighted({block.count, inner}, hidden.type), dhidden(hidden.shape(), hidden.type);
  block.product(GroupedProduct::Project, doutputs.view(), arguments.down, dactive.view());

  const Rows hiddens(hidden), dhiddens(dhidden.view()), actives(weighted.view());
  const W *const slopes = dactive.as<W>(), *const weights = arguments.weights.as<W>();
  W* const dweights = gradients.weights.as<W>();
  const std::int32_t* const order = block.order;
  for_each_row(block.count, inner, [=] PULLBACK_DEVICE(Index slot, const Team& team) {
    const Row h = hiddens[slot], dh = dhiddens[slot], active = actives[slot];
    const W weight = weights[order[slot]];
    W dweight = 0;
    for (Index j = team.lane; j < inner; j += team.size) {
      const W gate = h.get<W>(j), up = h.get<W>(inner + j), slope = slopes[slot * inner + j];
      const W open = sigmoid(gate), silu = gate * open;
      dweight += slope * silu * up;
      active.set(j, silu * up * weight);
      dh.set(j, slope * weight * up * (silu * (1 - open) + open));
      dh.set(inner + j, slope * weight * silu);
    }
    dweight = team.reduce(dweight, Combine{Reduction::Sum});
    if (dweights != nullptr && team.lane == 0) dweights[order[slot]] = dweight;
  });

  if (gradients.down) block.product(GroupedProduct::Outer, doutputs.view(), weighted.view(), gradients.down);
  if (gradients.gate_up)
    block.product(GroupedProduct::Outer, dhidden.view(), block.by_slot(arguments.input).view(), gradients.gate_up);
  if (gradients.input) {
    const Buffer shares({block.count, block.width}, dtype_of<W>);
    block.product(GroupedProduct::Project, dhidden.view(), arguments.gate_up, shares.view());
    block.combine(shares.view(), {}, gradients.input);
  }
}

}  // namespace cuda::experts

template <>
struct Fused<SwiGluExpertsPlan, Cuda> {
  template <Wide W>
  static constexpr auto forward = cuda::experts::forward<W>;
  template <Wide W>
  static constexpr auto backward = cuda::experts::backward<W>;
};

}  // namespace pullback
