pullback_need(doctest)
add_compile_definitions(DOCTEST_COUNTER=__COUNTER__)  # files are compiled together, so line numbers would clash

# Tests are small, so their time goes into compiling them.
set(PULLBACK_TEST_OPTIMISATION -O1 CACHE STRING "The optimisation flag for the tests")
option(PULLBACK_TEST_COMPILED "Run the tests on pullback::compiled, and not on the headers alone" OFF)

file(GLOB support CONFIGURE_DEPENDS support/*.cpp)
add_library(pullback_test_support OBJECT ${support})
set_target_properties(pullback_test_support PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)
set_source_files_properties(support/main.cpp support/heap_count.cpp PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
target_link_libraries(pullback_test_support PUBLIC pullback_develop doctest::doctest
                                                   $<$<BOOL:${PULLBACK_TEST_COMPILED}>:pullback::compiled>)
target_compile_options(pullback_test_support PUBLIC ${PULLBACK_TEST_OPTIMISATION})
target_compile_definitions(pullback_test_support PUBLIC DOCTEST_CONFIG_SUPER_FAST_ASSERTS
                           PULLBACK_BINARY_DIR="${PROJECT_BINARY_DIR}" PULLBACK_COMPILER="${CMAKE_CXX_COMPILER}")

pullback_suite(pullback_tests test 2 pullback_test_support)
add_test(NAME pullback_tests COMMAND pullback_tests)

# Builds `program` before the test file that runs it. Where the program cannot be built or run, the file is left out.
function(pullback_test_runs test program)
  if(TARGET ${program} AND NOT CMAKE_CROSSCOMPILING)
    add_dependencies(${test} ${program})
    add_dependencies(pullback_tests ${program})
  else()
    get_target_property(source ${test} SOURCES)
    set_source_files_properties(${source} TARGET_DIRECTORY pullback_tests PROPERTIES HEADER_FILE_ONLY ON)
  endif()
endfunction()

add_subdirectory(linking)
add_subdirectory(cuda)
add_subdirectory(docs)

add_executable(copy_file EXCLUDE_FROM_ALL reference/copy_file.cpp)
target_link_libraries(copy_file PRIVATE pullback_program)

if(PULLBACK_FUZZ)
  add_subdirectory(fuzz)
endif()
pullback_test_runs(train_lm_test train_lm)
pullback_test_runs(finetune_test finetune)
pullback_test_runs(programs_test pullback_examples)

add_executable(model_gradients transformers/model_gradients.cpp)
target_link_libraries(model_gradients PRIVATE pullback_program)
target_compile_options(model_gradients PRIVATE ${PULLBACK_TEST_OPTIMISATION})

if(PULLBACK_MPI)
  add_executable(on_ranks distributed/on_ranks.cpp)
  target_link_libraries(on_ranks PRIVATE pullback_test_support pullback::distributed)
  target_compile_definitions(pullback_test_support PUBLIC PULLBACK_MPI)
  pullback_test_runs(distributed_test on_ranks)
  pullback_test_runs(distributed_test train_lm)
endif()

# pullback_headers compiles each header alone. The CUDA backend's go to nvcc, if there is one.
add_library(pullback_headers OBJECT EXCLUDE_FROM_ALL)
target_link_libraries(pullback_headers PRIVATE pullback::io $<TARGET_NAME_IF_EXISTS:pullback_distributed>
                                               $<TARGET_NAME_IF_EXISTS:pullback_cuda>)
target_compile_options(pullback_headers PRIVATE $<$<COMPILE_LANGUAGE:CXX>:-O0 -Wall -Wextra -Wpedantic -Werror>)
set_target_properties(pullback_headers PROPERTIES EXPORT_COMPILE_COMMANDS OFF)
file(GLOB_RECURSE headers CONFIGURE_DEPENDS RELATIVE ${PROJECT_SOURCE_DIR}/include ../include/*.hpp)
foreach(header IN LISTS headers)
  if(header MATCHES /cuda/ AND PULLBACK_CUDA)
    set(source ${CMAKE_CURRENT_BINARY_DIR}/headers/${header}.cu)
  elseif(header MATCHES /cuda/ OR (header MATCHES /distributed/ AND NOT PULLBACK_MPI))
    continue()
  else()
    set(source ${CMAKE_CURRENT_BINARY_DIR}/headers/${header}.cpp)
  endif()
  file(CONFIGURE OUTPUT ${source} CONTENT "#include <${header}>\n")
  target_sources(pullback_headers PRIVATE ${source})
endforeach()
