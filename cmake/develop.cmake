# Settings for the project's own programs. None of them reaches users of pullback::pullback.
set(PULLBACK_ARCH native CACHE STRING "-march for the tests, benchmarks and examples; empty for the compiler's default")
option(PULLBACK_WERROR "Treat warnings as errors" OFF)
option(PULLBACK_FUZZ "Build the libFuzzer targets" OFF)

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)

set(pullback_warnings -Wall -Wextra -Wconversion $<$<BOOL:${PULLBACK_WERROR}>:-Werror>
                      $<$<CXX_COMPILER_ID:Clang>:-Wno-deprecated-declarations>)  # about libstdc++ 12's own stable_sort

add_library(pullback_develop INTERFACE)
target_link_libraries(pullback_develop INTERFACE pullback::io)
target_include_directories(pullback_develop INTERFACE ${PROJECT_SOURCE_DIR})
target_compile_definitions(pullback_develop INTERFACE PULLBACK_SOURCE_DIR="${PROJECT_SOURCE_DIR}")
target_compile_options(pullback_develop INTERFACE ${pullback_warnings} $<$<BOOL:${PULLBACK_ARCH}>:-march=${PULLBACK_ARCH}>)

if(TARGET pullback_compiled)
  list(TRANSFORM pullback_builds PREPEND pullback_kernels_ OUTPUT_VARIABLE kernels)
  set_property(TARGET pullback_compiled ${kernels} APPEND PROPERTY COMPILE_OPTIONS ${pullback_warnings})
  # Never built. It shows src/ to clang-tidy once, and without the flags that only GCC knows.
  add_library(pullback_lint OBJECT EXCLUDE_FROM_ALL src/choose.cpp src/kernels.cpp)
  target_link_libraries(pullback_lint PRIVATE pullback_develop)
  target_compile_definitions(pullback_lint PRIVATE PULLBACK_INSTALL=pullback_install_baseline)
endif()

# For the examples and benchmarks, which run on pullback::compiled where that is built.
add_library(pullback_program INTERFACE)
target_link_libraries(pullback_program INTERFACE pullback_develop $<TARGET_NAME_IF_EXISTS:pullback_compiled>)

# pullback_suite(SUITE SUFFIX PARTS LIBRARY) builds every NAME_SUFFIX.cpp below this folder twice over: alone, as the
# target NAME_SUFFIX, for quick rebuilds; and together, as SUITE. SUITE is compiled in only PARTS pieces, because the
# files spend most of their compile time on the same templates.
function(pullback_suite suite suffix parts library)
  file(GLOB_RECURSE sources CONFIGURE_DEPENDS *_${suffix}.cpp)
  foreach(source IN LISTS sources)
    cmake_path(GET source STEM name)
    add_executable(${name} EXCLUDE_FROM_ALL ${source})
    target_link_libraries(${name} PRIVATE ${library})
    set_target_properties(${name} PROPERTIES EXPORT_COMPILE_COMMANDS OFF)
  endforeach()
  list(LENGTH sources count)
  math(EXPR batch "(${count} + ${parts} - 1) / ${parts}")
  add_executable(${suite} ${sources})
  target_link_libraries(${suite} PRIVATE ${library})
  set_target_properties(${suite} PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE ${batch})
endfunction()
