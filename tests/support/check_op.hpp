// One line checks an op:
//
//   check_op([](auto x, auto w) { return pb::rms_norm(x, w); }, input({3, 17}), weight({17}));
//
// - every mode of differentiation, to second order, against finite differences;
// - the kernels' output, gradients and tangent in all four types, against the op's definition in double;
// - each argument and dy as a slice, a transpose, a flip and a broadcast;
// - every subset of the gradients;
// - the same bits from one thread as from several.
#pragma once

#include <span>
#include <tests/support/check.hpp>

namespace testing {

struct Argument {
  pb::Tensor<double> values;  // undefined for an optional argument that is left out
  bool is_weight = false;     // may be float beside 16-bit activations
};

/// An argument that the op takes as a Tensor<T>, or as a Weight<T>.
template <bool IsWeight>
struct Given {
  pb::Tensor<double> values;

  Given only_if(bool is_present) const { return is_present ? *this : Given{}; }
};

/// Drawn from `rng()`.
pb::Tensor<double> random_values(const pb::Shape& shape, double low = -2, double high = 2);

/// A generator that restarts from the same seed in each test case.
pb::Rng& rng();

/// A random integer from `low` to `high`, both included.
inline pb::Index between(pb::Index low, pb::Index high) { return low + rng().below(high - low + 1); }

inline Given<false> input(const pb::Shape& shape, double low = -2, double high = 2) {
  return {random_values(shape, low, high)};
}
inline Given<true> weight(const pb::Shape& shape, double low = -2, double high = 2) {
  return {random_values(shape, low, high)};
}

/// An op on untyped tensors, whose activations hold `type`.
using Subject = std::function<pb::AnyTensor(pb::DType type, std::span<const pb::AnyTensor>)>;

template <bool... IsWeight, class F>
Subject subject_of(const F& f) {
  return [&f](pb::DType type, std::span<const pb::AnyTensor> arguments) {
    const auto call = [&]<class T, std::size_t... I>(T, std::index_sequence<I...>) -> pb::AnyTensor {
      return f(std::conditional_t<IsWeight, pb::Weight<T>, pb::Tensor<T>>(pb::Unchecked{}, arguments[I])...);
    };
    return pb::with_element(type, [&]<class T>(T element) -> pb::AnyTensor {
      if constexpr (pb::Real<T>) return call(element, std::make_index_sequence<sizeof...(IsWeight)>{});
      else return {};
    });
  };
}

/// An op's output, then the gradient of each argument; undefined where there is none.
using Outcome = std::vector<pb::AnyTensor>;

/// Runs the op in double, with a `dy` of the output's shape from `dy_for`.
Outcome run_in_double(const Subject& op, const std::vector<Argument>& arguments,
                      const std::function<pb::Tensor<double>(const pb::Shape&)>& dy_for);

/// Checks the op in every type against `expected`. The arguments and `dy` are exact in 16 bits.
void check_types(const Subject& op, const std::vector<Argument>& arguments, const pb::Tensor<double>& dy,
                 const Outcome& expected);

void check_subject(const Subject& op, const std::vector<Argument>& arguments);

template <class F, bool... IsWeight>
void check_op(const F& f, const Given<IsWeight>&... arguments) {
  check_subject(subject_of<IsWeight...>(f), {Argument{arguments.values, IsWeight}...});
}

}  // namespace testing
