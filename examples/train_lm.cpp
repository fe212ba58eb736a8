// Trains an LFM2-MoE language model on the bytes of a text. docs/training.md describes the flags and the files.
#include <examples/support/command_line.hpp>
#include <examples/support/device.hpp>
#include <examples/train_lm/run.hpp>

#ifdef PULLBACK_MPI
#include <examples/train_lm/mpi_ranks.hpp>
#endif

namespace {

/// Under a launcher, errors also get the rank's name.
std::unique_ptr<train_lm::Ranks<support::Device>> join_ranks([[maybe_unused]] const train_lm::Flags& flags,
                                                             [[maybe_unused]] CLI::App& app) {
  if (!train_lm::is_launched()) return std::make_unique<train_lm::Ranks<support::Device>>();
#ifdef PULLBACK_MPI
  auto ranks = std::make_unique<train_lm::MpiRanks>(flags.expert_parallel);
  app.name("train_lm, rank " + std::to_string(ranks->rank()));
  return ranks;
#else
  pullback::fail("MPI", "this build has none; examples/run --ranks N train_lm makes one that has");
#endif
}

}  // namespace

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
  app.add_option("--batch", recipe.batch, "Sequences in a step, over all ranks")->check(at_least(1));
  app.add_option("--length", recipe.length, "Bytes in a sequence")->check(at_least(2));
  app.add_option("--lr", recipe.lr, "The peak learning rate")->check(support::positive());
  app.add_option("--seed", recipe.seed, "Sets the weights, the batches and the sample")
      ->check(CLI::NonNegativeNumber.description(""));
  app.add_option("--dtype", recipe.dtype, "The activations' type; parameters stay float")
      ->check(CLI::IsMember({"f32", "bf16"}));
  support::add_device_flag(app);
  app.add_option("--threads", flags.threads, "Threads; by default the cores that it may use")
      ->default_str("")
      ->check(at_least(1));
  app.add_option("--out", flags.out, "A folder for the model, the losses and the training state")->type_name("DIR");
  app.add_option("--save-every", flags.save_every, "Steps between saves of the training state")->check(at_least(1));
  app.add_flag("--expert-parallel", flags.expert_parallel, "With several ranks, divides the experts among them");
  app.add_flag("--resume", flags.resume, "Continues the run in --out, with its own flags");

  return support::run_program(app, argc, argv, [&] {
    for (const char* path : {"--data", "--config", "--out"})
      if (app.count(path) > 0 && app[path]->as<std::string>().empty()) pullback::fail(path, "the path is empty");
    if (flags.resume) flags.restore([&](const std::string& name) { return app.count("--" + name) == 0; });
    const auto ranks = join_ranks(flags, app);
    if (flags.threads > 0) pullback::set_num_threads(flags.threads);
    return train_lm::Run(flags, *ranks).to_the_end();
  });
}
