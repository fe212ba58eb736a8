pullback_need(CLI11)

add_custom_target(pullback_examples)
file(GLOB programs CONFIGURE_DEPENDS *.cpp)
foreach(source IN LISTS programs)
  cmake_path(GET source STEM name)
  add_executable(${name} ${source})
  target_link_libraries(${name} PRIVATE pullback_program CLI11::CLI11)
  add_dependencies(pullback_examples ${name})
endforeach()

if(PULLBACK_MPI)
  target_link_libraries(train_lm PRIVATE pullback::distributed)
  target_compile_definitions(train_lm PRIVATE PULLBACK_MPI)
endif()

foreach(name IN ITEMS train_lm finetune)
  pullback_on_devices(${name} SOURCES ${name}.cpp LIBRARIES CLI11::CLI11)
endforeach()
