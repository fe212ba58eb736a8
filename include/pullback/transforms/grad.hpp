// Derivatives of functions on tensors. Each transform opens a level of its own, so they nest in any order.
#pragma once

#include <functional>
#include <memory>
#include <pullback/autodiff/primitives.hpp>
#include <tuple>
#include <utility>

namespace pullback {
namespace detail {

/// A tuple, a pair or an array.
template <class X>
concept TupleLike = requires { std::tuple_size<X>::value; };

/// A real argument under an identity of its own, so that other uses of the same tensor stay constants to this level.
template <class X>
decltype(auto) own_identity(X&& x) {
  using Plain = std::remove_cvref_t<X>;
  if constexpr (RealOperand<Plain>) return x.defined() ? alias<Plain>(x) : Plain();
  else return static_cast<std::remove_reference_t<X>&>(x);
}

/// The gradient of `x`, which is zero if the output does not depend on it.
template <RealOperand X>
WorkTensor<X> gradient_or_zeros(const Gradients& gradients, const X& x) {
  if (!x.defined()) return {};
  return gradients.contains(x) ? gradients[x] : WorkTensor<X>::zeros(x.shape());
}

/// The only element of a tuple of one, or else the tuple.
template <class... Xs>
auto unwrapped(std::tuple<Xs...> all) {
  if constexpr (sizeof...(Xs) == 1) return std::get<0>(std::move(all));
  else return all;
}

/// A function's output, and the closed tape that leads to it from the real arguments Xs.
template <RealOperand Y, RealOperand... Xs>
class Trace {
 public:
  template <class Call>
  Trace(const Call& call, const Xs&... inputs) : inputs_(inputs...) {
    ((inputs.defined() ? tape_.watch(inputs) : void()), ...);
    output_ = call();
    tape_.close();
  }

  const Y& output() const { return output_; }

  std::tuple<WorkTensor<Xs>...> pull_back(const OperandOf<Y>& dy, bool keep) {
    if (dy.shape() != output_.shape()) fail("vjp", "dy is ", dy.shape(), ", but the output is ", output_.shape());
    const Gradients all = tape_.tracks(output_) ? tape_.backward(output_, dy, {.keep = keep}) : Gradients();
    return std::apply([&](const Xs&... x) { return std::tuple(gradient_or_zeros(all, x)...); }, inputs_);
  }

 private:
  Tape tape_{Tape::Tracks::WatchedOnly};
  std::tuple<Xs...> inputs_;
  Y output_;
};

/// References to those that are real tensors, in order.
template <class... Inputs>
auto real_inputs(const Inputs&... inputs) {
  const auto keep = []<class X>([[maybe_unused]] const X& x) {
    if constexpr (RealOperand<X>) return std::tuple<const X&>(x);
    else return std::tuple<>();
  };
  return std::tuple_cat(keep(inputs)...);
}

/// Traces `f(arguments...)`, with respect to those that are real tensors.
template <class F, class... Arguments>
auto trace(F& f, Arguments&... arguments) {
  return [&](auto&&... own) {
    return std::apply(
        [&]<class... Xs>(const Xs&... real) {
          using Traced = Trace<std::decay_t<decltype(std::invoke(f, own...))>, Xs...>;
          const auto call = [&] { return std::invoke(f, own...); };
          return std::allocate_shared<Traced>(PoolAllocator<Traced>{}, call, real...);
        },
        real_inputs(own...));
  }(own_identity(arguments)...);
}

/// Lets a const closure call a function that changes its own state, as std::function does.
template <class F>
struct Held {
  mutable F f;
};

/// The tangents of a tensor or of a tuple of them, in the same form.
template <class Y>
Y tangents_of(const Sweep& sweep, const Y& y) {
  if constexpr (TupleLike<Y>) {
    return std::apply([&](const auto&... each) { return Y{tangents_of(sweep, each)...}; }, y);
  } else {
    if (!y.defined()) return y;
    if (!sweep.tracks(y)) return Y(Unchecked{}, OperandOf<Y>::zeros(y.shape(), y.dtype()));
    const Pause this_level(sweep.serial());
    const Y tangent = conform<Y>(sweep.tangent_of(y));
    return tangent.layout().repeats() ? copy(tangent) : tangent;
  }
}

template <class Y>
void drop_tangents(const Sweep& sweep, const Y& y) {
  if constexpr (TupleLike<Y>) std::apply([&](const auto&... each) { (drop_tangents(sweep, each), ...); }, y);
  else sweep.take_tangent(y);
}

}  // namespace detail

/// `f(arguments...)`, and a function that maps any dy to the gradients of sum(y * dy): one for each argument that is a
/// real tensor, in a tuple if there are several. It can be called many times, on one thread at a time.
template <class F, class... Arguments>
  requires(RealOperand<std::remove_cvref_t<Arguments>> || ...)
auto vjp(F&& f, Arguments&&... arguments) {
  const auto traced = detail::trace(f, arguments...);
  using Y = std::remove_cvref_t<decltype(traced->output())>;
  return std::pair(traced->output(),
                   [traced](const OperandOf<Y>& dy) { return detail::unwrapped(traced->pull_back(dy, true)); });
}

/// A function that gives f's value, which has one element, and its gradients in the form that `vjp` gives them.
template <class F>
auto value_and_grad(F f) {
  return [held = detail::Held<F>{std::move(f)}]<class... Arguments>(Arguments&&... arguments)
    requires(RealOperand<std::remove_cvref_t<Arguments>> || ...)
  {
    const auto traced = detail::trace(held.f, arguments...);
    const auto& y = traced->output();
    if (y.size() != 1)
      fail("grad", "the function must return one element, but its output is ", y.shape(), "; use vjp or jacobian");
    using Seed = WorkTensor<std::remove_cvref_t<decltype(y)>>;
    return std::pair(y, detail::unwrapped(traced->pull_back(Seed::ones(y.shape()), false)));
  };
}

/// A function that gives the gradients alone.
template <class F>
auto grad(F f) {
  return [both = value_and_grad(std::move(f))]<class... Arguments>(Arguments&&... arguments)
    requires(RealOperand<std::remove_cvref_t<Arguments>> || ...)
  { return both(arguments...).second; };
}

/// `f(inputs...)` and its derivative along `tangents`, of which an undefined one is zero. No tape is kept. `f` returns
/// a tensor or a tuple of them.
template <class F, RealOperand... Xs, RealOperand... Tangents>
  requires(sizeof...(Xs) == sizeof...(Tangents))
auto jvp(F&& f, const std::tuple<Xs...>& inputs, const std::tuple<Tangents...>& tangents) {
  return [&]<std::size_t... I>(std::index_sequence<I...>) {
    std::tuple<Xs...> own{detail::own_identity(std::get<I>(inputs))...};
    const detail::Sweep sweep;
    (sweep.attach("jvp", std::get<I>(own), static_cast<const OperandOf<Xs>&>(std::get<I>(tangents))), ...);
    const auto y = std::invoke(f, std::get<I>(own)...);
    auto both = std::pair(y, detail::tangents_of(sweep, y));
    detail::drop_tangents(sweep, y);
    return both;
  }(std::index_sequence_for<Xs...>{});
}

template <class F, RealOperand X>
auto jvp(F&& f, const X& x, const OperandOf<X>& tangent) {
  return jvp(f, std::tuple(x), std::tuple(tangent));
}

/// The Hessian of `f` at `x` times `v`, by forward over reverse. Both are tensors, or both are tuples of them.
template <class F, class X, class V>
auto hvp(F&& f, const X& x, const V& v) {
  return jvp(grad(std::ref(f)), x, v).second;
}

}  // namespace pullback
