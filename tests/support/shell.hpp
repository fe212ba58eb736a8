// A scratch folder to run the example programs in.
#pragma once

#include <doctest/doctest.h>

#include <algorithm>
#include <tests/support/files.hpp>
#include <tests/support/process.hpp>

namespace testing {

class Shell : public ScratchFolder {
 public:
  /// `prelude` runs before each command.
  explicit Shell(std::string prelude) : prelude_(std::move(prelude)) {}

  Finished run(const std::string& command) const {
    return run_command("cd '" + path().string() + "'; " + prelude_ + "; " + command);
  }

  /// The command fails, with one line that says `text`.
  bool refuses(const std::string& command, std::string_view text) const {
    const Finished result = run(command);
    INFO(result.output);
    const bool is_refusal = result.status > 0 && result.said(text) && std::ranges::count(result.output, '\n') == 1;
    CHECK(is_refusal);
    return is_refusal;
  }

 private:
  std::string prelude_;
};

}  // namespace testing
