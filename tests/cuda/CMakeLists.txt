# The host's side of these tests is small, so it is not optimised. Kernels always are.
add_library(device_test_flags INTERFACE)
target_link_libraries(device_test_flags INTERFACE doctest::doctest)
target_compile_definitions(device_test_flags INTERFACE DOCTEST_CONFIG_SUPER_FAST_ASSERTS)
target_compile_options(device_test_flags INTERFACE $<IF:$<COMPILE_LANGUAGE:CUDA>,-Xcompiler=-O0,-O1>)

pullback_on_devices(device_support OBJECT SOURCES ../support/check.cpp main.cu LIBRARIES device_test_flags)
foreach(name backend kernels rules)
  pullback_on_devices(${name}_test SOURCES ${name}.cu LIBRARIES device_test_flags OBJECTS device_support)
endforeach()

# The op tests, unchanged, with Cuda as their default backend: NAME_test_cuda and NAME_test_simulated.
set(as_default FIRST tests/cuda/as_default.hpp LIBRARIES device_test_flags)
pullback_on_devices(op_support OBJECT ${as_default} SOURCES main.cu ../support/by_loops.cpp ../support/check.cpp
                    ../support/check_op.cpp ../support/reference.cpp)
file(GLOB op_tests CONFIGURE_DEPENDS ../ops/*_test.cpp ../autodiff/matmul_test.cpp)
list(FILTER op_tests EXCLUDE REGEX tensor_tools)  # it shares memory with Eigen
set(names backend_test kernels_test rules_test)
foreach(source IN LISTS op_tests)
  cmake_path(GET source STEM name)
  pullback_on_devices(${name} ${as_default} SOURCES ${source} OBJECTS op_support)
  list(APPEND names ${name})
endforeach()

# `all` has only backend_test, as nvcc takes minutes over the others. `ctest -C DEVICE -L DEVICE` runs them all.
foreach(device IN LISTS pullback_devices)
  set_target_properties(backend_test_${device} PROPERTIES EXCLUDE_FROM_ALL OFF)
  add_custom_target(${device}_tests)
  foreach(name IN LISTS names)
    set(test ${name}_${device})
    add_dependencies(${device}_tests ${test})
    if(name STREQUAL backend_test)
      add_test(NAME ${test} COMMAND ${test})
    else()
      add_test(NAME ${test} COMMAND ${test} CONFIGURATIONS ${device})
    endif()
    set_tests_properties(${test} PROPERTIES SKIP_RETURN_CODE 77 LABELS ${device})
  endforeach()
endforeach()
