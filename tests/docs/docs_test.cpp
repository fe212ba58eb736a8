// The manual as a whole. The other files here give each snippet its surroundings, and check what it does.
#include <doctest/doctest.h>

#include <tests/support/files.hpp>
#include <tests/support/process.hpp>

namespace testing::docs {

using Entry = std::pair<std::filesystem::path, std::string>;  // a page, and something on it

/// What index.awk found of one kind.
std::set<Entry> indexed(std::string_view wanted) {
  std::set<Entry> entries;
  std::ifstream index(PULLBACK_BINARY_DIR "/tests/docs/snippets/index.txt");
  for (std::string kind, rest; index >> kind >> std::ws && std::getline(index, rest);)
    if (const std::size_t gap = rest.rfind(' '); kind == wanted)
      entries.emplace(rest.substr(0, gap), rest.substr(gap + 1));
  REQUIRE(!entries.empty());
  return entries;
}

TEST_CASE("each link in the manual leads to a file, and to a heading that it has") {
  const std::set<Entry> anchors = indexed("anchor");
  for (const auto& [page, link] : indexed("link")) {
    if (link.starts_with("https://")) continue;
    const std::size_t hash = link.find('#');
    const auto target = hash == 0 ? page : (page.parent_path() / link.substr(0, hash)).lexically_normal();
    INFO((page.string().append(" links to ").append(link)));
    CHECK(std::filesystem::exists(target));
    if (hash != std::string::npos) CHECK(anchors.contains({target, link.substr(hash + 1)}));
  }
}

TEST_CASE("a test includes each snippet of the manual") {
  const Finished includes = run_command("grep -rh '^#include <snippets/' '" PULLBACK_SOURCE_DIR "/tests/docs'");
  for (const Entry& snippet : indexed("snippet")) {
    INFO(snippet.second);
    CHECK(includes.said("/" + snippet.second + ">"));
  }
}

TEST_CASE("the README's program learns the sine") {
  const Finished program = run_command("readme_program");
  std::vector<double> losses;
  std::istringstream lines(program.output);
  for (double loss = 0; lines >> loss;) losses.push_back(loss);
  CHECK(program.status == 0);
  REQUIRE(losses.size() == 6);
  CHECK(losses.front() > 0.1);
  CHECK(losses.back() < 0.001);
}

TEST_CASE("the manual's snippets do what it says") {
  const Finished snippets = run_command("docs_snippets --test-case-exclude='*ranks*'");
  INFO(snippets.output);
  CHECK(snippets.status == 0);
#ifdef PULLBACK_MPI
  const Finished ranks = run_command("'" PULLBACK_SOURCE_DIR "/scripts/launch' 2 docs_snippets --test-case='*ranks*'");
  INFO(ranks.output);
  CHECK(ranks.status == 0);
  CHECK(ranks.said("1 passed"));
#endif
}

}  // namespace testing::docs
