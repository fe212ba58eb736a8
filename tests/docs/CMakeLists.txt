# The manual's C++ blocks become files in snippets/, which the tests here include. Only those that change are touched.
file(GLOB pages CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/*.md ${PROJECT_SOURCE_DIR}/docs/*.md)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS index.awk ${pages})
set(fresh ${CMAKE_CURRENT_BINARY_DIR}/fresh)
set(snippets ${CMAKE_CURRENT_BINARY_DIR}/snippets)
file(MAKE_DIRECTORY ${fresh} ${snippets})
execute_process(COMMAND awk -v folder=${fresh} -f ${CMAKE_CURRENT_SOURCE_DIR}/index.awk ${pages}
                OUTPUT_FILE ${fresh}/index.txt COMMAND_ERROR_IS_FATAL ANY)
file(GLOB stale ${snippets}/*)
file(GLOB names RELATIVE ${fresh} ${fresh}/*)
foreach(name IN LISTS names)
  file(COPY_FILE ${fresh}/${name} ${snippets}/${name} ONLY_IF_DIFFERENT)
  list(REMOVE_ITEM stale ${snippets}/${name})
endforeach()
file(REMOVE_RECURSE ${fresh} ${stale})

# A test of tests/cuda includes cuda.hpp, as it has compiled most of what those snippets use already.
target_include_directories(device_test_flags INTERFACE ${CMAKE_CURRENT_BINARY_DIR})

# The README's program is built as it stands, and the rest share one file. They are small, so neither is optimised.
add_executable(readme_program readme.cpp)
file(GLOB sources CONFIGURE_DEPENDS *_snippets.cpp)
add_executable(docs_snippets ${sources} ../support/check.cpp ../support/main.cpp)
set_source_files_properties(../support/main.cpp PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
target_link_libraries(docs_snippets PRIVATE doctest::doctest $<TARGET_NAME_IF_EXISTS:pullback_distributed>)
target_compile_definitions(docs_snippets PRIVATE DOCTEST_CONFIG_SUPER_FAST_ASSERTS $<$<BOOL:${PULLBACK_MPI}>:PULLBACK_MPI>)
foreach(program readme_program docs_snippets)
  target_link_libraries(${program} PRIVATE pullback_program)
  target_include_directories(${program} PRIVATE ${CMAKE_CURRENT_BINARY_DIR})
  target_compile_options(${program} PRIVATE -O0 -Wno-unused-variable -Wno-unused-but-set-variable)
  set_target_properties(${program} PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0 EXPORT_COMPILE_COMMANDS OFF)
  pullback_test_runs(docs_test ${program})
endforeach()
