// What a trained byte model is judged by: its loss on unseen text, and what it writes.
#pragma once

#include <examples/support/text.hpp>
#include <pullback/pullback.hpp>

namespace train_lm {

namespace pb = pullback;
using pb::Index;

/// Over the consecutive whole windows of `text`, in float.
template <class B, class Model>
double validation_loss(const Model& model, std::string_view text, Index batch, Index length) {
  const Index count = std::ssize(text) / length;
  double total = 0;
  for (Index first = 0; first < count; first += batch) {
    std::vector<Index> starts;
    for (Index i = first; i < std::min(first + batch, count); ++i) starts.push_back(i * length);
    total +=
        model.next_token_loss(support::windows<B>(text, starts, length)).item() * static_cast<double>(starts.size());
  }
  return total / static_cast<double>(count);
}

/// Continues `text` by `count` bytes, each drawn given at most `length` before it. Any that could upset a terminal are
/// shown as question marks.
template <class B, class Model>
std::string sample(const Model& model, std::string text, Index count, Index length, pb::Rng& rng) {
  for (Index i = 0; i < count; ++i) {
    const Index context = std::min(std::ssize(text), length);
    const auto logits = model.logits(support::windows<B>(text, std::array{std::ssize(text) - context}, context));
    const auto of_bytes = pb::slice(pb::select(logits, 1, -1), 1, 0, 256);
    text += static_cast<char>(pb::categorical(of_bytes, rng, {.temperature = 0.8}).item());
  }
  std::ranges::replace_if(
      text, [](unsigned char byte) { return byte != '\n' && byte != '\t' && (byte < ' ' || byte > '~'); }, '?');
  return text;
}

}  // namespace train_lm
