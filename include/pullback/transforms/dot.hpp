// A tape as a Graphviz graph.
#pragma once

#include <cmath>
#include <pullback/transforms/inspection.hpp>
#include <string>
#include <vector>

namespace pullback {

/// Names for tensors in a graph: a braced list of {name, tensor}, or a range such as `parameters(model)`.
class TensorNames {
 public:
  struct Entry {
    std::string_view name;
    AnyTensor tensor;
  };

  TensorNames() = default;
  template <class = void>
  TensorNames(std::initializer_list<Entry> entries) {
    add(entries);
  }
  template <std::ranges::input_range Range>
  TensorNames(const Range& entries) {
    add(entries);
  }

  /// Empty if the tensor has none.
  std::string_view of(TensorId id) const {
    const detail::SlotIndex place = places_.find(id);
    return place == detail::no_slot ? std::string_view() : names_[to_size(place)];
  }

 private:
  /// A tied tensor keeps its first name.
  void add(const auto& entries) {
    for (const auto& [name, tensor] : entries) {
      if (places_.find(tensor.id()) != detail::no_slot) continue;
      places_.insert(tensor.id(), static_cast<detail::SlotIndex>(names_.size()));
      names_.emplace_back(name);
    }
  }

  detail::SlotTable places_;  // in `names_`
  std::vector<std::string> names_;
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

/// `remark(i)` is added to the label of slot i.
template <class Remark>
std::string draw(const Tape& tape, const TensorNames& names, const Remark& remark) {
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
    label += remark(i);
    dot += join({"  t", i, " [shape=", maker != nullptr ? "box" : "ellipse", ", label=\"", dot_text(label), "\"];\n"});
  }
  for (const Step& step : steps)
    for (const SlotIndex input : step.inputs)
      if (input != no_slot) dot += join({"  t", input, " -> t", step.output, ";\n"});
  return dot += "}\n";
}

/// The norms of the gradients of all a tape's tensors.
template <std::same_as<Tape> T>
class NormCollector final : Observer {
 public:
  explicit NormCollector(const T& tape) : tape_(tape) {}

  /// Steps report their outputs' gradients; this adds those of the leaves.
  void add_returned(const Gradients& returned) {
    SlotTable places;
    for (SlotIndex i = 0; const Slot& slot : tape_.slots()) places.insert(slot.id, i++);
    for (const auto& [id, gradient] : returned) note(places.find(id), gradient);
  }

  std::string remark(std::size_t slot) const {
    return slot >= norms_.size() || norms_[slot] < 0 ? "" : join({"\ngradient norm ", norms_[slot]});
  }

 private:
  void see(const ForwardEvent& /*event*/) override {}
  void see(const BackwardEvent& event) override {
    if (event.slots.data() == tape_.slots().data()) note(event.step.output, event.dy);
  }

  void note(SlotIndex slot, const AnyTensor& gradient) {
    if (norms_.empty()) norms_ = PoolVector<double>(tape_.slots().size(), -1);
    double norm = 0;
    for (const double value : host_values(gradient, *tape_.slots()[to_size(slot)].rules))
      norm = std::hypot(norm, value);
    norms_[to_size(slot)] = norm;
  }

  const T& tape_;
  PoolVector<double> norms_;  // by slot; negative where there is no gradient
};

}  // namespace detail

/// The tape in the DOT language: each op with its place, its output's shape and the bytes that it saves.
/// A template only so that a program which does not use it does not compile it.
template <std::same_as<Tape> T>
std::string to_dot(const T& tape, const TensorNames& names = {}) {
  return detail::draw(tape, names, [](std::size_t /*slot*/) { return ""; });
}

/// The same with the norm of each gradient of `loss`. This closes the tape, but leaves `backward` still to be called.
template <std::same_as<Tape> T, RealOperand X>
std::string to_dot(T& tape, const X& loss, const TensorNames& names = {}) {
  detail::NormCollector<T> norms(tape);
  const NoGrad only_a_look;
  norms.add_returned(tape.backward(loss, {.keep = true}));
  return detail::draw(tape, names, [&](std::size_t slot) { return norms.remark(slot); });
}

}  // namespace pullback
