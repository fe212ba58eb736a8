// Makes Cuda the default backend of whatever follows, so that a test written for the CPU runs on it unchanged. The
// CPU's own kernels come first, and keep their name.
#pragma once

#include <pullback/backend/cpu/build_info.hpp>
#include <pullback/backend/cpu/cpu.hpp>
#include <pullback/backend/cuda/cuda.hpp>

#define Cpu Cuda
