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

/// Gives each wanted input, which `operands` lists before `t`, a term of the output's shape. One may take over `t`.
template <class X>
PULLBACK_NOINLINE void room_for_slopes(std::string_view op, TensorList operands, std::span<const bool> wanted, X& t,
                                       std::span<X> terms) {
  const Layout* common = common_layout(operands);
  const bool is_spare = common != nullptr && t.layout().row_major_size() > 0 && t.is_exclusive();
  for (std::size_t i = 0; i < terms.size(); ++i) {
    if (!wanted[i]) continue;
    const AnyTensor& x = *operands.begin()[i];
    if (common == nullptr) {
      const Layout layout = broadcast_layout(op, operands);
      // A term that will be summed is not rounded first.
      terms[i] = X::empty(layout, x.shape() == layout.shape ? x.dtype() : work_type(x.dtype()));
    } else {
      terms[i] =
          is_spare && t.defined() && t.dtype() == x.dtype() ? std::exchange(t, {}) : X::empty(*common, x.dtype());
    }
  }
}

template <class F, class X, class Indices>
struct MapResult;

template <class F, class X, std::size_t... I>
struct MapResult<F, X, std::index_sequence<I...>> {
  static constexpr std::string_view name = name_of_functor<F>();
  static constexpr std::size_t count = sizeof...(I);
  using Wanted = std::array<bool, count>;
  static constexpr Wanted everything{(I < count)...};
  template <std::size_t>
  using Each = X;

  X output;
  F f;
  std::array<Saved<X>, count> saved;

  /// Takes `dy` by value: if no one else holds it, one gradient is written over it.
  MapBackward<X, count> backward(X dy, Wanted wanted = everything) const {
    std::array<X, count> terms = slopes(dy, wanted);
    MapBackward<X, count> gradients;
    for (std::size_t i = 0; i < count; ++i) {
      if (!wanted[i]) continue;
      if (const Shape& shape = input(i).shape(); terms[i].shape() != shape) terms[i] = sum_to(terms[i], shape);
      gradients.inputs[i].emplace(std::move(terms[i]));
    }
    return gradients;
  }

  X tangent(const Each<I>&... tangents) const {
    X total;
    for (std::size_t i = 0; const X* dx : {&tangents...}) {
      if (dx->defined()) {
        X t = *dx;
        const X term = slopes(t, {(I == i)...})[i];
        total = total.defined() ? total + term : term;
      }
      ++i;
    }
    return total;
  }

 private:
  const X& input(std::size_t i) const { return saved[i].get(name); }

  /// `t` times the slope in each wanted input, at the output's shape. It may take `t` away.
  std::array<X, count> slopes(X& t, Wanted wanted) const {
    const std::array<const X*, count> x{&input(I)...};
    if constexpr (BaseRule<F>) {
      if (pullback::is_tracked(name, t, *x[I]...)) return recorded_slopes(t, wanted);
    }
    const View t_view = t.view();
    std::array<X, count> terms;
    room_for_slopes<X>(name, {x[I]..., &t}, wanted, t, terms);
    TraitsOf<X>::template elementwise<typename X::WorkType>(Slopes<F>{f}, std::array{t_view, x[I]->view()...},
                                                            std::array{terms[I].view()...});
    return terms;
  }

  PULLBACK_NOINLINE std::array<X, count> recorded_slopes(const X& t, Wanted wanted) const {
    const Shape shape = broadcast_layout(name, {&input(I)..., &t}).shape;
    const auto by_rule = [&]<std::size_t Wrt>() { return f.template derivative<Wrt>(t, input(I)...); };
    return {(wanted[I] ? expand<X>(by_rule.template operator()<I>(), shape) : X())... };
  }
};

/// A struct, as nvcc cannot expand the index sequence within a function's signature.
template <class F, class X, std::size_t Count>
struct MapResultOf : std::type_identity<MapResult<F, X, std::make_index_sequence<Count>>> {};

template <class F>
struct Map {
  static constexpr std::string_view name = name_of_functor<F>();
  static constexpr bool closed = BaseRule<F>;
  F f;

  template <class X, class... Xs>
  typename MapResultOf<F, X, 1 + sizeof...(Xs)>::type forward(const X& x, const Xs&... rest) const {
    return {elementwise<X>(name, promoted_type(x, rest...), f, x, rest...), f, {x, rest...}};
  }

  /// Higher derivatives call the same functor on whole tensors.
  template <class... Xs>
  FamilyOf<Xs...> define(const Xs&... inputs) const {
    using X = FamilyOf<Xs...>;
    return expand<X>(lift<X>(f(static_cast<const X&>(inputs)...)), broadcast_layout(name, {&inputs...}).shape);
  }
};

/// A device cannot run a plain lambda. It is told from a functor struct by not being an aggregate.
template <class F, class Traits>
inline constexpr bool compiles_for = std::is_aggregate_v<F> || !requires { Traits::is_device; };

/// `f` on whole tensors, one pass for each op in it. The result is still rounded only once.
template <class F, class X, class... Xs>
X map_unfused(const F& f, const X& x, const Xs&... rest) {
  if constexpr (RealOperand<X>)
    return retype(output_by_definition<X>(Map<F>{f}, x, rest...), promoted_type(x, rest...));
  else return Map<F>{f}.define(x, rest...);
}

}  // namespace detail

/// `f` is generic in its arguments, captures only numbers, and branches with `where`.
template <class F, class... Xs>
  requires Combinable<Xs...>
Promoted<Xs...> map(const F& f, const Xs&... inputs) {
  using X = FamilyOf<Xs...>;
  if constexpr (!detail::compiles_for<F, TraitsOf<X>>) {
    return {Unchecked{}, detail::map_unfused(f, detail::lift<X>(inputs)...)};
  } else if constexpr (RealOperand<X>) {
    return {Unchecked{}, record(detail::Map<F>{f}, detail::lift<X>(inputs)...)};
  } else {
    constexpr DType type = dtype_of<typename X::WorkType>;
    return detail::elementwise<Promoted<Xs...>>(detail::Map<F>::name, type, f, detail::lift<X>(inputs)...);
  }
}

}  // namespace pullback
