#include <doctest/doctest.h>

#include <tests/support/process.hpp>

namespace testing::linking {

const std::string module = " '" PULLBACK_BINARY_DIR "/tests/linking/libhidden_module.so'";

TEST_CASE("a tape in the executable records an op in a library with hidden visibility") {
  CHECK(run_command("host_linked").output == "right");
  CHECK(run_command("host_exporting" + module).output == "right");
}

TEST_CASE("a library that dlopen gave its own copy of the globals refuses the executable's tensors") {
  CHECK(run_command("host_alone" + module).said("link the executable with -rdynamic"));
}

TEST_CASE("files built for different instruction sets share tensors, in either link order") {
  CHECK(run_command("host_first").output == "right");
  CHECK(run_command("host_last").output == "right");
}

TEST_CASE("-ffast-math is refused by name") {
  const Finished compiler = run_command("'" PULLBACK_COMPILER "' -ffast-math -fsyntax-only -x c++ '" PULLBACK_SOURCE_DIR
                                        "/include/pullback/core/config.hpp'");
  CHECK(compiler.status != 0);
  CHECK(compiler.said("without -ffast-math"));
}

}  // namespace testing::linking
