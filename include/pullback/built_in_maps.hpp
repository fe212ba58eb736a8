// The built-in functors that `map` differentiates.
#pragma once

/// Expands `EACH(arguments, Functor)` for those that compute in W. Their names are in pullback::detail.
// clang-format off
#define PULLBACK_BUILT_IN_MAPS(EACH, W) \
  EACH(1, Sqrt) EACH(1, Rsqrt) EACH(1, Square) EACH(1, Power) EACH(1, Exp) EACH(1, Exp2) EACH(1, Expm1) \
  EACH(1, Log) EACH(1, Log2) EACH(1, Log10) EACH(1, Log1p) EACH(1, Erf) EACH(1, Erfc) \
  EACH(1, Sin) EACH(1, Cos) EACH(1, Tan) EACH(1, Asin) EACH(1, Acos) EACH(1, Atan) \
  EACH(1, Sinh) EACH(1, Cosh) EACH(1, Tanh) EACH(1, Asinh) EACH(1, Acosh) EACH(1, Atanh) \
  EACH(1, Floor) EACH(1, Ceil) EACH(1, Trunc) EACH(1, Round) EACH(1, Abs) EACH(1, Sign) \
  EACH(1, Sigmoid) EACH(1, Relu) EACH(1, Silu) EACH(1, Softplus) EACH(1, LeakyRelu) EACH(1, Elu) \
  EACH(1, Selu) EACH(1, Gelu) EACH(1, GeluTanh) EACH(1, Mish) EACH(1, Softsign) EACH(1, Hardtanh) \
  EACH(1, Hardsigmoid) EACH(1, Hardswish) EACH(1, NormalDistribution) EACH(1, Deviation) EACH(1, ClampFinite<W>) \
  EACH(1, ClampBetween) \
  EACH(2, Times) EACH(2, Over) EACH(2, Pow) EACH(2, Atan2) EACH(2, Extreme<true>) EACH(2, Extreme<false>) \
  EACH(2, SwiGlu) EACH(2, ExpOfDifference) EACH(2, SquaredDifference) EACH(2, RelativeOdds) \
  EACH(2, SquaredError) EACH(2, AbsoluteError) EACH(2, HuberError<W>) EACH(2, KlTerm) \
  EACH(3, Clamp) EACH(3, BinaryCrossEntropy)
// clang-format on
