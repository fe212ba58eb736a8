// Checks a function's derivatives, in every mode, against central differences.
#pragma once

#include <functional>
#include <pullback/transforms/grad.hpp>
#include <vector>

namespace pullback {

struct GradcheckOptions {
  bool reverse = true;
  bool forward = true;
  bool forward_over_reverse = true;
  bool reverse_over_reverse = true;
  double step = 1e-6;
  double tolerance = 1e-6;  // on the error's norm, relative to the derivative's norm plus 1
  std::uint64_t seed = 0;
};

/// Converts to true if every check passed.
struct GradcheckReport {
  std::string failures;  // a line for each

  explicit operator bool() const { return failures.empty(); }
  friend std::ostream& operator<<(std::ostream& out, const GradcheckReport& report) {
    return out << (report ? "all derivatives agree with finite differences" : report.failures);
  }
};

namespace detail {

/// Moves each input in turn along a random direction. A wrong derivative shows along almost any.
template <class B>
class Gradcheck {
 public:
  using X = Tensor<double, B>;
  using Inputs = std::vector<X>;
  using Function = std::function<X(const Inputs&)>;

  Gradcheck(Inputs inputs, const GradcheckOptions& options) : inputs_(std::move(inputs)), options_(options) {
    if (inputs_.empty()) fail("gradcheck", "needs at least one input");
    if (!(options.step > 0) || !(options.tolerance >= 0))
      fail("gradcheck", "needs a positive step and tolerance, but got ", options.step, " and ", options.tolerance);
    for (X& x : inputs_) x = detach(x);
  }

  GradcheckReport run(const Function& f) {
    const NoGrad not_for_the_callers_tapes;
    check(f, options_.forward ? "forward" : "", options_.reverse ? "reverse" : "");
    if (!options_.forward_over_reverse && !options_.reverse_over_reverse) return report_;
    // All the gradients of sum(u f(x)), as one function of x and of u, which follows the inputs.
    inputs_.push_back(random_like(f(inputs_)));
    const Function gradients = [&](const Inputs& all) {
      Inputs parts = pull_back(f, Inputs(all.begin(), all.end() - 1), all.back());
      for (X& part : parts) part = flatten(part);
      return concat(parts);
    };
    check(gradients, options_.forward_over_reverse ? "forward over reverse" : "",
          options_.reverse_over_reverse ? "reverse over reverse" : "");
    return report_;
  }

 private:
  X random_like(const X& x) { return normal<double, B>(x.shape(), rng_); }

  static double norm(const X& x) {
    double total = 0;
    for (const double value : x.to_vector()) total = std::hypot(total, value);  // a square could overflow
    return total;
  }

  /// `vjp` for a number of inputs known only at run time.
  static Inputs pull_back(const Function& f, Inputs inputs, const X& dy) {
    Tape tape(Tape::Tracks::WatchedOnly);
    for (X& x : inputs) tape.watch(x = alias(x));
    const X y = f(inputs);
    const Gradients gradients = tape.tracks(y) ? tape.backward(y, dy) : Gradients();
    for (X& x : inputs) x = gradient_or_zeros(gradients, x);
    return inputs;
  }

  X with_input(const Function& f, std::size_t moved, const X& x) const {
    Inputs inputs = inputs_;
    inputs[moved] = x;
    return f(inputs);
  }

  X push_forward(const Function& f, std::size_t moved, const X& direction) const {
    return jvp([&](const X& x) { return with_input(f, moved, x); }, inputs_[moved], direction).second;
  }

  X difference(const Function& f, std::size_t moved, const X& direction) const {
    const X step = options_.step * direction;
    return (with_input(f, moved, inputs_[moved] + step) - with_input(f, moved, inputs_[moved] - step)) /
           (2 * options_.step);
  }

  /// A mode whose name is empty is not checked.
  void check(const Function& f, std::string_view forward, std::string_view reverse) {
    const X dy = random_like(f(inputs_));
    const Inputs gradients = reverse.empty() ? Inputs() : pull_back(f, inputs_, dy);
    for (std::size_t i = 0; i < inputs_.size(); ++i) {
      const X direction = random_like(inputs_[i]);
      const X expected = difference(f, i, direction);
      const double size = norm(expected);
      const auto judge = [&](std::string_view mode, double error) {
        if (!(error <= options_.tolerance * (size + 1)) || std::isinf(size))
          report_.failures += join({mode, ": the derivative in input ", i, " of shape ", inputs_[i].shape(),
                                    " is off by ", error, ", where finite differences have a norm of ", size, "\n"});
      };
      if (!forward.empty()) judge(forward, norm(push_forward(f, i, direction) - expected));
      if (!reverse.empty()) judge(reverse, std::abs((sum(gradients[i] * direction) - sum(dy * expected)).item()));
    }
  }

  Inputs inputs_;
  GradcheckOptions options_;
  Rng rng_{options_.seed};
  GradcheckReport report_;
};

}  // namespace detail

/// Checks `f`, which maps a vector of double tensors to one, at `inputs`. It must be smooth there, and not random.
template <class B, std::invocable<const std::vector<Tensor<double, B>>&> F>
GradcheckReport gradcheck(F&& f, const std::vector<Tensor<double, B>>& inputs, const GradcheckOptions& options = {}) {
  return detail::Gradcheck<B>(inputs, options).run(std::ref(f));
}

/// The same for `f(inputs...)`.
template <class F, class B, std::same_as<Tensor<double, B>>... Rest>
GradcheckReport gradcheck(F&& f, const Tensor<double, B>& first, const Rest&... rest) {
  const auto on_vector = [&]<std::size_t... I>(std::index_sequence<I...>) {
    return [&](const std::vector<Tensor<double, B>>& inputs) { return f(inputs[I]...); };
  }(std::make_index_sequence<1 + sizeof...(Rest)>{});
  return gradcheck(on_vector, std::vector{first, rest...});
}

}  // namespace pullback
