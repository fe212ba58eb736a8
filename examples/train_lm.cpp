// Trains an LFM2-MoE language model on the bytes of a text. docs/training.md describes the flags and the files.
#include <examples/support/command_line.hpp>
#include <examples/train_lm/run.hpp>

int main(int argc, char** argv) {
  using support::at_least;
  train_lm::Flags flags;
  train_lm::Recipe& recipe = flags.recipe;
  CLI::App app("Trains an LFM2-MoE language model on the bytes of a text.", "train_lm");
  app.option_defaults()->always_capture_default();
  app.add_option("--data", flags.data, "The text; by default pullback's own headers and docs")->type_name("FILE");
  app.add_option("--config", flags.config, "A Hugging Face config; by default examples/models/hybrid.json")
      ->type_name("FILE");
  app.add_option("--steps", recipe.steps, "Optimizer steps")->check(at_least(1));
  app.add_option("--batch", recipe.batch, "Sequences in a step")->check(at_least(1));
  app.add_option("--length", recipe.length, "Bytes in a sequence")->check(at_least(2));
  app.add_option("--lr", recipe.lr, "The peak learning rate")->check(support::positive());
  app.add_option("--seed", recipe.seed, "Sets the weights, the batches and the sample")
      ->check(CLI::NonNegativeNumber.description(""));
  app.add_option("--dtype", recipe.dtype, "The activations' type; parameters stay float")
      ->check(CLI::IsMember({"f32", "bf16"}));
  app.add_option("--threads", flags.threads, "Threads; the results do not depend on it")->check(at_least(1));
  app.add_option("--out", flags.out, "A folder for the model, the losses and the training state")->type_name("DIR");
  app.add_option("--save-every", flags.save_every, "Steps between saves of the training state")->check(at_least(1));
  app.add_flag("--resume", flags.resume, "Continues the run in --out, with its own flags");

  return support::run_program(app, argc, argv, [&] {
    for (const char* path : {"--data", "--config", "--out"})
      if (app.count(path) > 0 && app[path]->as<std::string>().empty()) pullback::fail(path, "the path is empty");
    if (flags.resume) flags.restore([&](const std::string& name) { return app.count("--" + name) == 0; });
    pullback::set_num_threads(flags.threads);
    return train_lm::Run<pullback::Cpu>(flags).to_the_end();
  });
}
