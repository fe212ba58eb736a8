// Whole Jacobians and Hessians, one sweep for each column or row.
#pragma once

#include <pullback/transforms/grad.hpp>

namespace pullback {

enum class GradientMode : std::uint8_t {
  Forward,  // one sweep of tangents for each input element, and no tape
  Reverse,  // one tape, and one backward pass for each output element
  Mixed     // whichever takes fewer sweeps; for Hessians, forward over reverse
};

inline std::ostream& operator<<(std::ostream& out, GradientMode mode) {
  return out << (mode == GradientMode::Forward ? "Forward" : mode == GradientMode::Reverse ? "Reverse" : "Mixed");
}

/// What `Mixed` chooses for a Jacobian between these numbers of elements.
constexpr GradientMode cheaper_mode(Index inputs, Index outputs) {
  return inputs <= outputs ? GradientMode::Forward : GradientMode::Reverse;
}

namespace detail {

/// A one at one row-major position of x's shape, and zeros elsewhere.
template <RealOperand X>
WorkTensor<X> basis_vector(const X& x, Index position) {
  const auto basis = WorkTensor<X>::zeros(x.shape());
  const typename X::WorkType one = 1;
  TraitsOf<X>::fill(&one, basis.aliased({}, position).view());
  return basis;
}

/// One Jacobian block of shape [y..., x...], from its rows or from its columns.
template <Wide W, class B>
Tensor<W, B> assemble(const Operands<W, B>& parts, bool are_columns, const Shape& y, const Shape& x) {
  Shape shape = y;
  for (const Index size : x) shape.push_back(size);
  if (shape.product() == 0) return Tensor<W, B>::zeros(shape);
  const Operand<W, B> joined = record(Concat{0}, parts);
  if (!are_columns) return cast<W>(reshape(joined, shape));
  return cast<W>(reshape(copy(transpose(reshape(joined, {x.product(), y.product()}))), shape));
}

/// `concat` needs an axis to join along.
template <RealOperand X>
OperandOf<X> joinable(const X& x) {
  return x.rank() == 0 ? unsqueeze(x, 0) : x;
}

template <class F, class Indices, RealOperand... Xs>
class Jacobian;

template <class F, std::size_t... I, RealOperand... Xs>
class Jacobian<F, std::index_sequence<I...>, Xs...> {
  using Y = std::decay_t<std::invoke_result_t<F&, Xs&...>>;
  template <class X>
  using Parts = Operands<typename X::WorkType, typename X::BackendType>;

 public:
  using Blocks = std::tuple<WorkTensor<Xs>...>;

  Jacobian(F& f, const std::tuple<Xs...>& inputs) : f_(f), inputs_(inputs) {}

  /// Only a run of the function tells how many outputs it has. With few inputs that run is the first forward sweep;
  /// with many it makes the tape, which is a small loss if a forward sweep for each input is then chosen.
  GradientMode choose() {
    constexpr Index few_inputs = 16;
    const Index inputs = (std::get<I>(inputs_).size() + ...);
    if (inputs <= few_inputs) first_column_ = column<0>(0);
    else trace_once();
    return cheaper_mode(inputs, output_shape_->product());
  }

  Blocks by_columns() {
    traced_.reset();
    return {block_by_columns<I>()...};
  }

  Blocks by_rows() {
    if (!traced_) trace_once();
    std::tuple<Parts<Xs>...> rows;
    for (Index i = 0, count = output_shape_->product(); i < count; ++i) {
      const auto gradients = traced_->pull_back(basis_vector(traced_->output(), i), i + 1 < count);
      (std::get<I>(rows).push_back(joinable(std::get<I>(gradients))), ...);
    }
    return {assemble(std::get<I>(rows), false, *output_shape_, std::get<I>(inputs_).shape())...};
  }

 private:
  void trace_once() {
    const Journal::Run run(journal_);
    traced_ = trace(f_, std::get<I>(inputs_)...);
    output_shape_ = traced_->output().shape();
  }

  template <std::size_t Moved>
  Y column(Index position) {
    const Journal::Run run(journal_);
    std::tuple<WorkTensor<Xs>...> tangents;
    if (const auto& x = std::get<Moved>(inputs_); x.size() > 0) std::get<Moved>(tangents) = basis_vector(x, position);
    Y tangent = jvp(f_, inputs_, tangents).second;
    if (output_shape_ && tangent.shape() != *output_shape_)
      fail("jacobian", "the function's output was ", *output_shape_, " at first, but ", tangent.shape(),
           " when it ran again");
    output_shape_ = tangent.shape();
    return tangent;
  }

  template <std::size_t Moved>
  std::tuple_element_t<Moved, Blocks> block_by_columns() {
    using Block = std::tuple_element_t<Moved, Blocks>;
    const auto& x = std::get<Moved>(inputs_);
    Parts<Y> columns;
    for (Index j = 0; j < x.size() || !output_shape_; ++j)
      columns.push_back(joinable(Moved == 0 && j == 0 && first_column_.defined() ? first_column_ : column<Moved>(j)));
    return cast<typename Block::ElementType>(assemble(columns, true, *output_shape_, x.shape()));
  }

  F& f_;
  const std::tuple<Xs...>& inputs_;
  Journal journal_{"jacobian", Journal::Notes::Keys};  // every run sees the same random numbers
  std::optional<Shape> output_shape_;
  Y first_column_;
  std::shared_ptr<Trace<Y, Xs...>> traced_;
};

}  // namespace detail

/// For each input x, the derivatives of f's output y as a tensor of shape [y..., x...]. `chosen`, if given, is set to
/// Forward or Reverse.
template <class F, RealOperand... Xs>
  requires(sizeof...(Xs) > 0)
std::tuple<WorkTensor<Xs>...> jacobian(F&& f, const std::tuple<Xs...>& inputs, GradientMode mode = GradientMode::Mixed,
                                       GradientMode* chosen = nullptr) {
  detail::Jacobian<std::remove_reference_t<F>, std::index_sequence_for<Xs...>, Xs...> blocks(f, inputs);
  if (mode == GradientMode::Mixed) mode = blocks.choose();
  if (chosen != nullptr) *chosen = mode;
  return mode == GradientMode::Forward ? blocks.by_columns() : blocks.by_rows();
}

template <class F, RealOperand X>
WorkTensor<X> jacobian(F&& f, const X& x, GradientMode mode = GradientMode::Mixed, GradientMode* chosen = nullptr) {
  return std::get<0>(jacobian(f, std::tuple(x), mode, chosen));
}

/// The second derivatives of a function with one output element: block (i, j) has the shape [x_i..., x_j...]. Forward
/// and Reverse use that mode twice.
template <class F, RealOperand... Xs>
  requires(sizeof...(Xs) > 0)
std::array<std::tuple<WorkTensor<Xs>...>, sizeof...(Xs)> hessian(F&& f, const std::tuple<Xs...>& inputs,
                                                                 GradientMode mode = GradientMode::Mixed) {
  const GradientMode inner = mode == GradientMode::Mixed ? GradientMode::Reverse : mode;
  const GradientMode outer = mode == GradientMode::Mixed ? GradientMode::Forward : mode;
  const auto scalar = [&](const Xs&... x) {
    const auto y = std::invoke(f, x...);
    if (y.size() != 1) fail("hessian", "the function must return one element, but its output is ", y.shape());
    return reshape(y, {});
  };
  detail::Journal journal("hessian", detail::Journal::Notes::Keys);
  const auto block_row = [&]<std::size_t Row>(std::integral_constant<std::size_t, Row>) {
    const detail::Journal::Run run(journal);
    const auto gradient = [&](const Xs&... x) { return std::get<Row>(jacobian(scalar, std::tuple(x...), inner)); };
    return jacobian(gradient, inputs, outer);
  };
  return [&]<std::size_t... I>(std::index_sequence<I...>) {
    return std::array<std::tuple<WorkTensor<Xs>...>, sizeof...(I)>{
        block_row(std::integral_constant<std::size_t, I>{})...};
  }(std::index_sequence_for<Xs...>{});
}

template <class F, RealOperand X>
WorkTensor<X> hessian(F&& f, const X& x, GradientMode mode = GradientMode::Mixed) {
  return std::get<0>(hessian(f, std::tuple(x), mode)[0]);
}

}  // namespace pullback
