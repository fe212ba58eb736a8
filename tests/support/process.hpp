// Running other programs from a test.
#pragma once

#include <sys/wait.h>

#include <cstdio>
#include <string>

namespace testing {

struct Finished {
  int status;          // the exit code, or -1 after a signal
  std::string output;  // stdout and stderr together

  bool said(std::string_view text) const { return output.find(text) != std::string::npos; }
};

/// Runs a shell command. Programs that this build made are on its PATH.
inline Finished run_command(const std::string& command) {
  std::FILE* pipe = popen(("PATH='" PULLBACK_BINARY_DIR "/bin':$PATH; { " + command + "; } 2>&1").c_str(), "r");
  std::string output;
  for (int byte = std::fgetc(pipe); byte != EOF; byte = std::fgetc(pipe)) output += static_cast<char>(byte);
  const int status = pclose(pipe);
  return {WIFEXITED(status) ? WEXITSTATUS(status) : -1, output};
}

}  // namespace testing
