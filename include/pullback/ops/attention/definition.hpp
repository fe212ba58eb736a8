// Attention in simpler ops, over whole score matrices.
#pragma once

#include <pullback/autodiff/primitives.hpp>
#include <pullback/backend/plans/attention.hpp>
#include <pullback/ops/creation.hpp>

namespace pullback::detail {

template <Wide W, class B>
class AttentionDefinition {
  using X = Tensor<W, B>;
  using Positions = Tensor<std::int64_t, B>;
  static constexpr W minus_infinity = -std::numeric_limits<W>::infinity();

 public:
  struct Softmax {
    X probabilities;     // [B,H,Lq,Lk]
    X row_max, row_sum;  // [B,H,Lq,1]
  };

  explicit AttentionDefinition(const AttentionPlan& plan) : plan_(plan) {}

  Softmax softmax(const X& q, const X& k, const X& bias, const Tensor<bool, B>& mask) const {
    X logits = grouped_product(q, transpose(k)) * plan_.scale;
    if (plan_.softcap > 0) logits = pullback::tanh(logits / plan_.softcap) * plan_.softcap;
    if (!plan_.slopes.empty()) logits = logits - X::from({plan_.heads(), 1, 1}, plan_.slopes) * distances();
    if (bias.defined()) logits = logits + bias;
    logits = where(mask.defined() ? mask && in_reach() : in_reach(), logits, minus_infinity);

    const X row_max =
        plan_.keys > 0 ? max(detach(logits), -1, keep_dims) : X::full(plan_.scores().with(-1, 1), minus_infinity);
    const auto sees_nothing = row_max == minus_infinity;
    const X powers = pullback::exp(logits - where(sees_nothing, 0, row_max));
    const X row_sum = sum(powers, -1, keep_dims);
    return {powers / where(sees_nothing, 1, row_sum), row_max, row_sum};
  }

  X output(const X& probabilities, const X& v) const { return grouped_product(dropped(probabilities), v); }

  /// The gradient of `output` with respect to the probabilities.
  X weights_gradient(const X& dy, const X& v) const { return dropped(grouped_product(dy, transpose(v))); }

 private:
  /// a [B,H,Lq,M] times b [B,Hkv,M,N], whose heads each serve a group of a's.
  X grouped_product(const X& a, const X& b) const {
    const X stacked = reshape(a, {plan_.batch, plan_.kv_heads, plan_.group * plan_.queries, a.size(-1)});
    return reshape(matmul(stacked, b), a.shape().with(-1, b.size(-1)));
  }

  X dropped(const X& x) const {
    if (plan_.dropout == 0) return x;
    return where(unit_uniform<float, B>(plan_.scores(), plan_.dropout_key) < plan_.dropout, 0, x * plan_.kept_scale);
  }

  /// [B,1,Lq,1]: for each query, the key that lies `distance` before it, kept within its sequence if `clamps`.
  Positions key_at(Index distance, bool clamps) const {
    PoolVector<Index> keys;
    for (const AttentionSequence& sequence : plan_.sequences) {
      for (Index query = 0; query < sequence.queries; ++query) {
        const Index key = sequence.position(query) - distance;
        keys.push_back(sequence.first_key + (clamps ? std::clamp<Index>(key, 0, sequence.keys) : key));
      }
    }
    return Positions::from({plan_.batch, 1, plan_.queries, 1}, keys);
  }

  Positions all_keys() const { return arange<std::int64_t, B>(plan_.keys); }

  X distances() const { return pullback::abs(cast<W>(key_at(0, false) - all_keys())); }

  Tensor<bool, B> in_reach() const {
    const Positions keys = all_keys();
    return keys >= key_at(plan_.most_distance, true) && keys < key_at(plan_.least_distance - 1, true);
  }

  const AttentionPlan& plan_;
};

}  // namespace pullback::detail
