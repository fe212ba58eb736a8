#define DOCTEST_CONFIG_IMPLEMENT
#include <doctest/doctest.h>

#include <iostream>
#include <pullback/backend/cuda/ids.hpp>

int main(int argc, char** argv) {
  if (!pullback::cuda::is_available()) {
    std::cout << "skipped: there is no GPU\n";
    return 77;  // which CTest is told to report as a skip
  }
  pullback::poison_new_memory(true);
  pullback::cuda::check_ids_at_once();
  return doctest::Context(argc, argv).run();
}
