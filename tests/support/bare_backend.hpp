// A backend with the primitives alone, on which every op runs its definition.
#pragma once

#include <pullback/backend/cpu/backend.hpp>

static_assert(pullback::Backend<pullback::Cpu>);

namespace testing {
struct Bare {};
}  // namespace testing

template <>
struct pullback::BackendTraits<testing::Bare> : BackendTraits<Cpu> {
  static constexpr const char* name = "bare";
};
