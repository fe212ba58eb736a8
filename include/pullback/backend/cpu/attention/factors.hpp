// The factors of attention's products, and the scratch space that they are packed in.
#pragma once

#include <pullback/backend/cpu/attention/tiling.hpp>
#include <pullback/backend/cpu/packing.hpp>

namespace pullback::cpu::inline PULLBACK_ISA::attention {

/// The stride of scratch rows of `width` elements.
template <Wide W>
constexpr Index padded(Index width) {
  return round_up(width, lanes<W>);
}

/// Hands out consecutive buffers. With no memory it only adds up their sizes, so that those are written once.
template <Wide W>
class Room {
 public:
  explicit Room(W* memory = nullptr) : memory_(memory) {}

  template <class E = W>
  E* take(Index count) {
    const Index first = std::exchange(used_, used_ + round_up(count, 64 / sizeof(W)));
    return memory_ != nullptr ? reinterpret_cast<E*>(memory_ + first) : nullptr;
  }

  /// What the constructor `T(arguments..., room)` takes.
  template <class T, class... Arguments>
  static Index needed_by(const Arguments&... arguments) {
    Room room;
    [[maybe_unused]] const T measured(arguments..., room);
    return room.used_;
  }

 private:
  W* memory_;
  Index used_ = 0;
};

template <Unit E>
struct Left {
  const std::byte* data = nullptr;
  Index row_bytes = 0, step_bytes = sizeof(E);

  Left from_row(Index row) const { return {data + row * row_bytes, row_bytes, step_bytes}; }

  /// A tile [keys, columns] that `store_in_row` filled.
  static Left by_keys(const Sum<E>* tile) { return {reinterpret_cast<const std::byte*>(tile), pitch * sizeof(E)}; }
  /// The transpose of a tile that `store_two_rows` filled.
  static Left by_columns(const Sum<E>* tile) {
    return {reinterpret_cast<const std::byte*>(tile), sizeof(E), pitch * unit_depth<E> * sizeof(E)};
  }
};

template <Unit E>
PULLBACK_INLINE void store_in_row(Sum<E>* row, Index col, Pack<Sum<E>> x) {
  if constexpr (Wide<E>) store(row + col, x);
  else store_for_dot(reinterpret_cast<bfloat16*>(row) + col, x);
}

template <Unit E>
PULLBACK_INLINE void store_two_rows(Sum<E>* first, Pack<Sum<E>> a, Pack<Sum<E>> b) {
  if constexpr (Wide<E>) store(first, a), store(first + pitch, b);
  else store(first, pair_up(a, b));
}

/// sum + a + b, with a and b as products will see them, so that the weights of an average add up to 1.
template <Unit E>
PULLBACK_INLINE Pack<Sum<E>> add_as_rounded(Pack<Sum<E>> sum, Pack<Sum<E>> a, Pack<Sum<E>> b) {
  if constexpr (Wide<E>) return sum + (a + b);
  else return dot_pairs(pair_up(a, b), pair_up(1, 1), sum);
}

template <Unit E>
struct Right {
  const E* data = nullptr;
  Index step = 0;

  Right from_row(Index row) const { return {data + units<E>(row) * step, step}; }
  Right from_col(Index col) const { return {data + col, step}; }
};

/// A buffer that makes a run of keys' rows a left factor.
template <Unit E>
class LeftBuffer : public Left<E> {
 public:
  LeftBuffer(Index width, Room<Sum<E>>& room) : buffer_(room.template take<E>(left_room<E>(tile_keys, width))) {}

  void pack(const Matrix& a) {
    Product<E> strides;
    this->data = pack_left(a, buffer_, strides);
    this->row_bytes = strides.a_row_bytes, this->step_bytes = strides.a_step_bytes;
  }

 private:
  E* buffer_;
};

/// A buffer that makes a matrix of at most [rows, cols] a right factor.
template <Unit E>
class RightBuffer : public Right<E> {
 public:
  RightBuffer(Index rows, Index cols, Room<Sum<E>>& room)
      : step_(padded<Sum<E>>(cols)), buffer_(room.template take<E>(units<E>(rows) * step_)) {}

  void pack(const Matrix& b) {
    pack_right(b, buffer_, step_);
    this->data = buffer_, this->step = step_;
  }

  /// Rows that lie far apart crowd into a few cache sets, so those are read in place only for a few `readers`.
  void refer_or_pack(const Matrix& b, Index readers) {
    if (!Wide<E> || !b.is_plain(unit_type<E>) || b.cols != step_ || (b.row_stride != b.cols && readers > step_cols))
      return pack(b);
    this->data = b.row<E>(0), this->step = b.row_stride;
  }

 private:
  Index step_;
  E* buffer_;
};

/// The rows of a product, `stride` apart.
template <Wide W>
struct Target {
  W* data;
  Index rows, cols, stride;
  bool adds = true;
};

template <Unit E>
void multiply(const Left<E>& a, const Right<E>& b, Index depth, const Target<Sum<E>>& c) {
  const Term<E> term{a.data, b.data};
  cpu::multiply(Product<E>{.rows = c.rows,
                           .cols = c.cols,
                           .depth = units<E>(depth),
                           .terms = {&term, 1},
                           .a_row_bytes = a.row_bytes,
                           .a_step_bytes = a.step_bytes,
                           .b_step = b.step,
                           .c = c.data,
                           .c_row = c.stride,
                           .start = c.adds ? c.data : nullptr,
                           .start_row = c.stride});
}

/// A tile's product by one dot product for each element, which uses every lane however few the columns are.
/// The keys' rows are dense, and `column` has room for one.
template <Unit E>
PULLBACK_NOINLINE void multiply_by_dots(const Tile& tile, const Left<E>& keys, const Right<E>& queries, Index depth,
                                        Sum<E>* column, Sum<E>* to, bool adds) {
  using W = Sum<E>;
  const Index rows = tile.keys.size(), length = units<E>(depth), whole = length / lanes<W> * lanes<W>;
  const Left<E> first = keys.from_row(tile.row);
  for (Index col = 0; col < tile.columns.count; ++col) {
    for (Index j = 0; j < length; ++j)
      std::memcpy(column + j, queries.data + j * queries.step + tile.col + col, sizeof(W));
    const Pack<W> tail = load(column + whole, length - whole);
    const Mask<W> is_this = Pack<W>::ramp(0) == col;
    const bool keeps = adds || col > 0;
    // Two keys at a time share the loads of the column, and the loop's own cost.
    for (Index row = 0; row < rows; row += 2) {
      const Index next = std::min(row + 1, rows - 1);
      const auto* const a = reinterpret_cast<const W*>(first.from_row(row).data);
      const auto* const b = reinterpret_cast<const W*>(first.from_row(next).data);
      Pack<W> sum_a = 0, sum_b = 0;
      for (Index j = 0; j < whole; j += lanes<W>) {
        const Pack<W> query = load(column + j);
        sum_a = multiply_add<E>(load(a + j), query, sum_a), sum_b = multiply_add<E>(load(b + j), query, sum_b);
      }
      if (whole < length) {
        sum_a = multiply_add<E>(load(a + whole, length - whole), tail, sum_a);
        sum_b = multiply_add<E>(load(b + whole, length - whole), tail, sum_b);
      }
      const Pack<W> before_a = keeps ? load(to + row * pitch) : 0, before_b = keeps ? load(to + next * pitch) : 0;
      store(to + row * pitch, before_a + select(is_this, sum_of_lanes(sum_a), 0));
      store(to + next * pitch, before_b + select(is_this, sum_of_lanes(sum_b), 0));
    }
  }
}

/// The product of a tile's rows of `keys` and its columns of `queries`, in whole packs. `spare` has room for a key.
template <Unit E>
void multiply(const Tile& tile, const Left<E>& keys, const Right<E>& queries, Index depth, Sum<E>* spare, Sum<E>* to,
              bool adds = false) {
  // Adding up a dot product's lanes takes as long as about 12 steps of the micro-kernel.
  const Index cols = tile.columns.count;
  if (cols <= lanes<Sum<E>> / 4 && 12 * cols <= units<E>(depth) && keys.step_bytes == sizeof(E))
    return multiply_by_dots(tile, keys, queries, depth, spare, to, adds);
  multiply(keys.from_row(tile.row), queries.from_col(tile.col), depth,
           {to, tile.keys.size(), padded<Sum<E>>(cols), pitch, adds});
}

/// Adds a tile's weighted sums of the keys' `rows` to the sums of its block's columns.
template <Unit E>
void add_weighted(const Tile& tile, const Sum<E>* weights, const Right<E>& rows, Index width, Sum<E>* block_sums) {
  const Index stride = padded<Sum<E>>(width);
  multiply(Left<E>::by_columns(weights), rows.from_row(tile.row), tile.keys.size(),
           {block_sums + tile.col * stride, tile.columns.count, stride, stride});
}

/// One `Block(arguments..., room)` for each block of a panel.
template <class Block, Wide W, class... Arguments>
std::array<Block, panel_blocks> panel_of(Room<W>& room, const Arguments&... arguments) {
  return [&]<std::size_t... I>(std::index_sequence<I...>) {
    return std::array<Block, panel_blocks>{((void)I, Block(arguments..., room))...};
  }(std::make_index_sequence<panel_blocks>{});
}

/// Calls `f(kernel, task, worker)` for each task, with a `Kernel(arguments..., room)` that has scratch space to itself.
template <class Kernel, Wide W, class F, class... Arguments>
void run_tasks(const Crew& crew, const F& f, const Arguments&... arguments) {
  const PerWorker<W> memory(crew, Room<W>::template needed_by<Kernel>(arguments...));
  crew.run([&](Index task, int worker) {
    Room<W> room(memory[worker]);
    Kernel kernel(arguments..., room);
    f(kernel, task, worker);
  });
}

}  // namespace pullback::cpu::inline PULLBACK_ISA::attention
