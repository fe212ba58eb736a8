// Plain loops over tensors of any layout, which share no code with the kernels that they check.
#pragma once

#include <tests/support/check.hpp>

namespace testing {

/// Calls `f` with each position of `shape`, in row-major order.
void for_each_position(const pb::Shape& shape, const std::function<void(const pb::Dims&)>& f);

/// Where `position` comes in the row-major order of `shape`, whose axes of size 1 take any position.
std::size_t place_of(const pb::Dims& position, const pb::Shape& shape);

/// The elements in row-major order, read one at a time.
std::vector<double> read_by_loops(const pb::AnyTensor& x);

/// Sizes from 1 to `largest`.
pb::Shape random_shape(pb::Index rank, pb::Index largest);

/// The same values in a random layout: permuted, flipped and with gaps. If it `may_repeat`, an axis is sometimes
/// broadcast from its first slice, which changes the values.
pb::AnyTensor scrambled(const pb::AnyTensor& x, bool may_repeat = false);

}  // namespace testing
