// Dynamic loss scaling, which keeps gradients within the narrow range of `half`.
#pragma once

#include <pullback/optim/optimizer.hpp>

namespace pullback {

struct LossScalerOptions {
  double initial_scale = 65536;
  double growth_factor = 2;
  double backoff_factor = 0.5;
  Index growth_interval = 2000;  // finite steps in a row, after which the scale grows
  double min_scale = 0x1p-16;    // gradients that are not finite even at this scale are an error
};

class LossScaler {
 public:
  explicit LossScaler(const LossScalerOptions& options = {})
      : options_(options), scale_(Tensor<double>::full({}, options.initial_scale)) {
    if (!(options.min_scale > 0 && options.min_scale <= options.initial_scale && options.initial_scale <= max_scale))
      fail(name, "needs 0 < min_scale <= initial_scale <= 2^100, but got ", options.min_scale, " and ",
           options.initial_scale);
    if (!(options.backoff_factor > 0 && options.backoff_factor < 1 && options.growth_factor >= 1))
      fail(name, "needs 0 < backoff_factor < 1 <= growth_factor, but got ", options.backoff_factor, " and ",
           options.growth_factor);
    if (options.growth_interval < 1) fail(name, "growth_interval must be positive, but is ", options.growth_interval);
  }

  double value() const { return scale_.item(); }

  /// What to call `backward` on.
  template <RealOperand X>
  WorkTensor<X> scale(const X& loss) const {
    return cast<typename X::WorkType>(loss) * value();
  }

  /// Steps with the gradients of a scaled loss, and returns their unscaled norm. If they overflowed, it skips the step,
  /// lowers the scale and returns nothing.
  template <class B>
  std::optional<double> step(Optimizer<B>& optimizer, const Gradients& gradients) {
    const std::optional<double> norm =
        value() > options_.min_scale ? optimizer.try_step(gradients, value()) : optimizer.step(gradients, value());
    update(norm.has_value());
    return norm;
  }

  /// Adjusts the scale, for a loop that calls `try_step` itself, as one with several optimizers does.
  void update(bool were_finite) {
    Index& streak = *streak_.data();
    streak = were_finite ? streak + 1 : 0;
    const bool grows = streak >= options_.growth_interval;
    const double factor = grows ? options_.growth_factor : were_finite ? 1 : options_.backoff_factor;
    *scale_.data() = std::clamp(value() * factor, options_.min_scale, max_scale);
    if (grows) streak = 0;
  }

  void visit(auto&& member) { member("scale", scale_), member("streak", streak_); }

 private:
  static constexpr std::string_view name = "loss_scaler";
  static constexpr double max_scale = 0x1p100;  // its inverse is still a normal float

  LossScalerOptions options_;
  Tensor<double> scale_;
  Tensor<std::int64_t> streak_ = Tensor<std::int64_t>::zeros({});
};

}  // namespace pullback
