// The templates that nearly every program instantiates. pullback::compiled holds them for float on the CPU, so that its
// users need not compile them. Compilers differ in how they name constrained templates, so this serves only users of
// the compiler that built it, for whom CMake defines PULLBACK_COMPILED_ALIKE.
#pragma once

#include <pullback/built_in_maps.hpp>
#include <pullback/nn/losses.hpp>
#include <pullback/ops/activations.hpp>
#include <pullback/ops/sampling.hpp>
#include <pullback/ops/softmax.hpp>
#include <pullback/ops/statistics.hpp>
#include <pullback/optim/adam.hpp>
#include <pullback/optim/sgd.hpp>

#ifdef PULLBACK_BUILDS_INSTANCES
#define PULLBACK_INSTANCE template
#else
#define PULLBACK_INSTANCE extern template
#endif

namespace pullback {

PULLBACK_INSTANCE class Operand<float>;
PULLBACK_INSTANCE class Tensor<float>;
PULLBACK_INSTANCE Tensor<float> uniform(const Shape&, Rng&, double, double);
PULLBACK_INSTANCE Tensor<float> normal(const Shape&, Rng&, double, double);

PULLBACK_INSTANCE Tensor<float> reshape(const Tensor<float>&, Shape);
PULLBACK_INSTANCE Tensor<float> sum(const Tensor<float>&, const Axes&, bool);
PULLBACK_INSTANCE Tensor<float> mean(const Tensor<float>&, const Axes&, bool);
PULLBACK_INSTANCE Tensor<float> matmul(const Tensor<float>&, const Tensor<float>&);
PULLBACK_INSTANCE Tensor<float> linear(const Tensor<float>&, const Operand<float>&, const Operand<float>&);
PULLBACK_INSTANCE Gradients Tape::backward(const Tensor<float>&, const BackwardOptions&);

PULLBACK_INSTANCE Operand<float> record(const detail::Add&, const Operand<float>&, const Operand<float>&);
PULLBACK_INSTANCE Operand<float> record(const detail::Affine<float>&, const Operand<float>&);
PULLBACK_INSTANCE Operand<float> record(const detail::Matmul&, const Operand<float>&, const Operand<float>&,
                                        const Operand<float>&);
PULLBACK_INSTANCE Operand<float> record(const detail::LinearMap<detail::Convert<float, float>>&, const Operand<float>&);
PULLBACK_INSTANCE Operand<float> record(const detail::LinearMap<detail::Expand>&, const Operand<float>&);
PULLBACK_INSTANCE Operand<float> record(const detail::LinearMap<detail::Permute>&, const Operand<float>&);
PULLBACK_INSTANCE Operand<float> record(const detail::LinearMap<detail::Reshape>&, const Operand<float>&);
PULLBACK_INSTANCE Operand<float> record(const detail::LinearMap<detail::Slice>&, const Operand<float>&);
PULLBACK_INSTANCE Operand<float> record(const detail::LinearMap<detail::SumTo>&, const Operand<float>&);

PULLBACK_INSTANCE class Optimizer<Cpu>;

namespace detail {

PULLBACK_INSTANCE const GradientRules* gradient_rules<float, Cpu>();

PULLBACK_INSTANCE Operand<float> run_map(const Map<Operand<float>, Arena::alignment, 1>&, const Operand<float>&);
PULLBACK_INSTANCE Operand<float> run_map(const Map<Operand<float>, Arena::alignment, 2>&, const Operand<float>&,
                                         const Operand<float>&);

#define PULLBACK_MAP_INSTANCE(arguments, Functor)                                                          \
  PULLBACK_INSTANCE const FunctorRules<Operand<float>, arguments>* functor_rules<Functor, Operand<float>>( \
      std::make_index_sequence<arguments>);
PULLBACK_BUILT_IN_MAPS(PULLBACK_MAP_INSTANCE, float)
#undef PULLBACK_MAP_INSTANCE

PULLBACK_INSTANCE class RuleOptimizer<AdamRule<true>, Cpu>;
PULLBACK_INSTANCE class RuleOptimizer<AdamRule<false>, Cpu>;
PULLBACK_INSTANCE class RuleOptimizer<SgdRule, Cpu>;

}  // namespace detail
}  // namespace pullback

#undef PULLBACK_INSTANCE
