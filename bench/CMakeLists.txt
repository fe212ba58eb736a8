pullback_on_devices(bench SOURCES cuda.cu)

if(NOT PULLBACK_BENCH)
  return()
endif()
pullback_need(benchmark)

add_library(pullback_bench_support INTERFACE)
target_link_libraries(pullback_bench_support INTERFACE pullback_program benchmark::benchmark_main)
pullback_suite(pullback_bench bench 2 pullback_bench_support)
