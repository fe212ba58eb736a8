#include <cmath>
#include <tests/support/check.hpp>

namespace testing {

using pb::detail::join;

std::vector<double> values_of(const pb::AnyTensor& x) {
  const auto wide = pb::Tensor<double>::empty(x.shape());
  pb::BackendTraits<pb::Cpu>::copy(x.view(), wide.view());
  return wide.to_vector();
}

Verdict near(const pb::AnyTensor& actual, const std::vector<double>& expected, double tolerance) {
  const std::vector<double> values = values_of(actual);
  if (values.size() != expected.size()) return {join({"got ", values.size(), " elements, not ", expected.size()})};
  for (std::size_t i = 0; i < values.size(); ++i) {
    const bool matches = std::isfinite(expected[i])
                             ? std::abs(values[i] - expected[i]) <= tolerance * (1 + std::abs(expected[i]))
                             : values[i] == expected[i] || (std::isnan(values[i]) && std::isnan(expected[i]));
    if (!matches)
      return {join({"element ", i, " is ", values[i], ", not ", expected[i], ": off by ", values[i] - expected[i]})};
  }
  return {};
}

Verdict close(const pb::AnyTensor& actual, const pb::AnyTensor& expected, double tolerance) {
  if (actual.shape() != expected.shape()) return {join({"the shape is ", actual.shape(), ", not ", expected.shape()})};
  const std::vector<double> got = values_of(actual), wanted = values_of(expected);
  double error = 0, norm = 0;
  for (std::size_t i = 0; i < got.size(); ++i) {
    if (got[i] != wanted[i]) error += (got[i] - wanted[i]) * (got[i] - wanted[i]);
    if (std::isfinite(wanted[i])) norm += wanted[i] * wanted[i];
  }
  // Terms of about 1 can cancel to nothing: by chance in a few elements, or by symmetry in all of them.
  const double floor = norm < 1e-18 ? std::sqrt(static_cast<double>(got.size())) : got.size() < 16 ? 1 : 0;
  if (std::sqrt(error) <= tolerance * std::max(std::sqrt(norm), floor)) return {};
  return {join({"the error in ", actual.dtype(), " ", actual.shape(), " has norm ", std::sqrt(error), ", beside ",
                std::sqrt(norm)})};
}

Verdict same(const pb::AnyTensor& actual, const pb::AnyTensor& expected) {
  if (actual.shape() != expected.shape()) return {join({"the shape is ", actual.shape(), ", not ", expected.shape()})};
  return near(actual, values_of(expected), 0);
}

Verdict fails_with(std::string_view text, const std::function<void()>& f) {
  try {
    f();
  } catch (const pb::Error& error) {
    if (std::string_view(error.what()).find(text) != std::string_view::npos) return {};
    return {join({"the message is: ", error.what()})};
  }
  return {"nothing was thrown"};
}

double tolerance_of(pb::DType type) {
  return type == pb::DType::Float64   ? 1e-12
         : type == pb::DType::Float32 ? 1e-5
         : type == pb::DType::Float16 ? 2e-3
                                      : 1e-2;
}

}  // namespace testing
