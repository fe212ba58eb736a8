// Any generic functor as one vectorised, broadcasting, differentiable pass.
#pragma once

#include <pullback/autodiff/dual.hpp>
#include <pullback/autodiff/primitives/broadcast.hpp>
#include <pullback/autodiff/primitives/views.hpp>

namespace pullback {

/// A functor that states its own derivative: `derivative<I>(t, x...)` is t times the slope in argument I. It is
/// written in maths functions, so it serves packs and tensors alike. All other functors are built from these.
template <class F>
concept BaseRule = F::is_base_rule;

template <class F, class... Xs>
  requires Combinable<Xs...>
Promoted<Xs...> map(const F& f, const Xs&... inputs);

namespace detail {

template <class F>
constexpr std::string_view name_of_functor() {
  if constexpr (requires { F::name; }) return F::name;
  else return "map";
}

/// Maps (t, x...) to t times the slope of `f` in each x. The runs share their values, which the compiler computes once.
template <class F>
struct Slopes {
  F f;

  template <class L, class... Ls>
  PULLBACK_HOST_DEVICE std::array<L, sizeof...(Ls)> operator()(L t, Ls... xs) const {
    return all(std::index_sequence_for<Ls...>{}, t, xs...);
  }

  template <std::size_t... I, class L, class... Ls>
  PULLBACK_HOST_DEVICE std::array<L, sizeof...(Ls)> all(std::index_sequence<I...> arguments, L t, Ls... xs) const {
    return {one<I>(arguments, t, xs...)...};
  }

  template <std::size_t Wrt, std::size_t... I, class L, class... Ls>
  PULLBACK_HOST_DEVICE L one(std::index_sequence<I...> /*arguments*/, L t, Ls... xs) const {
    if constexpr (BaseRule<F>) return f.template derivative<Wrt>(t, xs...);
    else return Dual<L>(f(Dual<L>(xs, t, I == Wrt)...)).tangent;
  }
};

template <class X, std::size_t N>
struct MapBackward {
  std::array<std::optional<X>, N> inputs{};
  auto by_input() {
    return std::apply([](auto&... each) { return std::tie(each...); }, inputs);
  }
};

template <class F, class X, class Indices>
struct MapResult;

template <class F, class X, std::size_t... I>
struct MapResult<F, X, std::index_sequence<I...>> {
  static constexpr std::string_view name = name_of_functor<F>();
  static constexpr std::size_t count = sizeof...(I);
  using Wanted = std::array<bool, count>;
  template <std::size_t>
  using Each = X;

  X output;
  F f;
  std::array<Saved<X>, count> saved;

  MapBackward<X, count> backward(const X& dy, Wanted wanted = {(I < count)...}) const {
    std::array<X, count> terms = slopes(dy, wanted);
    MapBackward<X, count> gradients;
    ((wanted[I] ? void(gradients.inputs[I] = sum_to(terms[I], input(I).shape())) : void()), ...);
    return gradients;
  }

  X tangent(const Each<I>&... tangents) const {
    X total;
    for (std::size_t i = 0; const X* dx : {&tangents...}) {
      if (dx->defined()) {
        const X term = slopes(*dx, {(I == i)...})[i];
        total = total.defined() ? total + term : term;
      }
      ++i;
    }
    return total;
  }

 private:
  const X& input(std::size_t i) const { return saved[i].get(name); }

  /// `t` times the slope in each wanted input, at the output's shape.
  std::array<X, count> slopes(const X& t, Wanted wanted) const {
    using W = typename X::WorkType;
    const Layout layout = broadcast_layout(name, {&input(I)..., &t});
    std::array<X, count> terms;
    if constexpr (BaseRule<F>) {
      if (pullback::is_tracked(name, t, input(I)...)) {
        const auto by_rule = [&]<std::size_t Wrt>() { return f.template derivative<Wrt>(t, input(I)...); };
        ((wanted[I] ? void(terms[I] = expand<X>(by_rule.template operator()<I>(), layout.shape)) : void()), ...);
        return terms;
      }
    }
    for (std::size_t i = 0; i < count; ++i)  // a term that will be summed is not rounded first
      if (wanted[i]) terms[i] = X::empty(layout, input(i).shape() == layout.shape ? input(i).dtype() : dtype_of<W>);
    TraitsOf<X>::template elementwise<W>(Slopes<F>{f}, std::array{t.view(), input(I).view()...},
                                         std::array{terms[I].view()...});
    return terms;
  }
};

template <class F>
struct Map {
  static constexpr std::string_view name = name_of_functor<F>();
  static constexpr bool closed = BaseRule<F>;
  F f;

  template <class X, class... Xs>
  MapResult<F, X, std::index_sequence_for<X, Xs...>> forward(const X& x, const Xs&... rest) const {
    return {elementwise<X>(name, promoted_type(x, rest...), f, x, rest...), f, {x, rest...}};
  }

  /// Higher derivatives call the same functor on whole tensors.
  template <class... Xs>
  FamilyOf<Xs...> define(const Xs&... inputs) const {
    using X = FamilyOf<Xs...>;
    return expand<X>(lift<X>(f(static_cast<const X&>(inputs)...)), broadcast_layout(name, {&inputs...}).shape);
  }
};

}  // namespace detail

/// `f` is generic in its arguments, captures only numbers, and branches with `where`.
template <class F, class... Xs>
  requires Combinable<Xs...>
Promoted<Xs...> map(const F& f, const Xs&... inputs) {
  using X = FamilyOf<Xs...>;
  if constexpr (RealOperand<X>) {
    return {Unchecked{}, record(detail::Map<F>{f}, detail::lift<X>(inputs)...)};
  } else {
    constexpr DType type = dtype_of<typename X::WorkType>;
    return detail::elementwise<Promoted<Xs...>>(detail::Map<F>::name, type, f, detail::lift<X>(inputs)...);
  }
}

}  // namespace pullback
