cmake_minimum_required(VERSION 3.25)
project(consumer CXX)

set(WANTED 0.1 CACHE STRING "A version, and any components")
find_package(pullback ${WANTED} REQUIRED)

add_executable(train ../train.cpp)
if(TARGET pullback::compiled)
  target_link_libraries(train PRIVATE pullback::compiled)
else()
  target_link_libraries(train PRIVATE pullback::pullback)
endif()

if(TARGET pullback::io)
  add_executable(save ../save.cpp)
  target_link_libraries(save PRIVATE pullback::io)
endif()
