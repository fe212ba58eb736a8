// What the example programs do with their flags and their errors.
#pragma once

#include <CLI/CLI.hpp>
#include <functional>
#include <iostream>
#include <pullback/core/scalar.hpp>

namespace support {

/// Accepts a whole number from `least` to 2^31 - 1.
inline CLI::Validator at_least(int least) { return CLI::Range(least, std::numeric_limits<int>::max()).description(""); }

/// Accepts a finite number above 0.
inline CLI::Validator positive() {
  const auto check = [](const std::string& text) {
    const double value = std::strtod(text.c_str(), nullptr);
    return value > 0 && std::isfinite(value) ? "" : text + " is not a positive number";
  };
  return {check, ""};
}

/// Parses the flags and returns what `run` does. Any error becomes one line on stderr, and a status that is not 0.
inline int run_program(CLI::App& app, int argc, char** argv, const std::function<int()>& run) {
  try {
    app.parse(argc, argv);
    return run();
  } catch (const CLI::Success& request) {
    return app.exit(request);
  } catch (const CLI::ParseError& error) {
    std::cerr << app.get_name() + ": " + error.what() + " (see --help)\n";
    return 2;
  } catch (const std::exception& error) {
    std::cerr << app.get_name() + ": " + error.what() + '\n';  // in one write, so other ranks cannot cut into it
    return 1;
  }
}

}  // namespace support
