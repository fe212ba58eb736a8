// Assertions on tensors and on errors.
#pragma once

#include <doctest/doctest.h>

#include <functional>
#include <pullback/autodiff/primitives.hpp>
#include <string>
#include <vector>

namespace pb = pullback;

namespace testing {

/// The elements of a CPU tensor of any type, in row-major order.
std::vector<double> values_of(const pb::AnyTensor& x);

/// Converts to true if a comparison held, and says why if it did not.
struct Verdict {
  std::string failure;

  operator bool() const { return failure.empty(); }
  friend std::ostream& operator<<(std::ostream& out, const Verdict& verdict) { return out << verdict.failure; }
};

/// Each element is within `tolerance` (1 + |expected|). NaN matches NaN, and an infinity matches itself.
Verdict near(const pb::AnyTensor& actual, const std::vector<double>& expected, double tolerance = 1e-6);

/// The shapes are the same, and the norm of the error is within `tolerance` of the norm of `expected`.
Verdict close(const pb::AnyTensor& actual, const pb::AnyTensor& expected, double tolerance);

/// The same shape and exactly the same values.
Verdict same(const pb::AnyTensor& actual, const pb::AnyTensor& expected);

/// `f` throws a pb::Error whose message contains `text`.
Verdict fails_with(std::string_view text, const std::function<void()>& f);

/// The relative L2 error that results of each type are held to.
double tolerance_of(pb::DType type);

/// A tensor that requires a gradient.
template <pb::Real T = float>
pb::Tensor<T> leaf(const pb::Shape& shape, std::initializer_list<pb::Work<T>> values) {
  auto x = pb::Tensor<T>::from(shape, values);
  x.set_requires_grad();
  return x;
}

}  // namespace testing

/// Checks that a statement throws a pb::Error whose message contains `text`.
#define CHECK_FAILS_WITH(text, ...) CHECK(testing::fails_with(text, [&] { (void)(__VA_ARGS__); }))
