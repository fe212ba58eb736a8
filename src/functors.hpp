// The built-in functors. One that is missing here still works, but is compiled with its user's flags.
#pragma once

#include <pullback/backend/cpu/prebuilt.hpp>
#include <pullback/built_in_maps.hpp>
#include <pullback/pullback.hpp>

namespace pullback::cpu::inline PULLBACK_ISA {

template <Element W, std::size_t Inputs, std::size_t Outputs, class... Functors>
void install_loops() {
  (PrebuiltLoop<W, Functors, Inputs, Outputs>{}.set(functor_loop<W, Functors, Inputs, Outputs>), ...);
}

template <Wide W, std::size_t Inputs, class Functor>
void install_map() {
  install_loops<W, Inputs, 1, Functor>();
  install_loops<W, 1 + Inputs, Inputs, detail::Slopes<Functor>>();
  if constexpr (detail::HasSlopeAtValue<Functor>) install_loops<W, 2, 1, detail::SlopeAtValue<Functor>>();
}

/// An optimizer's rule.
template <Wide W, class Rule>
void install_rule() {
  constexpr std::size_t moments = std::tuple_size_v<decltype(Rule::moments({}))>;
  install_loops<W, 2 + moments, 1 + moments, detail::Conditioned<W, typename Rule::template Update<W>>>();
}

template <Element W>
void install_functors() {
  using namespace detail;
  install_loops<W, 2, 1, std::less<>, std::less_equal<>, std::equal_to<>, std::not_equal_to<>>();
  install_loops<W, 3, 1, Choose>();
  if constexpr (std::same_as<W, bool>) {
    install_loops<W, 1, 1, std::logical_not<>>();
    install_loops<W, 2, 1, std::bit_and<>, std::bit_or<>>();
  } else if constexpr (Integer<W>) {
    install_loops<W, 1, 1, detail::Square, Abs, Sign>();
    install_loops<W, 2, 1, Plus, Minus, Times, Extreme<true>, Extreme<false>>();
    install_loops<W, 3, 1, Clamp>();
    if constexpr (std::same_as<W, std::int32_t>) install_loops<W, 1, 1, Quotient>();
  } else {
#define PULLBACK_INSTALL_MAP(arguments, Functor) install_map<W, arguments, detail::Functor>();
    PULLBACK_BUILT_IN_MAPS(PULLBACK_INSTALL_MAP, W)
#undef PULLBACK_INSTALL_MAP
    install_loops<W, 1, 1, ScaleAndShift<W>, Stretch<W>, SizeIs<true>, SizeIs<false>>();
    install_loops<W, 2, 1, Plus, Minus, BoxMuller<W>, KeepOrDrop<W>, AngleAt, MoveTowards<W>, MuonRule::Blend<W>>();
    install_loops<W, 3, 1, LessBoth, SoftmaxSlope, MuonRule::Heading<W>>();
    install_loops<W, 1, 2, CosAndSin>();
    install_rule<W, AdamRule<true>>();
    install_rule<W, AdamRule<false>>();
    install_rule<W, SgdRule>();
    install_rule<W, AdagradRule>();
    install_rule<W, RmsPropRule>();
    install_rule<W, MuonRule>();
  }
}

}  // namespace pullback::cpu::inline PULLBACK_ISA
