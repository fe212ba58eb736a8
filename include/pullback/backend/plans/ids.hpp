// What every backend says of an id that is out of range.
#pragma once

#include <pullback/core/shape.hpp>

namespace pullback::detail {

[[noreturn]] inline void fail_index(std::string_view op, Index id, Index position, Index axis, const Shape& indexed) {
  fail(op, "index ", id, " at position ", position, " is out of range for axis ", axis, " of ", indexed);
}

[[noreturn]] inline void fail_group_id(std::string_view op, Index id, Index row, Index first, Index end) {
  fail(op, "row ", row, " has id ", id, ", but the ids here run from ", first, " to ", end - 1);
}

[[noreturn]] inline void fail_target(std::string_view op, Index id, Index position, Index classes, Index ignored) {
  fail(op, "target ", id, " at position ", position, " is not one of the ", classes, " classes, nor the ignored ",
       ignored);
}

}  // namespace pullback::detail
