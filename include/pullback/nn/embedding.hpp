// A table of vectors, looked up by id.
#pragma once

#include <pullback/nn/layer.hpp>
#include <pullback/ops/embedding.hpp>

namespace pullback::nn {

struct EmbeddingOptions {
  std::optional<Index> padding_idx{};  // an entry that starts at zero, and gets no gradient from look-ups
};

template <Real T = float, class B = Cpu>
struct Embedding {
  Tensor<T, B> weight;  // [entries,width]
  std::optional<Index> padding_idx;

  Embedding() = default;
  Embedding(Index entries, Index width, Rng& rng, const EmbeddingOptions& options = {})
      : weight(normal<T, B>({entries, width}, rng)), padding_idx(options.padding_idx) {
    if (padding_idx) {
      if (*padding_idx < -entries || *padding_idx >= entries)
        fail("Embedding", "padding_idx ", *padding_idx, " is out of range for ", entries, " entries");
      if (*padding_idx < 0) *padding_idx += entries;
      init::constant(select(weight, 0, *padding_idx), 0);
    }
    weight.set_requires_grad();
  }

  void visit(auto&& member) { member("weight", weight); }

  /// [...] to [...,width]
  template <IndexOperand I>
  Tensor<T, B> operator()(const I& ids) const {
    return lookup<T>(ids);
  }

  /// The same in another type, which the layers after this one then compute in: `lookup<bfloat16>(ids)`.
  template <Real Output, IndexOperand I>
    requires std::same_as<Work<Output>, Work<T>>
  Tensor<Output, B> lookup(const I& ids) const {
    const Tensor<Output, B> rows = embedding<Output>(weight, ids);
    return padding_idx ? where(unsqueeze(ids == *padding_idx, -1), detach(rows), rows) : rows;
  }
};

}  // namespace pullback::nn
