// Rotary position embedding: turns each pair of features by an angle that grows with the position.
#pragma once

#include <numbers>
#include <pullback/autodiff/primitives.hpp>
#include <pullback/backend/plans/rope.hpp>
#include <pullback/ops/creation.hpp>

namespace pullback {

/// Slows pairs down, for a context `factor` times as long. As in Llama 3.1, those that turn over `fast_turns` times in
/// `original_length` positions keep their rate, those under `slow_turns` are slowed fully, and the rest in between.
struct RopeScaling {
  double factor = 1;
  Index original_length = 0;  // 0 slows every pair fully, which is linear scaling
  double slow_turns = 1, fast_turns = 4;

  /// Rates are in turns per position.
  double operator()(double rate) const {
    const double kept = (rate * static_cast<double>(original_length) - slow_turns) / (fast_turns - slow_turns);
    return rate * std::lerp(1 / factor, 1.0, std::clamp(kept, 0.0, 1.0));
  }
};

struct Rope {
  double theta = 10000;      // pair i of D/2 turns by position * theta^(-2i/D)
  Index offset = 0;          // added to each position: the length of a cache, say
  bool interleaved = false;  // pairs are (2i, 2i + 1), as in GPT-J, and not (i, i + D/2), as in Llama
  RopeScaling scaling{};
};

namespace detail {

/// The angle, within half a turn of zero, that a position comes to. In double, as float is too coarse for late ones.
struct AngleAt {
  double offset;
  template <class X>
  PULLBACK_HOST_DEVICE X operator()(X position, X turns_per_step) const {
    constexpr double rounding = 0x1.8p52;  // adding this leaves no fraction
    const X turns = (position + offset) * turns_per_step;
    return (turns - ((turns + rounding) - rounding)) * (2 * std::numbers::pi);
  }
};

struct CosAndSin {
  template <class X>
  PULLBACK_HOST_DEVICE std::array<X, 2> operator()(X angle) const {
    return {pullback::cos(angle), pullback::sin(angle)};
  }
};

template <Wide W, class B>
struct Rotation {
  using X = Operand<W, B>;
  static constexpr std::string_view name = "rope";

  RopePlan plan;
  Tensor<W, B> cosines, sines;  // [L,D]; the first of each pair has its sine negated

  static Rotation at(const AnyTensor& positions, Index width, const Rope& rope) {
    const Scratch<double> rates(width);
    for (Index pair = 0; pair < width / 2; ++pair) {
      const double exponent = -2.0 * static_cast<double>(pair) / static_cast<double>(width);
      const double rate = rope.scaling(std::pow(rope.theta, exponent) / (2 * std::numbers::pi));
      rates[rope.interleaved ? 2 * pair : pair] = -rate;
      rates[rope.interleaved ? 2 * pair + 1 : pair + width / 2] = rate;
    }
    const Index filled = HasFused<RopePlan, B> && !rope.interleaved ? width / 2 : width;
    const auto row = Tensor<double, B>::from({filled}, std::span(rates.data(), to_size(filled)));
    const AnyTensor column = positions.aliased({{positions.size(), 1}, {positions.strides()[0], 0}});
    const auto angles =
        elementwise<Tensor<W, B>, double>(name, dtype_of<W>, AngleAt{static_cast<double>(rope.offset)}, column, row);
    const Shape shape{positions.size(), width};
    Rotation rotation{{rope.interleaved, false}, Tensor<W, B>::empty(shape), Tensor<W, B>::empty(shape)};
    const Layout part{angles.shape(), {width, 1}};
    const auto part_of = [&](const AnyTensor& table) { return View{table.view().data, dtype_of<W>, &part}; };
    BackendTraits<B>::template elementwise<W>(CosAndSin{}, std::array{angles.view()},
                                              std::array{part_of(rotation.cosines), part_of(rotation.sines)});
    return rotation;
  }

  X compute(const X& x) const {
    if constexpr (HasFused<RopePlan, B>) {
      X y = X::empty(broadcast_layout(name, {&x}), x.dtype());
      Fused<RopePlan, B>::template forward<W>(plan, x.view(), cosines.view(), sines.view(), y.view());
      return y;
    } else {
      const Index rows = x.shape().without(-1).product(), pairs = x.size(-1) / 2;
      const X wide = cast<W>(x);
      const X partners =
          plan.interleaved ? flip(reshape(wide, {rows, pairs, 2}), 2) : flip(reshape(wide, {rows, 2, pairs}), 1);
      return retype(wide * cosines + reshape(partners, x.shape()) * (plan.backwards ? -sines : sines), x.dtype());
    }
  }

  X transposed(const X& dy, const Shape& /*input*/) const {
    return linear_map(Rotation{{plan.interleaved, !plan.backwards}, cosines, sines}, dy);
  }
};

inline void check_rope(const Shape& shape, const Rope& rope) {
  if (shape.size() < 2 || shape[-1] % 2 != 0)
    fail("rope", "the input must be [...,length,width] with an even width, but is ", shape);
  if (!(rope.theta > 0) || !std::isfinite(rope.theta))
    fail("rope", "theta must be positive and finite, but is ", rope.theta);
  constexpr Index exact = Index{1} << 53;  // past this, a double cannot tell one position from the next
  if (rope.offset < -exact || rope.offset > exact)
    fail("rope", "the offset must be within 2^53 of 0, but is ", rope.offset);
  const auto [factor, original_length, slow, fast] = rope.scaling;
  if (!(factor > 0 && original_length >= 0 && slow >= 0 && slow < fast))
    fail("rope", "scaling needs factor > 0, original_length >= 0 and 0 <= slow_turns < fast_turns, but they are ",
         factor, ", ", original_length, ", ", slow, " and ", fast);
}

}  // namespace detail

/// Rotates x [...,L,D], whose row l stands at positions[l] + offset: for packed sequences, which each start at 0.
template <RealOperand X, IndexFor<X> I>
X rope(const X& x, const I& positions, const Rope& options = {}) {
  detail::check_rope(x.shape(), options);
  if (positions.shape() != Shape{x.shape()[-2]})
    fail("rope", "input ", x.shape(), " needs [", x.shape()[-2], "] positions, but they are ", positions.shape());
  using Rotation = detail::Rotation<typename X::WorkType, typename X::BackendType>;
  return detail::linear_map_like(Rotation::at(positions, x.shape()[-1], options), x);
}

/// Rotates x [...,L,D], whose row l stands at l + offset.
template <RealOperand X>
X rope(const X& x, const Rope& options = {}) {
  detail::check_rope(x.shape(), options);
  return rope(x, arange<std::int64_t, typename X::BackendType>(x.shape()[-2]), options);
}

}  // namespace pullback
