// RMSNorm and LayerNorm over the last axis. They differ only in whether a row's mean is taken out first.
#pragma once

#include <cmath>
#include <pullback/autodiff/primitives.hpp>
#include <pullback/backend/plans/norm.hpp>

namespace pullback {

template <Real T, class B = Cpu>
struct NormBackward {
  std::optional<Tensor<T, B>> input{};
  std::optional<Tensor<Work<T>, B>> weight{}, bias{};
  auto by_input() { return std::tie(input, weight, bias); }
};

struct NormWanted {
  bool input = true, weight = true, bias = true;
};

namespace detail {

template <class X>
struct Standardized {
  X values, rstd, mean;  // the statistics are [...,1]
};

template <class Op, class X>
Standardized<X> standardize(const Op& op, const X& x) {
  X centered, row_mean;
  if constexpr (Op::centers) {
    // A second mean takes out the rounding error of the first, which a large rstd would magnify.
    const X rough = mean(detach(x), -1, keep_dims), shifted = x - rough, error = mean(shifted, -1, keep_dims);
    centered = shifted - error;
    row_mean = rough + error;
  } else {
    centered = x;
  }
  // Measured in units of the largest element, no square overflows. The result does not depend on the unit.
  const X floor = lift<X>(std::sqrt(op.eps));
  const X unit = x.size() == 0 ? floor : maximum(max(abs(detach(centered)), -1, keep_dims), floor);
  const X scaled = centered / unit, root_eps = floor / unit;
  const X deviation = sqrt(X(mean(square(scaled), -1, keep_dims)) + root_eps * root_eps);
  return {scaled / deviation, 1 / (deviation * unit), row_mean};
}

template <class Op, class X>
X define_norm(const Op& op, const X& x, const X& weight, const X& bias) {
  const X normalized = standardize(op, x).values;
  return add_defined(weight.defined() ? normalized * weight : normalized, bias);
}

inline void check_eps(std::string_view op, double eps) {
  if (!(eps >= 0 && eps <= std::numeric_limits<float>::max()))
    fail(op, "eps must be a finite float that is not negative, but is ", eps);
}

inline void check_norm(std::string_view op, double eps, const AnyTensor& x, const AnyTensor& weight,
                       const AnyTensor& bias) {
  require_untracked(op, x, weight, bias);
  check_eps(op, eps);
  if (x.rank() == 0) fail(op, "the input needs an axis to normalize over, but its shape is []");
  const auto check = [&](const char* role, const AnyTensor& given) {
    if (given.defined() && given.shape() != Shape{x.size(-1)})
      fail(op, "input ", x.shape(), " needs a ", role, " of [", x.size(-1), "], but it is ", given.shape());
  };
  check("weight", weight), check("bias", bias);
}

}  // namespace detail

template <class Op, Real T, class B = Cpu>
class NormOutput {
  using W = Work<T>;
  using Plan = NormPlan<Op::centers>;

 public:
  using Wanted = NormWanted;

  Tensor<T, B> output;
  Tensor<W, B> rstd;  // [...]: 1 / sqrt(variance + eps) of each row
  Tensor<W, B> mean;  // [...], for LayerNorm only

  NormOutput(const Op& op, const Tensor<T, B>& x, const Weight<T, B>& weight, const Weight<T, B>& bias)
      : op_(op), input_(x), weight_(weight), bias_(bias) {
    detail::check_norm(Op::name, op.eps, x, weight, bias);
    const Shape rows = x.shape().without(-1);
    if constexpr (HasFused<Plan, B>) {
      output = Tensor<T, B>::empty(x.shape());
      const auto statistic = [&] { return x.size() > 0 ? Tensor<W, B>::empty(rows) : Tensor<W, B>::full(rows, NAN); };
      rstd = statistic();
      if (Op::centers) mean = statistic(), remainder_ = statistic();
      if (x.size() > 0)
        Fused<Plan, B>::template forward<W>({op.eps}, arguments(), output.view(),
                                            {rstd.view(), mean.view(), remainder_.view()});
    } else {
      output = output_by_definition<Tensor<T, B>>(op, x, weight, bias);
      const auto standardized = detail::standardize<Op, Operand<W, B>>(op, cast<W>(x));
      rstd = {Unchecked{}, reshape(standardized.rstd, rows)};
      if (Op::centers) mean = {Unchecked{}, reshape(standardized.mean, rows)};
    }
    rstd_ = rstd;
    mean_ = mean;
  }

  NormBackward<T, B> backward(const Tensor<T, B>& dy, Wanted wanted = {}) const {
    const Tensor<T, B>& x = input_.get(Op::name);
    const Weight<T, B>&weight = weight_.get(Op::name), &bias = bias_.get(Op::name);
    require_untracked(Op::name, dy, x, weight, bias);
    if (dy.shape() != x.shape()) fail(Op::name, "dy must have the output's shape ", x.shape(), ", but is ", dy.shape());
    if constexpr (HasFused<Plan, B>) {
      const auto per_column = x.size() > 0 ? Tensor<W, B>::empty : Tensor<W, B>::zeros;
      NormBackward<T, B> gradients;
      NormViews to{};
      if (wanted.input) to.input = gradients.input.emplace(Tensor<T, B>::empty(x.shape())).view();
      if (wanted.weight && weight.defined()) to.weight = gradients.weight.emplace(per_column(weight.shape())).view();
      if (wanted.bias && bias.defined()) to.bias = gradients.bias.emplace(per_column(bias.shape())).view();
      if (x.size() > 0 && (to.input || to.weight || to.bias))
        Fused<Plan, B>::template backward<W>({op_.eps}, arguments(), statistics(), dy.view(), to);
      return gradients;
    } else {
      return backward_by_definition<NormBackward<T, B>>(op_, dy, {wanted.input, wanted.weight, wanted.bias}, x, weight,
                                                        bias);
    }
  }

  Tensor<T, B> tangent(const Tensor<T, B>& dx, const Weight<T, B>& dweight, const Weight<T, B>& dbias) const
    requires HasFused<Plan, B>
  {
    require_untracked(Op::name, input_.get(Op::name), weight_.get(Op::name), bias_.get(Op::name));
    const Shape& shape = input_.get(Op::name).shape();
    if (dx.defined() && dx.shape() != shape)
      fail(Op::name, "the input ", shape, " cannot have a tangent of shape ", dx.shape());
    detail::check_norm(Op::name, op_.eps, dx.defined() ? dx : input_.get(Op::name), dweight, dbias);
    const auto dy = Tensor<T, B>::empty(shape);
    if (dy.size() > 0)
      Fused<Plan, B>::template tangent<W>({op_.eps}, arguments(), statistics(),
                                          {dx.view(), dweight.view(), dbias.view()}, dy.view());
    return dy;
  }

 private:
  NormViews arguments() const {
    return {input_.get(Op::name).view(), weight_.get(Op::name).view(), bias_.get(Op::name).view()};
  }
  NormStatistics statistics() const {
    return {rstd_.get(Op::name).view(), mean_.get(Op::name).view(), remainder_.view()};
  }

  Op op_;
  Saved<Tensor<T, B>> input_;
  Saved<Operand<W, B>> weight_, bias_;
  Saved<AnyTensor> rstd_, mean_;
  AnyTensor remainder_;
};

struct RmsNorm;
struct LayerNorm;

template <Real T, class B = Cpu>
using RmsNormOutput = NormOutput<RmsNorm, T, B>;
template <Real T, class B = Cpu>
using RmsNormBackward = NormBackward<T, B>;
template <Real T, class B = Cpu>
using LayerNormOutput = NormOutput<LayerNorm, T, B>;
template <Real T, class B = Cpu>
using LayerNormBackward = NormBackward<T, B>;

/// x / sqrt(mean(x^2) + eps) * weight + bias, for x [...,H] and an optional weight and bias [H].
struct RmsNorm {
  static constexpr std::string_view name = "rms_norm";
  static constexpr bool centers = false;
  double eps = 1e-6;

  template <RealOperand X>
  OperandOf<X> define(const X& x, const X& weight, const X& bias) const {
    return detail::define_norm<RmsNorm, OperandOf<X>>(*this, x, weight, bias);
  }

  template <Real T, class B>
  RmsNormOutput<T, B> forward(const Tensor<T, B>& x, const Weight<T, B>& weight = {},
                              const Weight<T, B>& bias = {}) const {
    return {*this, x, weight, bias};
  }
};

/// (x - mean(x)) / sqrt(variance(x) + eps) * weight + bias, for x [...,H] and an optional weight and bias [H].
struct LayerNorm {
  static constexpr std::string_view name = "layer_norm";
  static constexpr bool centers = true;
  double eps = 1e-5;

  template <RealOperand X>
  OperandOf<X> define(const X& x, const X& weight, const X& bias) const {
    return detail::define_norm<LayerNorm, OperandOf<X>>(*this, x, weight, bias);
  }

  template <Real T, class B>
  LayerNormOutput<T, B> forward(const Tensor<T, B>& x, const Weight<T, B>& weight = {},
                                const Weight<T, B>& bias = {}) const {
    return {*this, x, weight, bias};
  }
};

template <Real T, class B>
Tensor<T, B> rms_norm(const Tensor<T, B>& x, const Weight<T, B>& weight, const Weight<T, B>& bias,
                      const RmsNorm& op = {}) {
  return record(op, x, weight, bias);
}
template <Real T, class B>
Tensor<T, B> rms_norm(const Tensor<T, B>& x, const Weight<T, B>& weight, const RmsNorm& op = {}) {
  return rms_norm(x, weight, std::nullopt, op);
}
template <Real T, class B>
Tensor<T, B> rms_norm(const Tensor<T, B>& x, const RmsNorm& op = {}) {
  return rms_norm(x, std::nullopt, std::nullopt, op);
}

template <Real T, class B>
Tensor<T, B> layer_norm(const Tensor<T, B>& x, const Weight<T, B>& weight, const Weight<T, B>& bias,
                        const LayerNorm& op = {}) {
  return record(op, x, weight, bias);
}
template <Real T, class B>
Tensor<T, B> layer_norm(const Tensor<T, B>& x, const Weight<T, B>& weight, const LayerNorm& op = {}) {
  return layer_norm(x, weight, std::nullopt, op);
}
template <Real T, class B>
Tensor<T, B> layer_norm(const Tensor<T, B>& x, const LayerNorm& op = {}) {
  return layer_norm(x, std::nullopt, std::nullopt, op);
}

}  // namespace pullback
