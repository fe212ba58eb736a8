#define DOCTEST_CONFIG_IMPLEMENT
#include <doctest/doctest.h>

#include <pullback/backend/cpu/threads.hpp>

int main(int argc, char** argv) {
  pullback::poison_new_memory(true);
  pullback::set_num_threads(3);  // an odd count, and the same on every machine
  return doctest::Context(argc, argv).run();
}
