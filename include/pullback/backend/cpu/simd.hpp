// Vector registers. Only the files in simd/ name Eigen's packet layer, which is internal API, or a vector intrinsic.
#pragma once

#include <pullback/backend/cpu/float_mode.hpp>
#include <pullback/backend/cpu/simd/bf16_dot.hpp>
#include <pullback/backend/cpu/simd/comb.hpp>
#include <pullback/backend/cpu/simd/functions.hpp>
#include <pullback/backend/cpu/simd/memory.hpp>
#include <pullback/backend/cpu/simd/raw.hpp>
#include <pullback/backend/cpu/simd/shuffles.hpp>
