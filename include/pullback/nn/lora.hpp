// Low-rank adapters (Hu et al., 2022): a frozen weight w acts as w + scale B A.
#pragma once

#include <pullback/nn/layer.hpp>

namespace pullback::nn {

struct LoraOptions {
  Index rank = 8;
  std::optional<double> alpha{};  // the update is scaled by alpha / rank; by default by 1
  Selector only{};                // the weights to adapt, such as named({"q_proj", "v_proj"}); by default all
};

/// The adapter of a weight [...,out,in]. It is held in the Work type, whatever the weight's is.
template <Wide W = float, class B = Cpu>
struct Lora {
  Tensor<W, B> down;  // A [...,rank,in]
  Tensor<W, B> up;    // B [...,out,rank], which starts at zero
  double scale;

  Lora(const Shape& weight, Rng& rng, const LoraOptions& options)
      : down(default_parameter<W, B>(weight.with(-2, options.rank), weight[-1], rng)),
        up(parameter(Tensor<W, B>::zeros(weight.with(-1, options.rank)))),
        scale(options.alpha ? *options.alpha / static_cast<double>(options.rank) : 1) {}

  void visit(auto&& member) { member("lora_A.weight", down), member("lora_B.weight", up); }

  /// What the adapter adds to `project(x, weight)`.
  template <class X, class Project>
  X operator()(const X& x, const Project& project) const {
    const X low = project(x, down);
    return project(scale == 1 ? low : low * scale, up);
  }
};

/// A layer that can take adapters calls `f(name, weight, optional adapter)` for each weight that can have one.
template <class Layer>
concept Adaptable = requires(Layer& layer) { layer.visit_adaptable([](std::string_view, auto&, auto&) {}); };

/// Calls `f(weight as a NamedTensor, weight, optional adapter)` for each weight of a model that can have an adapter.
template <class M, class F>
void for_each_adaptable(M& model, const F& f) {
  for_each_part(model, [&]<class X>(const std::string& path, [[maybe_unused]] X& part) {
    if constexpr (Adaptable<X>)
      part.visit_adaptable([&](std::string_view name, auto& weight, auto& adapter) {
        if (weight.defined()) f(NamedTensor{detail::join_path(path, name), weight}, weight, adapter);
      });
  });
}

inline bool is_adapter(const NamedTensor& x) { return is_named(x, "lora_A") || is_named(x, "lora_B"); }

/// The adapters' tensors alone, under their names in the model.
template <class M>
NamedTensors lora_state(const M& model) {
  return partition(state(model), is_adapter)[0];
}

/// Gives the chosen weights adapters, which change nothing until trained, and freezes all else in the model.
template <class M>
void add_lora(M& model, Rng& rng, const LoraOptions& options = {}) {
  if (options.rank < 1 || !std::isfinite(options.alpha.value_or(1)))
    fail("add_lora", "needs a positive rank and a finite alpha, but got ", options.rank, " and ",
         options.alpha.value_or(1));
  const auto is_chosen = [&](const NamedTensor& weight) { return !options.only || options.only(weight); };
  bool is_any_chosen = false;
  for_each_adaptable(model, [&](const NamedTensor& weight, auto& /*typed*/, auto& adapter) {
    if (!is_chosen(weight)) return;
    if (adapter) fail("add_lora", "'", weight.name, "' has an adapter already; merge_lora folds it in");
    is_any_chosen = true;
  });
  if (!is_any_chosen) fail("add_lora", "no weight of a Linear or of Experts was chosen");
  for_each_adaptable(model, [&](const NamedTensor& weight, auto& /*typed*/, auto& adapter) {
    if (is_chosen(weight)) adapter.emplace(weight.tensor.shape(), rng, options);
  });
  freeze(model, std::not_fn(is_adapter));
}

/// Folds each adapter into its weight and removes it. The weight is a new tensor, so whatever was tied to the old one
/// computes what it did.
template <class M>
void merge_lora(M& model) {
  const NoGrad never_recorded;
  for_each_adaptable(model, []<class X>(const NamedTensor& /*named*/, X& weight, auto& adapter) {
    if (!adapter) return;
    const auto update = matmul(adapter->up, adapter->down) * adapter->scale;
    const X merged = weight + update;
    merged.set_requires_grad(weight.requires_grad());
    weight = merged;
    adapter.reset();
  });
}

}  // namespace pullback::nn
