// What train_lm is told to do.
#pragma once

#include <examples/support/output_folder.hpp>
#include <pullback/io/training_state.hpp>

namespace train_lm {

namespace pb = pullback;
using pb::Index;
using Path = std::filesystem::path;

/// The flags that the result depends on, which a resumed run may not change.
struct Recipe {
  Index steps = 1000, batch = 8, length = 128;
  double lr = 3e-3;
  Index seed = 0;
  std::string dtype = "f32";

  void for_each(const auto& f) {
    f("steps", steps), f("batch", batch), f("length", length), f("lr", lr), f("seed", seed), f("dtype", dtype);
  }
};

struct Flags {
  /// Where a run without --out is saved if it is interrupted.
  static constexpr const char* rescue_folder = "train_lm.interrupted";

  Recipe recipe;
  std::string data, config, out;
  int threads = 0;  // for the library's default
  Index save_every = 200;
  bool resume = false, expert_parallel = false;

  /// Takes each flag for which `is_unset(name)` from the run that is being resumed.
  void restore(const std::function<bool(const std::string&)>& is_unset) {
    if (out.empty()) out = rescue_folder;
    const Path state = Path(out) / support::OutputFolder::state_file;
    if (!std::filesystem::exists(state))
      pb::fail("--resume", "there is no ", state, "; give the --out of the run to continue");
    pb::io::StateReader saved(state);
    recipe.for_each([&]<class V>(const std::string& name, V& value) {
      if (is_unset(name)) value = saved.read<V>(name);
    });
    if (is_unset("data")) data = saved.read<std::string>("data");
    if (is_unset("save-every")) save_every = std::max<Index>(saved.read<Index>("save-every"), 1);
    if (is_unset("expert-parallel")) expert_parallel = saved.read<bool>("expert-parallel");
    if (is_unset("config")) config = Path(out) / "config.json";
  }
};

}  // namespace train_lm
