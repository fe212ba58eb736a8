// Everything except io/, distributed/ and backend/cuda/, which have dependencies of their own.
#pragma once

#include <pullback/autodiff/primitives.hpp>
#include <pullback/nn/parameters.hpp>
#include <pullback/ops/activations.hpp>
#include <pullback/ops/attention.hpp>
#include <pullback/ops/norm.hpp>
#include <pullback/transforms/gradcheck.hpp>
