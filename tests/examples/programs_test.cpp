#include <doctest/doctest.h>

#include <tests/support/process.hpp>

namespace testing::programs {

TEST_CASE("each small example reaches the goal that it checks itself against") {
  for (const char* name : {"custom_op", "pinn", "forecast", "actor_critic"}) {
    const Finished program = run_command(name);
    INFO(name, ": ", program.output);
    CHECK(program.status == 0);
  }
}

}  // namespace testing::programs
