// The weights of the experts that each token has chosen.
#pragma once

#include <pullback/backend/plans/routing.hpp>
#include <pullback/ops/activations.hpp>
#include <pullback/ops/softmax.hpp>

namespace pullback::detail {

template <class B>
struct RoutingWeights {
  static constexpr std::string_view name = "route";

  RoutingWeightsPlan plan;
  Tensor<std::int32_t, B> ids;

  template <Wide W>
  struct Result {
    using X = Tensor<W, B>;

    X output;
    RoutingWeightsPlan plan;
    Saved<X> source;
    Saved<Tensor<std::int32_t, B>> ids;

    UnaryBackward<X> backward(const X& dy) const {
      const X dx = X::empty(source.get(name).shape());
      Fused<RoutingWeightsPlan, B>::template backward<W>(plan, source.get(name).view(), ids.get(name).view(), dy.view(),
                                                         dx.view());
      return {dx};
    }
  };

  template <Wide W>
  Tensor<W, B> operator()(const Tensor<W, B>& source) const {
    if constexpr (HasFused<RoutingWeightsPlan, B>) return record(*this, source);
    else return define(source);
  }

  template <Wide W>
  Tensor<W, B> define(const Tensor<W, B>& source) const {
    using Share = RoutingWeightsPlan::Share;
    Tensor<W, B> weights = gather(source, -1, ids);
    if (plan.share == Share::OfScores) weights = weights / (sum(weights, -1, keep_dims) + plan.epsilon);
    else if (plan.share != Share::Score)
      weights = softmax(plan.share == Share::OfPowers ? weights : log_sigmoid(weights), -1);
    return plan.scale == 1 ? weights : weights * plan.scale;
  }

  template <Wide W>
  Result<W> forward(const Tensor<W, B>& source) const {
    const auto weights = Tensor<W, B>::empty(ids.shape());
    Fused<RoutingWeightsPlan, B>::template forward<W>(plan, source.view(), ids.view(), weights.view());
    return {weights, plan, source, ids};
  }
};

}  // namespace pullback::detail
