#include <doctest/doctest.h>

#include <pullback/core/fingerprint.hpp>

namespace testing::fingerprint {

// Saved runs hold fingerprints, so these must never change. The values are FNV-1a's published ones.
TEST_CASE("a fingerprint is FNV-1a, and can be continued") {
  CHECK(pullback::fingerprint("") == 0xcbf29ce484222325);
  CHECK(pullback::fingerprint("a") == 0xaf63dc4c8601ec8c);
  CHECK(pullback::fingerprint("foobar") == 0x85944171f73967e8);
  CHECK(pullback::fingerprint("bar", pullback::fingerprint("foo")) == 0x85944171f73967e8);
}

}  // namespace testing::fingerprint
