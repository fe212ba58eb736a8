// One run of finetune, from its flags to its files.
#pragma once

#include <examples/finetune/inputs.hpp>
#include <examples/models/config.hpp>
#include <examples/support/memory.hpp>
#include <examples/support/output_folder.hpp>
#include <examples/support/progress.hpp>
#include <examples/support/stop_request.hpp>
#include <iostream>
#include <pullback/core/fingerprint.hpp>
#include <pullback/io/training_state.hpp>

namespace finetune {

using support::StopRequest;

template <template <class> class Architecture, class B>
class Run {
  using Model = Architecture<B>;

 public:
  Run(Flags flags, const models::Config& config)
      : flags_(std::move(flags)),
        options_(config),
        saved_config_(config.for_saving(options_.model_type, options_.architecture)) {
    const std::string_view token_bytes(reinterpret_cast<const char*>(sequences_.data()),
                                       pb::to_size(sequences_.size()) * sizeof(std::int32_t));
    state_.require("--steps", flags_.steps).require("--batch", flags_.batch).require("--accumulate", flags_.accumulate);
    state_.require("--length", sequences_.size(1)).require("--lora", flags_.lora).require("--lr", flags_.peak_lr());
    state_.require("--dtype", flags_.dtype).require("--seed", flags_.seed).require("--in-order", flags_.in_order);
    state_.require("--model", std::filesystem::canonical(flags_.model).string());
    state_.require("the tokens' fingerprint", pb::fingerprint(token_bytes));
    state_.add("model", pb::parameters(model_)).add("optimizer", optimizer_);
    state_.add("batches", batches_).add("history", history_);
    if (flags_.resume) state_.load(state_file());
  }

  /// Returns the exit status.
  int to_the_end() {
    Index size = 0;
    for (const pb::NamedTensor& parameter : pb::parameters(model_)) size += parameter.tensor.size();
    std::cout << "training " << size << " parameters on " << sequences_.size(0) << " sequences of "
              << sequences_.size(1) << " tokens in " << flags_.dtype << ", threads: " << pb::num_threads() << '\n';
    if (!out_) std::cout << "without --out, the tuned model will not be kept\n";

    if (const int signal = train(); signal != 0) {
      std::cerr << "stopped after step " << optimizer_.steps() << (out_ ? "; to continue, add --resume\n" : "\n");
      return 128 + signal;
    }
    std::cout << '\n' << history_.plot();
    if (out_) save_model();
    return 0;
  }

 private:
  /// Returns the signal that stopped it early, or 0.
  int train() {
    const StopRequest stop;
    support::Progress progress(flags_.steps, optimizer_.steps(), flags_.batch * flags_.accumulate * sequences_.size(1));
    while (optimizer_.steps() < flags_.steps && StopRequest::signal() == 0) {
      const double loss = flags_.dtype == "bf16" ? step<pb::bfloat16>() : step<float>();
      history_.add(optimizer_.steps(), loss);
      progress.update(optimizer_.steps(), loss);
      if (out_ && optimizer_.steps() % flags_.save_every == 0) state_.save(state_file());
    }
    const int signal = StopRequest::signal();
    if (out_ && signal != 0) state_.save(state_file());
    return signal;
  }

  /// Every pass has as many targets, so the mean of their gradients is that of one large batch.
  template <pb::Real Activation>
  double step() {
    const auto chosen = pb::index_select(sequences_, 0, batches_.next());
    pb::Gradients gradients;
    double mean_loss = 0;
    for (Index first = 0; first < chosen.size(0); first += flags_.batch) {
      const auto tokens = pb::copy_to<B>(pb::slice(chosen, 0, first, first + flags_.batch));
      pb::Tape tape;
      const auto loss = model_.template next_token_loss<Activation>(tokens) / flags_.accumulate;
      gradients += tape.backward(loss);
      mean_loss += loss.item();
    }
    optimizer_.step(gradients);
    return mean_loss;
  }

  void save_model() {
    if (flags_.lora > 0) {
      // In a folder of its own, as some servers take every safetensors file beside a config for the model's weights.
      std::filesystem::create_directory(*out_ / "lora");
      pb::save_safetensors<B>(*out_ / "lora/adapters.safetensors", pb::nn::lora_state(model_),
                              {{"rank", std::to_string(flags_.lora)}});
      pb::nn::merge_lora(model_);
    }
    pb::save_safetensors<B>(out_->path(), model_.checkpoint(), {}, {.max_shard_bytes = 5'000'000'000});
    pb::save_text(*out_ / "loss.csv", history_.csv());
    copy_companions(flags_.model, out_->path());
    pb::save_text(*out_ / "config.json", saved_config_);
    std::filesystem::remove(state_file());
    std::cout << "saved " << out_->path().string() << '\n';
  }

  Path state_file() const { return Path(flags_.out) / support::OutputFolder::state_file; }

  std::optional<support::OutputFolder> claimed_folder() const {
    if (flags_.out.empty()) return {};
    if (flags_.resume && !std::filesystem::exists(state_file()))
      pb::fail("--resume", "there is no ", state_file(), "; give the --out of an unfinished run");
    return support::OutputFolder(flags_.out, flags_.resume);
  }

  Model pretrained_model() const {
    support::require_memory(options_, flags_.lora > 0 ? sizeof(float) : support::trained_parameter_bytes, flags_.batch,
                            sequences_.size(1), flags_.dtype);
    if (flags_.lora > options_.width)
      pb::fail("--lora", "a rank of ", flags_.lora, " is over the model's width, ", options_.width);
    pb::Rng rng(static_cast<std::uint64_t>(flags_.seed));
    Model model(options_, rng);
    model.load(flags_.model);
    // Adapting the output layer would untie it from the embedding; "gate" is the experts' router.
    if (flags_.lora > 0)
      pb::nn::add_lora(model, rng, {.rank = flags_.lora, .only = std::not_fn(pb::named({"lm_head", "gate"}))});
    return model;
  }

  Flags flags_;
  typename Model::Options options_;
  std::string saved_config_;
  pb::Tensor<std::int32_t> sequences_ = read_sequences(flags_, options_.vocabulary);
  std::optional<support::OutputFolder> out_ = claimed_folder();

  Model model_ = pretrained_model();
  pb::AdamW<B> optimizer_{
      pb::parameters(model_),
      {.lr = flags_.peak_lr()},
      {.decay_only = pb::is_matrix,
       .schedule = pb::WarmupCosine{.warmup = flags_.steps / 10, .total = flags_.steps, .floor = 0.1},
       .clip_norm = 1}};
  pb::Batcher batches_{sequences_.size(0),
                       {.batch_size = flags_.batch * flags_.accumulate,
                        .seed = static_cast<std::uint64_t>(flags_.seed),
                        .shuffle = !flags_.in_order,
                        .drop_last = true}};
  pb::LossHistory history_;
  pb::TrainingState<B> state_;
};

}  // namespace finetune
