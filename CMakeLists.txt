cmake_minimum_required(VERSION 3.25)
project(pullback VERSION 0.1.0 LANGUAGES CXX)

option(PULLBACK_DEVELOP "Build the tests, benchmarks and examples" ${PROJECT_IS_TOP_LEVEL})
option(PULLBACK_IO "Provide pullback::io, which needs nlohmann/json" ON)
option(PULLBACK_MPI "Provide pullback::distributed, which needs MPI" OFF)

include(cmake/dependencies.cmake)
pullback_need(Eigen)
find_package(Threads REQUIRED)

# The headers use whatever instruction set their user compiles for, so this target sets no flags.
add_library(pullback INTERFACE)
add_library(pullback::pullback ALIAS pullback)
target_include_directories(pullback INTERFACE ${PROJECT_SOURCE_DIR}/include)
target_compile_features(pullback INTERFACE cxx_std_20)
target_link_libraries(pullback INTERFACE Eigen3::Eigen Threads::Threads)

if(PULLBACK_IO OR PULLBACK_DEVELOP)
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

option(PULLBACK_COMPILED "Provide pullback::compiled, whose kernels are built once and chosen at run time" OFF)
if(PULLBACK_COMPILED)
  include(cmake/compiled.cmake)
endif()

include(cmake/cuda.cmake)

if(PULLBACK_DEVELOP)
  include(cmake/develop.cmake)
  include(cmake/develop_cuda.cmake)
  add_subdirectory(examples)
  add_subdirectory(bench)
  enable_testing()
  add_subdirectory(tests)
endif()
