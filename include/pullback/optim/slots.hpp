// What an optimizer keeps for each parameter, and the rules about which parameters it can take.
#pragma once

#include <pullback/nn/parameters.hpp>

namespace pullback::detail {

/// A tensor that an optimizer keeps beside each parameter.
struct Moment {
  std::string_view name;
  bool is_kept = true;  // under the group's options
  double initial = 0;
};

/// The addresses from a tensor's first byte to just past its last. An empty tensor has none.
struct AddressRange {
  std::intptr_t begin = 0, end = 0;

  static AddressRange of(View view) {
    if (view.size() == 0) return {};
    const auto first = reinterpret_cast<std::intptr_t>(view.data);
    AddressRange range{first, first + size_of(view.type)};
    for (int axis = 0; axis < view.rank(); ++axis)
      (view.stride(axis) < 0 ? range.begin : range.end) +=
          (view.size(axis) - 1) * view.stride(axis) * size_of(view.type);
    return range;
  }
};

struct ParameterSlot {
  static constexpr std::size_t most_moments = 3;

  NamedTensor parameter;
  TensorId id = parameter.tensor.id();
  AddressRange addresses = AddressRange::of(parameter.tensor.view());
  std::size_t group = 0;
  bool decays = true;
  AnyTensor updates{};                            // their count
  AnyTensor master{};                             // of a 16-bit parameter
  std::array<AnyTensor, most_moments> moments{};  // undefined where they are not kept
  std::array<std::string_view, most_moments> moment_names{};
};

/// Parameters are updated at the same time, so one's update could undo that of another in the same memory.
[[gnu::cold]] inline void require_apart(std::string_view op, std::span<const ParameterSlot> slots) {
  PoolVector<const ParameterSlot*> order;
  for (const ParameterSlot& slot : slots) order.push_back(&slot);
  // If any two overlap, then so do two neighbours in order of address. Empty tensors come first, in order of id.
  heap_sort(order, [](const ParameterSlot* a, const ParameterSlot* b) {
    return a->addresses.begin != b->addresses.begin ? a->addresses.begin < b->addresses.begin : a->id < b->id;
  });
  const ParameterSlot *first = nullptr, *second = nullptr;  // the earliest clash, so that addresses do not choose it
  for (std::size_t i = 1; i < order.size(); ++i) {
    const auto [earlier, later] = std::minmax(order[i - 1], order[i]);
    const bool clashes = earlier->id == later->id || order[i]->addresses.begin < order[i - 1]->addresses.end;
    if (clashes && (second == nullptr || later < second)) first = earlier, second = later;
  }
  if (second == nullptr) return;
  if (first->id == second->id) fail(op, "the parameter '", second->parameter.name, "' is given twice");
  fail(op, "the parameters '", second->parameter.name, "' and '", first->parameter.name, "' overlap in memory; ",
       "to tie them, make one tensor the parameter and take views of it while the tape is open");
}

/// Gives a slot its master copy and its moments.
template <class B>
[[gnu::cold]] void add_state(std::string_view op, ParameterSlot& slot, std::span<const Moment> moments) {
  const Operand<float, B> x(Unchecked{}, slot.parameter.tensor);  // nothing here depends on the arithmetic's type
  x.require_writable(op);
  const DType type = work_type(x.dtype());
  if (is_narrow(x.dtype())) slot.master = x.copied(type);
  for (std::size_t i = 0; i < moments.size(); ++i) {
    slot.moment_names[i] = moments[i].name;
    if (!moments[i].is_kept) continue;
    slot.moments[i] = Operand<float, B>::empty(x.shape(), type);
    const auto single = static_cast<float>(moments[i].initial);
    BackendTraits<B>::fill(type == DType::Float32 ? static_cast<const void*>(&single) : &moments[i].initial,
                           slot.moments[i].view());
  }
}

}  // namespace pullback::detail
