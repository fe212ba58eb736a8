// The differentiable primitives. Each one's rules are written in the others, so they come as a set.
#pragma once

#include <pullback/autodiff/primitives/arithmetic.hpp>
#include <pullback/autodiff/primitives/cast.hpp>
#include <pullback/autodiff/primitives/compare.hpp>
#include <pullback/autodiff/primitives/concat.hpp>
#include <pullback/autodiff/primitives/gather.hpp>
#include <pullback/autodiff/primitives/grouped_matmul.hpp>
#include <pullback/autodiff/primitives/map.hpp>
#include <pullback/autodiff/primitives/maths.hpp>
#include <pullback/autodiff/primitives/matmul.hpp>
#include <pullback/autodiff/primitives/random.hpp>
#include <pullback/autodiff/primitives/reduce.hpp>
#include <pullback/autodiff/primitives/sort.hpp>
#include <pullback/autodiff/primitives/views.hpp>
#include <pullback/backend/cpu/cpu.hpp>
