// Elementwise functors, and the copies and random numbers that are made the same way.
#pragma once

#include <pullback/backend/cuda/refreshed.hpp>
#include <pullback/backend/cuda/space.hpp>
#include <pullback/core/backend.hpp>

namespace pullback::cuda {

/// What `f` gives for element k of each quad, as one number for each output. A comparison counts as 1 or 0.
template <std::size_t Outputs, class W, class F, std::size_t... In>
PULLBACK_DEVICE std::array<W, Outputs> apply_at(const F& f, const Quad<W>* inputs, [[maybe_unused]] int k,
                                                std::index_sequence<In...> /*inputs*/) {
  const auto result = f(inputs[In][k]...);
  if constexpr (Number<std::remove_const_t<decltype(result)>>) return {static_cast<W>(result)};
  else return result;
}

/// Each thread takes a quad along the innermost axis. The operands are the outputs, then the inputs.
template <class W, class F, std::size_t Inputs, std::size_t Outputs>
struct ElementwiseKernel {
  static constexpr std::size_t count = Outputs + Inputs;

  F f;
  Space<count> space;
  std::array<Elements, count> operands;

  PULLBACK_HOST_DEVICE Index quads_per_line() const { return ceil_div(space.sizes[0], quad); }

  PULLBACK_DEVICE void operator()(Index thread) const {
    const Division place = space.rank == 1 ? Division{0, thread} : divide(thread, quads_per_line());
    const std::array<Index, count> line = space.offsets(place.quotient, 1);
    const Index j = quad * place.remainder, left = space.sizes[0] - j;
    const Index* const strides = space.strides[0];
    Quad<W> values[count]{};
    PULLBACK_UNROLL
    for (std::size_t n = Outputs; n < count; ++n)
      values[n] = operands[n].template get<W>(line[n] + j * strides[n], strides[n], left);
    PULLBACK_UNROLL
    for (int k = 0; k < quad; ++k) {
      if (k >= left) break;
      const auto results = apply_at<Outputs>(f, values + Outputs, k, std::make_index_sequence<Inputs>{});
      for (std::size_t n = 0; n < Outputs; ++n) values[n][k] = results[n];
    }
    PULLBACK_UNROLL
    for (std::size_t n = 0; n < Outputs; ++n)
      if (operands[n]) operands[n].set(line[n] + j * strides[n], strides[n], left, values[n]);
  }
};

template <class W, class F, std::size_t Inputs, std::size_t Outputs>
void elementwise(const F& f, const std::array<View, Inputs>& inputs, const std::array<View, Outputs>& outputs) {
  const auto first = std::ranges::find_if(outputs, [](View view) { return static_cast<bool>(view); });
  if (first == outputs.end() || first->size() == 0) return;
  std::array<Elements, Outputs + Inputs> operands;
  std::array<Dims, Outputs + Inputs> strides;
  for (std::size_t n = 0; n < operands.size(); ++n) {
    const View view = n < Outputs ? outputs[n] : inputs[n - Outputs];
    operands[n] = Elements::of(view);
    strides[n] = (view ? view : *first).layout->broadcast(first->shape()).strides;
  }
  const ElementwiseKernel<W, F, Inputs, Outputs> kernel{
      f, Space<Outputs + Inputs>::in_memory_order(first->shape(), strides), operands};
  for_each(kernel.space.count / kernel.space.sizes[0] * kernel.quads_per_line(), kernel);
}

/// Calls `f(W{})` with a type that loses nothing on the way from one type to the other.
template <class F>
void with_carrier(DType from, DType to, const F& f) {
  if (!is_real(from) && !is_real(to)) f(std::int64_t{});
  else if (work_type(from) == DType::Float32 || work_type(to) == DType::Float32)
    from == DType::Float64 ? f(0.0) : f(0.0F);
  else f(0.0);
}

inline void copy(View in, View out) {
  with_carrier(in.type, out.type,
               [&]<class W>(W) { elementwise<W>(detail::Identity{}, std::array{in}, std::array{out}); });
}

template <class W>
struct Constant {
  W value;
  PULLBACK_DEVICE W operator()() const { return value; }
};

template <class W>
void fill_with(W value, View out) {
  elementwise<W>(Constant<W>{value}, std::array<View, 0>{}, std::array{out});
}

/// `element` is on the host, and has the view's type.
inline void fill(const void* element, View out) {
  with_element(out.type, [&]<class T>(T value) {
    std::memcpy(static_cast<void*>(&value), element, sizeof(T));
    fill_with(static_cast<std::conditional_t<Real<T>, Work<T>, std::int64_t>>(value), out);
  });
}

template <class W>
void random_uniform(RandomKey key, View out) {
  constexpr Index per_block = 16 / sizeof(W);
  W* const values = out.as<W>();
  const Index count = out.size();
  const LiveKey live(key);
  for_each(ceil_div(count, per_block), [=] PULLBACK_DEVICE(Index block) {
    const std::array<std::uint32_t, 4> words = live.get().words(to_size(block));
    for (Index i = 0; i < per_block && block * per_block + i < count; ++i)
      values[block * per_block + i] = unit_number<W>(words, to_size(i));
  });
}

}  // namespace pullback::cuda
