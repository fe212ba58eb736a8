// What finetune is given: its flags, its tokens, and the files that go with a model.
#pragma once

#include <pullback/io/npy.hpp>
#include <pullback/pullback.hpp>

namespace finetune {

namespace pb = pullback;
using pb::Index;
using Path = std::filesystem::path;

struct Flags {
  std::string model, tokens, out, dtype = "f32";
  Index steps = 100, batch = 2, accumulate = 1, seed = 0, save_every = 200;
  Index length = 0, lora = 0;  // 0 if not given
  double lr = 0;               // likewise
  int threads = pb::num_threads();
  bool in_order = false, resume = false;

  double peak_lr() const { return lr > 0 ? lr : lora > 0 ? 5e-4 : 5e-5; }
};

/// The sequences [count,length] of --tokens. A stream is cut into them, and loses what is left at its end.
inline pb::Tensor<std::int32_t> read_sequences(const Flags& flags, Index vocabulary) {
  auto tokens = pb::load_npy<std::int32_t>(flags.tokens);
  if (tokens.rank() == 2 && tokens.size(0) == 1) tokens = pb::flatten(tokens);  // as a tokenizer returns one text
  if ((tokens.rank() != 1 && tokens.rank() != 2) || tokens.size() == 0)
    pb::fail(flags.tokens, "needs a stream of tokens or rows of them, but the shape is ", tokens.shape());
  for (const std::int32_t token : {pb::min(tokens).item(), pb::max(tokens).item()})
    if (token < 0 || token >= vocabulary)
      pb::fail(flags.tokens, "holds the token ", token, ", but the model's are 0 to ", vocabulary - 1);

  if (tokens.rank() == 1) {
    const Index length = flags.length > 0 ? flags.length : 256, count = tokens.size() / length;
    tokens = pb::reshape(pb::slice(tokens, 0, 0, count * length), {count, length});
  } else if (tokens.size(1) < 2 || (flags.length > 0 && flags.length != tokens.size(1))) {
    pb::fail(flags.tokens,
             "each row is a sequence, of 2 tokens or more and of any --length that is given, but the shape is ",
             tokens.shape());
  }
  if (tokens.size(0) < flags.batch * flags.accumulate)
    pb::fail(flags.tokens, "too short: a step takes ", flags.batch * flags.accumulate, " sequences of ", tokens.size(1),
             " tokens, but there are ", tokens.size(0));
  return pb::contiguous(tokens);
}

/// Copies the tokenizer and the settings for generation, so that the tuned folder stands alone.
inline void copy_companions(const Path& from, const Path& to) {
  for (const char* name :
       {"added_tokens.json", "chat_template.jinja", "generation_config.json", "merges.txt", "special_tokens_map.json",
        "tokenizer.json", "tokenizer.model", "tokenizer_config.json", "vocab.json"}) {
    if (!std::filesystem::exists(from / name)) continue;
    const pb::io::InputFile file("--model", from / name);
    pb::save_text(to / name, file.text(0, file.size()));
  }
}

}  // namespace finetune
