// Finding the op that first makes a NaN or an infinity.
#pragma once

#include <cmath>
#include <pullback/transforms/inspection.hpp>
#include <string>

namespace pullback {

struct AnomalyOptions {
  bool infinities = true;  // false looks for NaN alone
};

/// For the length of a scope, checks every result, tangent and gradient of this thread's ops, and throws an Error at
/// the first that holds a NaN, or an infinity that the op was not given. Passing one on, as a mask does, is no fault.
/// A template only so that a program which does not use it does not compile it.
template <class = void>
class BasicDetectAnomalies final : detail::Observer {
 public:
  explicit BasicDetectAnomalies(const AnomalyOptions& options = {}) : options_(options) {}

 private:
  /// In order of severity.
  enum class Worst : std::uint8_t { Finite, Infinity, Nan };

  Worst worst_in(const AnyTensor& x, const detail::GradientRules& rules) const {
    Worst worst = Worst::Finite;
    for (const double value : detail::host_values(x, rules)) {
      if (std::isnan(value)) return Worst::Nan;
      if (std::isinf(value) && options_.infinities) worst = Worst::Infinity;
    }
    return worst;
  }

  static std::string_view name_of(Worst worst) { return worst == Worst::Nan ? "a NaN" : "an infinity"; }
  static std::string place_of(Index step) { return step < 0 ? "" : detail::join({" at step ", step, " of the tape"}); }

  void see(const detail::ForwardEvent& event) override {
    check(event, "output", event.output, true);
    for (const detail::Tangent* tangent = event.output.body().tangents.get(); tangent != nullptr;
         tangent = tangent->next.get())
      check(event, "tangent", AnyTensor(tangent->value), false);
  }

  void check(const detail::ForwardEvent& event, std::string_view what, const AnyTensor& x, bool may_pass_on) const {
    const Worst made = worst_in(x, *event.rules);
    if (made == Worst::Finite) return;
    Worst given = Worst::Finite;
    std::string shapes;
    for (const AnyTensor* input : event.inputs) {
      if (!input->defined()) continue;
      shapes += detail::join({shapes.empty() ? "" : " and ", input->shape()});
      if (input->backend() == x.backend()) given = std::max(given, worst_in(*input, *event.rules));
    }
    if (may_pass_on && made == Worst::Infinity && given != Worst::Finite) return;
    fail(event.op, "the forward pass", place_of(event.place), given == Worst::Nan ? " passed on " : " made ",
         name_of(made), " in its ", what, ' ', x.shape(), ", from inputs ", shapes);
  }

  void see(const detail::BackwardEvent& event) override {
    for (std::size_t i = 0; i < event.step.inputs.size(); ++i) {
      if (event.step.inputs[i] == detail::no_slot) continue;
      const detail::Slot& input = event.slots[to_size(event.step.inputs[i])];
      const Worst made = input.gradient.defined() ? worst_in(input.gradient, *input.rules) : Worst::Finite;
      if (made == Worst::Finite) continue;
      const Worst given = worst_in(event.dy, *event.slots[to_size(event.step.output)].rules);
      fail(event.step.op, "the backward pass", place_of(event.place), given == made ? " passed on " : " made ",
           name_of(made), " in the gradient of input ", i, ' ', input.shape, ", from dy ", event.dy.shape());
    }
  }

  AnomalyOptions options_;
};

using DetectAnomalies = BasicDetectAnomalies<>;

}  // namespace pullback
