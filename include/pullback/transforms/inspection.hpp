// What the debugging tools read from a tape: the memory that it keeps, and the values of untyped tensors.
#pragma once

#include <functional>
#include <pullback/autodiff/primitives.hpp>

namespace pullback::detail {

/// Adds up the memory that nodes keep alive, counting each block once.
class SavedBytes {
 public:
  void add(const Node* node) {
    if (node == nullptr) return;
    const HandleCensus census;
    node->copy_handles();
    for (const Storage* storage : census.storages) {
      const Storage** place = std::partition_point(seen_.begin(), seen_.end(),
                                                   [&](const Storage* seen) { return std::less()(seen, storage); });
      if (place != seen_.end() && *place == storage) continue;
      seen_.insert(place, storage);
      total_ += storage->bytes;
    }
  }

  std::size_t total() const { return total_; }

  static std::size_t of(const Node* node) {
    SavedBytes bytes;
    bytes.add(node);
    return bytes.total();
  }

 private:
  PoolVector<const Storage*> seen_;  // sorted
  std::size_t total_ = 0;
};

/// A copy of the elements on the host, in row-major order. `rules` are those of any type on x's backend.
inline PoolVector<double> host_values(const AnyTensor& x, const GradientRules& rules) {
  PoolVector<double> values(to_size(x.size()));
  if (!values.empty()) rules.download(x, values.data());
  return values;
}

}  // namespace pullback::detail
