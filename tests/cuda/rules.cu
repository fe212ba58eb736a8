// Every optimizer's rule, whose functor the device makes for itself.
#include <pullback/optim/adagrad.hpp>
#include <pullback/optim/adam.hpp>
#include <pullback/optim/muon.hpp>
#include <pullback/optim/rms_prop.hpp>
#include <pullback/optim/sgd.hpp>
#include <tests/cuda/transfers.hpp>

namespace testing::cuda_rules {

/// A double matrix that is a strided view, and 500 small float ones of which some miss a step.
template <template <class> class Optimizer, class B>
std::array<pb::AnyTensor, 2> trained(const typename Optimizer<B>::Options& options) {
  pb::Rng rng(2);
  const auto exact = pb::transpose(pb::copy_to<B>(pb::normal<double>({6, 3}, rng)));
  std::vector<pb::Tensor<float, B>> singles;
  for (int i = 0; i < 500; ++i) singles.push_back(pb::copy_to<B>(pb::normal({1, 2}, rng)));
  const pb::OptimizerOptions shared{.clip_norm = 20, .clip_value = 1, .allow_missing = true};
  Optimizer<B> optimizer(pb::state(singles), options, shared);
  optimizer.add_group(pb::state(exact), options);
  for (std::size_t step = 0; step < 3; ++step) {
    pb::Gradients gradients;
    gradients.set(exact, exact * 8);
    for (std::size_t i = 0; i < singles.size(); i += step == 1 ? 2 : 1) gradients.set(singles[i], singles[i] * 8);
    optimizer.step(gradients, 4);
  }
  return {down(exact), down(pb::concat(singles))};
}

template <template <class> class Optimizer>
void check_rule(const typename Optimizer<Cuda>::Options& options, double tolerance = 1e-6) {
  const auto actual = trained<Optimizer, Cuda>(options), expected = trained<Optimizer, pb::Cpu>(options);
  for (std::size_t i = 0; i < actual.size(); ++i) CHECK(close(actual[i], expected[i], tolerance));
}

TEST_CASE("each rule takes the same steps as on the CPU") {
  check_rule<pb::Sgd>({.lr = 0.1, .momentum = 0.9, .dampening = 0.5});
  check_rule<pb::Adam>({.lr = 0.1, .weight_decay = 0.1, .amsgrad = true});
  check_rule<pb::Adagrad>({.lr = 0.1, .lr_decay = 0.5});
  check_rule<pb::RmsProp>({.momentum = 0.5, .centered = true});
  check_rule<pb::Muon>({.lr = 0.02}, 2e-3);  // its products are in bfloat16
}

}  // namespace testing::cuda_rules
