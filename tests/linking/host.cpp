// Opens a tape and calls the module: the one that it is linked with, or the one at the path that it is given.
// Then it forks, and both processes do so again and return from main, the parent after closing the module.
// Prints "right" if every result was.
#include <dlfcn.h>
#include <sys/wait.h>
#include <unistd.h>

#include <iostream>
#include <tests/linking/module.hpp>
#include <tests/support/sanitizers.hpp>

#pragma weak module_layer

namespace pb = pullback;

namespace {

constexpr pb::Index size = 200;  // large enough for threads

bool gives_the_gradient(decltype(&module_layer) layer) {
  const auto w = pb::Tensor<>::full({size, size}, 1.0F / size);
  w.set_requires_grad();
  pb::Tape tape;
  pb::Tensor<> x = pb::Tensor<>::ones({size, size}), y;
  layer(x, w, y);
  // The second term would hide a module that records nothing behind a gradient that merely looks right.
  const pb::Tensor<> gradient = tape.backward(pb::sum(y) + pb::sum(pb::linear(w, w)))[w];
  const double expected = size / std::pow(std::cosh(1), 2) + 2;
  return pb::max(pb::abs(gradient - expected)).item() < 1e-3;
}

}  // namespace

int main(int argc, char** argv) try {
  alarm(60);
  pb::set_num_threads(2);
  auto* layer = &module_layer;
  void* const library = argc > 1 ? dlopen(argv[1], RTLD_NOW) : nullptr;
  if (library != nullptr) layer = reinterpret_cast<decltype(layer)>(dlsym(library, "module_layer"));
  const bool before = gives_the_gradient(layer);
#ifndef PULLBACK_THREAD_SANITIZER  // which cannot start threads after a fork
  if (fork() == 0) return gives_the_gradient(layer) ? 0 : 1;
  if (int status = -1; wait(&status) < 0 || status != 0) return 1;
#endif
  const bool after = gives_the_gradient(layer);
  // The helper threads were started by the module, and run its code. These products are long enough to wake them.
  if (library != nullptr) dlclose(library);
  const auto ones = pb::Tensor<>::ones({size, size});
  bool alone = true;
  for (int i = 0; i < 20; ++i) alone = alone && pb::max(pb::linear(ones, ones)).item() == size;
  std::cout << (before && after && alone ? "right" : "wrong");
} catch (const std::exception& error) {
  std::cout << error.what();
}
