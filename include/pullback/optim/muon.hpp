// Muon (Jordan et al., 2024): momentum, orthogonalised by a Newton-Schulz iteration.
#pragma once

#include <pullback/optim/rule.hpp>

namespace pullback {

/// How the rate depends on a matrix's shape.
enum class MuonScaling : std::uint8_t {
  Original,      // sqrt(max(1, rows / columns))
  MatchRmsAdamW  // 0.2 sqrt(max(rows, columns)), so that AdamW's rate and decay carry over
};

struct MuonOptions {
  double lr = 1e-3;
  double weight_decay = 0.1;
  double momentum = 0.95;
  bool nesterov = true;
  std::array<double, 3> ns_coefficients{3.4445, -4.7750, 2.0315};
  double eps = 1e-7;
  int ns_steps = 5;
  MuonScaling scaling = MuonScaling::Original;
  bool stacked = false;  // takes a parameter of more than two axes as a stack of matrices, such as one per expert
};

namespace detail {

struct MuonRule {
  static constexpr std::string_view name = "muon";
  using Options = MuonOptions;

  static void check(const Options& options) {
    require_fraction(name, "momentum", options.momentum);
    require_epsilon(name, options.eps);
    require_nonnegative(name, "ns_steps", options.ns_steps);
  }

  static void accept(const Options& options, const NamedTensor& parameter) {
    if (const int rank = parameter.tensor.rank(); rank < 2 || (rank > 2 && !options.stacked))
      fail(name, "takes matrices, or stacks of them if `stacked` is set, but '", parameter.name, "' is ",
           parameter.tensor.shape(), "; give it to another optimizer");
  }

  static std::array<Moment, 2> moments(const Options& /*options*/) {
    return {{{"momentum_buffer"}, {"direction", false}}};
  }

  /// The momentum that this step leaves, or Nesterov's look ahead from it.
  template <class W>
  struct Heading {
    W limit;
    W intake;  // the gradient's share

    template <class X>
    PULLBACK_HOST_DEVICE X operator()(X gradient, X factor, X velocity) const {
      return velocity + (conditioned(gradient, factor, limit) - velocity) * intake;
    }
  };

  template <class W>
  struct Blend {
    W first, second;
    template <class X>
    PULLBACK_HOST_DEVICE X operator()(X a, X b) const {
      return a * first + b * second;
    }
  };

  template <class W, class B>
  static Operand<W, B> direction(const Options& options, const Operand<W, B>& gradient,
                                 const Operand<W, B>& gradient_factor, W limit, const Operand<W, B>& velocity) {
    using X = Operand<W, B>;
    // The iteration only has to land near 1, so its products take factors in bfloat16, as PyTorch's do.
    const MatmulKernel kernel = matmul_rounding_to<std::conditional_t<std::same_as<W, float>, bfloat16, W>, B>;
    const auto product = [&](const X& a, bool a_transposed, const X& b, bool b_transposed) {
      return Matmul{a_transposed, b_transposed, kernel, dtype_of<W>}.forward(a, b, X()).output;
    };
    const auto blend = [](double first, const X& a, double second, const X& b) {
      return elementwise<X>(name, dtype_of<W>, Blend<W>{static_cast<W>(first), static_cast<W>(second)}, a, b);
    };
    const auto intake = static_cast<W>(1 - std::pow(options.momentum, options.nesterov ? 2 : 1));
    X x = elementwise<X>(name, dtype_of<W>, Heading<W>{limit, intake}, gradient, gradient_factor, velocity);
    x = x / maximum(sqrt(sum(x * x, {-2, -1}, keep_dims)), options.eps);
    const bool is_tall = x.size(-2) > x.size(-1);  // the Gram matrix is taken on the shorter side
    const auto [a, b, c] = options.ns_coefficients;
    for (int i = 0; i < options.ns_steps; ++i) {
      const X gram = product(x, is_tall, x, !is_tall);
      const X factor = blend(b, gram, c, product(gram, false, gram, false));
      x = blend(a, x, 1, is_tall ? product(x, false, factor, false) : product(factor, false, x, false));
    }
    return contiguous(x * rate_factor(options.scaling, x.shape()));
  }

  static double rate_factor(MuonScaling scaling, const Shape& shape) {
    const auto rows = static_cast<double>(shape[-2]), columns = static_cast<double>(shape[-1]);
    return scaling == MuonScaling::Original ? std::sqrt(std::max(1.0, rows / columns))
                                            : 0.2 * std::sqrt(std::max(rows, columns));
  }

  template <class W>
  struct Update {
    W lr, decay, intake;

    PULLBACK_HOST_DEVICE Update(const Options& options, const StepContext& step)
        : lr(static_cast<W>(step.lr)),
          decay(static_cast<W>(step.lr * step.weight_decay)),
          intake(static_cast<W>(1 - options.momentum)) {}

    template <class X>
    PULLBACK_HOST_DEVICE std::array<X, 3> operator()(X value, X gradient, X velocity, X direction) const {
      return {value - value * decay - direction * lr, velocity + (gradient - velocity) * intake, direction};
    }
  };
};

}  // namespace detail

/// For the hidden layers' matrices. Embeddings, biases and norms go to another optimizer, usually AdamW.
template <class B = Cpu>
struct Muon : detail::RuleOptimizer<detail::MuonRule, B> {
  explicit Muon(const NamedTensors& parameters, const MuonOptions& options = {}, const OptimizerOptions& shared = {})
      : Muon::RuleOptimizer(parameters, options, shared) {}
};

}  // namespace pullback
