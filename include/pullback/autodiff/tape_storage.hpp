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
    if (last_ != nullptr) release();
  }

  void* allocate(std::size_t bytes) {
    bytes = (bytes + alignment - 1) / alignment * alignment;
    if (bytes > room_) grow(bytes);
    room_ -= bytes;
    return std::exchange(next_, next_ + bytes);
  }

 private:
  /// Stands at the start of its memory.
  struct alignas(alignment) Chunk {
    Chunk* before;
    std::size_t bytes;
  };

  PULLBACK_NOINLINE void grow(std::size_t at_least) {
    constexpr std::size_t smallest = 1024, largest = 65536;
    const std::size_t usual = last_ == nullptr ? smallest : std::min(4 * last_->bytes, largest);
    const std::size_t bytes = std::max(sizeof(Chunk) + at_least, usual);
    last_ = new (pool_allocate(bytes)) Chunk{last_, bytes};
    next_ = reinterpret_cast<std::byte*>(last_ + 1);
    room_ = bytes - sizeof(Chunk);
  }

  PULLBACK_NOINLINE void release() noexcept {
    while (last_ != nullptr) {
      Chunk* const chunk = last_;
      last_ = chunk->before;
      pool_free(chunk, chunk->bytes);
    }
  }

  Chunk* last_ = nullptr;
  std::byte* next_ = nullptr;
  std::size_t room_ = 0;
};

using SlotIndex = std::int32_t;
inline constexpr SlotIndex no_slot = -1;

/// A hash table from ids to slots, for tensors that cannot note their slot themselves: leaves, which threads share.
class SlotTable {
 public:
  SlotIndex find(TensorId id) const { return cells_.empty() ? no_slot : cells_[place_of(id)].slot; }

  PULLBACK_NOINLINE void insert(TensorId id, SlotIndex slot) {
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
  bool is_finished = false;  // it is returned, and nothing more will be added to it
  bool is_needed = false;    // it is returned, or computed from something that is
  AnyTensor gradient{};      // the sum so far, of any type with the tensor's Work type
};

/// Where one node sends the gradients of its inputs, which it numbers from 0.
class Outflow {
 public:
  Outflow(std::string_view op, std::span<const SlotIndex> inputs, Slot* slots)
      : op_(op), inputs_(inputs), slots_(slots) {}

  bool wants(std::size_t input) const { return inputs_[input] != no_slot && slots_[inputs_[input]].is_needed; }

  /// Takes the field of a Backward struct, if its input wants a gradient.
  template <RealOperand X>
  void send(std::size_t input, std::optional<X>& field) const {
    send(input, field ? &*field : nullptr, rules_of<X>());
  }
  template <RealOperand X>
  void send(std::size_t first, PoolVector<std::optional<X>>& fields) const {
    for (std::optional<X>& field : fields) send(first++, field);
  }

  PULLBACK_NOINLINE void send(std::size_t input, AnyTensor* gradient, const GradientRules* rules) const {
    if (!wants(input)) return;
    if (gradient == nullptr) fail(op_, "backward was asked for the gradient of input ", input, ", but left it empty");
    Slot& slot = slots_[inputs_[input]];
    if (gradient->shape() != slot.shape || work_type(gradient->dtype()) != work_type(slot.type))
      fail(op_, "backward gave a gradient of ", gradient->dtype(), ' ', gradient->shape(), " for input ", input,
           ", which is ", slot.type, ' ', slot.shape);
    slot.rules = rules;
    if (slot.gradient.defined()) rules->add(slot.gradient, std::move(*gradient));
    else slot.gradient = std::move(*gradient);
  }

  /// The sum so far, for an op whose gradient is sparse to add to in place. Absent if an outer level tracks it.
  PULLBACK_NOINLINE View total(std::size_t input, const GradientRules* rules) const {
    Slot& slot = slots_[inputs_[input]];
    if (detail::is_tracked(op_, slot.gradient)) return {};
    slot.rules = rules;
    if (slot.gradient.defined()) rules->finish(slot.gradient);
    else slot.gradient = rules->zeros(slot.shape);
    return slot.gradient.view();
  }

 private:
  std::string_view op_;
  std::span<const SlotIndex> inputs_;
  Slot* slots_;
};

/// One op's saved result.
class Node {
 public:
  Node() = default;
  Node& operator=(const Node&) = delete;
  virtual ~Node() = default;

  virtual void backward(AnyTensor dy, const Outflow& to) const = 0;

  /// Does now any work ahead of `backward` that should not count as this op's.
  virtual void prepare() const {}

  /// Copies and drops every tensor that the node holds, for a HandleCensus.
  virtual void copy_handles() const = 0;

 protected:
  Node(const Node&) = default;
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
