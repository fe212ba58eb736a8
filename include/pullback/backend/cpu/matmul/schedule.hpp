// Choosing a kernel for each of a list of products, and cutting them into blocks for the threads.
#pragma once

#include <pullback/backend/cpu/matmul/block.hpp>
#include <pullback/backend/cpu/matmul/dots.hpp>

namespace pullback::cpu::inline PULLBACK_ISA::matmul_detail {

template <Wide W>
class Plan;

/// `Plan::multiply_in<Bf16Pair>` where factors may be rounded to bfloat16 and the CPU multiplies pairs of them, else
/// null. It is passed around so that a program without bfloat16 products does not compile it.
template <Wide W>
using PairKernel = void (*)(const Plan<W>&, const Gemm& block, const Gemm* next, W* buffer);

/// Products that are made when they are needed, so that a long batch takes no memory and no serial pass.
struct Products {
  Index count;
  Gemm (*make)(const void* context, Index i);
  const void* context;
  bool are_alike = false;  // whether they differ only in their addresses

  template <class F>
  static Products of(Index count, const F& product) {
    return {count, [](const void* f, Index i) -> Gemm { return (*static_cast<const F*>(f))(i); }, &product};
  }

  Gemm operator[](Index i) const { return make(context, i); }
};

/// `total` items in `parts` runs, which differ by at most one `grain`.
struct Cut {
  Index total = 0, grain = 1, grains = 0, parts = 0;

  Cut() = default;
  Cut(Index items, Index multiple, Index most)
      : total(items), grain(multiple), grains(ceil_div(items, multiple)), parts(ceil_div(items, most)) {}

  Index begin(Index part) const { return std::min(total, grains * part / parts * grain); }
  Index size(Index part) const { return begin(part + 1) - begin(part); }
  Index longest() const { return parts == 1 ? total : std::min(total, ceil_div(grains, parts) * grain); }
  bool can_split() const { return parts < grains; }
};

/// How one product is computed. All that bears on the order of its sums follows from its shape and layout alone.
template <Wide W>
class Plan {
 public:
  /// Chooses the kernel.
  PULLBACK_NOINLINE Plan(const Gemm& g, PairKernel<W> pairs) {
    const Index rows = g.c.rows, cols = g.c.cols, depth = g.a.cols, few = std::min(rows, cols);
    if (few == 0) return;
    // A short, odd depth costs more to pad than pairs would gain.
    if (depth % 2 == 0 || depth > lanes<W>) in_pairs_ = pairs;
    cycles_ = tile_cycles<W>(rows, cols, units_of(depth));
    bytes_ = (rows * size_of(g.a.type) + cols * size_of(g.b.type)) * depth;
    if (few > lanes<W>) return;

    has_few_rows_ = rows <= cols;
    const Matrix many = has_few_rows_ ? g.b.transposed() : g.a;
    if (many.has_dense_rows() || many.rows <= dot_lines) {
      // Gathering a few lines costs less than a tile that is nearly empty.
      const Index gathering = many.has_dense_rows() ? 0 : (rows + cols) * depth / 2;
      const Index cycles = gathering + dot_cycles<W>(few, many.rows, units_of(depth));
      by_dots_ = cycles < cycles_;
      if (by_dots_) cycles_ = cycles;
      // Rounding the large factor would cost more than reading it as it is.
      if (by_dots_ && many.type != DType::BFloat16) in_pairs_ = nullptr;
    } else if (!has_few_rows_ && depth >= lanes<W> && g.bias.data == nullptr && g.a.transposed().has_dense_rows()) {
      // Few columns leave lanes idle, and the transposed product has many.
      const Index cycles = tile_cycles<W>(cols, rows, units_of(depth));
      flips_ = cycles < cycles_;
      if (flips_) cycles_ = cycles;
    }
  }

  /// Cuts the product into at least `pieces` blocks that fit the caches.
  PULLBACK_NOINLINE void cut(const Gemm& g, Index pieces, Index threads, bool is_cold) {
    if (by_dots_) cut_for_dots(g, pieces);
    else cut_for_tiles(flips_ ? flipped(g) : g, pieces, threads, is_cold);
  }

  Index cycles() const { return cycles_; }
  Index bytes() const { return bytes_; }
  Index blocks() const { return down_.parts * across_.parts; }
  Index room() const { return room_; }
  bool prefetches() const { return blocking_.prefetches; }

  PULLBACK_NOINLINE Gemm block(const Gemm& g, Index block) const {
    if (blocks() == 1) return flips_ ? flipped(g) : g;
    const Index i = block / across_.parts, j = block % across_.parts;
    return (flips_ ? flipped(g) : g).block(down_.begin(i), down_.size(i), across_.begin(j), across_.size(j));
  }
  Gemm first_pass(const Gemm& block) const { return by_dots_ ? Gemm{} : blocking_.pass_of(block, 0); }

  /// `next` is the first pass of the block that this worker is likely to take next, or is null.
  void multiply(const Gemm& block, const Gemm* next, W* buffer) const {
    (in_pairs_ ? in_pairs_ : multiply_in<W>)(*this, block, next, buffer);
  }

  template <Unit E>
  static void multiply_in(const Plan& plan, const Gemm& block, const Gemm* next, W* buffer) {
    const Blocking& blocking = plan.blocking_;
    if (plan.by_dots_) return multiply_by_dots<E>(block, plan.has_few_rows_, buffer);
    if (blocking.passes == 1) return multiply_pass<E>(block, 0, next, blocking, buffer);
    for (Index pass = 0; pass < blocking.passes; ++pass) {
      const bool is_last = pass + 1 == blocking.passes;
      const Gemm later = blocking.pass_of(block, is_last ? pass : pass + 1);
      multiply_pass<E>(blocking.pass_of(block, pass), pass, is_last || !blocking.prefetches ? next : &later, blocking,
                       buffer);
    }
  }

  Index first_block = 0;  // among those of all products

 private:
  PULLBACK_NOINLINE static Gemm flipped(const Gemm& g) {
    return {g.b.transposed(), g.a.transposed(), g.c.transposed()};
  }
  Index units_of(Index depth) const { return in_pairs_ ? ceil_div(depth, 2) : depth; }

  /// Whether a few rows should read b in the order that it lies in: it is too large for the caches, or for L2 once it
  /// is packed into pairs.
  bool streams_b(const Gemm& g) const {
    const Index large = in_pairs_ ? 1 << 18 : 4 << 20;
    return g.c.rows <= 4 * tile_rows && g.b.has_dense_rows() && g.b.cols >= 512 && g.b.rows * g.b.cols >= large;
  }

  void cut_for_dots(const Gemm& g, Index pieces) {
    constexpr Index most_lines = 256;
    const Index few = std::min(g.c.rows, g.c.cols), many = std::max(g.c.rows, g.c.cols);
    Cut lines(many, dot_lines, most_lines);
    lines.parts = std::min(round_up(lines.parts, pieces), lines.grains);
    (has_few_rows_ ? down_ : across_) = Cut(few, 1, few);
    (has_few_rows_ ? across_ : down_) = lines;
    room_ = dots_room<W>(few, lines.longest(), units_of(g.a.cols));
  }

  void cut_for_tiles(const Gemm& g, Index pieces, Index threads, bool is_cold) {
    Blocking& b = blocking_;
    const Index rows = g.c.rows, unit = in_pairs_ ? 2 : 1;
    // Deep passes spare trips through c, but make blocks narrow, and each block may have to pack a.
    const bool packs_a = !g.a.has_dense_rows();
    const Index most_depth = streams_b(g) ? 64 : packs_a ? 576 : 1024 * unit;
    b.pass_depth = g.a.cols;
    if (g.a.cols > most_depth) {
      b.pass_depth = Chunks::balanced(g.a.cols, most_depth, 16).length;
      b.passes = ceil_div(g.a.cols, b.pass_depth);
    }
    // A few rows are too little arithmetic to hide anything behind, and many in order leave little to hide.
    const bool is_gathered = g.a.row_ids != nullptr || g.a.col_ids != nullptr;
    b.prefetches = is_cold && !streams_b(g) && rows > 2 * tile_rows && (rows <= some_rows || is_gathered);
    // Sums that cannot live in c are kept for one band, or for all rows if the depth takes several passes.
    const bool keeps_sums = b.passes > 1 ? !g.c.is_plain(dtype_of<W>) : !is_writable<W>(g.c);

    const Index depth = units_of(b.pass_depth);
    down_ = Cut(rows, tile_rows, keeps_sums && b.passes > 1 ? 576 : 4096);
    across_ = Cut(g.c.cols, col_grain, widest(g, depth));
    if (threads > 1) share_out(pieces, threads, packs_a);

    b.bias = round_up(across_.longest(), strip_cols<W>);
    b.right = depth * b.bias;
    b.left = left_room<W>(std::min(rows, band_rows), depth);
    if (keeps_sums) b.sums = (b.passes > 1 ? down_.longest() : band_rows) * b.bias;
    room_ = b.room();
  }

  /// A block's packed b stays in L2 while all of its rows stream past.
  Index widest(const Gemm& g, Index depth) const {
    // With few rows it is read only once or twice, so it should stay in L1.
    if (g.c.rows <= 4 * tile_rows && !g.b.has_dense_rows()) return strip_cols<W>;
    // Shallow passes wait for memory, which is fastest in long runs.
    if (depth <= 16 || streams_b(g)) return 8192 / sizeof(W);
    constexpr Index most_units = (Index{576} << 10) / sizeof(W), most_cols = 2304 / sizeof(W);
    // With some, L2 must hold the next block's b beside it.
    const Index room = blocking_.prefetches && g.c.rows <= some_rows ? most_units / 2 : most_units;
    return depth * most_cols <= room ? most_cols : room / depth / col_grain * col_grain;
  }

  /// Cuts further, and so that the threads get equal numbers of blocks. Each cut across the rows packs b once more.
  /// Each across the columns reads a once more, which costs far less unless that must be packed.
  PULLBACK_NOINLINE void share_out(Index pieces, Index threads, bool packs_a) {
    const bool cols_divide = across_.grains % threads == 0 || across_.grains >= 8 * threads;
    const auto is_uneven = [&] {
      const bool needs_rows = !cols_divide && down_.parts == 1 && down_.total >= 2 * band_rows;
      return pieces >= threads && blocks() < 8 * threads && (blocks() % threads != 0 || needs_rows);
    };
    while ((blocks() < pieces || is_uneven()) && (down_.can_split() || across_.can_split())) {
      const Index height = down_.longest(), width = across_.longest();
      const bool prefers_rows =
          height >= (packs_a ? 1 : 4) * width || width < 2 * strip_cols<W> || (!cols_divide && height >= 2 * band_rows);
      ++(!across_.can_split() || (down_.can_split() && prefers_rows) ? down_ : across_).parts;
    }
  }

  // Two packs keep a tile's multiply-adds at full rate.
  static constexpr Index col_grain = 2 * lanes<W>;

  PairKernel<W> in_pairs_ = nullptr;
  bool by_dots_ = false, has_few_rows_ = false, flips_ = false;
  Index cycles_ = 0, bytes_ = 0, room_ = 0;
  Cut down_, across_;
  Blocking blocking_;
};

template <Real T>
constexpr PairKernel<Work<T>> pair_kernel() {
  if constexpr (has_bf16_dot && std::same_as<T, bfloat16>) return Plan<float>::multiply_in<Bf16Pair>;
  else return nullptr;
}

template <Wide W>
PULLBACK_NOINLINE void multiply_all(const Products& products, PairKernel<W> pairs) {
  const Index kinds = products.are_alike ? std::min<Index>(products.count, 1) : products.count;
  const Index copies = products.are_alike ? products.count : 1;
  const Scratch<Plan<W>> plans(kinds);
  Index cycles = 0, bytes = 0;
  for (Index i = 0; i < kinds; ++i) {
    const Plan<W>& plan = *new (&plans[i]) Plan<W>(products[i], pairs);
    cycles += copies * plan.cycles();
    bytes += copies * plan.bytes();
  }
  // Smaller factors tend to be in a cache already, and prefetching those costs a few percent.
  const bool is_cold = bytes >= Index{4} << 20;
  const Index threads = threads_for(cycles);
  // Long jobs get spare blocks, for threads that finish early to take.
  constexpr Index long_job = 8'000'000;
  const Index each = products.count > 1 ? 4 : std::clamp<Index>(cycles / (long_job * threads), 1, 4);
  const Index pieces = threads == 1 ? 1 : threads * each;
  Index blocks = 0, room = 0;
  for (Index i = 0; i < kinds; ++i) {
    Plan<W>& plan = plans[i];
    plan.first_block = blocks;
    if (plan.cycles() == 0) continue;
    const Index share = pieces == 1 ? 1 : std::max<Index>((pieces * plan.cycles() + cycles / 2) / cycles, 1);
    plan.cut(products[i], share, threads, is_cold);
    blocks += copies * plan.blocks();
    room = std::max(room, plan.room());
  }

  const auto find = [&](Index block, const Plan<W>*& plan) PULLBACK_NOINLINE {
    plan = std::ranges::upper_bound(plans.data(), plans.data() + kinds, block, {}, &Plan<W>::first_block) - 1;
    if (!products.are_alike) return plan->block(products[plan - plans.data()], block - plan->first_block);
    return plan->block(products[block / plan->blocks()], block % plan->blocks());
  };
  // The smallest products would spend a tenth of their time on getting a worker and its buffer.
  constexpr Index little = 32768 / sizeof(W);
  if (blocks == 1 && room <= little && !is_cold) {
    alignas(64) std::array<W, little> buffer;
    const Plan<W>* plan = nullptr;
    const Gemm whole = find(0, plan);
    return plan->multiply(whole, nullptr, buffer.data());
  }
  const Crew crew(blocks, cycles);
  const PerWorker<W> buffers(crew, room);
  crew.run([&](Index task, int worker) {
    const Plan<W>*plan = nullptr, *next_plan = nullptr;
    const Gemm block = find(task, plan);
    if (!plan->prefetches()) return plan->multiply(block, nullptr, buffers[worker]);
    Gemm next = task + 1 < blocks ? find(task + 1, next_plan) : Gemm{};
    if (next_plan != nullptr) next = next_plan->first_pass(next);
    plan->multiply(block, &next, buffers[worker]);
  });
}

}  // namespace pullback::cpu::inline PULLBACK_ISA::matmul_detail
