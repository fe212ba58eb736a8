// One run of train_lm, from its flags to its files.
#pragma once

#include <examples/models/lfm2_moe.hpp>
#include <examples/support/memory.hpp>
#include <examples/support/progress.hpp>
#include <examples/support/stop_request.hpp>
#include <examples/train_lm/evaluate.hpp>
#include <examples/train_lm/flags.hpp>
#include <iostream>

namespace train_lm {

using support::StopRequest;

template <class B>
class Run {
  using Model = models::Lfm2Moe<B>;
  using Options = typename Model::Options;

 public:
  explicit Run(Flags flags) : flags_(std::move(flags)) {
    recipe_.for_each([&](const std::string& name, const auto& value) { state_.require(name, value); });
    state_.require("the text's fingerprint", support::fingerprint(text_));
    state_.require("the config's fingerprint", support::fingerprint(saved_config()));
    state_.add("model", model_).add("optimizer", optimizer_).add("batches", batches_);
    state_.add("history", history_).add("data", data_path_);
    if (flags_.resume) state_.load(Path(flags_.out) / support::OutputFolder::state_file);
    data_path_ = flags_.data.empty() ? "" : std::filesystem::absolute(flags_.data).string();
    if (!flags_.out.empty()) claim(flags_.out, flags_.resume);
  }

  /// Returns the exit status.
  int to_the_end() {
    Index size = 0;
    for (const pb::NamedTensor& parameter : pb::parameters(model_)) size += parameter.tensor.size();
    std::cout << "training " << size << " parameters on " << training_text().size() << " bytes in " << recipe_.dtype
              << ", threads: " << pb::num_threads() << '\n';

    {
      const StopRequest stop;
      recipe_.dtype == "bf16" ? train<pb::bfloat16>() : train<float>();
      if (StopRequest::signal() != 0 && !out_) claim(unused_rescue_folder(), false);
      if (out_) state_.save(*out_ / support::OutputFolder::state_file);
    }
    if (StopRequest::signal() == 0) return finish(), 0;
    std::cerr << "stopped after step " << optimizer_.steps() << "; to continue: examples/run train_lm --resume --out "
              << out_->path() << '\n';
    return 128 + StopRequest::signal();
  }

 private:
  template <pb::Real Activation>
  void train() {
    support::Progress progress(recipe_.steps, optimizer_.steps(), recipe_.batch * recipe_.length);
    while (optimizer_.steps() < recipe_.steps && StopRequest::signal() == 0) {
      const auto starts = batches_.next();
      const auto batch =
          support::windows<B>(text_, std::span(starts.data(), pb::to_size(starts.size())), recipe_.length + 1);

      pb::Tape tape;
      const auto loss = next_byte_loss<Activation>(model_, batch);
      optimizer_.step(tape.backward(loss));

      history_.add(optimizer_.steps(), loss.item());
      progress.update(optimizer_.steps(), loss.item());
      if (out_ && optimizer_.steps() % flags_.save_every == 0) state_.save(*out_ / support::OutputFolder::state_file);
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

  /// From here on, the run can be resumed however it ends.
  void claim(const Path& folder, bool continues) {
    out_.emplace(folder, continues);
    if (continues) return;
    pb::save_text(*out_ / "config.json", saved_config());
    state_.save(*out_ / support::OutputFolder::state_file);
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
    support::require_memory(options, support::trained_parameter_bytes, recipe_.batch, recipe_.length, recipe_.dtype);
    return options;
  }

  Flags flags_;
  Recipe& recipe_ = flags_.recipe;
  std::string text_ = checked_text(), data_path_;
  models::Config config_ =
      models::Config::read(flags_.config.empty() ? PULLBACK_SOURCE_DIR "/examples/models/hybrid.json" : flags_.config);

  pb::Rng rng_{static_cast<std::uint64_t>(recipe_.seed)};
  Model model_{checked_options(), rng_};
  pb::AdamW<B> optimizer_{
      pb::parameters(model_),
      {.lr = recipe_.lr, .betas = {0.9, 0.95}, .weight_decay = 0.1},
      {.decay_only = pb::is_matrix,
       .schedule =
           pb::WarmupCosine{.warmup = std::min<Index>(100, recipe_.steps / 10), .total = recipe_.steps, .floor = 0.1},
       .clip_norm = 1}};
  // Each item is a place where a sequence can start.
  pb::Batcher batches_{std::ssize(training_text()) - recipe_.length,
                       {.batch_size = recipe_.batch, .seed = static_cast<std::uint64_t>(recipe_.seed)}};
  pb::LossHistory history_;

  pb::TrainingState<B> state_;
  std::optional<support::OutputFolder> out_;
};

}  // namespace train_lm
