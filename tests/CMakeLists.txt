pullback_need(doctest)

file(GLOB support CONFIGURE_DEPENDS support/*.cpp)
add_library(pullback_test_support OBJECT ${support})
target_link_libraries(pullback_test_support PUBLIC pullback_develop doctest::doctest)
# Tests are small, so their time goes into compiling them.
target_compile_options(pullback_test_support PUBLIC -O1)
target_compile_definitions(pullback_test_support PUBLIC DOCTEST_CONFIG_SUPER_FAST_ASSERTS
                           PULLBACK_BINARY_DIR="${PROJECT_BINARY_DIR}" PULLBACK_COMPILER="${CMAKE_CXX_COMPILER}")

pullback_suite(pullback_tests test 2 pullback_test_support)
add_test(NAME pullback_tests COMMAND pullback_tests)

# Builds `program` before the test file that runs it.
function(pullback_test_runs test program)
  add_dependencies(${test} ${program})
  add_dependencies(pullback_tests ${program})
endfunction()

add_subdirectory(linking)
add_subdirectory(cuda)

add_executable(copy_file EXCLUDE_FROM_ALL reference/copy_file.cpp)
target_link_libraries(copy_file PRIVATE pullback_develop)

if(PULLBACK_FUZZ)
  add_subdirectory(fuzz)
endif()
pullback_test_runs(train_lm_test train_lm)
pullback_test_runs(finetune_test finetune)
pullback_test_runs(programs_test pullback_examples)

add_executable(model_gradients transformers/model_gradients.cpp)
target_link_libraries(model_gradients PRIVATE pullback_develop)
target_compile_options(model_gradients PRIVATE -O1)

if(PULLBACK_MPI)
  add_executable(on_ranks distributed/on_ranks.cpp)
  target_link_libraries(on_ranks PRIVATE pullback_test_support pullback::distributed)
  target_compile_definitions(pullback_test_support PUBLIC PULLBACK_MPI)
  pullback_test_runs(distributed_test on_ranks)
  pullback_test_runs(distributed_test train_lm)
endif()
