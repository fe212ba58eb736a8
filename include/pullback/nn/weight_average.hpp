// A running average of parameters: an exponential one (EMA), or an even one (SWA).
#pragma once

#include <pullback/nn/parameters.hpp>

namespace pullback {
namespace detail {

template <class W>
struct MoveTowards {
  W share;
  template <class X>
  PULLBACK_HOST_DEVICE X operator()(X from, X to) const {
    return share == 1 ? to : from + (to - from) * share;
  }
};

}  // namespace detail

namespace nn {

struct WeightAverageOptions {
  std::optional<double> decay{};  // the share that the average keeps at each update; without one, all count equally
};

/// The averages are held in the parameters' Work type, so that small updates are not rounded away.
template <class B = Cpu>
class WeightAverage {
 public:
  explicit WeightAverage(NamedTensors parameters, const WeightAverageOptions& options = {})
      : parameters_(std::move(parameters)), decay_(options.decay) {
    if (decay_ && !(*decay_ >= 0 && *decay_ <= 1)) fail(name, "decay must be from 0 to 1, but is ", *decay_);
    for (const NamedTensor& parameter : parameters_) {
      detail::require_real_on<B>(name, parameter);
      detail::with_real<B>(parameter, [&](const auto& x) { averages_.push_back(x.copied(work_type(x.dtype()))); });
    }
  }
  WeightAverage(const WeightAverage&) = delete;
  WeightAverage& operator=(const WeightAverage&) = delete;
  WeightAverage(WeightAverage&&) noexcept = default;
  WeightAverage& operator=(WeightAverage&&) noexcept = default;
  ~WeightAverage() = default;

  /// Takes in the parameters as they are now. The first update copies them.
  void update() {
    const Index count = ++*count_.data();
    const double share = decay_ && count > 1 ? 1 - *decay_ : 1 / static_cast<double>(count);
    for (std::size_t i = 0; i < averages_.size(); ++i)
      detail::with_real<B>(averages_[i], [&]<class W>(const Operand<W, B>& average) {
        BackendTraits<B>::template elementwise<W>(detail::MoveTowards<W>{static_cast<W>(share)},
                                                  std::array{average.view(), parameters_[i].tensor.view()},
                                                  std::array{average.view_for_writing()});
      });
  }

  /// Writes the averages over these tensors: the parameters themselves, or those of a clone of the model.
  void copy_to(const NamedTensors& targets) const {
    if (targets.size() != averages_.size())
      fail(name, "holds ", averages_.size(), " averages, but got ", targets.size(), " tensors");
    for (std::size_t i = 0; i < targets.size(); ++i) {
      detail::require_real_on<B>(name, targets[i]);
      if (targets[i].name != parameters_[i].name || targets[i].tensor.shape() != averages_[i].shape())
        fail(name, "cannot write the average of '", parameters_[i].name, "' ", averages_[i].shape(), " to '",
             targets[i].name, "' ", targets[i].tensor.shape());
      detail::with_real<B>(targets[i], [](const auto& target) { target.require_writable(name); });
    }
    for (std::size_t i = 0; i < targets.size(); ++i)
      BackendTraits<B>::copy(averages_[i].view(), targets[i].tensor.view_for_writing());
  }

  void visit(auto&& member) {
    member("count", count_);
    for (std::size_t i = 0; i < averages_.size(); ++i)
      detail::with_real<B>(averages_[i],
                           [&](auto average) { member(detail::join_path("average", parameters_[i].name), average); });
  }

 private:
  static constexpr std::string_view name = "WeightAverage";

  NamedTensors parameters_;
  std::optional<double> decay_;
  PoolVector<AnyTensor> averages_;
  Tensor<std::int64_t> count_ = Tensor<std::int64_t>::zeros({});
};

}  // namespace nn
}  // namespace pullback
