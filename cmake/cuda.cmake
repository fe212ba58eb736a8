# pullback::cuda, for files that nvcc compiles. It is on by default for the project's own programs, if nvcc and cuDNN
# are found.
if(pullback_builds_programs OR PULLBACK_CUDA)
  find_program(PULLBACK_NVCC nvcc)
  # cuDNN has no CMake package. It lies under CUDNN_ROOT, in the toolkit, or in the system's folders.
  cmake_path(GET PULLBACK_NVCC PARENT_PATH nvcc_dir)
  set(cudnn_hints HINTS ${CUDNN_ROOT} $ENV{CUDNN_ROOT} ${nvcc_dir}/..)
  find_path(PULLBACK_CUDNN_INCLUDE_DIR cudnn.h ${cudnn_hints} PATH_SUFFIXES include)
  find_library(PULLBACK_CUDNN_LIBRARY NAMES cudnn libcudnn.so.9 NAMES_PER_DIR ${cudnn_hints} PATH_SUFFIXES lib lib64)
endif()
if(PULLBACK_NVCC AND PULLBACK_CUDNN_INCLUDE_DIR AND PULLBACK_CUDNN_LIBRARY)
  set(cuda_by_default ON)
endif()
option(PULLBACK_CUDA "Provide pullback::cuda, which needs the CUDA toolkit and cuDNN" ${cuda_by_default})
if(NOT PULLBACK_CUDA)
  return()
endif()

find_package(CUDAToolkit REQUIRED)
if(NOT PULLBACK_CUDNN_INCLUDE_DIR OR NOT PULLBACK_CUDNN_LIBRARY)
  message(FATAL_ERROR "pullback::cuda needs cuDNN 9.16 or later: set CUDNN_ROOT to the folder with its include/ and lib/")
endif()
add_library(pullback_cuda INTERFACE)
add_library(pullback::cuda ALIAS pullback_cuda)
target_link_libraries(pullback_cuda INTERFACE pullback::pullback CUDA::cublasLt
                      $<BUILD_INTERFACE:${PULLBACK_CUDNN_LIBRARY}> $<INSTALL_INTERFACE:cudnn>)
target_include_directories(pullback_cuda SYSTEM INTERFACE $<BUILD_INTERFACE:${PULLBACK_CUDNN_INCLUDE_DIR}>)
target_compile_options(pullback_cuda INTERFACE
                       "$<$<COMPILE_LANGUAGE:CUDA>:--extended-lambda;--expt-relaxed-constexpr>")
if(CMAKE_VERSION VERSION_LESS 3.25.2)  # the first to know nvcc's flag
  target_compile_options(pullback_cuda INTERFACE $<$<COMPILE_LANGUAGE:CUDA>:-std=c++20>)
else()
  target_compile_features(pullback_cuda INTERFACE cuda_std_20)
endif()
