#include <tests/examples/workplace.hpp>

namespace testing::train_lm {

TEST_CASE("train_lm learns, in either type, and ends with the validation loss") {
  const Workplace here;
  for (const std::string type : {"f32", "bf16"}) {
    const Finished last = here.run("$train --data text --steps 200 --lr 0.01 --dtype " + type + " | tail -n 1");
    REQUIRE(last.output.starts_with("validation loss "));
    CHECK(std::stod(last.output.substr(16)) < 0.7);  // guessing costs 5.5, and letter frequencies about 3
  }
}

TEST_CASE("train_lm writes the same bytes at any thread count, and for text saved on Windows") {
  const Workplace here;
  CHECK(here.run(R"((printf '\357\273\277'; sed 's/$/\r/' text) >windows &&
                    train_lm --steps 3 --data text --threads 1 --out a && train_lm --steps 3 --data windows --threads 3 --out b &&
                    cmp a/model.safetensors b/model.safetensors)")
            .status == 0);
}

TEST_CASE("a run that is interrupted or killed, then resumed, ends with the same bytes") {
  const Workplace here;
  const std::string flags = "$train --data text --steps 600 --save-every 7 --threads 1 ";
  REQUIRE(here.run(flags + "--out whole").status == 0);
  for (const std::string signal : {"INT", "KILL"}) {
    // The signal is sent once the first lines of progress have arrived.
    const Finished stopped =
        here.run("mkfifo lines; " + flags + "--out " + signal + " >lines & exec 3<lines; rm lines; " +
                 "read a <&3; read a <&3; read a <&3; kill -" + signal + " $!; wait $!");
    CHECK(stopped.status > 128);
    CHECK(here.run("train_lm --resume --out " + signal + " && diff -r whole " + signal).status == 0);
  }
  here.refuses("train_lm --resume --out whole --lr 1", "lr was 0.003 in the saved run, but is now 1");
  here.refuses("echo more >>text; train_lm --resume --out whole", "the text's fingerprint");
}

TEST_CASE("train_lm never overwrites another run") {
  const Workplace here;
  REQUIRE(here.run("$train --data text --steps 1 --out a && cp -r a copy").status == 0);
  here.refuses("$train --data text --steps 2 --out a", "from another run");
  CHECK(here.run("diff -r a copy").status == 0);
  here.refuses("mkdir busy; flock busy $train --data text --out busy", "another run is writing");
}

TEST_CASE("train_lm refuses bad input in one line") {
  const Workplace here;
  here.refuses("$train --data nowhere", "nowhere");
  here.refuses(": >empty; $train --data empty", "the file is empty");
  here.refuses("head -c 319 text >short; $train --data short", "too short");
  here.refuses(R"(printf '\377\376a\0' >wide; $train --data wide)", "UTF-16");
  here.refuses("$train --out text/below", "cannot write to this folder");
  here.refuses("$train --resume", "there is no");
  here.refuses("train_lm --config text", "not JSON");
  here.refuses("train_lm --config nowhere", "config: cannot open \"nowhere\"");
  here.refuses("train_lm --batch 2000000000", "memory");
  for (const std::string flag :
       {"--steps 0", "--batch x", "--lr nan", "--lr -1", "--seed -1", "--dtype f64", "--bogus"})
    here.refuses("train_lm " + flag, flag.substr(0, flag.find(' ')));
}

}  // namespace testing::train_lm
