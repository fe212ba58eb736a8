// One run of train_lm, from its flags to its files.
#pragma once

#include <examples/support/memory.hpp>
#include <examples/support/progress.hpp>
#include <examples/support/stop_request.hpp>
#include <examples/train_lm/evaluate.hpp>
#include <examples/train_lm/flags.hpp>
#include <examples/train_lm/ranks.hpp>
#include <iomanip>
#include <iostream>
#include <pullback/core/fingerprint.hpp>

namespace train_lm {

using support::StopRequest;

template <class B>
class Run {
  using Model = models::Lfm2Moe<B>;
  using Options = typename Model::Options;

 public:
  Run(Flags flags, Ranks<B>& ranks) : flags_(std::move(flags)), ranks_(ranks) {
    if (flags_.resume) load();
    if (!flags_.data.empty()) flags_.data = std::filesystem::absolute(flags_.data).string();
    if (flags_.out.empty()) return;
    if (ranks_.is_leader()) out_.emplace(flags_.out, flags_.resume);
    if (!flags_.resume) save();  // from here on, the run can be resumed however it ends
  }

  /// Returns the exit status.
  int to_the_end() {
    if (!train_and_save()) {
      if (out_)
        std::cerr << "stopped after step " << optimizer_.steps() << "; to continue: examples/run "
                  << (is_launched() ? "--ranks N " : "") << "train_lm --resume --out " << out_->path() << '\n';
      return 128 + (StopRequest::signal() != 0 ? StopRequest::signal() : SIGTERM);
    }
    ranks_.collect(model_);
    if (ranks_.is_leader()) finish();
    return 0;
  }

 private:
  /// False if a signal stopped it.
  bool train_and_save() {
    const StopRequest stop;
    recipe_.dtype == "bf16" ? train<pb::bfloat16>() : train<float>();
    const bool is_stopped = ranks_.any(StopRequest::signal() != 0);
    if (is_stopped && flags_.out.empty() && ranks_.is_leader()) out_.emplace(unused_rescue_folder());
    if (is_stopped || !flags_.out.empty()) save();
    return !ranks_.any(is_stopped);  // waits for the save, as a launcher kills the rest once one rank has failed
  }

  template <pb::Real Activation>
  void train() {
    if (ranks_.is_leader())
      std::cout << "training " << parameter_count_ << " parameters on " << training_text().size() << " bytes in "
                << recipe_.dtype << "; ranks: " << ranks_.count() << ", threads: " << pb::num_threads() << '\n';
    support::Progress progress(recipe_.steps, optimizer_.steps(), recipe_.batch * recipe_.length, is_launched());
    while (optimizer_.steps() < recipe_.steps && !ranks_.any(StopRequest::signal() != 0)) {
      const auto starts = batches_.at(optimizer_.steps());
      const auto batch =
          support::windows<B>(text_, ranks_.share_of({starts.data(), pb::to_size(starts.size())}), recipe_.length + 1);

      pb::Tape tape;
      const auto [gradients, loss] =
          ranks_.backward(tape, model_.template next_token_loss<Activation>(batch), batch.size(0));
      optimizer_.step(gradients);

      history_.add(optimizer_.steps(), loss);
      if (ranks_.is_leader()) progress.update(optimizer_.steps(), loss);
      if (!flags_.out.empty() && optimizer_.steps() % flags_.save_every == 0) save();
    }
  }

  void finish() {
    if (out_) pb::save_safetensors<B>(out_->path(), model_.checkpoint());
    const double loss = validation_loss<B>(model_, validation_text(), recipe_.batch, recipe_.length);
    history_.add(recipe_.steps, loss, "validation");
    if (out_) pb::save_text(*out_ / "loss.csv", history_.csv());

    const std::string prompt(validation_text().substr(0, 16));
    std::cout << '\n'
              << history_.plot() << "\nsample:\n"
              << sample<B>(model_, prompt, 300, recipe_.length, rng_) << "\n\n";
    std::cout << "validation loss " << std::fixed << std::setprecision(4) << loss << '\n';
  }

  /// The batches and the schedule follow from the optimizer's step count, so they need no state of their own.
  /// Some of `flags` are kept for `Flags::restore`.
  pb::TrainingState<B> state_with(const pb::NamedTensors& model, const pb::NamedTensors& optimizer, Flags& flags) {
    pb::TrainingState<B> state;
    for_each_setting([&](const std::string& name, const auto& value) { state.require(name, value); });
    state.add("model", model).add("optimizer", optimizer).add("history", history_).add("data", flags.data);
    state.add("save-every", flags.save_every).add("expert-parallel", flags.expert_parallel);
    return state;
  }

  void for_each_setting(const auto& f) {
    recipe_.for_each(f);
    f("the text's fingerprint", text_fingerprint_), f("the config's fingerprint", pb::fingerprint(saved_config()));
  }

  void save() {
    const pb::NamedTensors model = ranks_.gather(pb::state(model_)), optimizer = ranks_.gather(pb::state(optimizer_));
    if (!out_) return;
    if (!std::filesystem::exists(*out_ / "config.json")) pb::save_text(*out_ / "config.json", saved_config());
    state_with(model, optimizer, flags_).save(*out_ / support::OutputFolder::state_file);
  }

  void load() {
    const pb::NamedTensors model = ranks_.gather(pb::state(model_)), optimizer = ranks_.gather(pb::state(optimizer_));
    Flags superseded;  // `Flags::restore` has taken those that the command line left unset
    if (ranks_.is_leader())
      state_with(model, optimizer, superseded).load(Path(flags_.out) / support::OutputFolder::state_file);
    ranks_.scatter(model, pb::state(model_)), ranks_.scatter(optimizer, pb::state(optimizer_));
  }

  /// The parameters that this rank keeps, once the model is spread over all of them.
  pb::NamedTensors spread_parameters() {
    for (const pb::NamedTensor& parameter : pb::parameters(model_)) parameter_count_ += parameter.tensor.size();
    std::string description;
    for_each_setting(
        [&](const std::string& name, const auto& value) { description += pb::detail::join({name, " ", value, "\n"}); });
    ranks_.spread(model_,
                  description + pb::detail::join({"saves every ", flags_.out.empty() ? 0 : flags_.save_every, "\n"}));
    return pb::parameters(model_);
  }

  std::string saved_config() const { return config_.for_saving(Options::model_type, Options::architecture); }

  static Path unused_rescue_folder() {
    Path folder = Flags::rescue_folder;
    for (int i = 2; !std::filesystem::create_directory(folder); ++i) folder = Flags::rescue_folder + std::to_string(i);
    return folder;
  }

  std::string_view training_text() const { return std::string_view(text_).substr(0, text_.size() * 9 / 10); }
  std::string_view validation_text() const { return std::string_view(text_).substr(training_text().size()); }

  std::string checked_text() const {
    std::string text = flags_.data.empty() ? support::own_text() : support::read_text(flags_.data);
    if (text.empty()) pb::fail(flags_.data, "the file is empty");
    if (std::ssize(text) < 10 * recipe_.length)
      pb::fail(flags_.data.empty() ? "the text" : flags_.data, "too short: its last tenth must hold a --length of ",
               recipe_.length, ", which takes ", 10 * recipe_.length, " bytes, but there are ", text.size());
    return text;
  }

  Options checked_options() const {
    Options options(config_);
    if (options.vocabulary < 256)
      config_.reject("vocab_size must be at least 256 to cover bytes, but is ", options.vocabulary);
    const Index sequences = pb::ceil_div(recipe_.batch, ranks_.count());
    support::require_memory(options, support::trained_parameter_bytes, sequences, recipe_.length, recipe_.dtype);
    return options;
  }

  Flags flags_;
  Ranks<B>& ranks_;
  Recipe& recipe_ = flags_.recipe;
  std::string text_ = checked_text();
  std::uint64_t text_fingerprint_ = pb::fingerprint(text_);
  models::Config config_ =
      models::Config::read(flags_.config.empty() ? PULLBACK_SOURCE_DIR "/examples/models/hybrid.json" : flags_.config);

  pb::Rng rng_{static_cast<std::uint64_t>(recipe_.seed)};
  Index parameter_count_ = 0;
  Model model_{checked_options(), rng_};
  pb::AdamW<B> optimizer_{
      spread_parameters(),
      {.lr = recipe_.lr, .betas = {0.9, 0.95}, .weight_decay = 0.1},
      {.decay_only = pb::is_matrix,
       .schedule =
           pb::WarmupCosine{.warmup = std::min<Index>(100, recipe_.steps / 10), .total = recipe_.steps, .floor = 0.1},
       .clip_norm = 1}};
  // Each item is a place where a sequence can start.
  pb::Batcher batches_{std::ssize(training_text()) - recipe_.length,
                       {.batch_size = recipe_.batch, .seed = static_cast<std::uint64_t>(recipe_.seed)}};
  pb::LossHistory history_;

  std::optional<support::OutputFolder> out_;
};

}  // namespace train_lm
