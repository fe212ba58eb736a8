// A linear layer in which each row meets the weights of its own expert.
#pragma once

#include <pullback/autodiff/primitives.hpp>
#include <pullback/backend/plans/experts.hpp>

namespace pullback {

template <Real T, class B = Cpu>
struct ExpertProjectionBackward {
  std::optional<Tensor<T, B>> input{};
  std::optional<Tensor<Work<T>, B>> weight{}, bias{};
  auto by_input() { return std::tie(input, weight, bias); }
};

struct ExpertProjectionWanted {
  bool input = true, weight = true, bias = true;
};

/// Every rule is a grouped product over the rows as they were sorted once. A bias is the weight of an input of ones.
template <Real T, class B = Cpu>
class ExpertProjectionOutput {
  using W = Work<T>;
  using X = Operand<W, B>;
  static constexpr std::string_view name = "expert_projection";

 public:
  using Wanted = ExpertProjectionWanted;

  Tensor<T, B> output;

  ExpertProjectionOutput(const X& x, const RowGroups<B>& groups, const X& weight, const X& bias)
      : product_{{}, {groups, detail::Factor::Y, dtype_of<T>, dtype_of<T>, name}, x, weight},
        shape_{x.size(0), weight.size(1)},
        has_bias_(bias.defined()) {
    if constexpr (HasFused<ExpertProjectionPlan, B>) {
      output = Tensor<T, B>::empty(shape_);
      Fused<ExpertProjectionPlan, B>::template forward<W>({groups.view()}, x.view(), weight.view(), bias.view(),
                                                          output.view());
    } else {
      auto unrounded = product_.op;
      unrounded.type = dtype_of<W>;
      output = cast<T>(add_defined(unrounded.forward(x, weight).output, spread(bias)));
    }
  }

  ExpertProjectionBackward<T, B> backward(const Tensor<T, B>& dy, Wanted wanted = {}) const {
    if (dy.shape() != shape_) fail(name, "dy must have the output's shape ", shape_, ", but is ", dy.shape());
    const BinaryBackward<X> factors = product_.backward(dy, {wanted.input, wanted.weight});
    ExpertProjectionBackward<T, B> gradients;
    if (factors.first) gradients.input.emplace(Unchecked{}, *factors.first);
    if (factors.second) gradients.weight.emplace(Unchecked{}, *factors.second);
    if (wanted.bias && has_bias_)
      gradients.bias.emplace(Unchecked{}, squeeze(record(wide(detail::Factor::W), ones(), X(dy)), 1));
    return gradients;
  }

  X tangent(const Tensor<T, B>& dx, const X& dweight, const X& dbias) const {
    return add_defined(product_.tangent(dx, dweight), spread(dbias));
  }

 private:
  detail::GroupedMatmul<B> wide(detail::Factor gives) const {
    return {product_.op.groups, gives, dtype_of<W>, dtype_of<W>, name};
  }
  X ones() const { return expand(detail::lift<X>(1), {shape_[0], 1}); }
  /// Each row's own row of a bias [E,N], if there is one.
  X spread(const X& bias) const {
    return bias.defined() ? record(wide(detail::Factor::X), ones(), unsqueeze(bias, 1)) : bias;
  }

  detail::GroupedResult<X> product_;
  Shape shape_;
  bool has_bias_;
};

/// y[m] = weight[e] x[m] + bias[e] with e = ids[m] - first_expert, for x [M,K], ids [M] in any order, weight [E,N,K]
/// and an optional bias [E,N].
struct ExpertProjection {
  static constexpr std::string_view name = "expert_projection";
  static constexpr bool closed = true;
  Index first_expert = 0;  // the id of weight[0], for a shard that owns a range of a model's experts

  template <Real T, class B>
  ExpertProjectionOutput<T, B> forward(const Tensor<T, B>& x, const Tensor<std::int32_t, B>& ids,
                                       const Weight<T, B>& weight, const Weight<T, B>& bias = {}) const {
    check(x, ids, weight, bias);
    return {x, RowGroups<B>(ids, weight.size(0), first_expert, name), weight, bias};
  }

 private:
  static void check(const AnyTensor& x, const AnyTensor& ids, const AnyTensor& weight, const AnyTensor& bias) {
    require_untracked(name, x, weight, bias);
    if (weight.rank() != 3) fail(name, "the weight must be [experts,out,in], but is ", weight.shape());
    if (x.rank() != 2 || x.size(1) != weight.size(2))
      fail(name, "weight ", weight.shape(), " needs an input of [rows,", weight.size(2), "], but it is ", x.shape());
    if (ids.shape() != Shape{x.size(0)})
      fail(name, "input ", x.shape(), " needs ids of [", x.size(0), "], but they are ", ids.shape());
    if (bias.defined() && bias.shape() != weight.shape().without(2))
      fail(name, "weight ", weight.shape(), " needs a bias of ", weight.shape().without(2), ", but it is ",
           bias.shape());
  }
};

template <Real T, class B>
Tensor<T, B> expert_projection(const Tensor<T, B>& x, const Tensor<std::int32_t, B>& ids, const Weight<T, B>& weight,
                               const Weight<T, B>& bias, const ExpertProjection& op = {}) {
  return record(op, x, ids, weight, bias);
}
template <Real T, class B>
Tensor<T, B> expert_projection(const Tensor<T, B>& x, const Tensor<std::int32_t, B>& ids, const Weight<T, B>& weight,
                               const ExpertProjection& op = {}) {
  return expert_projection(x, ids, weight, std::nullopt, op);
}

}  // namespace pullback
