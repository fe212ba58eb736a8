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

/// A base rule of one argument may also give a static `slope_at_value(t, y)`, which spares computing y = f(x) again.
template <class F>
concept HasSlopeAtValue = BaseRule<F> && requires { F::slope_at_value(1.0, 1.0); };

template <HasSlopeAtValue F>
struct SlopeAtValue {
  template <class L>
  PULLBACK_HOST_DEVICE L operator()(L t, L y) const {
    return F::slope_at_value(t, y);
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
PULLBACK_NOINLINE void room_for_slopes(std::string_view op, TensorList operands, const bool* wanted, X& t, X* terms) {
  const Layout* common = common_layout(operands);
  const bool is_spare = common != nullptr && t.layout().row_major_size() > 0 && t.is_exclusive();
  for (std::size_t i = 0; i + 1 < operands.size(); ++i) {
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

/// What `map` needs of a functor on N operands. With this in place of its type, all functors share one op.
template <class X, std::size_t N>
struct FunctorRules {
  std::string_view name;
  bool is_base_rule;
  void (*values)(const void* f, const std::array<View, N>& x, const std::array<View, 1>& y);
  void (*slopes)(const void* f, const std::array<View, 1 + N>& t_and_x, const std::array<View, N>& terms);
  /// In recording ops: t times the slope in x[wrt] if the functor is a base rule, or else its value.
  X (*on_tensors)(const void* f, const std::array<const X*, N>& x, std::size_t wrt, const X& t);
  decltype(slopes) slope_at_value;  // takes y in place of x; null if the functor has none
};

template <class F, class X, std::size_t... I>
X functor_on_tensors(const void* functor, const std::array<const X*, sizeof...(I)>& x, [[maybe_unused]] std::size_t wrt,
                     [[maybe_unused]] const X& t) {
  const F& f = *static_cast<const F*>(functor);
  if constexpr (BaseRule<F>) {
    X term;
    const auto by_rule = [&]<std::size_t Wrt>() { term = f.template derivative<Wrt>(t, *x[I]...); };
    ((wrt == I ? by_rule.template operator()<I>() : void()), ...);
    return term;
  } else {
    return lift<X>(f(*x[I]...));
  }
}

template <class F, class X, std::size_t Inputs, std::size_t Outputs>
void run_functor(const void* f, const std::array<View, Inputs>& in, const std::array<View, Outputs>& out) {
  TraitsOf<X>::template elementwise<typename X::WorkType>(*static_cast<const F*>(f), in, out);
}

template <class F, class X, std::size_t N>
constexpr decltype(FunctorRules<X, N>::slopes) slope_at_value_of() {
  if constexpr (HasSlopeAtValue<F>) return run_functor<SlopeAtValue<F>, X, 2, 1>;
  else return nullptr;
}

/// Slopes<F> holds only an F, and SlopeAtValue<F> nothing, so one pointer serves all three.
template <class F, class X, std::size_t... I>
const FunctorRules<X, sizeof...(I)>* functor_rules(std::index_sequence<I...> /*arguments*/) {
  constexpr std::size_t count = sizeof...(I);
  static constexpr FunctorRules<X, count> rules{
      name_of_functor<F>(),           BaseRule<F>,
      run_functor<F, X, count, 1>,    run_functor<Slopes<F>, X, 1 + count, count>,
      functor_on_tensors<F, X, I...>, slope_at_value_of<F, X, count>()};
  return &rules;
}

template <class X, std::size_t Room, class Indices>
struct MapResult;

/// A functor of at most `Room` bytes, as an op. It is closed, as its rules turn to `define` by themselves.
template <class X, std::size_t Room, std::size_t N>
struct Map {
  static constexpr bool closed = true;

  std::string_view name;
  const FunctorRules<X, N>* rules;
  alignas(Arena::alignment) std::array<std::byte, Room> f;

  template <class... Xs>
  MapResult<X, Room, std::index_sequence_for<Xs...>> forward(const Xs&... x) const {
    X y = broadcast_result<X>(name, {&x...}, promoted_type(x...));
    rules->values(f.data(), {x.view()...}, {y.view()});
    // A 16-bit value has lost too much to give its slope.
    const bool keeps_value = N == 1 && rules->slope_at_value != nullptr && !is_narrow(y.dtype());
    Saved<X> value = keeps_value ? Saved<X>(y) : Saved<X>();
    return {std::move(y), rules, {x...}, std::move(value), f};
  }

  /// Higher derivatives call the same functor on whole tensors.
  template <class... Xs>
  X define(const Xs&... x) const {
    const Shape shape = broadcast_layout(name, {&x...}).shape;
    return expand(rules->on_tensors(f.data(), {&x...}, 0, {}), shape);
  }
};

template <class X, std::size_t Room, std::size_t... I>
struct MapResult<X, Room, std::index_sequence<I...>> {
  static constexpr std::size_t count = sizeof...(I);
  using Wanted = std::array<bool, count>;
  using Inputs = std::array<const X*, count>;
  static constexpr Wanted everything{(I < count)...};
  template <std::size_t>
  using Each = X;

  X output;
  const FunctorRules<X, count>* rules;
  std::array<Saved<X>, count> saved;
  // The output, as a short cut to the slope. A later tape may track only the input, so that is kept too.
  Saved<X> value;
  alignas(Arena::alignment) std::array<std::byte, Room> f;

  /// Takes `dy` by value: if no one else holds it, one gradient is written over it.
  MapBackward<X, count> backward(X dy, Wanted wanted = everything) const {
    const Inputs x{&saved[I].get(rules->name)...};
    std::array<X, count> terms;
    slopes(x, dy, wanted, terms);
    MapBackward<X, count> gradients;
    for (std::size_t i = 0; i < count; ++i) {
      if (!wanted[i]) continue;
      if (terms[i].shape() != x[i]->shape()) terms[i] = sum_to(terms[i], x[i]->shape());
      gradients.inputs[i].emplace(std::move(terms[i]));
    }
    return gradients;
  }

  X tangent(const Each<I>&... dx) const {
    const Inputs x{&saved[I].get(rules->name)...};
    std::array<AnyTensor, count> tangents{dx...};
    if (!rules->is_base_rule && pullback::is_tracked(rules->name, *x[I]..., dx...))
      return {Unchecked{}, replay(for_tangent(tangents.data()), op(), *x[I]...)};
    X total;
    for (std::size_t i = 0; i < count; ++i) {
      if (!tangents[i].defined()) continue;
      X t(Unchecked{}, std::move(tangents[i]));
      std::array<X, count> terms;
      slopes(x, t, {(I == i)...}, terms);
      total = total.defined() ? total + terms[i] : terms[i];
    }
    return total;
  }

 private:
  Map<X, Room, count> op() const { return {rules->name, rules, f}; }

  /// `t` times the slope in each wanted input, at the output's shape or summed to its own. It may take `t` away.
  PULLBACK_NOINLINE void slopes(const Inputs& x, X& t, Wanted wanted, std::array<X, count>& terms) const {
    if (pullback::is_tracked(rules->name, t, *x[I]...)) return recorded_slopes(x, t, wanted, terms);
    const View t_view = t.view();
    room_for_slopes<X>(rules->name, {x[I]..., &t}, wanted.data(), t, terms.data());
    if constexpr (count == 1) {
      if (value.is_intact())
        return rules->slope_at_value(f.data(), {t_view, value.get(rules->name).view()}, {terms[0].view()});
    }
    rules->slopes(f.data(), {t_view, x[I]->view()...}, {terms[I].view()...});
  }

  [[gnu::cold]] PULLBACK_NOINLINE void recorded_slopes(const Inputs& x, const X& t, Wanted wanted,
                                                       std::array<X, count>& terms) const {
    std::array<AnyTensor, count> found;
    if (!rules->is_base_rule) replay(for_gradients(t, wanted.data(), found.data()), op(), *x[I]...);
    const Shape shape = broadcast_layout(rules->name, {x[I]..., &t}).shape;
    for (std::size_t i = 0; i < count; ++i) {
      if (!wanted[i]) continue;
      terms[i] = rules->is_base_rule ? expand(rules->on_tensors(f.data(), x, i, t), shape) : X(Unchecked{}, found[i]);
    }
  }
};

template <class X, std::size_t Room, std::size_t N, class... Xs>
PULLBACK_NOINLINE X run_map(const Map<X, Room, N>& op, const Xs&... x) {
  if (using_definitions && !op.rules->is_base_rule) [[unlikely]]
    return retype(output_by_definition<X>(op, x...), promoted_type(x...));
  return record(op, x...);
}

template <class X, std::size_t N, class F>
auto map_op(const F& f) {
  // GCC stops calling a closure trivially copyable once it has been in a tuple.
  static_assert(std::is_trivially_copy_constructible_v<F> && std::is_trivially_destructible_v<F> &&
                    alignof(F) <= Arena::alignment,
                "a functor captures only numbers");
  Map<X, to_size(round_up(sizeof(F), Arena::alignment)), N> op{
      name_of_functor<F>(), functor_rules<F, X>(std::make_index_sequence<N>{}), {}};
  new (op.f.data()) F(f);
  return op;
}

/// A device cannot run a plain lambda. It is told from a functor struct by not being an aggregate.
template <class F, class Traits>
inline constexpr bool compiles_for = std::is_aggregate_v<F> || !requires { Traits::is_device; };

/// `f` on whole tensors, one pass for each op in it. The result is still rounded only once.
template <class F, class X, class... Xs>
X map_unfused(const F& f, const X& x, const Xs&... rest) {
  const Shape shape = broadcast_layout(name_of_functor<F>(), {&x, &rest...}).shape;
  const X y = expand<X>(lift<X>(f(X(widen(x)), X(widen(rest))...)), shape);
  if constexpr (RealOperand<X>) return retype(y, promoted_type(x, rest...));
  else return y;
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
    return {Unchecked{}, detail::run_map(detail::map_op<X, sizeof...(Xs)>(f), detail::lift<X>(inputs)...)};
  } else {
    constexpr DType type = dtype_of<typename X::WorkType>;
    return detail::elementwise<Promoted<Xs...>>(detail::name_of_functor<F>(), type, f, detail::lift<X>(inputs)...);
  }
}

}  // namespace pullback
