cmake_minimum_required(VERSION 3.25)
project(pullback VERSION 0.1.0 LANGUAGES CXX DESCRIPTION "A tensor library with automatic differentiation")

# Whatever needs more than Eigen, or has to be built, is off until it is asked for.
option(PULLBACK_COMPILED "Provide pullback::compiled, whose kernels are built once and chosen at run time" OFF)
option(PULLBACK_IO "Provide pullback::io, which needs nlohmann/json" OFF)
option(PULLBACK_MPI "Provide pullback::distributed, which needs MPI" OFF)
option(PULLBACK_INSTALL "Add the install rules" ${PROJECT_IS_TOP_LEVEL})
option(PULLBACK_EXAMPLES "Build the examples, which need CLI11" OFF)
option(PULLBACK_TESTS "Build the tests, which need doctest" OFF)
option(PULLBACK_BENCH "Build the benchmarks, which need Google Benchmark" OFF)

set(pullback_builds_programs OFF)
if(PULLBACK_EXAMPLES OR PULLBACK_TESTS OR PULLBACK_BENCH)
  set(pullback_builds_programs ON)
endif()

include(cmake/dependencies.cmake)
pullback_need(Eigen)
find_package(Threads REQUIRED)

# The headers use whatever instruction set their user compiles for, so this target sets no flags.
add_library(pullback INTERFACE)
add_library(pullback::pullback ALIAS pullback)
target_include_directories(pullback INTERFACE $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>)
target_compile_features(pullback INTERFACE cxx_std_20)
target_link_libraries(pullback INTERFACE Eigen3::Eigen Threads::Threads)

if(PULLBACK_IO OR pullback_builds_programs)
  pullback_need(json)
  add_library(pullback_io INTERFACE)
  add_library(pullback::io ALIAS pullback_io)
  target_link_libraries(pullback_io INTERFACE pullback::pullback nlohmann_json::nlohmann_json)
endif()

if(PULLBACK_MPI)
  set(MPI_CXX_SKIP_MPICXX ON)  # the C interface is all that is used
  find_package(MPI REQUIRED COMPONENTS CXX GLOBAL)
  add_library(pullback_distributed INTERFACE)
  add_library(pullback::distributed ALIAS pullback_distributed)
  target_link_libraries(pullback_distributed INTERFACE pullback::pullback MPI::MPI_CXX)
endif()

if(PULLBACK_COMPILED)
  include(cmake/compiled.cmake)
endif()

include(cmake/cuda.cmake)

if(PULLBACK_INSTALL)
  include(cmake/install.cmake)
endif()

if(pullback_builds_programs)
  include(cmake/develop.cmake)
  include(cmake/develop_cuda.cmake)
  add_subdirectory(bench)
endif()
if(PULLBACK_EXAMPLES)
  add_subdirectory(examples)
endif()
if(PULLBACK_TESTS)
  enable_testing()
  add_subdirectory(tests)
endif()
