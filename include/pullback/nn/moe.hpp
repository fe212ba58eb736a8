// The mixture-of-experts block: a router, and SwiGLU experts whose weights are stacked.
#pragma once

#include <pullback/nn/swiglu.hpp>
#include <pullback/ops/swiglu_experts.hpp>

namespace pullback::nn {

/// Each expert starts as Linear layers of its sizes would.
template <Real T = float, class B = Cpu>
struct Experts {
  Tensor<T, B> gate_up_proj;  // [experts,2 hidden,width]: each expert's gate above its up projection
  Tensor<T, B> down_proj;     // [experts,width,hidden]
  std::optional<Lora<Work<T>, B>> gate_up_lora, down_lora;

  /// Set where this holds only some of the experts. It takes rows, sorted by expert, to wherever those are, has them
  /// computed there, and brings the results back.
  using Rows = Operand<Work<T>, B>;
  using Compute = std::function<Rows(const Rows&, const RowGroups<B>&)>;
  std::function<Rows(const Rows&, const RowGroups<B>&, const Compute&)> exchange;

  Experts() = default;
  Experts(Index width, Index hidden, Index count, Rng& rng)
      : gate_up_proj(default_parameter<T, B>({count, checked_size("Experts", {2, hidden}), width}, width, rng)),
        down_proj(default_parameter<T, B>({count, width, hidden}, hidden, rng)) {}

  void visit(auto&& member) {
    visit_adaptable([&](std::string_view name, auto& weight, auto& lora) { member(name, weight), member(name, lora); });
  }
  void visit_adaptable(auto&& f) {
    f("gate_up_proj", gate_up_proj, gate_up_lora), f("down_proj", down_proj, down_lora);
  }

  /// [...,width] to [...,width]
  template <ActivationFor<T, B> X>
  X operator()(const X& x, const Routing<Work<T>, B>& routing) const {
    if (!gate_up_lora && !down_lora && !exchange) return swiglu_experts(x, routing, gate_up_proj, down_proj);
    const auto sent = dispatch(x, routing);
    const auto here = [this](const Rows& rows, const RowGroups<B>& groups) { return compute(rows, groups); };
    return combine(X(Unchecked{}, exchange ? exchange(sent.rows, sent.groups, here) : here(sent.rows, sent.groups)),
                   sent);
  }

 private:
  Rows compute(const Rows& rows, const RowGroups<B>& groups) const {
    const auto project = [&](const Rows& x, const Weight<T, B>& w) { return grouped_linear(x, groups, w); };
    const auto [gate, up] = chunk<2>(adapted(project, rows, gate_up_proj, gate_up_lora), -1);
    return adapted(project, swiglu(gate, up), down_proj, down_lora);
  }

  template <class Project, class X>
  static X adapted(const Project& project, const X& rows, const Weight<T, B>& weight,
                   const std::optional<Lora<Work<T>, B>>& lora) {
    const X y = project(rows, weight);
    return lora ? y + (*lora)(rows, project) : y;
  }
};

struct MoeOptions {
  RouteOptions routing{};
  bool expert_bias = false;  // a buffer that steers the choice of experts alone; see `update_selection_bias`
  Index shared_hidden = 0;   // the hidden width of an expert that every token goes through; 0 for none
};

template <Real T = float, class B = Cpu>
struct Moe {
  Linear<T, B> gate;  // the router
  Experts<T, B> experts;
  Buffer<Work<T>, B> expert_bias;  // [experts], or undefined
  std::optional<SwiGlu<T, B>> shared_experts;
  RouteOptions routing;

  Moe() = default;
  Moe(Index width, Index hidden, Index count, Rng& rng, const MoeOptions& options = {})
      : gate(width, count, rng, {.bias = false}), experts(width, hidden, count, rng), routing(options.routing) {
    detail::check_routing({count}, routing, {});
    if (options.expert_bias) expert_bias = Tensor<Work<T>, B>::zeros({count});
    if (options.shared_hidden != 0) shared_experts.emplace(width, options.shared_hidden, rng);
  }

  void visit(auto&& member) {
    member("gate", gate), member("experts", experts), member("expert_bias", expert_bias);
    member("shared_experts", shared_experts);
  }

  /// The first half of a call, for a loop that balances the load: pass the result to the second.
  template <ActivationFor<T, B> X>
  Routing<Work<T>, B> route(const X& x) const {
    return pullback::route(gate(x), routing, expert_bias);
  }

  template <ActivationFor<T, B> X>
  X operator()(const X& x, const Routing<Work<T>, B>& chosen) const {
    const X y = experts(x, chosen);
    return shared_experts ? y + (*shared_experts)(x) : y;
  }

  /// [...,width] to [...,width]
  template <ActivationFor<T, B> X>
  X operator()(const X& x) const {
    return (*this)(x, route(x));
  }
};

}  // namespace pullback::nn
