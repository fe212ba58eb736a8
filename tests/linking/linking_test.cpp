#include <doctest/doctest.h>

#include <tests/support/process.hpp>

namespace testing::linking {

const std::string module = " '" PULLBACK_BINARY_DIR "/tests/linking/libhidden_module.so'";

void check_right(const std::string& command) {
  const Finished host = run_command(command);
  INFO(command, ": ", host.output);
  CHECK((host.status == 0 && host.output.ends_with("right")));  // the leak checker prints a note after a fork
}

TEST_CASE("a tape in the executable records an op in a library with hidden visibility") {
  check_right("host_linked");
  check_right("host_exporting" + module);
}

TEST_CASE("a library that dlopen gave its own copy of the globals refuses the executable's tensors") {
  CHECK(run_command("host_alone" + module).said("link the executable with -rdynamic"));
}

TEST_CASE("files built for different instruction sets share tensors, in either link order") {
  check_right("host_first");
  check_right("host_last");
}

/// Compiles the library's first header as a system header, as its users do once it is installed.
Finished compile_with(const std::string& flags) {
  return run_command("echo '#include <pullback/core/config.hpp>' | '" PULLBACK_COMPILER "' -std=c++20 " + flags +
                     " -isystem '" PULLBACK_SOURCE_DIR "/include' -fsyntax-only -x c++ -");
}

TEST_CASE("-ffast-math is refused by name, and so is each part of it that changes results") {
  for (const std::string flags : {"-ffast-math", "-ffast-math -fno-finite-math-only", "-funsafe-math-optimizations",
                                  "-fassociative-math -fno-signed-zeros -fno-trapping-math", "-freciprocal-math",
                                  "-fno-signed-zeros", "-ffinite-math-only",
#ifdef __clang__
                                  "-fapprox-func", "-fno-honor-nans", "-fno-honor-infinities"
#endif
       }) {
    const Finished compiler = compile_with(flags);
    INFO(flags, ": ", compiler.output);
    CHECK((compiler.status != 0 && compiler.said("compile this file without")));
    CHECK(compiler.said(flags.substr(0, flags.find(' '))));
  }
  const Finished harmless = compile_with("-fno-math-errno -fno-trapping-math -ffp-contract=fast -Wall -Wpedantic");
  CHECK((harmless.status == 0 && harmless.output.empty()));
}

}  // namespace testing::linking
