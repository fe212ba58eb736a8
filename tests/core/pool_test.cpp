#include <sys/mman.h>
#include <unistd.h>

#include <tests/support/check_op.hpp>
#include <tests/support/sanitizers.hpp>
#include <thread>

#ifdef PULLBACK_ADDRESS_SANITIZER
#include <sanitizer/asan_interface.h>
#endif

namespace testing::pool {

TEST_CASE("the pool's blocks are aligned and never overlap") {
  std::vector<pb::Tensor<std::int32_t>> live(40);
  std::vector<std::int32_t> marks(live.size());
  for (std::int32_t round = 1; round <= 3000; ++round) {
    const std::size_t i = pb::to_size(rng().below(std::ssize(live)));
    if (live[i].defined()) REQUIRE(pb::min(live[i] == marks[i]).item());
    live[i] = pb::Tensor<std::int32_t>::full({between(1, pb::Index{1} << between(1, 18))}, marks[i] = round);
    REQUIRE(reinterpret_cast<std::uintptr_t>(live[i].data()) % 64 == 0);
  }
}

TEST_CASE("freed neighbours merge, so one large tensor can follow many small ones") {
  pb::release_memory();
  std::vector<pb::Tensor<>> small(100);
  pb::Tensor<>::empty({2'000'000});
  const std::size_t held = pb::memory_use().held;
  for (pb::Tensor<>& x : small) x = pb::Tensor<>::empty({19'000});
  small.clear();
  const auto large = pb::Tensor<>::empty({2'000'000});
  CHECK(pb::memory_use().held == held);
}

TEST_CASE("the pool stays within twice the peak when sizes keep growing, and release_memory empties it") {
  pb::poison_new_memory(false);  // the memory is never touched
  pb::release_memory();
  const pb::MemoryUse before = pb::memory_use();
  for (pb::Index size = 1'000'000; size < 30'000'000; size += size / 20) {
    const std::array step{pb::Tensor<>::empty({size}), pb::Tensor<>::empty({size / 3}),
                          pb::Tensor<>::empty({2 * size})};
    REQUIRE(pb::memory_use().held - before.held <= 2 * pb::memory_use().peak);
  }
  pb::release_memory();
  CHECK(pb::memory_use().held == before.held);
  CHECK(pb::memory_use().live == before.live);
  pb::poison_new_memory(true);
}

#ifdef __linux__
TEST_CASE("released memory is no longer resident, though the C library may keep its addresses") {
  for (int round = 0; round < 3; ++round) {  // glibc stops unmapping blocks of a size that it has seen freed
    pb::release_memory();
    auto x = pb::Tensor<>::ones({5'000'000});
    const auto page = static_cast<std::size_t>(sysconf(_SC_PAGESIZE));
    float* const middle = x.data() + x.size() / 2;
    void* const start = middle - reinterpret_cast<std::uintptr_t>(middle) % page / sizeof(float);
    const auto is_resident = [&] {
      unsigned char state = 0;
      return mincore(start, page, &state) == 0 && (state & 1) != 0;
    };
    REQUIRE(is_resident());
    const auto above = pb::Tensor<>::empty({5'000'000});  // keeps the allocator from simply shrinking
    x = {};
    pb::release_memory();
    CHECK_FALSE(is_resident());
  }
}
#endif

TEST_CASE("a tensor may be freed on another thread, after the one that made it has ended") {
  const std::size_t live = pb::memory_use().live;
  pb::Tensor<> small, large;
  std::thread([&] { small = pb::Tensor<>::ones({3}), large = pb::Tensor<>::ones({30'000}); }).join();
  CHECK(pb::sum(small).item() + pb::sum(large).item() == 30'003);
  std::thread([&] { small = large = {}; }).join();
  CHECK(pb::memory_use().live == live);
}

#ifdef PULLBACK_ADDRESS_SANITIZER
TEST_CASE("the address sanitizer sees both ends of a tensor, and that it was freed") {
  for (const pb::Index size : {1, 16, 300, 1024, 1'000'000}) {
    auto x = pb::Tensor<>::zeros({size}), next = pb::Tensor<>::zeros({size});
    float* const data = x.data();
    CHECK(__asan_region_is_poisoned(data, pb::to_size(size) * sizeof(float)) == nullptr);
    CHECK((__asan_address_is_poisoned(data - 1) && __asan_address_is_poisoned(data + size)));
    x = {};
    CHECK((__asan_address_is_poisoned(data) && __asan_address_is_poisoned(data + size - 1)));
  }
}
#endif

}  // namespace testing::pool
