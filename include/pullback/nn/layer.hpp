// What the layers share, and switches that reach through a whole model.
#pragma once

#include <pullback/core/journal.hpp>
#include <pullback/nn/init.hpp>
#include <pullback/nn/parameters.hpp>

namespace pullback::nn {

/// What a layer with parameters of T takes: a tensor on its backend of any type that computes in Work<T>.
template <class X, class T, class B>
concept ActivationFor = std::derived_from<X, Operand<Work<T>, B>>;

/// `x`, which now requires a gradient.
template <RealOperand X>
X parameter(X x) {
  x.set_requires_grad();
  return x;
}

/// PyTorch's default for weights and biases: a parameter that is uniform within 1 / sqrt(fan_in) of zero.
template <Real T, class B = Cpu>
Tensor<T, B> default_parameter(const Shape& shape, Index fan_in, Rng& rng) {
  const double bound = init::deviation_for(1, fan_in);
  return parameter(uniform<T, B>(shape, rng, -bound, bound));
}

/// The base of state that calls carry forward. A function that is run again, as a checkpoint's is, would find such
/// state changed by its first run, so it may use only state that it makes itself.
class CarriedState {
 public:
  void require_current(std::string_view op) const {
    if (is_recomputing() && maker_ != detail::current_run)
      fail(op, "cannot carry state into a function that is run again, as a checkpoint's is");
  }

 private:
  const void* maker_ = is_recomputing() ? detail::current_run : nullptr;
};

/// A tensor of a layer that is saved with it but never trained.
template <Element T = float, class B = Cpu>
struct Buffer : Tensor<T, B> {
  static constexpr bool is_buffer = true;
  using Tensor<T, B>::Tensor;
  Buffer(Tensor<T, B> x) : Tensor<T, B>(std::move(x)) {}
};

/// Sets `requires_grad` on the real tensors of a model, a layer or a tensor, or on the chosen ones. Buffers are left
/// out.
template <class M>
void set_trainable(const M& model, bool trainable, const Selector& only = {}) {
  for_each_part(const_cast<M&>(model), [&]<class X>(const std::string& name, [[maybe_unused]] const X& part) {
    if constexpr (RealOperand<X> && !requires { X::is_buffer; }) {
      if (!only || only({name, part})) part.set_requires_grad(trainable);
    }
  });
}

template <class M>
void freeze(const M& model, const Selector& only = {}) {
  set_trainable(model, false, only);
}
template <class M>
void unfreeze(const M& model, const Selector& only = {}) {
  set_trainable(model, true, only);
}

/// Sets the `training` member of the model and of each layer in it that has one. Layers start in training.
template <class M>
void train(M& model, bool training = true) {
  for_each_part<detail::NoPath>(model, [&](detail::NoPath, [[maybe_unused]] auto& part) {
    if constexpr (requires { part.training = training; }) part.training = training;
  });
}
template <class M>
void eval(M& model) {
  train(model, false);
}

}  // namespace pullback::nn
