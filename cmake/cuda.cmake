# pullback::cuda, for files that nvcc compiles. It is on by default for the project's own programs, if nvcc is found.
if(pullback_builds_programs)
  find_program(PULLBACK_NVCC nvcc)
endif()
if(PULLBACK_NVCC)
  set(cuda_by_default ON)
endif()
option(PULLBACK_CUDA "Provide pullback::cuda, which needs the CUDA toolkit" ${cuda_by_default})
if(NOT PULLBACK_CUDA)
  return()
endif()

find_package(CUDAToolkit REQUIRED)
add_library(pullback_cuda INTERFACE)
add_library(pullback::cuda ALIAS pullback_cuda)
target_link_libraries(pullback_cuda INTERFACE pullback::pullback CUDA::cublasLt)
target_compile_options(pullback_cuda INTERFACE
                       "$<$<COMPILE_LANGUAGE:CUDA>:--extended-lambda;--expt-relaxed-constexpr>")
if(CMAKE_VERSION VERSION_LESS 3.25.2)  # the first to know nvcc's flag
  target_compile_options(pullback_cuda INTERFACE $<$<COMPILE_LANGUAGE:CUDA>:-std=c++20>)
else()
  target_compile_features(pullback_cuda INTERFACE cuda_std_20)
endif()
