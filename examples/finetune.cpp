// Fine-tunes a Llama-family or LFM2-MoE model on tokens. docs/fine-tuning.md describes the flags and the files.
#include <examples/finetune/run.hpp>
#include <examples/models/lfm2_moe.hpp>
#include <examples/models/llama.hpp>
#include <examples/support/command_line.hpp>
#include <examples/support/device.hpp>

int main(int argc, char** argv) {
  using support::at_least;
  finetune::Flags flags;
  CLI::App app("Fine-tunes a Llama-family or LFM2-MoE model on tokens.", "finetune");
  app.option_defaults()->always_capture_default();
  app.add_option("--model", flags.model, "A Hugging Face folder")
      ->required()
      ->check(CLI::ExistingDirectory.description(""))
      ->type_name("DIR");
  app.add_option("--tokens", flags.tokens, "A stream of token ids, or a row for each sequence")
      ->required()
      ->type_name("FILE.npy");
  app.add_option("--steps", flags.steps, "Optimizer steps")->check(at_least(1));
  app.add_option("--batch", flags.batch, "Sequences in one pass")->check(at_least(1));
  app.add_option("--accumulate", flags.accumulate, "Passes in a step")->check(at_least(1));
  app.add_option("--length", flags.length, "Tokens in a sequence; by default 256, or a whole row")
      ->check(at_least(2))
      ->default_str("");
  app.add_option("--lr", flags.lr, "The peak learning rate; by default 5e-5, or 5e-4 with --lora")
      ->check(support::positive())
      ->default_str("");
  app.add_option("--lora", flags.lora, "Trains only adapters of this rank")
      ->check(at_least(1))
      ->type_name("RANK")
      ->default_str("");
  app.add_option("--dtype", flags.dtype, "The activations' type; parameters stay float")
      ->check(CLI::IsMember({"f32", "bf16"}));
  app.add_option("--seed", flags.seed, "Sets the order of the sequences, and the adapters")->check(at_least(0));
  app.add_flag("--in-order", flags.in_order, "Takes the sequences as they come, without shuffling");
  support::add_device_flag(app);
  app.add_option("--threads", flags.threads, "Threads; the results do not depend on it")->check(at_least(1));
  CLI::Option* out =
      app.add_option("--out", flags.out, "A folder for the tuned model and the losses")->type_name("DIR");
  app.add_option("--save-every", flags.save_every, "Steps between saves of the training state")->check(at_least(1));
  app.add_flag("--resume", flags.resume, "Continues the run in --out, given the same flags")->needs(out);

  return support::run_program(app, argc, argv, [&] {
    if (out->count() > 0 && flags.out.empty()) pullback::fail("--out", "the path is empty");
    pullback::set_num_threads(flags.threads);
    const auto config = models::Config::read(finetune::Path(flags.model) / "config.json");
    if (config.text("model_type") == models::Lfm2MoeOptions::model_type)
      return finetune::Run<models::Lfm2Moe, support::Device>(flags, config).to_the_end();
    return finetune::Run<models::Llama, support::Device>(flags, config).to_the_end();
  });
}
