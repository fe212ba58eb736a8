// An op for tests of the tape: it doubles its input, and counts how it was called.
#pragma once

#include <tests/support/check.hpp>

namespace testing {

struct ProbeCalls {
  int forward = 0, backward = 0, define = 0;
  pb::Tensor<> dy{};  // the last that backward was given
};

template <bool NeverSkip = false>
struct Probe {
  static constexpr std::string_view name = "probe";
  static constexpr bool never_skip = NeverSkip;
  ProbeCalls* calls;

  struct Result {
    pb::Tensor<> output;
    ProbeCalls* calls;

    pb::UnaryBackward<pb::Tensor<>> backward(const pb::Tensor<>& dy) const {
      ++calls->backward;
      calls->dy = dy;
      return {2 * dy};
    }
  };

  Result forward(const pb::Tensor<>& x) const {
    pb::require_untracked(name, x);
    ++calls->forward;
    return {2 * x, calls};
  }

  pb::Tensor<> define(const pb::Tensor<>& x) const {
    ++calls->define;
    return 2 * x;
  }

  pb::Tensor<> operator()(const pb::Tensor<>& x) const { return pb::record(*this, x); }
};

}  // namespace testing
