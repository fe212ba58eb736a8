// The README's program on libtorch, for bench/compile_time. The project does not build this file.
#include <torch/torch.h>

#include <iostream>

int main() {
  torch::nn::Sequential model(torch::nn::Linear(1, 64), torch::nn::SiLU(), torch::nn::Linear(64, 1));
  torch::optim::AdamW optimizer(model->parameters(), 1e-2);
  for (int step = 0; step <= 1000; ++step) {
    const auto x = torch::rand({128, 1}) * 6 - 3;
    optimizer.zero_grad();
    const auto loss = torch::mse_loss(model->forward(x), torch::sin(x));
    loss.backward();
    optimizer.step();
    if (step % 200 == 0) std::cout << loss.item<float>() << '\n';
  }
}
