// Advantage actor-critic learns to balance a pole on a cart. The simulation is plain Eigen, and the networks read its
// state in place.
#include <cstdio>
#include <pullback/pullback.hpp>
#include <vector>

namespace pb = pullback;
using Tensor = pb::Tensor<>;
using Actions = pb::Tensor<std::int32_t>;

constexpr int carts = 64;
using Column = Eigen::Array<float, carts, 1>;

/// Many carts at once, by the equations of Barto, Sutton and Anderson (1983) without friction.
class CartPoles {
 public:
  explicit CartPoles(pb::Rng rng) : rng_(rng) {
    for (int cart = 0; cart < carts; ++cart) restart(cart);
  }

  /// [carts,4]: position, speed, angle and spin. A view, which changes with each step.
  Tensor observe() { return pb::borrow(state_); }

  /// Pushes each cart left (0) or right (1). Gives 1 for each that is still up, and 0 for each that has been restarted.
  Column step(const Actions& actions) {
    constexpr float gravity = 9.8F, total_mass = 1.1F, pole_mass = 0.1F, half_pole = 0.5F, seconds = 0.02F;
    constexpr float track_end = 2.4F, fallen_angle = 0.21F;
    auto position = state_.col(0), speed = state_.col(1), angle = state_.col(2), spin = state_.col(3);
    const Column force = 20 * pb::as_eigen(actions).array().cast<float>() - 10, sine = angle.sin(),
                 cosine = angle.cos();
    const Column push = (force + pole_mass * half_pole * spin.square() * sine) / total_mass;
    const Column turn =
        (gravity * sine - cosine * push) / (half_pole * (4.0F / 3 - pole_mass * cosine.square() / total_mass));
    position += seconds * speed;
    speed += seconds * (push - pole_mass * half_pole * turn * cosine / total_mass);
    angle += seconds * spin;
    spin += seconds * turn;

    Column is_up = (position.abs() < track_end && angle.abs() < fallen_angle).cast<float>();
    for (int cart = 0; cart < carts; ++cart)
      if (is_up[cart] == 0) restart(cart);
    return is_up;
  }

 private:
  void restart(int cart) {
    for (float& value : state_.row(cart)) value = static_cast<float>(0.1 * rng_.uniform() - 0.05);
  }

  Eigen::Array<float, carts, 4> state_;
  pb::Rng rng_;
};

struct Network {
  pb::nn::Linear<> hidden, head;

  Network(pb::Index outputs, pb::Rng& rng) : hidden(4, 64, rng), head(64, outputs, rng) {}
  void visit(auto&& member) { member("hidden", hidden), member("head", head); }
  Tensor operator()(const Tensor& state) const { return head(pb::tanh(hidden(state))); }
};

struct Agent {
  Network actor, critic;

  explicit Agent(pb::Rng& rng) : actor(2, rng), critic(1, rng) {}
  void visit(auto&& member) { member("actor", actor), member("critic", critic); }
  Tensor value(const Tensor& state) const { return pb::squeeze(critic(state), -1); }
};

/// Each is [time,carts,...].
struct Rollout {
  Tensor states;
  Actions actions;
  Tensor returns;
};

Rollout play(const Agent& agent, CartPoles& world, pb::Rng& rng) {
  constexpr std::size_t length = 32;
  constexpr double discount = 0.99;  // with a reward of 1 - discount for each step survived, values lie in [0, 1]
  std::vector<Tensor> states(length), is_up(length), returns(length);
  std::vector<Actions> actions(length);
  for (std::size_t t = 0; t < length; ++t) {
    states[t] = pb::copy(world.observe());
    actions[t] = pb::categorical(agent.actor(states[t]), rng);
    is_up[t] = Tensor::from({carts}, world.step(actions[t]));
  }
  Tensor later = agent.value(world.observe());
  for (std::size_t t = length; t-- > 0;) returns[t] = later = is_up[t] * (1 - discount + discount * later);
  return {pb::stack(states), pb::stack(actions), pb::stack(returns)};
}

/// The steps, of at most `limit`, for which the likeliest action keeps a new pole up, on average.
float steps_survived(const Agent& agent, int limit) {
  CartPoles world(pb::Rng(1));
  Column is_up = Column::Ones(), steps = Column::Zero();
  for (int t = 0; t < limit; ++t) steps += is_up *= world.step(pb::argmax(agent.actor(world.observe()), -1));
  return steps.mean();
}

int main() {
  constexpr int updates = 2000, limit = 500;
  pb::Rng rng(0);
  CartPoles world(rng.split(0));
  const Agent agent(rng);
  pb::Adam optimizer(pb::parameters(agent), {.lr = 3e-3});

  for (int update = 1; update <= updates; ++update) {
    const auto [states, actions, returns] = play(agent, world, rng);
    pb::Tape tape;
    const Tensor values = agent.value(states), advantages = returns - pb::detach(values);
    const Tensor surprise =
        -pb::squeeze(pb::gather(pb::log_softmax(agent.actor(states)), -1, pb::unsqueeze(actions, -1)), -1);
    optimizer.step(tape.backward(pb::mean(surprise * advantages) + pb::mse_loss(values, returns)));
    if (update % 50 != 0) continue;

    const float survived = steps_survived(agent, limit);
    std::printf("update %4d   the pole stays up for %5.1f of %d steps\n", update, survived, limit);
    if (survived >= 0.99 * limit) return 0;
  }
  std::puts("did not learn to balance");
  return 1;
}
