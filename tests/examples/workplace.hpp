// Where the tests run train_lm.
#pragma once

#include <tests/support/shell.hpp>

namespace testing {

/// An empty folder with a text in it, where `train` is train_lm on a small model.
struct Workplace : Shell {
  Workplace()
      : Shell("cp '" PULLBACK_SOURCE_DIR
              "/tests/examples/small_lfm2_moe.json' small.json; "
              "train='train_lm --config small.json --length 32'") {
    run("for i in $(seq 300); do echo \"line $i: the quick brown fox\"; done >text");
  }
};

}  // namespace testing
