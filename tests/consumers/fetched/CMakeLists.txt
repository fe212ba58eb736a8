cmake_minimum_required(VERSION 3.25)
project(consumer CXX)
enable_testing()

include(FetchContent)
FetchContent_Declare(pullback GIT_REPOSITORY ${URL} GIT_TAG ${COMMIT})
FetchContent_MakeAvailable(pullback)

add_executable(train ../train.cpp)
target_link_libraries(train PRIVATE pullback::pullback)
