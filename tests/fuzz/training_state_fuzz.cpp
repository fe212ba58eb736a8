// A training state with every kind of part. A refused load changes nothing, and an accepted one can be used.
#include <pullback/io/training_state.hpp>
#include <pullback/optim/adam.hpp>
#include <tests/fuzz/support.hpp>

namespace fuzz {
namespace {

struct Run {
  pb::Tensor<pb::bfloat16> weight = pb::Tensor<pb::bfloat16>::ones({2});
  pb::AdamW<> optimizer{{{"w", weight}}};
  pb::Rng rng;
  pb::Batcher batcher{5, {.batch_size = 2}};
  pb::LossHistory history;
  std::int16_t count = 0;
  std::string note;
  std::vector<float> list;
  pb::TrainingState<> state;

  Run() {
    state.add("weight", weight).add("optimizer", optimizer).add("rng", rng).add("batcher", batcher);
    state.add("history", history).add("count", count).add("note", note).add("list", list).require("lr", 0.1);
  }

  bool is_untouched() const {
    return weight.version() == 0 && optimizer.steps() == 0 && rng == pb::Rng() && batcher.position() == 0 &&
           history.series().empty() && count == 0 && note.empty() && list.empty();
  }
};

}  // namespace

std::vector<std::string> seeds() {
  Run run;
  run.rng.draw(), run.batcher.next(), run.history.add(1, 2), run.history.add(2, 1), run.history.add(2, 3, "test");
  run.count = 3, run.note = "text", run.list = {1, 2};
  run.state.save(folder() / "x");
  return {folder().read("x"), input_for(folder().read("x"))};
}

void exercise(std::string_view input) {
  Run run;
  if (!accepted([&] { run.state.load(folder().write("x", safetensors_from(input))); }))
    return require(run.is_untouched(), "a refused load changes nothing");
  for (const pb::Index item : run.batcher.next().to_vector()) require(item >= 0 && item < 5, "a batch is in range");
  run.history.csv(), run.history.plot({.width = 8, .height = 3}), run.history.plot({.height = 2, .log_scale = true});
}

}  // namespace fuzz
