// The general tensor ops, without a tape.
#include <bench/matrices.hpp>
#include <pullback/ops/activations.hpp>

namespace bench::tensor {

using namespace matrices;

template <class T>
void add_sizes(const std::string& name, void (*op)(const Data<T>&)) {
  for (const Size& size : sizes)
    add(row_name<T>("tensor", name, size), [=]() -> Run { return [op, data = Data<T>(size)] { op(data); }; });
}

/// Adds the rows tensor/NAME/SIZE/TYPE, which time `op(data)`.
template <class Op>
void add_op(const std::string& name, Op /*op*/) {
  const auto run = [](const auto& data) { benchmark::DoNotOptimize(Op{}(data)); };
  add_sizes<float>(name, run);
  add_sizes<pb::bfloat16>(name, run);
}

const Rows rows([] {
  add_op("add", [](auto& d) { return d.x + d.y; });
  add_op("add_row", [](auto& d) { return d.x + d.row; });
  add_op("divide_column", [](auto& d) { return d.x / d.column; });
  add_op("add_transposed", [](auto& d) { return d.x + d.across; });
  add_op("add_stepped",
         [](auto& d) { return pb::slice(d.x, 1, 0, pb::to_end, 2) + pb::slice(d.y, 1, 1, pb::to_end, 2); });
  add_op("where", [](auto& d) { return pb::where(d.x > 0, d.x, d.y); });
  add_op("clamp", [](auto& d) { return pb::clamp(d.x, -1, 1); });
  add_op("exp", [](auto& d) { return pb::exp(d.x); });
  add_op("log", [](auto& d) { return pb::log(d.x); });
  add_op("sin", [](auto& d) { return pb::sin(d.x); });
  add_op("tanh", [](auto& d) { return pb::tanh(d.x); });
  add_op("pow", [](auto& d) { return pb::pow(d.x, d.y); });
  add_op("gelu", [](auto& d) { return pb::gelu(d.x); });
  add_op("sum", [](auto& d) { return pb::sum(d.x); });
  add_op("sum_rows", [](auto& d) { return pb::sum(d.x, 1); });
  add_op("sum_columns", [](auto& d) { return pb::sum(d.x, 0); });
  add_op("sum_fours", [](auto& d) { return pb::sum(pb::reshape(d.x, {-1, 4}), 1); });
  add_op("sum_four_columns", [](auto& d) { return pb::sum(pb::reshape(d.x, {-1, 4}), 0); });
  add_op("max_rows", [](auto& d) { return pb::max(d.x, 1); });
  add_op("max_columns", [](auto& d) { return pb::max(d.x, 0); });
  add_op("argmax_rows", [](auto& d) { return pb::argmax(d.x, 1); });
  add_op("argmax_columns", [](auto& d) { return pb::argmax(d.x, 0); });
  add_op("variance_rows", [](auto& d) { return pb::variance(d.x, 1); });
  add_op("any", [](auto& d) { return pb::any(d.x > 9); });
  add_op("count", [](auto& d) { return pb::sum(d.x > 0); });
  add_op("cumsum", [](auto& d) { return pb::cumsum(pb::flatten(d.x), 0); });
  add_op("cumsum_rows", [](auto& d) { return pb::cumsum(d.x, 1); });
  add_op("cumsum_columns", [](auto& d) { return pb::cumsum(d.x, 0); });
  add_op("transpose", [](auto& d) { return pb::contiguous(d.across); });
  add_op("flip", [](auto& d) { return pb::contiguous(pb::flip(d.x, 1)); });
  add_op("concat", [](auto& d) { return pb::concat({d.x, d.y}, 1); });
  add_op("index_select", [](auto& d) { return pb::index_select(d.x, 0, d.ids); });
  add_op("index_add", [](auto& d) { return pb::index_add(d.x, 0, d.ids, d.y); });
  add_op("gather", [](auto& d) { return pb::gather(d.x, 1, d.places); });
  add_op("scatter_add", [](auto& d) { return pb::scatter_add(d.x, 1, d.places, d.y); });
  add_op("sort_rows", [](auto& d) { return pb::sort(d.x); });
  add_op("top_8", [](auto& d) { return pb::top_k(d.x, 8); });
  add_op("top_50", [](auto& d) { return pb::top_k(pb::flatten(d.x), 50); });
  add_op("uniform", []<class T>(const Data<T>& d) { return pb::uniform<T>(d.x.shape(), rng()); });
  add_op("normal", []<class T>(const Data<T>& d) { return pb::normal<T>(d.x.shape(), rng()); });
  add_op("bernoulli", [](auto& d) { return pb::bernoulli(d.x.shape(), rng(), 0.1); });
  add_op("categorical", [](auto& d) { return pb::categorical(d.x, rng()); });
});

}  // namespace bench::tensor
