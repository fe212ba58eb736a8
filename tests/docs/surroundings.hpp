// What the manual's snippets take for granted, and ways to hold a page to its word.
#pragma once

#include <iostream>
#include <pullback/pullback.hpp>
#include <tests/support/check.hpp>
#include <tests/support/files.hpp>

namespace testing::manual {

using X = pb::Tensor<>;
using Ids = pb::Tensor<std::int32_t>;
using pb::Shape;

inline pb::Rng rng(1);

inline X random(const Shape& shape) { return pb::normal(shape, rng); }

/// Gives each token's successor, once it has learnt to.
struct Bigrams {
  pb::nn::Embedding<> body{4, 8, rng};
  pb::nn::Linear<> head{8, 4, rng};

  void visit(auto&& member) { member("body", body), member("head", head); }
  X operator()(const Ids& tokens) const { return head(body(tokens)); }
};
inline const Ids tokens = Ids::from({4}, {0, 1, 2, 3}), targets = Ids::from({4}, {1, 2, 3, 0});

inline float loss_of(const Bigrams& model) { return pb::cross_entropy(model(tokens), targets).item(); }

/// Each line of `text` stands in docs/`page`.md.
inline Verdict quoted(const std::string& page, const std::string& text) {
  std::ostringstream contents;
  contents << std::ifstream(PULLBACK_SOURCE_DIR "/docs/" + page + ".md").rdbuf();
  std::istringstream lines(text);
  for (std::string line; std::getline(lines, line);)
    if (contents.str().find(line + '\n') == std::string::npos) return {page + ".md has no line that ends in: " + line};
  return {text.empty() ? "there is nothing to quote" : ""};
}

/// The message of the pb::Error that `f` throws.
inline std::string error_of(const std::function<void()>& f) try {
  f();
  return "";
} catch (const pb::Error& error) {
  return error.what();
}

/// For a scope, takes what goes to std::cout, and works in an empty folder.
class Sandbox {
 public:
  Sandbox() { std::filesystem::current_path(folder.path()); }
  ~Sandbox() {
    std::cout.rdbuf(screen_);
    std::filesystem::current_path(home_);
  }

  /// Gives std::cout back, so that failures can be reported.
  std::string printed() {
    std::cout.rdbuf(screen_);
    return printed_.str();
  }

  const ScratchFolder folder;

 private:
  std::filesystem::path home_ = std::filesystem::current_path();
  std::ostringstream printed_;
  std::streambuf* screen_ = std::cout.rdbuf(printed_.rdbuf());
};

}  // namespace testing::manual
