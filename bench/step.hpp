// A step row: forward, backward and AdamW. Parameters are float whatever the activations are.
#pragma once

#include <bench/support.hpp>
#include <pullback/pullback.hpp>

namespace bench {

template <class Model, class Loss>
Run training_step(const Model& model, const Loss& loss_of) {
  const auto optimizer = std::make_shared<pb::AdamW<>>(pb::parameters(model), pb::AdamWOptions{.lr = 1e-4});
  return [=] {
    pb::Tape tape;
    optimizer->step(tape.backward(loss_of(model)));
  };
}

/// A step of a language model on random tokens. As in transformers, every position is computed, and the last has no
/// target.
template <pb::Real Activation, class Model>
Run language_step(const Model& model, Index vocabulary, Index batch, Index length) {
  const auto tokens = pb::cast<std::int32_t>(pb::uniform({batch, length}, rng(), 0, static_cast<double>(vocabulary)));
  return training_step(model, [=](const Model& m) {
    return pb::cross_entropy(m.template logits<Activation>(tokens), pb::pad(pb::slice(tokens, 1, 1), 1, 0, 1, -100));
  });
}

}  // namespace bench
