// The general ops and the losses in each mode: forward plus backward, jvp, and hvp.
#include <bench/matrices.hpp>
#include <pullback/nn/losses.hpp>
#include <pullback/ops/activations.hpp>
#include <pullback/ops/dropout.hpp>
#include <pullback/ops/embedding.hpp>
#include <pullback/ops/norm.hpp>
#include <pullback/transforms/grad.hpp>

namespace bench::derivatives {

using namespace matrices;
using Floats = Tensor<float>;
using Result = pb::OperandOf<Floats>;

template <class T>
using Function = Result (*)(const Tensor<T>& x, const Data<T>& constants);

/// The rows gradient/NAME/SIZE/TYPE time `f` on a tape, and the gradient of x for a dense dy.
template <class T>
void add_gradient(const std::string& name, Function<T> f) {
  for (const Size& size : sizes) {
    add(row_name<T>("gradient", name, size), [=]() -> Run {
      const Data<T> data(size);
      const Result y = f(data.x, data);
      data.x.set_requires_grad();
      return [=, dy = pb::normal(y.shape(), rng()).copied(y.dtype())] {
        pb::Tape tape;
        benchmark::DoNotOptimize(tape.backward(f(data.x, data), dy));
      };
    });
  }
}

template <class Op>
void add_op(const std::string& name, Op /*op*/) {
  const auto f = [](const auto& x, const auto& data) -> Result { return Op{}(x, data); };
  add_gradient<float>(name, f);
  add_gradient<pb::bfloat16>(name, f);
}

/// The rows jvp/NAME/SIZE/f32, and hvp/NAME/SIZE/f32 of the sum of squares of `f`.
void add_forward_modes(const std::string& name, Function<float> f) {
  for (const Size& size : sizes) {
    add(row_name<float>("jvp", name, size), [=]() -> Run {
      return [f, data = Data<float>(size)] {
        benchmark::DoNotOptimize(pb::jvp([&](const Floats& x) { return f(x, data); }, data.x, data.y));
      };
    });
    add(row_name<float>("hvp", name, size), [=]() -> Run {
      return [f, data = Data<float>(size)] {
        const auto energy = [&](const Floats& x) { return pb::sum(pb::square(f(x, data))); };
        benchmark::DoNotOptimize(pb::hvp(energy, data.x, data.y));
      };
    });
  }
}

template <class Op>
void add_in_all_modes(const std::string& name, Op op) {
  add_op(name, op);
  add_forward_modes(name, [](const auto& x, const auto& data) -> Result { return Op{}(x, data); });
}

const Rows rows([] {
  add_in_all_modes("multiply_row", [](auto& x, auto& d) { return x * d.row; });
  add_in_all_modes("tanh", [](auto& x, auto&) { return pb::tanh(x); });
  add_in_all_modes("gelu", [](auto& x, auto&) { return pb::gelu(x); });
  add_in_all_modes("silu", [](auto& x, auto&) { return pb::silu(x); });
  add_in_all_modes("sum_rows", [](auto& x, auto&) { return pb::sum(x, 1); });
  add_in_all_modes("max_rows", [](auto& x, auto&) { return pb::max(x, 1); });
  add_in_all_modes("softmax_rows", [](auto& x, auto&) { return pb::softmax(x, 1); });
  add_in_all_modes("layer_norm", [](auto& x, auto& d) { return pb::layer_norm(x, d.row); });
  add_in_all_modes("cross_entropy", [](auto& x, auto& d) { return pb::cross_entropy(x, pb::select(d.places, 1, 0)); });
  add_op("relu", [](auto& x, auto&) { return pb::relu(x); });
  add_op("exp", [](auto& x, auto&) { return pb::exp(x); });
  add_op("clamp", [](auto& x, auto&) { return pb::clamp(x, -1, 1); });
  add_op("where", [](auto& x, auto& d) { return pb::where(x > 0, x, d.y); });
  add_op("mean_columns", [](auto& x, auto&) { return pb::mean(x, 0); });
  add_op("variance_rows", [](auto& x, auto&) { return pb::variance(x, 1); });
  add_op("cumsum_rows", [](auto& x, auto&) { return pb::cumsum(x, 1); });
  add_op("slice", [](auto& x, auto&) { return pb::slice(x, 1, 0, pb::to_end, 2); });
  add_op("gather", [](auto& x, auto& d) { return pb::gather(x, 1, d.places); });
  add_op("embedding", [](auto& x, auto& d) { return pb::embedding(x, d.ids); });
  add_op("dropout", [](auto& x, auto&) { return pb::dropout(x, 0.1, rng()); });
  add_op("softmax_columns", [](auto& x, auto&) { return pb::softmax(x, 0); });
  add_op("softmax_fours", [](auto& x, auto&) { return pb::softmax(pb::reshape(x, {-1, 4}), 1); });
  add_op("log_softmax_rows", [](auto& x, auto&) { return pb::log_softmax(x, 1); });
  add_op("log_softmax_columns", [](auto& x, auto&) { return pb::log_softmax(x, 0); });
  add_op("logsumexp_rows", [](auto& x, auto&) { return pb::logsumexp(x, 1); });
  add_op("mse_loss", [](auto& x, auto& d) { return pb::mse_loss(x, d.y); });
  add_op("l1_loss", [](auto& x, auto& d) { return pb::l1_loss(x, d.y); });
  add_op("huber_loss", [](auto& x, auto& d) { return pb::huber_loss(x, d.y); });
  add_op("binary_cross_entropy", [](auto& x, auto& d) { return pb::binary_cross_entropy_with_logits(x, d.y); });
  add_op("kl_divergence", [](auto& x, auto& d) { return pb::kl_divergence(x, d.y, {.log_target = true}); });
  add_op("triplet_loss", [](auto& x, auto& d) { return pb::triplet_loss(x, d.y, d.row + d.y); });
});

}  // namespace bench::derivatives
