// A user's own op, with a typed Backward struct: snake, y = x + sin^2(a x) / a, with a frequency a for each feature.
#include <iostream>
#include <pullback/pullback.hpp>

namespace pb = pullback;

template <class X>
struct SnakeBackward {
  std::optional<X> input, frequency;
  auto by_input() { return std::tie(input, frequency); }
};

template <class X>
struct SnakeOutput {
  struct Wanted {
    bool input = true, frequency = true;
  };
  X output;
  pb::Saved<X> input, frequency;

  SnakeBackward<X> backward(const X& dy, Wanted wanted = {}) const {
    const X &x = input.get("snake"), &a = frequency.get("snake");
    const X wave = pb::sin(2 * a * x);
    SnakeBackward<X> gradients;
    if (wanted.input) gradients.input = dy * (1 + wave);
    if (wanted.frequency)
      gradients.frequency = pb::sum_to(dy * (x * wave - pb::square(pb::sin(a * x)) / a) / a, a.shape());
    return gradients;
  }
};

struct Snake {
  static constexpr std::string_view name = "snake";

  template <class X>
  X define(const X& x, const X& a) const {
    return x + pb::square(pb::sin(a * x)) / a;
  }

  template <class X>
  SnakeOutput<X> forward(const X& x, const X& a) const {
    pb::require_untracked(name, x, a);
    if (a.shape() != pb::Shape{x.size(-1)})
      pb::fail(name, "input ", x.shape(), " needs one frequency for each feature, but got ", a.shape());
    return {define(x, a), x, a};
  }
};

/// Rules on operands compile once for float, bfloat16 and half.
template <pb::RealOperand X>
X snake(const X& x, const pb::OperandOf<X>& frequency) {
  return X(pb::Unchecked{}, pb::record(Snake{}, pb::OperandOf<X>(x), frequency));
}

int main() {
  pb::Rng rng(0);
  const auto x = pb::normal<double>({2, 3}, rng), frequency = pb::uniform<double>({3}, rng, 0.5, 2);

  frequency.set_requires_grad();
  pb::Tape tape;
  std::cout << "gradient of the frequency: " << tape.backward(pb::sum(snake(x, frequency)))[frequency] << '\n';

  // Forward mode and higher derivatives come from `define`.
  const pb::GradcheckReport report = pb::gradcheck(snake<pb::Tensor<double>>, x, frequency);
  std::cout << report << '\n';
  return report ? 0 : 1;
}
