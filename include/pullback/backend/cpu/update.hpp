// An optimizer's passes, each one parallel loop over pieces of all the tensors.
#pragma once

#include <pullback/backend/cpu/elementwise.hpp>
#include <pullback/backend/plans/update.hpp>

namespace pullback::cpu::inline PULLBACK_ISA {
namespace update_detail {

struct Piece {
  std::size_t tensor;
  Index begin, size;
};

/// Tensors cut by their sizes alone, into pieces that stay in L2 from one loop to the next.
class Pieces {
 public:
  void add(std::size_t tensor, Index size) {
    const Chunks chunks = Chunks::balanced(size, 16384, 64);
    for (Index i = 0; i < chunks.count(); ++i) pieces_.push_back({tensor, chunks.begin(i), chunks.size(i)});
    elements_ += size;
  }

  Index count() const { return std::ssize(pieces_); }
  const Piece& operator[](Index i) const { return pieces_[to_size(i)]; }

  /// Calls `f(i)` for each piece, which streams through `operands` arrays. Moments decay into subnormals, on which
  /// arithmetic can be a hundred times slower, so those count as zero.
  template <class F>
  void run(Index operands, const F& f) const {
    const ScopedFloatMode flushing(FloatMode::current().flushing_subnormals());
    const Crew crew(count(), elements_ * operands * elementwise_detail::operand_cost / 16);
    crew.run([&](Index piece, int /*worker*/) { f(piece); });
  }

 private:
  PoolVector<Piece> pieces_;
  Index elements_ = 0;
};

template <Wide W>
W sum_of_squares(const W* x, Index size, W scale) {
  constexpr Index ways = 4;  // hides the latency of the additions
  std::array<Pack<W>, ways> sums{0, 0, 0, 0};
  const auto add = [&](Index way, Pack<W> value) {
    value *= scale;
    sums[to_size(way)] = fma(value, value, sums[to_size(way)]);
  };
  Index i = 0;
  for (; i + ways * lanes<W> <= size; i += ways * lanes<W>) {
    PULLBACK_UNROLL
    for (Index way = 0; way < ways; ++way) add(way, load(x + i + way * lanes<W>));
  }
  for (; i < size; i += lanes<W>) add(0, load(x + i, size - i));
  return sum_of_lanes((sums[0] + sums[1]) + (sums[2] + sums[3]));
}

template <Narrow S>
void refresh_master(const S* parameter, float* master, Index size) {
  for (Index i = 0; i < size; i += lanes<float>) {
    const Pack<float> seen = load(parameter + i, size - i), kept = load(master + i, size - i);
    std::array<S, lanes<float>> rounded;
    store(rounded.data(), kept);
    store(master + i, select(load(rounded.data()) == seen, kept, seen), size - i);
  }
}

template <Wide W>
void update_piece(FunctorLoop<W> loop, const AnyUpdate& update, const Piece& piece) {
  OperandRows<W> block;
  block.rows = 1;
  block.cols = piece.size;
  std::size_t next = 0;
  const auto add = [&](View view) {
    block.data[next] = view ? view.at(piece.begin) : nullptr;
    block.steps[next] = sizeof(W);
    block.row_strides[next++] = 0;
  };
  std::ranges::for_each(update.outputs, add);
  std::ranges::for_each(update.inputs, add);

  const View narrow = update.narrow;
  W* const value = reinterpret_cast<W*>(block.data[0]);
  if constexpr (std::same_as<W, float>) {
    if (narrow.type == DType::BFloat16) refresh_master(narrow.as<bfloat16>() + piece.begin, value, piece.size);
    if (narrow.type == DType::Float16) refresh_master(narrow.as<half>() + piece.begin, value, piece.size);
  }
  loop(update.rule, block);
  if (narrow) copy(Matrix::of(value, 1, piece.size, 0), {narrow.at(piece.begin), narrow.type, 1, piece.size});
}

}  // namespace update_detail

template <Wide W>
void norms(std::span<const View> tensors, W scale, double* out) {
  update_detail::Pieces pieces;
  for (std::size_t i = 0; i < tensors.size(); ++i) pieces.add(i, tensors[i].size());
  const Scratch<W> sums(pieces.count());
  pieces.run(1, [&](Index i) {
    const update_detail::Piece& piece = pieces[i];
    sums[i] = update_detail::sum_of_squares(tensors[piece.tensor].as<W>() + piece.begin, piece.size, scale);
  });
  std::fill_n(out, tensors.size(), 0.0);
  for (Index i = 0; i < pieces.count(); ++i) out[pieces[i].tensor] += sums[i];
  for (double& total : std::span(out, tensors.size())) total = std::sqrt(total);
}

inline void update(FunctorLoop<float> for_singles, FunctorLoop<double> for_doubles,
                   std::span<const AnyUpdate> updates) {
  if (updates.empty()) return;
  update_detail::Pieces pieces;
  for (std::size_t i = 0; i < updates.size(); ++i) pieces.add(i, updates[i].inputs[0].size());
  pieces.run(std::ssize(updates[0].inputs) + std::ssize(updates[0].outputs), [&](Index i) {
    const AnyUpdate& update = updates[pieces[i].tensor];
    if (update.inputs[0].type == DType::Float32) update_detail::update_piece(for_singles, update, pieces[i]);
    else update_detail::update_piece(for_doubles, update, pieces[i]);
  });
}

}  // namespace pullback::cpu::inline PULLBACK_ISA
