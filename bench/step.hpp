// A step row: forward, backward and AdamW. Parameters are float whatever the activations are.
#pragma once

#include <bench/support.hpp>
#include <examples/models/config.hpp>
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

/// Registers the steps of the model that `config` describes, which is a path from the project's root.
template <class Model>
void add_language_model(const std::string& name, const std::string& config, Index batch, Index length) {
  const auto prepare = [=]<class T>(T) {
    const typename Model::Options options(models::Config::read(PULLBACK_SOURCE_DIR "/" + config));
    return language_step<T>(Model(options, rng()), options.vocabulary, batch, length);
  };
  add_both_types(name, prepare, 0, describe({{"batch", batch}, {"length", length}}) + " config=" + config);
}

}  // namespace bench
