// The one sort, on CUB.
#pragma once

#include <cub/device/device_radix_sort.cuh>
#include <pullback/backend/cuda/device/runtime.hpp>

namespace pullback::cuda {

/// A stable sort of pairs by the low `bits` of their keys, into other arrays. `count` and `bits` are positive.
template <class Key>
void sort_pairs(const Key* keys, const std::int32_t* values, Key* sorted_keys, std::int32_t* sorted_values, int count,
                int bits) {
  std::size_t bytes = 0;
  const auto sort = [&](void* room) {
    check(cub::DeviceRadixSort::SortPairs(room, bytes, keys, sorted_keys, values, sorted_values, count, 0, bits,
                                          stream()),
          "cub::DeviceRadixSort");
  };
  sort(nullptr);  // only measures
  sort(allocate(bytes)->data);
}

}  // namespace pullback::cuda
