// A user's program that needs the component io. It succeeds if a tensor comes back from a file.
#include <pullback/io/safetensors.hpp>

int main() {
  pullback::save_safetensors("saved.safetensors", {{"x", pullback::Tensor<>::full({1}, 7)}});
  return pullback::load_safetensors("saved.safetensors").get<float>("x").item() == 7 ? 0 : 1;
}
