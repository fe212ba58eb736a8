#include <examples/models/lfm2_moe.hpp>
#include <examples/models/llama.hpp>
#include <pullback/io/npy.hpp>
#include <ranges>
#include <tests/support/check.hpp>
#include <tests/support/shell.hpp>

namespace testing::finetune {

using Json = models::Config::Json;

/// A folder with two small models and a repeating stream of tokens, where `tune` is finetune on those.
struct Workplace : Shell {
  Workplace() : Shell("tune='finetune --tokens tokens.npy --length 16 --lr 0.01'") {
    save_model<models::Llama<>>("llama", example("small_llamas.json")[0]);
    save_model<models::Lfm2Moe<>>("moe", example("small_lfm2_moe.json"));
    write("llama/tokenizer.json", "{}");
    pb::save_npy(path() / "tokens.npy",
                 pb::Tensor<std::int64_t>::from(
                     {1000}, std::views::iota(0, 1000) | std::views::transform([](int i) { return i * 7 % 23; })));
  }

  static Json example(const std::string& name) {
    return Json::parse(std::ifstream(PULLBACK_SOURCE_DIR "/tests/examples/" + name));
  }

  template <class Model>
  void save_model(const std::string& name, const Json& config) const {
    pb::Rng rng;
    pb::save_safetensors(path() / name / "",
                         Model(typename Model::Options(models::Config(config, name)), rng).checkpoint());
    write(name + "/config.json", config.dump());
  }

  /// Runs finetune into the new folder `out`, and returns its losses.
  std::vector<double> tuned(const std::string& out, const std::string& flags) const {
    const Finished result = run("$tune --out " + out + " " + flags);
    REQUIRE_MESSAGE(result.status == 0, result.output);
    std::vector<double> losses;
    std::istringstream lines(read(out + "/loss.csv"));
    for (std::string line; std::getline(lines, line);)
      if (!line.starts_with("step")) losses.push_back(std::stod(line.substr(line.find(',') + 1)));
    return losses;
  }
};

TEST_CASE("finetune learns, and writes a model that has learnt") {
  const Workplace here;
  for (const std::string flags :
       {"llama", "llama --dtype bf16", "llama --lora 4", "moe", "moe --lora 4 --dtype bf16"}) {
    CAPTURE(flags.c_str());
    const std::vector<double> losses = here.tuned("first", "--steps 60 --model " + flags);
    CHECK(losses.size() == 60);
    CHECK(losses.back() < losses.front() - 0.25);
    CHECK(here.tuned("second", "--steps 1 --model first").front() == doctest::Approx(losses.back()).epsilon(0.03));
    CHECK(std::filesystem::exists(here / "second/tokenizer.json") == flags.starts_with("llama"));
    here.run("rm -r first second");
  }
}

TEST_CASE("finetune's adapters leave the other weights as they were") {
  const Workplace here;
  here.tuned("out", "--model llama --steps 3 --lora 2");
  const pb::Safetensors before = pb::load_safetensors(here / "llama"), after = pb::load_safetensors(here / "out");
  CHECK(after.names() == before.names());
  for (const std::string& name : before.names())
    CHECK(bool(same(after.get(name), before.get(name))) != name.ends_with("proj.weight"));
  CHECK(pb::load_safetensors(here / "out/lora/adapters.safetensors").names().size() == 2 * 7 * 2);
}

TEST_CASE("finetune's accumulated passes equal one large batch") {
  const Workplace here;
  const std::vector<double> whole = here.tuned("a", "--model llama --steps 8 --batch 6");
  CHECK(near(pb::Tensor<double>::from({8}, here.tuned("b", "--model llama --steps 8 --accumulate 3")), whole, 1e-5));
}

TEST_CASE("finetune, stopped and resumed, ends with the same bytes") {
  const Workplace here;
  const std::string flags = "--model llama --steps 1000 --lora 2";
  here.tuned("whole", flags);
  here.run("mkfifo lines; $tune --out parts " + flags +
           " >lines & exec 3<lines; read a <&3; read a <&3; kill -TERM $!; wait $!");
  here.refuses("$tune --out parts --resume --seed 1 " + flags, "--seed was 0 in the saved run, but is now 1");
  here.tuned("parts", "--resume " + flags);
  CHECK(here.run("diff -r whole parts").status == 0);
}

TEST_CASE("finetune refuses bad input with one line, and overwrites nothing") {
  const Workplace here;
  here.refuses("$tune --model llama --out moe", "already holds");
  here.refuses("$tune --model llama --out new --resume", "there is no \"new/training.state\"");
  here.refuses("$tune --model absent", "absent");
  here.refuses("$tune --model .", "config.json");
  here.refuses("$tune --model llama --lora 25", "over the model's width, 24");
  here.refuses("$tune --model llama --batch 63", "a step takes 63 sequences of 16 tokens, but there are 62");
  const auto refuses_tokens = [&](const auto& tokens, std::string_view text) {
    pb::save_npy(here / "tokens.npy", tokens);
    here.refuses("$tune --model llama", text);
  };
  refuses_tokens(pb::Tensor<std::int32_t>::full({99}, 50), "holds the token 50, but the model's are 0 to 49");
  refuses_tokens(pb::Tensor<std::int32_t>::full({99}, -100), "holds the token -100");
  refuses_tokens(pb::Tensor<>::full({99}, 0.5), "is 0.5, which int32 cannot hold");
  refuses_tokens(pb::Tensor<std::int32_t>::zeros({0}), "the shape is [0]");
  refuses_tokens(pb::Tensor<std::int32_t>::zeros({4, 9}), "each row is a sequence");
}

}  // namespace testing::finetune
