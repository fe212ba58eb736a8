// The tensors of a model. A model is a plain struct whose `visit(member)` calls `member(name, x)` for each of its
// tensors, layers, and vectors or optionals of them.
#pragma once

#include <functional>
#include <pullback/autodiff/primitives.hpp>
#include <string>
#include <vector>

namespace pullback {

struct NamedTensor {
  std::string name;  // the path through the model, as in "layers.0.norm.weight"
  AnyTensor tensor;

  operator const AnyTensor&() const { return tensor; }
};

using NamedTensors = std::vector<NamedTensor>;

/// Chooses among a model's tensors.
using Selector = std::function<bool(const NamedTensor&)>;

/// Has two axes or more: a weight, as against a bias or a norm's scale.
inline bool is_matrix(const NamedTensor& x) { return x.tensor.rank() >= 2; }

/// Whether its path contains `part` as whole names: "layers.1" is not in "layers.10.bias".
inline bool is_named(const NamedTensor& x, std::string_view part) {
  return detail::join({".", x.name, "."}).find(detail::join({".", part, "."})) != std::string::npos;
}

/// Chooses the tensors that are named by any of `parts`.
template <class Parts = std::vector<std::string>>
Selector named(std::type_identity_t<Parts> parts) {
  return [parts = std::move(parts)](const NamedTensor& x) {
    return std::any_of(parts.begin(), parts.end(), [&](const std::string& part) { return is_named(x, part); });
  };
}

/// The chosen tensors and the others, each in order: `auto [matrices, rest] = partition(parameters(model), is_matrix)`.
template <std::predicate<const NamedTensor&> F>
std::array<NamedTensors, 2> partition(const NamedTensors& tensors, const F& is_chosen) {
  std::array<NamedTensors, 2> halves;
  for (const NamedTensor& x : tensors) halves[is_chosen(x) ? 0 : 1].push_back(x);
  return halves;
}

namespace detail {

struct IgnoreMembers {
  template <class X>
  void operator()(std::string_view /*name*/, X& /*member*/) const {}
};

template <class X>
inline constexpr bool is_optional = false;
template <class X>
inline constexpr bool is_optional<std::optional<X>> = true;

PULLBACK_NOINLINE inline std::string join_path(std::string path, std::string_view name) {
  if (!path.empty() && !name.empty()) path += '.';
  path += name;
  return path;
}

/// In place of a path, for a walk that needs no names. Such a walk makes no heap allocation.
struct NoPath {};
inline NoPath join_path(NoPath none, std::string_view /*name*/) { return none; }

template <class B>
bool is_real_on(const AnyTensor& x) {
  return is_real(x.dtype()) && x.backend() == BackendTraits<B>::name;
}

/// Calls `f` on `x` as the operand that it is: one that computes in float or in double.
template <class B, class F>
decltype(auto) with_real(const AnyTensor& x, const F& f) {
  return x.dtype() == DType::Float64 ? f(Operand<double, B>(Unchecked{}, x)) : f(Operand<float, B>(Unchecked{}, x));
}

template <class B>
void require_real_on(std::string_view op, const NamedTensor& x) {
  if (!is_real_on<B>(x))
    fail(op, "parameters must be real and on ", BackendTraits<B>::name, ", but '", x.name, "' holds ", x.tensor.dtype(),
         " on ", x.tensor.backend());
}

}  // namespace detail

template <class M>
concept Module = requires(M& model) { model.visit(detail::IgnoreMembers{}); };

/// Calls `f(path, part)` for `x` and for every layer and defined tensor inside it, each layer before its members.
/// A member with an empty name adds nothing to the path.
template <class Path = std::string, class X, class F>
void for_each_part(X& x, const F& f, const std::type_identity_t<Path>& path = {}) {
  const auto descend = [&](std::string_view name, auto& member) {
    for_each_part<Path>(member, f, detail::join_path(path, name));
  };
  if constexpr (AnyOperand<X>) {
    if (x.defined()) f(path, x);
  } else if constexpr (Module<X>) {
    f(path, x);
    x.visit(descend);
  } else if constexpr (detail::is_optional<X>) {
    if (x) for_each_part<Path>(*x, f, path);
  } else {
    static_assert(
        requires { std::begin(x); }, "a member is a tensor, a struct with visit, or a vector or optional of them");
    for (std::size_t i = 0; auto& each : x) descend(std::to_string(i++), each);
  }
}

/// Every tensor of a model, in the order visited. A tied tensor stands under each of its names.
template <class M>
NamedTensors state(const M& model) {
  NamedTensors all;
  const auto collect = [&]<class X>(const std::string& name, [[maybe_unused]] const X& part) {
    if constexpr (AnyOperand<X>) all.push_back({name, part});
  };
  for_each_part(const_cast<M&>(model), collect);  // `visit` is written once, without const, and nothing here writes
  return all;
}

/// The tensors that require a gradient. A tied one stands once, under its first name.
template <class M>
NamedTensors parameters(const M& model) {
  NamedTensors trained;
  detail::SlotTable seen;
  for (const auto& x : state(model)) {
    if (!x.tensor.requires_grad() || seen.find(x.tensor.id()) != detail::no_slot) continue;
    seen.insert(x.tensor.id(), 0);
    trained.push_back(x);
  }
  return trained;
}

/// A deep copy of a tensor or a model, which keeps ties and `requires_grad`. A leaf's copy is a new leaf;
/// that of any other tracked tensor is recorded, so gradients flow through it.
template <std::copy_constructible M>
M clone(const M& model) {
  M twin = model;
  PoolVector<AnyTensor> copies;
  detail::SlotTable places;  // in `copies`, by the original's id
  for_each_part<detail::NoPath>(twin, [&]<class X>(detail::NoPath, [[maybe_unused]] X& part) {
    if constexpr (AnyOperand<X>) {
      if (places.find(part.id()) == detail::no_slot) {
        places.insert(part.id(), static_cast<detail::SlotIndex>(copies.size()));
        copies.emplace_back();
      }
      AnyTensor& copy = copies[to_size(places.find(part.id()))];
      if constexpr (RealOperand<X>) {
        if (!copy.defined() && !part.requires_grad() && is_tracked("clone", part)) copy = pullback::copy(part);
      }
      if (!copy.defined()) copy = part.copied(part.dtype());
      copy.set_requires_grad(part.requires_grad());
      part = X(Unchecked{}, copy);
    }
  });
  return twin;
}

}  // namespace pullback
