// Cases whose expected values PyTorch computed. tests/reference/cases.py explains the files and writes them.
#pragma once

#include <map>
#include <tests/support/check_op.hpp>

namespace testing {

class ReferenceCase {
 public:
  /// The cases of tests/reference/FAMILY.jsonl.
  static std::vector<ReferenceCase> load(const std::string& family);

  /// Whether the case has this option or tensor.
  bool has(const std::string& name) const { return options_.contains(name) || shapes_.contains(name); }

  double number(const std::string& name) const { return numbers(name).at(0); }
  pb::Index integer(const std::string& name) const { return static_cast<pb::Index>(number(name)); }
  bool flag(const std::string& name) const { return number(name) != 0; }
  const std::vector<double>& numbers(const std::string& name) const { return options_.at(name); }

  /// The values that the script gave a tensor; undefined if the case has none of that name.
  pb::Tensor<double> tensor(const std::string& name) const;
  Given<false> input(const std::string& name) const { return {tensor(name)}; }
  Given<true> weight(const std::string& name) const { return {tensor(name)}; }

  /// Checks the output and every gradient: in double against PyTorch, then in the other types against that.
  template <class F, bool... IsWeight>
  void check(const F& f, const Given<IsWeight>&... arguments) const {
    check_subject(subject_of<IsWeight...>(f), std::vector<Argument>{Argument{arguments.values, IsWeight}...});
  }

  /// Checks an output and the gradients of the script's leaves, in their order, against PyTorch.
  void check_results(const Outcome& outcome, double tolerance) const;

 private:
  pb::Tensor<double> values(const std::string& name, const pb::Shape& shape) const;
  void check_subject(const Subject& op, const std::vector<Argument>& arguments) const;

  std::string description_;
  std::uint64_t seed_ = 0;
  std::map<std::string, std::vector<double>> options_;
  std::map<std::string, pb::Shape> shapes_;
  std::vector<std::vector<double>> projections_;  // of the output, then of each gradient
};

}  // namespace testing
