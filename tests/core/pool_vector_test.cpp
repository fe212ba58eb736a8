#include <memory>
#include <string>
#include <tests/support/check.hpp>
#include <vector>

namespace testing::pool_vector {

TEST_CASE("a PoolVector follows std::vector through seeded edits") {
  pb::Rng rng(1);
  pb::PoolVector<std::string> ours;
  std::vector<std::string> theirs;
  for (int edit = 0; edit < 500; ++edit) {
    const std::string text(pb::to_size(rng.below(40)), 'a');  // short ones point into themselves
    const pb::Index place = rng.below(std::ssize(theirs) + 1);
    switch (rng.below(8)) {
      case 0: ours.resize(pb::to_size(place) + 3), theirs.resize(pb::to_size(place) + 3); break;
      case 1: ours = pb::PoolVector<std::string>(ours); break;
      case 2:
        if (!theirs.empty()) ours.push_back(ours.front()), theirs.push_back(theirs.front());
        break;
      case 3: ours.emplace_back(text), theirs.emplace_back(text); break;
      default: ours.insert(ours.begin() + place, text), theirs.insert(theirs.begin() + place, text);
    }
    REQUIRE(std::equal(ours.begin(), ours.end(), theirs.begin(), theirs.end()));
  }
}

TEST_CASE("a PoolVector destroys each element once") {
  const auto counted = std::make_shared<int>();
  {
    pb::PoolVector<std::shared_ptr<int>> many(100, counted);
    const auto copy = many;
    many.reserve(1000);
    many.resize(10);
    CHECK(counted.use_count() == 1 + 100 + 10);
  }
  CHECK(counted.use_count() == 1);
}

}  // namespace testing::pool_vector
