// Attention in tiles, with memory linear in length.
#pragma once

#include <pullback/backend/cpu/attention/backward.hpp>
#include <pullback/backend/cpu/attention/forward.hpp>
#include <pullback/backend/cpu/attention/tangent.hpp>
#include <pullback/core/backend.hpp>

namespace pullback {

template <>
struct Fused<AttentionPlan, Cpu> {
  template <Wide W>
  static void forward(const AttentionPlan& plan, const AttentionOperands& in, View mask, const AttentionResults& out) {
    run<W>(in, [&]<class E>(E) { cpu::attention::forward<E>({plan, in, mask, out}); });
  }

  template <Wide W>
  static void backward(const AttentionPlan& plan, const AttentionOperands& in, View mask, const AttentionResults& out,
                       View dy, const AttentionOperands& to) {
    // Softmax ignores a bias that is the same for every key, so its gradient stays zero.
    const View bias = to.bias && to.bias.rank() > 0 && to.bias.size(-1) > 1 ? to.bias : View{};
    if (!to.query && !to.key && !to.value && !bias) return;
    const cpu::attention::Flow flow{dy, to.query, to.key, to.value, {plan, bias}};
    run<W>(in, [&]<class E>(E) { cpu::attention::backward<E>({plan, in, mask, out}, flow); });
  }

  template <Wide W>
  static void tangent(const AttentionPlan& plan, const AttentionOperands& in, View mask, const AttentionResults& out,
                      const AttentionOperands& along, View to) {
    const cpu::attention::Direction direction{along.query, along.key, along.value, {plan, along.bias}, to};
    run<W>(in, [&]<class E>(E) { cpu::attention::tangent<E>({plan, in, mask, out}, direction); });
  }

 private:
  /// Far keys' tiny probabilities give subnormal products, which some CPUs take a hundred times as long over.
  template <Wide W, class F>
  static void run(const AttentionOperands& in, const F& f) {
    const cpu::ScopedFloatMode mode(cpu::FloatMode::current().flushing_subnormals());
    cpu::with_unit<W>(in.query.type, f);
  }
};

}  // namespace pullback
