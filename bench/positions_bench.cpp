// The light ops along a sequence: pooling and rotary position embedding.
#include <bench/support.hpp>
#include <pullback/ops/pooling.hpp>
#include <pullback/ops/rope.hpp>

namespace bench::positions {

template <class Op>
void add_row(const std::string& name, const pb::Shape& shape, const Op& op) {
  add_both_types(name, [=]<class T>(T) { return forward_and_backward(op, leaf<T>(shape)); });
}

const Rows rows([] {
  const auto greatest = [](const auto& x) { return pb::max_pool1d(x, {.kernel = 3, .stride = 2, .padding = 1}); };
  add_row("pool1d/max", {16, 64, 1024}, greatest);
  add_row("pool1d/max_last", {16, 1024, 64}, [=](const auto& x) { return pb::transpose(greatest(pb::transpose(x))); });
  add_row("pool1d/mean", {16, 64, 1024}, [](const auto& x) { return pb::avg_pool1d(x); });
  add_row("pool1d/adaptive", {16, 64, 1000}, [](const auto& x) { return pb::adaptive_avg_pool1d(x, 7); });

  const auto rotate = [](const auto& x) { return pb::rope(x); };
  add_row("rope/heads", {2, 9, 512, 64}, rotate);
  add_row("rope/one_head", {1, 1, 8192, 128}, rotate);
  add_row("rope/decode", {64, 32, 1, 128}, rotate);
});

}  // namespace bench::positions
