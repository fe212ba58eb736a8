// Routing weights in one launch each way. A token's choices are few, so a thread goes through them all.
#pragma once

#include <cmath>
#include <pullback/backend/cuda/backend.hpp>
#include <pullback/backend/plans/routing.hpp>

namespace pullback {
namespace cuda::routing {

using Share = RoutingWeightsPlan::Share;

/// One token's chosen experts. Choice j has the share `term(j) / total`.
template <class W>
class Choices {
 public:
  PULLBACK_DEVICE Choices(const RoutingWeightsPlan& plan, const Row& source, const Row& ids)
      : share_(plan.share), source_(source), ids_(ids) {
    if (share_ == Share::Score) return;
    for (Index j = 0; is_in_logarithms() && j < ids.width; ++j)
      greatest_ = Combine{Reduction::Max}(greatest_, logarithm(j));
    total_ = 0;
    for (Index j = 0; j < ids.width; ++j) total_ += term(j);
    total_ += static_cast<W>(plan.epsilon);
  }

  PULLBACK_DEVICE W share(Index j) const { return term(j) / total_; }

  /// The gradient of choice j's source, given those of the shares.
  PULLBACK_DEVICE W gradient(Index j, const Row& dshares) const {
    if (share_ == Share::Score) return dshares.get<W>(j);
    W mean = 0;
    for (Index i = 0; i < ids_.width; ++i) mean += dshares.get<W>(i) * share(i);
    const W excess = dshares.get<W>(j) - mean;
    if (share_ == Share::OfScores) return excess / total_;
    return excess * share(j) / (share_ == Share::OfSigmoids ? 1 + std::exp(chosen(j)) : 1);
  }

 private:
  PULLBACK_DEVICE bool is_in_logarithms() const { return share_ == Share::OfPowers || share_ == Share::OfSigmoids; }
  PULLBACK_DEVICE W chosen(Index j) const { return source_.get<W>(ids_.get<std::int32_t>(j)); }
  PULLBACK_DEVICE W logarithm(Index j) const {
    const W x = chosen(j);
    return share_ == Share::OfPowers ? x : (x < 0 ? x : 0) - std::log1p(std::exp(-std::abs(x)));
  }
  PULLBACK_DEVICE W term(Index j) const { return is_in_logarithms() ? std::exp(logarithm(j) - greatest_) : chosen(j); }

  Share share_;
  Row source_, ids_;
  W greatest_ = -std::numeric_limits<W>::infinity(), total_ = 1;
};

template <class W>
void forward(const RoutingWeightsPlan& plan, View source, View ids, View weights) {
  const Rows sources(source), chosen(ids);
  W* const out = weights.as<W>();
  for_each(weights.size(), [=] PULLBACK_DEVICE(Index i) {
    const Division place = divide(i, chosen.width());
    const Choices<W> choices(plan, sources[place.quotient], chosen[place.quotient]);
    out[i] = choices.share(place.remainder) * static_cast<W>(plan.scale);
  });
}

/// A token chooses an expert at most once.
template <class W>
void backward(const RoutingWeightsPlan& plan, View source, View ids, View dweights, View dsource) {
  const Rows sources(source), chosen(ids), dys(dweights);
  W* const out = dsource.as<W>();
  for_each(dsource.size(), [=] PULLBACK_DEVICE(Index i) {
    const Division place = divide(i, sources.width());
    const Index token = place.quotient;
    const Row row = chosen[token];
    Index j = 0;
    while (j < row.width && row.get<std::int32_t>(j) != place.remainder) ++j;
    out[i] =
        j == row.width ? 0 : Choices<W>(plan, sources[token], row).gradient(j, dys[token]) * static_cast<W>(plan.scale);
  });
}

}  // namespace cuda::routing

template <>
struct Fused<RoutingWeightsPlan, Cuda> {
  template <Wide W>
  static constexpr auto forward = cuda::routing::forward<W>;
  template <Wide W>
  static constexpr auto backward = cuda::routing::backward<W>;
};

}  // namespace pullback
