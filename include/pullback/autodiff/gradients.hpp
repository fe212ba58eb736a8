// The gradients that a backward pass returns.
#pragma once

#include <algorithm>
#include <pullback/core/tensor.hpp>

namespace pullback {
namespace detail {

/// Arithmetic on gradients for code that does not know their type. All of it is recorded on open tapes.
struct GradientRules {
  void (*add)(AnyTensor& total, AnyTensor gradient);
  void (*scale)(AnyTensor& gradient, double factor);
  /// Makes a gradient a contiguous tensor of its Work type that shares no memory.
  void (*finish)(AnyTensor& gradient);
  AnyTensor (*zeros)(const Shape& shape);
  AnyTensor (*retype)(const AnyTensor& x, DType type);
  /// For debugging tools: the elements of any tensor on this backend, in row-major order.
  void (*download)(const AnyTensor& x, double* host);
};

/// Defined in primitives/arithmetic.hpp, by the ops that it needs.
template <Wide W, class B>
const GradientRules* gradient_rules();

template <RealOperand X>
const GradientRules* rules_of() {
  return gradient_rules<typename X::WorkType, typename X::BackendType>();
}

}  // namespace detail

/// A value that maps tensors, by identity, to their gradients.
class Gradients {
 public:
  struct Entry {
    TensorId id;
    AnyTensor gradient;
  };

  std::size_t size() const { return entries_.size(); }
  bool empty() const { return entries_.empty(); }

  /// Entries in order of id.
  const Entry* begin() const { return entries_.data(); }
  const Entry* end() const { return begin() + size(); }

  bool contains(const AnyTensor& x) const { return find(x) != nullptr; }

  /// Null if `x` has no gradient here.
  const AnyTensor* find(const AnyTensor& x) const {
    const std::size_t i = place_of(x.id());
    return i < size() && entries_[i].id == x.id() ? &entries_[i].gradient : nullptr;
  }

  template <RealOperand X>
  WorkTensor<X> operator[](const X& x) const {
    const AnyTensor* gradient = find(x);
    if (gradient == nullptr)
      fail("gradients", "there is none for this tensor of shape ", x.shape(), ": ",
           x.requires_grad() ? "the tape saw no path from it to the loss, or `wrt` left it out"
                             : "it needs set_requires_grad() or tape.watch() before use, and a path to the loss");
    return {Unchecked{}, *gradient};
  }

  /// Gives `x` this gradient, in place of any that it had.
  template <RealOperand X>
  void set(const X& x, const WorkTensor<X>& gradient) {
    if (gradient.shape() != x.shape())
      fail("gradients", "a tensor of shape ", x.shape(), " cannot have a gradient of shape ", gradient.shape());
    entry_for(x.id(), detail::rules_of<X>()) = gradient;
    forget_whole_norms(x.id());
  }

  /// Replaces each gradient with `f(gradient)`, which has the same shape, type and backend.
  template <std::invocable<const AnyTensor&> F>
  void transform(const F& f) {
    PoolVector<Entry> changed = entries_;
    for (auto& [id, gradient] : changed) {
      const AnyTensor old = std::exchange(gradient, f(std::as_const(gradient)));
      if (gradient.shape() != old.shape() || gradient.dtype() != old.dtype() || gradient.backend() != old.backend())
        fail("gradients", "transform must keep the shape, type and backend, but made ", gradient.dtype(),
             gradient.shape(), " of ", old.dtype(), old.shape());
    }
    entries_ = std::move(changed);
    forget_whole_norms();
  }

  /// The union: gradients of the same tensor add up.
  Gradients& operator+=(const Gradients& other) {
    for (std::size_t i = 0; i < other.size(); ++i)
      other.rules_[i]->add(entry_for(other.entries_[i].id, other.rules_[i]), other.entries_[i].gradient);
    if (whole_norms_.empty()) whole_norms_ = other.whole_norms_;
    forget_whole_norms();
    return *this;
  }

  Gradients& operator*=(double factor) {
    for (std::size_t i = 0; i < size(); ++i) rules_[i]->scale(entries_[i].gradient, factor);
    for (WholeNorm& whole : whole_norms_) whole.norm *= std::abs(factor);
    return *this;
  }
  Gradients& operator/=(double divisor) { return *this *= 1 / divisor; }

  friend Gradients operator+(Gradients a, const Gradients& b) { return std::move(a += b); }
  friend Gradients operator*(Gradients a, double factor) { return std::move(a *= factor); }
  friend Gradients operator*(double factor, Gradients a) { return std::move(a *= factor); }
  friend Gradients operator/(Gradients a, double divisor) { return std::move(a /= divisor); }

  /// Notes that `x` is one shard of a tensor whose other shards are elsewhere, and the norm of that whole gradient.
  void set_whole_norm(const AnyTensor& x, double norm) {
    const std::size_t i = place_of_whole(x.id());
    (i < whole_norms_.size() ? whole_norms_[i] : whole_norms_.emplace_back()) = WholeNorm{x.id(), norm, true};
  }

  /// What to clip by for a gradient whose `own` norm is given: the whole's, if it is a shard. If the shard has changed
  /// since, that is unknown, which is an error where it `is_needed`.
  double whole_norm(TensorId id, double own, bool is_needed = true) const {
    const WholeNorm* whole = whole_norms_.begin() + place_of_whole(id);
    if (whole == whole_norms_.end()) return own;
    if (!std::isfinite(whole->norm)) return whole->norm;  // which no change mends, and all ranks must act on alike
    if (!whole->is_current && is_needed)
      fail("gradients", "a shard's gradient was changed after it was summed over the ranks, so the norm is unknown; ",
           "accumulate first, and sum once");
    return whole->is_current ? whole->norm : own;
  }

 private:
  friend class Tape;

  struct WholeNorm {
    TensorId id;
    double norm;
    bool is_current;
  };

  /// Of one tensor, or by default of all.
  void forget_whole_norms(TensorId only = 0) {
    for (WholeNorm& whole : whole_norms_) whole.is_current = whole.is_current && only != 0 && only != whole.id;
  }

  std::size_t place_of_whole(TensorId id) const {
    std::size_t i = 0;
    while (i < whole_norms_.size() && whole_norms_[i].id != id) ++i;
    return i;
  }

  PULLBACK_NOINLINE std::size_t place_of(TensorId id) const {
    return to_size(std::partition_point(begin(), end(), [id](const Entry& entry) { return entry.id < id; }) - begin());
  }

  PULLBACK_NOINLINE AnyTensor& entry_for(TensorId id, const detail::GradientRules* rules) {
    const std::size_t i = place_of(id);
    if (i == size() || entries_[i].id != id) {
      entries_.reserve(size() + 1);  // so that a failure cannot leave the two lists out of step
      rules_.insert(rules_.begin() + i, rules);
      entries_.insert(entries_.begin() + i, Entry{id, {}});
    }
    return entries_[i].gradient;
  }

  PoolVector<Entry> entries_;
  PoolVector<const detail::GradientRules*> rules_;  // one for each entry
  PoolVector<WholeNorm> whole_norms_;
};

}  // namespace pullback
