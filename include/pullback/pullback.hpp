// Everything except io/, distributed/ and backend/cuda/, which have dependencies of their own.
#pragma once

#include <pullback/autodiff/primitives.hpp>
#include <pullback/nn/batcher.hpp>
#include <pullback/nn/loss_history.hpp>
#include <pullback/nn/parameters.hpp>
#include <pullback/ops/activations.hpp>
#include <pullback/ops/attention.hpp>
#include <pullback/ops/cross_entropy.hpp>
#include <pullback/ops/dispatch.hpp>
#include <pullback/ops/edge_attention.hpp>
#include <pullback/ops/embedding.hpp>
#include <pullback/ops/expert_projection.hpp>
#include <pullback/ops/norm.hpp>
#include <pullback/ops/rope.hpp>
#include <pullback/ops/routing.hpp>
#include <pullback/ops/softmax.hpp>
#include <pullback/ops/swiglu_experts.hpp>
#include <pullback/optim/adagrad.hpp>
#include <pullback/optim/adam.hpp>
#include <pullback/optim/clip.hpp>
#include <pullback/optim/loss_scaler.hpp>
#include <pullback/optim/muon.hpp>
#include <pullback/optim/rms_prop.hpp>
#include <pullback/optim/schedules.hpp>
#include <pullback/optim/sgd.hpp>
#include <pullback/transforms/gradcheck.hpp>
