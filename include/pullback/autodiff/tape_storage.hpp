// What a tape is made of: an arena of nodes, and a slot for each tensor that they read or made.
#pragma once

#include <pullback/autodiff/gradients.hpp>

namespace pullback::detail {

/// Hands out memory in order, and takes it all back at once.
class Arena {
 public:
  static constexpr std::size_t alignment = 16;

  Arena() = default;
  Arena(const Arena&) = delete;
  Arena& operator=(const Arena&) = delete;
  ~Arena() {
    for (const std::span<std::byte> chunk : chunks_) pool_free(chunk.data(), chunk.size());
  }

  void* allocate(std::size_t bytes) {
    bytes = (bytes + alignment - 1) / alignment * alignment;
    if (bytes > room_.size()) grow(bytes);
    return std::exchange(room_, room_.subspan(bytes)).data();
  }

 private:
  PULLBACK_NOINLINE void grow(std::size_t at_least) {
    const std::size_t bytes = std::max(at_least, std::size_t{1024} << std::min<std::size_t>(2 * chunks_.size(), 6));
    if (chunks_.size() == chunks_.capacity()) chunks_.reserve(2 * chunks_.size() + 4);  // so that adding cannot throw
    room_ = chunks_.emplace_back(static_cast<std::byte*>(pool_allocate(bytes)), bytes);
  }

  PoolVector<std::span<std::byte>> chunks_;
  std::span<std::byte> room_;
};

using SlotIndex = std::int32_t;
inline constexpr SlotIndex no_slot = -1;

/// A hash table from ids to slots, for tensors that cannot note their slot themselves: leaves, which threads share.
class SlotTable {
 public:
  SlotIndex find(TensorId id) const { return cells_.empty() ? no_slot : cells_[place_of(id)].slot; }

  void insert(TensorId id, SlotIndex slot) {
    if (2 * ++count_ > cells_.size()) {
      const PoolVector<Cell> old =
          std::exchange(cells_, PoolVector<Cell>(std::max<std::size_t>(4 * cells_.size(), 16)));
      for (const Cell& cell : old)
        if (cell.id != 0) cells_[place_of(cell.id)] = cell;
    }
    cells_[place_of(id)] = {id, slot};
  }

 private:
  struct Cell {
    TensorId id = 0;
    SlotIndex slot = no_slot;
  };

  std::size_t place_of(TensorId id) const {
    constexpr std::uint64_t golden_ratio = 0x9E3779B97F4A7C15;
    for (std::size_t i = id * golden_ratio >> 32;; ++i)
      if (const std::size_t place = i & (cells_.size() - 1); cells_[place].id == id || cells_[place].id == 0)
        return place;
  }

  PoolVector<Cell> cells_;  // a power of two of them
  std::size_t count_ = 0;
};

struct Slot {
  Slot(TensorId of, const Shape& its_shape, DType its_type) : id(of), shape(its_shape), type(its_type) {}

  TensorId id;
  Shape shape;
  DType type;
  bool is_target = false;       // a leaf, or watched: its gradient is returned unless `wrt` says otherwise
  std::int32_t first_use = -1;  // the first node that read it
  const GradientRules* rules = nullptr;

  // During a backward pass.
  bool is_returned = false;
  bool is_needed = false;  // it is returned, or computed from something that is
  AnyTensor gradient{};    // the sum so far, of any type with the tensor's Work type
};

/// Where one node sends the gradients of its inputs, which it numbers from 0.
class Outflow {
 public:
  Outflow(std::string_view op, std::span<const SlotIndex> inputs, Slot* slots)
      : op_(op), inputs_(inputs), slots_(slots) {}

  bool wants(std::size_t input) const { return inputs_[input] != no_slot && slots_[inputs_[input]].is_needed; }

  template <RealOperand X>
  void add(std::size_t input, X gradient) const {
    add(input, std::move(gradient), gradient_rules<typename X::WorkType, typename X::BackendType>());
  }

  /// The sum so far, for an op whose gradient is sparse to add to in place. Undefined if an outer level tracks it.
  template <RealOperand X>
  View total(std::size_t input) const {
    Slot& slot = slots_[inputs_[input]];
    if (pullback::is_tracked(op_, slot.gradient)) return {};
    slot.rules = gradient_rules<typename X::WorkType, typename X::BackendType>();
    if (slot.gradient.defined()) slot.rules->finish(slot.gradient);
    else slot.gradient = slot.rules->zeros(slot.shape);
    return slot.gradient.view();
  }

  [[noreturn]] void missing(std::size_t input) const {
    fail(op_, "backward was asked for the gradient of input ", input, ", but left it empty");
  }

 private:
  PULLBACK_NOINLINE void add(std::size_t input, AnyTensor&& gradient, const GradientRules* rules) const {
    Slot& slot = slots_[inputs_[input]];
    if (gradient.shape() != slot.shape || work_type(gradient.dtype()) != work_type(slot.type))
      fail(op_, "backward gave a gradient of ", gradient.dtype(), ' ', gradient.shape(), " for input ", input,
           ", which is ", slot.type, ' ', slot.shape);
    slot.rules = rules;
    if (slot.gradient.defined()) rules->add(slot.gradient, std::move(gradient));
    else slot.gradient = std::move(gradient);
  }

  std::string_view op_;
  std::span<const SlotIndex> inputs_;
  Slot* slots_;
};

/// One op's saved result.
class Node {
 public:
  Node() = default;
  Node(const Node&) = delete;
  Node& operator=(const Node&) = delete;
  virtual ~Node() = default;

  virtual void backward(AnyTensor dy, const Outflow& to) const = 0;

  /// Does now any work ahead of `backward` that should not count as this op's.
  virtual void prepare() const {}

  /// Copies and drops every tensor that the node holds, for a HandleCensus.
  virtual void copy_handles() const = 0;
};

/// Makes nodes that stand in for saved results which a tape should not keep.
class Deferral {
 public:
  /// For the tape's next step.
  virtual Node* stand_in(Arena& arena) = 0;

 protected:
  ~Deferral() = default;
};

/// One line of the tape.
struct Step {
  std::string_view op;
  Node* node = nullptr;  // null once freed
  std::span<const SlotIndex> inputs;
  SlotIndex output = no_slot;
  bool never_skip = false;

  void free() {
    if (node != nullptr) std::exchange(node, nullptr)->~Node();
  }
};

}  // namespace pullback::detail
