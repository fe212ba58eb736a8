// A physics-informed network. It solves Poisson's equation on the unit square from the equation alone:
//
//   u_xx + u_yy = -5 pi^2 sin(pi x) sin(2 pi y),   u = 0 on the edge,
//
// whose solution is sin(pi x) sin(2 pi y). The loss holds second derivatives, and the tape differentiates that.
#include <cstdio>
#include <numbers>
#include <pullback/pullback.hpp>

namespace pb = pullback;
using Tensor = pb::Tensor<>;
using std::numbers::pi;

struct Field {
  pb::nn::Linear<> first, second, last;

  Field(pb::Index width, pb::Rng& rng) : first(2, width, rng), second(width, width, rng), last(width, 1, rng) {}
  void visit(auto&& member) { member("first", first), member("second", second), member("last", last); }

  /// Points [N,2] to values [N,1]. The factor in front is zero on the edge, so the boundary needs no loss term.
  Tensor operator()(const Tensor& points) const {
    const auto [x, y] = pb::chunk<2>(points, 1);
    return 16 * x * (1 - x) * y * (1 - y) * last(pb::tanh(second(pb::tanh(first(4 * points - 2)))));
  }
};

Tensor solution(const Tensor& points) {
  const auto [x, y] = pb::chunk<2>(points, 1);
  return pb::sin(pi * x) * pb::sin(2 * pi * y);
}

/// Each value depends on its own point alone, so one tangent moves all the points at once.
Tensor second_derivative(const Field& u, const Tensor& points, std::initializer_list<float> direction) {
  const Tensor along = pb::expand(Tensor::from({2}, direction), points.shape());
  const auto slope = [&](const Tensor& at) { return pb::jvp(u, at, along).second; };
  return pb::jvp(slope, points, along).second;
}

int main() {
  constexpr int steps = 2000;
  pb::Rng rng(0);
  const Field u(32, rng);
  pb::AdamW optimizer(pb::parameters(u), {.lr = 1e-2, .weight_decay = 0},
                      {.schedule = pb::WarmupCosine{.warmup = 50, .total = steps}});
  const Tensor test_points = pb::uniform({4096, 2}, rng);
  const auto worst_error = [&] { return pb::max(pb::abs(u(test_points) - solution(test_points))).item(); };

  for (int step = 1; step <= steps; ++step) {
    const Tensor points = pb::uniform({128, 2}, rng);
    pb::Tape tape;
    const Tensor laplacian = second_derivative(u, points, {1, 0}) + second_derivative(u, points, {0, 1});
    const Tensor loss = pb::mse_loss(laplacian, -5 * pi * pi * solution(points));
    optimizer.step(tape.backward(loss));
    if (step % 250 == 0) std::printf("step %4d   residual %.2e   worst error %.2e\n", step, loss.item(), worst_error());
  }

  const bool has_converged = worst_error() < 2e-3;
  std::puts(has_converged ? "converged to the known solution" : "did not converge");
  return has_converged ? 0 : 1;
}
