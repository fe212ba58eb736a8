#include <fstream>
#include <nlohmann/json.hpp>
#include <tests/support/reference.hpp>

namespace testing {

std::vector<ReferenceCase> ReferenceCase::load(const std::string& family) {
  std::ifstream file(PULLBACK_SOURCE_DIR "/tests/reference/" + family + ".jsonl");
  std::vector<ReferenceCase> cases;
  for (std::string line; std::getline(file, line);) {
    const nlohmann::json json = nlohmann::json::parse(line);
    ReferenceCase& loaded = cases.emplace_back();
    loaded.description_ =
        family + " case " + std::to_string(cases.size() - 1) + ": " + json["options"].dump() + json["shapes"].dump();
    loaded.seed_ = cases.size() - 1;
    for (const auto& [name, value] : json["options"].items())
      loaded.options_[name] = value.is_array() ? value.get<std::vector<double>>() : std::vector{value.get<double>()};
    for (const auto& [name, shape] : json["shapes"].items()) loaded.shapes_[name] = shape.get<std::vector<pb::Index>>();
    json["projections"].get_to(loaded.projections_);
  }
  REQUIRE_MESSAGE(!cases.empty(), "no reference cases for ", family);
  return cases;
}

/// The same numbers as `values` in cases.py.
pb::Tensor<double> ReferenceCase::values(const std::string& name, const pb::Shape& shape) const {
  std::uint64_t state = seed_;
  for (const char letter : name) state = state * 1000003 + static_cast<std::uint64_t>(letter);
  state <<= 24;
  std::vector<double> all(pb::to_size(shape.product()));
  for (double& value : all) {
    std::uint64_t bits = ++state * 0x9E3779B97F4A7C15;
    bits = (bits ^ bits >> 30) * 0xBF58476D1CE4E5B9;
    bits = (bits ^ bits >> 27) * 0x94D049BB133111EB;
    value = (static_cast<double>(bits >> 56) - 127.5) / 64;
  }
  return pb::Tensor<double>::from(shape, all);
}

pb::Tensor<double> ReferenceCase::tensor(const std::string& name) const {
  return shapes_.contains(name) ? values(name, shapes_.at(name)) : pb::Tensor<double>();
}

void ReferenceCase::check_subject(const Subject& op, const std::vector<Argument>& arguments) const {
  INFO(description_);
  const Outcome outcome = run_in_double(op, arguments, [&](const pb::Shape& shape) { return values("dy", shape); });
  REQUIRE(outcome.front().shape() == shapes_.at("dy"));
  check_results(outcome, tolerance_of(pb::DType::Float64));
  check_types(op, arguments, tensor("dy"), outcome);
}

void ReferenceCase::check_results(const Outcome& outcome, double tolerance) const {
  std::size_t next = 0;
  for (const pb::AnyTensor& result : outcome) {
    if (!result.defined()) continue;
    INFO("result ", next);
    const std::vector<double> actual = values_of(result);
    const std::vector<double>& expected = projections_.at(next++);
    long double norm = 0, error = 0;
    for (const double value : actual) norm += value * value;
    for (std::size_t p = 0; p < expected.size(); ++p) {
      const std::vector<double> direction = values_of(values("p" + std::to_string(p), result.shape()));
      long double projection = 0;
      for (std::size_t i = 0; i < actual.size(); ++i) projection += static_cast<long double>(actual[i]) * direction[i];
      error += (projection - expected[p]) * (projection - expected[p]) / static_cast<long double>(expected.size());
    }
    // A random direction's elements have a mean square above 1, so `error` overestimates the squared L2 error.
    CHECK(std::sqrt(error) <= tolerance * std::max(std::sqrt(norm), 1.0L));
  }
  CHECK(next == projections_.size());
}

}  // namespace testing
