# pullback::compiled: the kernels, built once for each instruction set and chosen at run time. It needs an ELF system.
set(pullback_builds baseline)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "^(x86_64|amd64)$")
  list(APPEND pullback_builds avx2 avx512 avx512_bf16)
  set(pullback_flags_baseline -march=x86-64)
  set(pullback_flags_avx2 -march=x86-64-v3)
  set(pullback_flags_avx512 -march=x86-64-v4)
  set(pullback_flags_avx512_bf16 -march=x86-64-v4 -mavx512bf16)
endif()
set(PULLBACK_COMPILED_OPTIMISATION -O3 CACHE STRING "How pullback::compiled is optimised, whatever the build type")
mark_as_advanced(PULLBACK_COMPILED_OPTIMISATION)

function(pullback_optimise target build)
  target_compile_options(${target} PRIVATE ${PULLBACK_COMPILED_OPTIMISATION} ${pullback_flags_${build}})
  target_compile_definitions(${target} PRIVATE NDEBUG)
  set_target_properties(${target} PROPERTIES POSITION_INDEPENDENT_CODE ON INTERPROCEDURAL_OPTIMIZATION OFF)
endfunction()

add_library(pullback_compiled STATIC ${PROJECT_SOURCE_DIR}/src/choose.cpp ${PROJECT_SOURCE_DIR}/src/instances.cpp)
add_library(pullback::compiled ALIAS pullback_compiled)
target_link_libraries(pullback_compiled PUBLIC pullback::pullback)
set(pullback_same_compiler $<AND:$<COMPILE_LANG_AND_ID:CXX,${CMAKE_CXX_COMPILER_ID}>,$<CXX_COMPILER_VERSION:${CMAKE_CXX_COMPILER_VERSION}>>)
target_compile_definitions(pullback_compiled PUBLIC PULLBACK_COMPILED $<${pullback_same_compiler}:PULLBACK_COMPILED_ALIKE>)
pullback_optimise(pullback_compiled baseline)

# Each build has its own copies of Eigen's and the standard library's inline functions, under the same names as the
# others'. The linker would keep any one of them, and so might run AVX-512 on a CPU without it. So each object is linked
# alone, which dissolves its groups of mergeable sections, and all its symbols become local except its entry, the
# state that PULLBACK_SHARED tags, and the type information by which pb::Error is caught.
foreach(build IN LISTS pullback_builds)
  set(target pullback_kernels_${build})
  add_library(${target} OBJECT EXCLUDE_FROM_ALL ${PROJECT_SOURCE_DIR}/src/kernels.cpp)
  target_link_libraries(${target} PRIVATE pullback::pullback)
  target_compile_definitions(${target} PRIVATE PULLBACK_INSTALL=pullback_install_${build})
  target_compile_options(${target} PRIVATE -fno-lto -fvisibility=hidden $<$<CXX_COMPILER_ID:GNU>:-fno-gnu-unique>)
  pullback_optimise(${target} ${build})

  set(sealed ${PROJECT_BINARY_DIR}/kernels_${build}.o)
  add_custom_command(
    OUTPUT ${sealed}
    COMMAND ${CMAKE_LINKER} -r --force-group-allocation $<TARGET_OBJECTS:${target}> -o ${sealed}
    COMMAND ${CMAKE_OBJCOPY} --wildcard -G pullback_install_* -G *B6shared* -G _ZT[IS]N8pullback5ErrorE ${sealed}
    DEPENDS ${target} $<TARGET_OBJECTS:${target}>
    VERBATIM)
  target_sources(pullback_compiled PRIVATE ${sealed})
endforeach()
