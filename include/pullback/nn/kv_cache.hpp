// The keys and values that an attention layer has seen, so that a sequence can be continued.
#pragma once

#include <pullback/nn/layer.hpp>

namespace pullback::nn {

/// For one layer whose activations compute in Work<T>. A copy is a branch: neither sees what the other appends.
template <Real T = float, class B = Cpu>
class KvCache : CarriedState {
 public:
  using Entries = Operand<Work<T>, B>;  // [batch,heads,positions,width]

  Index length() const { return length_; }

  /// Views of all the positions so far, in the type in which they came.
  Entries keys() const { return filled(keys_); }
  Entries values() const { return filled(values_); }

  /// Gradients flow back through the cache if an open tape tracks the entries.
  void append(const Entries& keys, const Entries& values) {
    require_current(name);
    if (keys.rank() != 4 || values.rank() != 4 || keys.shape().without(3) != values.shape().without(3))
      fail(name, "keys and values must be [batch,heads,positions,width], but are ", keys.shape(), " and ",
           values.shape());
    require_fits(keys_, keys), require_fits(values_, values);
    extend(keys_, keys), extend(values_, values);
    length_ += keys.size(2);
  }

  /// Forgets all but the first `length` positions.
  void truncate(Index length) {
    if (length < 0 || length > length_) fail(name, "cannot keep ", length, " of ", length_, " positions");
    length_ = length;
  }

  /// Keeps these examples of the batch, in this order, as beam search needs.
  template <IndexOperand I>
  void reorder(const I& examples) {
    if (length_ == 0) return;
    const Entries chosen = index_select(keys(), 0, examples);
    values_ = index_select(values(), 0, examples);
    keys_ = chosen;
  }

 private:
  static constexpr std::string_view name = "KvCache";

  Entries filled(const Entries& store) const {
    if (!store.defined()) fail(name, "has no keys or values until some are appended");
    return slice(store, 2, 0, length_);
  }

  void require_fits(const Entries& store, const Entries& more) const {
    if (length_ > 0 && (more.dtype() != store.dtype() || more.shape().without(2) != store.shape().without(2)))
      fail(name, "holds ", store.dtype(), store.shape().with(2, length_), ", which ", more.dtype(), more.shape(),
           " cannot continue");
  }

  void extend(Entries& store, const Entries& more) const {
    const Index total = length_ + more.size(2);
    if (length_ == 0) store = Entries::empty(more.shape().with(2, 0), more.dtype());
    if (is_tracked(name, store, more)) {
      store = concat({filled(store), more}, 2);
      return;
    }
    // A store that a tape has saved, or that a copy shares, stays as it is.
    if (total > store.size(2) || !store.is_exclusive()) {
      const Entries roomier = Entries::empty(more.shape().with(2, total + total / 2), more.dtype());
      slice(roomier, 2, 0, length_).assign(filled(store));
      store = roomier;
    }
    slice(store, 2, length_, total).assign(more);
  }

  Entries keys_, values_;  // with room to spare
  Index length_ = 0;
};

}  // namespace pullback::nn
