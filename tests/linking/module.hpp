// The part of a program that is built apart from the rest, with other flags.
#pragma once

#include <pullback/autodiff/primitives.hpp>

/// Sets `y` to tanh(x w^T), and frees the caller's handle on `x`.
extern "C" PULLBACK_VISIBLE void module_layer(pullback::Tensor<>& x, const pullback::Tensor<>& w,
                                              pullback::Tensor<>& y);
