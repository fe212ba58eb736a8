// A tape as a Graphviz graph.
#pragma once

#include <cmath>
#include <pullback/autodiff/primitives.hpp>
#include <string>
#include <unordered_map>

namespace pullback {

/// Names for tensors in a graph: a braced list of {name, tensor}, or a range such as `parameters(model)`.
class TensorNames {
 public:
  struct Entry {
    std::string_view name;
    AnyTensor tensor;
  };

  TensorNames() = default;
  TensorNames(std::initializer_list<Entry> entries) : TensorNames(std::span(entries.begin(), entries.size())) {}
  template <std::ranges::input_range Range>
  TensorNames(const Range& entries) {
    for (const auto& [name, tensor] : entries) names_.try_emplace(tensor.id(), name);
  }

  /// Empty if the tensor has none.
  std::string_view of(TensorId id) const {
    const auto entry = names_.find(id);
    return entry == names_.end() ? std::string_view() : entry->second;
  }

 private:
  std::unordered_map<TensorId, std::string> names_;
};

namespace detail {

/// `text` as it must stand inside a quoted label. Graphviz reads backslash escapes and HTML entities there.
inline std::string dot_text(std::string_view text) {
  std::string escaped;
  for (const char letter : text) {
    if (letter == '"' || letter == '\\') escaped += {'\\', letter};
    else if (letter == '&') escaped += "&amp;";
    else if (letter == '\n') escaped += "\\n";
    else escaped += static_cast<unsigned char>(letter) < ' ' ? ' ' : letter;
  }
  return escaped;
}

using NormsById = std::unordered_map<TensorId, double>;

inline std::string draw(const Tape& tape, const TensorNames& names, const NormsById& norms) {
  const std::span<const Slot> slots = tape.slots();
  const std::span<const Step> steps = tape.steps();
  PoolVector<const Step*> makers(slots.size());
  SavedBytes saved;
  for (const Step& step : steps) {
    makers[to_size(step.output)] = &step;
    saved.add(step.node);
  }
  std::string dot = join({"digraph tape {\n  label=\"", steps.size(), " steps keep ", saved.total(), " bytes\";\n"});
  for (std::size_t i = 0; i < slots.size(); ++i) {
    const Slot& slot = slots[i];
    const Step* maker = makers[i];
    std::string label(names.of(slot.id));
    if (!label.empty()) label += '\n';
    if (maker != nullptr) label += join({maker - steps.data(), ": ", maker->op, '\n'});
    label += join({slot.type, ' ', slot.shape});
    if (maker != nullptr) label += join({"\nsaves ", SavedBytes::of(maker->node), " bytes"});
    if (const auto norm = norms.find(slot.id); norm != norms.end()) label += join({"\ngradient norm ", norm->second});
    dot += join({"  t", i, " [shape=", maker != nullptr ? "box" : "ellipse", ", label=\"", dot_text(label), "\"];\n"});
  }
  for (const Step& step : steps)
    for (const SlotIndex input : step.inputs)
      if (input != no_slot) dot += join({"  t", input, " -> t", step.output, ";\n"});
  return dot + "}\n";
}

/// The norms of the gradients of all a tape's tensors.
class NormCollector final : Observer {
 public:
  explicit NormCollector(const Tape& tape) : tape_(tape) {}

  const NormsById& with_leaves(const Gradients& returned) {
    for (const Slot& slot : tape_.slots()) {
      const auto* entry = std::ranges::lower_bound(returned, slot.id, {}, &Gradients::Entry::id);
      if (entry != returned.end() && entry->id == slot.id) note(slot, entry->gradient);
    }
    return norms_;
  }

 private:
  void see(const ForwardEvent& /*event*/) override {}
  void see(const BackwardEvent& event) override { note(event.slots[to_size(event.step.output)], event.dy); }

  void note(const Slot& slot, const AnyTensor& gradient) {
    double norm = 0;
    for (const double value : host_values(gradient, *slot.rules)) norm = std::hypot(norm, value);
    norms_[slot.id] = norm;
  }

  const Tape& tape_;
  NormsById norms_;
};

}  // namespace detail

/// The tape in the DOT language: each op with its place, its output's shape and the bytes that it saves.
inline std::string to_dot(const Tape& tape, const TensorNames& names = {}) { return detail::draw(tape, names, {}); }

/// The same with the norm of each gradient of `loss`. This closes the tape, but leaves `backward` still to be called.
template <RealOperand X>
std::string to_dot(Tape& tape, const X& loss, const TensorNames& names = {}) {
  detail::NormCollector norms(tape);
  const NoGrad only_a_look;
  return detail::draw(tape, names, norms.with_leaves(tape.backward(loss, {.keep = true})));
}

}  // namespace pullback
