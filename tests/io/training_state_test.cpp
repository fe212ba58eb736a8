#include <pullback/io/training_state.hpp>
#include <pullback/optim/adam.hpp>
#include <tests/support/check.hpp>
#include <tests/support/files.hpp>

namespace testing::training_state {

using pb::Index;

/// Ties, a 16-bit parameter with a master copy, and a buffer.
struct Model {
  pb::Tensor<> weight = leaf({2}, {1, -2}), tied = weight, running = pb::Tensor<>::zeros({});
  pb::Tensor<pb::bfloat16> bias = leaf<pb::bfloat16>({1}, {0.5});
  void visit(auto&& member) {
    member("weight", weight), member("tied", tied), member("running", running), member("bias", bias);
  }
};

struct Run {
  Model model;
  pb::AdamW<> optimizer{pb::parameters(model), {.lr = 0.01}, {.schedule = [](Index step) {
                          return 1.0 / static_cast<double>(step + 1);
                        }}};
  pb::Rng rng{1};
  pb::Batcher batcher;
  pb::LossHistory history;
  double best = INFINITY;
  pb::TrainingState<> state;

  explicit Run(Index items = 7, double noise = 0.1) : batcher(items, {.batch_size = 2}) {
    state.add("model", model).add("optimizer", optimizer).add("rng", rng).add("batcher", batcher);
    state.add("history", history).add("best", best).require("noise", noise);
  }

  void train(int steps) {
    for (int i = 0; i < steps; ++i) {
      const auto batch = pb::unsqueeze(pb::cast<float>(batcher.next()), 1);
      pb::Tape tape;
      const auto error = batch * model.weight + model.tied + pb::cast<float>(model.bias) + pb::normal({1}, rng);
      const auto loss = pb::sum(error * error);
      optimizer.step(tape.backward(loss));
      model.running.assign(model.running * 0.5 + loss.item());
      history.add(optimizer.steps(), loss.item());
      best = std::min<double>(best, loss.item());
    }
  }
};

TEST_CASE("TrainingState: 10 steps give the same bits as 5, save, load, 5") {
  const ScratchFolder folder;
  Run unbroken, first, second;
  unbroken.train(10);
  unbroken.state.save(folder / "unbroken");
  first.train(5);
  first.state.save(folder / "resumed");
  second.state.load(folder / "resumed");
  second.train(5);
  second.state.save(folder / "resumed");
  CHECK(same(second.model.weight, unbroken.model.weight));
  CHECK(!same(second.model.weight, first.model.weight));
  CHECK(second.history == unbroken.history);
  CHECK((folder.read("resumed") == folder.read("unbroken")));

  const Model weights_only;
  pb::load_safetensors(folder / "resumed").load_into(pb::state(weights_only), {.prefix = "model."});
  CHECK(same(weights_only.running, unbroken.model.running));
}

TEST_CASE("TrainingState: small values keep every bit") {
  struct Values {
    std::uint64_t big = 0;
    int small = 0;
    bool flag = false;
    float tenth = 0;
    double infinite = 0;
    std::string text;
    std::vector<int> list{9};
    std::vector<double> none{9};

    pb::TrainingState<> state() {
      pb::TrainingState state;
      state.add("big", big).add("small", small).add("flag", flag).add("tenth", tenth).add("infinite", infinite);
      return state.add("text", text).add("list", list).add("none", none);
    }
    bool operator==(const Values&) const = default;
  };
  const ScratchFolder folder;
  Values saved{UINT64_MAX, -3, true, 0.1F, -HUGE_VAL, "a\n\"é\"", {1, 2, 3}, {}}, loaded;
  saved.state().save(folder / "x");
  loaded.state().load(folder / "x");
  CHECK((loaded == saved));

  std::uint8_t byte = 0;
  CHECK_FAILS_WITH("\"small\" holds -3, which does not fit", pb::TrainingState().add("small", byte).load(folder / "x"));
  CHECK_FAILS_WITH("\"list\" should be one int64", pb::TrainingState().add("list", byte).load(folder / "x"));
  CHECK_FAILS_WITH("name of its own", pb::TrainingState().add("a", byte).add("a", byte));
}

TEST_CASE("TrainingState: a state that does not fit changes nothing") {
  const ScratchFolder folder;
  Run saved;
  saved.train(3);
  saved.state.save(folder / "x");
  const auto refuses = [&](Run& run, std::string_view message) {
    CHECK_FAILS_WITH(message, run.state.load(folder / "x"));
    CHECK(same(run.model.weight, Model().weight));
    CHECK((run.optimizer.steps() == 0 && run.batcher.position() == 0 && run.rng == pb::Rng(1)));
    CHECK(run.history.series().empty());
  };
  Run other_data(8), other_setting(7, 0.2), other_model, fitting;
  refuses(other_data, "batcher.items was 7 in the saved run, but is now 8");
  refuses(other_setting, "noise was 0.1 in the saved run, but is now 0.2");
  Run rounded_setting(7, static_cast<double>(0.1F));
  refuses(rounded_setting, "noise was 0.1 in the saved run, but is now 0.10000000149011612");
  other_model.model.running = pb::Tensor<>::zeros({2});
  refuses(other_model, "tensor \"model.running\" is [] in the file, but should be [2]");
  auto narrow = pb::Tensor<pb::half>::zeros({2});
  CHECK_FAILS_WITH("wrong type", pb::TrainingState().add("model.weight", narrow).load(folder / "x"));

  pb::save_safetensors(folder / "x", pb::state(saved.model));
  refuses(fitting, "not a training state");
  pb::save_safetensors(folder / "x", {}, {{"pullback.training_state", "2"}});
  refuses(fitting, "the format version is 2, but this library reads version 1");
}

}  // namespace testing::training_state
