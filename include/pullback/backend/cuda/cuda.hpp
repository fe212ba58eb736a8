// The CUDA backend, with all its fused kernels. docs/cuda.md describes it.
#pragma once

#include <pullback/backend/cuda/attention.hpp>
#include <pullback/backend/cuda/backend.hpp>
#include <pullback/backend/cuda/combine.hpp>
#include <pullback/backend/cuda/conv1d.hpp>
#include <pullback/backend/cuda/experts.hpp>
#include <pullback/backend/cuda/graph.hpp>
#include <pullback/backend/cuda/norm.hpp>
#include <pullback/backend/cuda/rope.hpp>
#include <pullback/backend/cuda/routing.hpp>
#include <pullback/backend/cuda/softmax.hpp>
#include <pullback/backend/cuda/update.hpp>
