#include <map>
#include <numeric>
#include <pullback/nn/batcher.hpp>
#include <tests/support/check.hpp>

namespace testing::batcher {

TEST_CASE("shares are consecutive, and the first ones take the remainder") {
  const auto is = [](pb::Share share, pb::Index first, pb::Index count) {
    return share.first == first && share.count == count;
  };
  CHECK((is(pb::share_of(8, 0, 3), 0, 3) && is(pb::share_of(8, 1, 3), 3, 3) && is(pb::share_of(8, 2, 3), 6, 2)));
  CHECK((is(pb::share_of(1, 0, 3), 0, 1) && is(pb::share_of(1, 2, 3), 1, 0)));
}

using pb::Index;
using Indices = std::vector<Index>;

Indices next_epoch(pb::Batcher& batcher) {
  Indices all;
  for (Index i = 0; i < batcher.batches_per_epoch(); ++i)
    for (const Index index : batcher.next().to_vector()) all.push_back(index);
  return all;
}

TEST_CASE("Batcher: unshuffled batches run in order, and keep or drop the last") {
  pb::Batcher all(5, {.batch_size = 2, .shuffle = false});
  for (const Indices& expected : {Indices{0, 1}, {2, 3}, {4}, {0, 1}}) CHECK(all.next().to_vector() == expected);
  CHECK(all.epoch() == 1);
  pb::Batcher full(5, {.batch_size = 2, .shuffle = false, .drop_last = true});
  for (const Indices& expected : {Indices{0, 1}, {2, 3}, {0, 1}}) CHECK(full.next().to_vector() == expected);
}

TEST_CASE("Batcher: each epoch is a new permutation, which depends on the seed alone") {
  for (const Index items : {1, 2, 63, 64, 65, 128, 1000}) {
    pb::Batcher batcher(items, {.batch_size = 7, .seed = 3}), twin(items, {.seed = 3}), other(items, {.seed = 4});
    Indices in_order(pb::to_size(items));
    std::iota(in_order.begin(), in_order.end(), 0);
    const Indices first = next_epoch(batcher), second = next_epoch(batcher);
    CHECK(std::ranges::is_permutation(first, in_order));
    CHECK(std::ranges::is_permutation(second, in_order));
    CHECK(first == next_epoch(twin));
    if (items > 2) CHECK((first != second && first != in_order && first != next_epoch(other)));
  }
}

TEST_CASE("Batcher: every order of four items is as likely") {
  pb::Batcher batcher(4, {.batch_size = 4});
  std::map<Indices, double> counts;
  for (int epoch = 0; epoch < 4800; ++epoch) ++counts[batcher.next().to_vector()];
  double chi_squared = 0;
  for (const auto& [order, count] : counts) chi_squared += (count - 200) * (count - 200) / 200;
  CHECK(counts.size() == 24);
  CHECK(chi_squared < 49.7);  // the 99.9th percentile at 23 degrees of freedom
}

TEST_CASE("Batcher: seeking resumes at once, in a data set of any size") {
  pb::Batcher batcher(Index{1} << 50, {.batch_size = 3}), resumed = batcher;
  batcher.next(), batcher.next();
  resumed.seek(batcher.position());
  CHECK(resumed.next().to_vector() == batcher.next().to_vector());
  CHECK(std::ranges::max(batcher.next().to_vector()) > Index{1} << 40);
}

TEST_CASE("Batcher: the ranks' batches together are one process's") {
  for (const Index items : {12, 13, 16}) {
    const pb::Batcher whole(items, {.batch_size = 6});
    for (Index position = 0; position < 7; ++position) {
      Indices joined;
      for (Index rank = 0; rank < 3; ++rank)
        for (const Index i : pb::Batcher(items, {.batch_size = 2, .rank = rank, .ranks = 3}).at(position).to_vector())
          joined.push_back(i);
      CHECK(joined == whole.at(position).to_vector());
    }
  }
}

TEST_CASE("Batcher: options that give no batches are errors") {
  CHECK_FAILS_WITH("at least 1 item", pb::Batcher(0));
  CHECK_FAILS_WITH("batch_size must be positive", pb::Batcher(4, {.batch_size = 0}));
  CHECK_FAILS_WITH("no rank 2 among 2", pb::Batcher(4, {.rank = 2, .ranks = 2}));
  CHECK_FAILS_WITH("no batch of 5 from 4", pb::Batcher(4, {.batch_size = 5, .drop_last = true}));
  CHECK_FAILS_WITH("more than 2^56", pb::Batcher(4, {.batch_size = INT64_MAX, .ranks = 2}));
  CHECK_FAILS_WITH("position -1", pb::Batcher(4).seek(-1));
}

}  // namespace testing::batcher
