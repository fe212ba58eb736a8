#include <bench/support.hpp>
#include <memory>
#include <pullback/optim/adagrad.hpp>
#include <pullback/optim/adam.hpp>
#include <pullback/optim/muon.hpp>
#include <pullback/optim/rms_prop.hpp>
#include <pullback/optim/sgd.hpp>

namespace bench::optimizer {

/// One step over `count` square matrices of `side`, the check of the gradients included.
template <class Optimizer, class T = float>
void add_row(const std::string& name, Index count, Index side, const typename Optimizer::Options& options = {}) {
  add("optimizer/" + name + (pb::Narrow<T> ? "/bf16" : "/f32"), [=]() -> Run {
    std::vector<pb::Tensor<T>> model;
    pb::Gradients gradients;
    for (Index i = 0; i < count; ++i)
      gradients.set(model.emplace_back(leaf<T>({side, side})), pb::normal({side, side}, rng()));
    const auto optimizer = std::make_shared<Optimizer>(pb::parameters(model), options);
    return [=] { optimizer->step(gradients); };
  });
}

const Rows rows([] {
  add_row<pb::AdamW<>>("adamw_tiny", 6, 32);
  add_row<pb::AdamW<>>("adamw_many", 1000, 16);
  add_row<pb::AdamW<>>("adamw_medium", 40, 256);
  add_row<pb::AdamW<>>("adamw_large", 32, 1024);
  add_row<pb::AdamW<>, pb::bfloat16>("adamw_large", 32, 1024);
  add_row<pb::Sgd<>>("sgd_medium", 40, 256, {.momentum = 0.9});
  add_row<pb::Sgd<>>("sgd_large", 32, 1024, {.momentum = 0.9});
  add_row<pb::Adagrad<>>("adagrad_medium", 40, 256);
  add_row<pb::RmsProp<>>("rms_prop_medium", 40, 256);
  add_row<pb::Muon<>>("muon_medium", 40, 256);
});

}  // namespace bench::optimizer
