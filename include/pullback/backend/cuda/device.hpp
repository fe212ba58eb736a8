// All that the backend asks of CUDA and of NVIDIA's libraries. The kernels above this layer are plain C++, which the
// tests also run on the host, over a stand-in for this one file.
#pragma once

#ifndef __CUDACC__
#error "the CUDA backend is for files that nvcc compiles"
#elif !defined(__CUDACC_EXTENDED_LAMBDA__) || !defined(__CUDACC_RELAXED_CONSTEXPR__)
#error "compile with --extended-lambda --expt-relaxed-constexpr, as the CMake target pullback::cuda does"
#endif

#include <pullback/backend/cuda/device/blas.hpp>
#include <pullback/backend/cuda/device/dnn/attention.hpp>
#include <pullback/backend/cuda/device/dnn/convolution.hpp>
#include <pullback/backend/cuda/device/launch.hpp>
#include <pullback/backend/cuda/device/radix_sort.hpp>
#include <pullback/backend/cuda/device/recording.hpp>
#include <pullback/backend/cuda/device/tile_product.hpp>
#include <pullback/backend/cuda/device/upload.hpp>
