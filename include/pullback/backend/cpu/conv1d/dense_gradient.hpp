// The weight and bias gradients of dense and grouped convolution: products whose depth runs along the positions.
#pragma once

#include <pullback/backend/cpu/conv1d/stencil.hpp>
#include <pullback/backend/cpu/packing.hpp>

namespace pullback::cpu::inline PULLBACK_ISA::conv {

/// Runs a plain pass the other way: from `in`, and dy as its `out`, it writes `weight` and the optional `bias`.
///
/// The window of the input is the left factor, which a tap can shift by any amount, even by half a pair. dy^T is the
/// right one. A task sums its share of the blocks of positions, for a range of inputs and of outputs.
template <Unit E>
class DenseGradient {
  using S = Sum<E>;
  static constexpr Index width = lanes<S>, unit_bytes = sizeof(E), element_bytes = unit_bytes / unit_depth<E>;
  // Packed dy^T is at most 512 KB, which stays in L2 beside the window.
  static constexpr Index most_ins = 192, most_outs = 2048 / unit_bytes, most_depth = 256 * unit_depth<E>;

 public:
  explicit DenseGradient(const Pass& pass)
      : pass_(pass),
        stencil_(pass.plan, pass.weight.size(2), pass.out.size(2)),
        ins_(Chunks::balanced(pass.ins(), most_ins, tile_rows)),
        outs_(Chunks::balanced(pass.outs(), most_outs, strip_cols<E>)),
        blocks_(Chunks::balanced(stencil_.positions, most_depth, width * unit_depth<E>)),
        items_(Chunks::balanced(pass.batch(), most_depth / blocks_.size(0))),
        pitch_((ceil_div(units<E>(blocks_.size(0) + stencil_.reach + 1), width) | 1) * width),
        row_(round_up(outs_.size(0), width)),
        share_size_((ins_.size(0) * stencil_.kernel() + 1) * row_) {
    // Enough shares to keep threads busy, but each long enough to pay for adding it.
    const Index tasks = std::clamp<Index>(cycles() / 4'000'000, 8, 256);
    const Index most = std::min(ceil_div(tasks, parts()), ceil_div(pass.batch() * stencil_.positions, 256));
    const Index steps = items_.count() * blocks_.count();
    shares_ = Chunks::balanced(steps, ceil_div(steps, most));
  }

  void run() const {
    const Index kernel = stencil_.kernel();

    const Scratch<S> sums(parts() * shares_.count() * share_size_);
    const Crew crew(parts() * shares_.count(), cycles());
    const PerWorker<E> windows(crew, items_.length * window_units()), packed(crew, items_.length * packed_units());
    const PerWorker<Term<E>> terms(crew, items_.length);
    crew.run([&](Index task, int worker) {
      const Index share = task % shares_.count();
      for (Index step = shares_.begin(share); step < shares_.end(share); ++step)
        accumulate(part(task / shares_.count()), step, step == shares_.begin(share),
                   {sums.data() + task * share_size_, windows[worker], packed[worker], terms[worker]});
    });
    Crew(parts(), pass_.weight.size() * (shares_.count() + 4) / 8).run([&](Index i, int) {
      S* total = sums.data() + i * shares_.count() * share_size_;
      const Part at = part(i);
      const Index rows = at.ins * kernel;
      add_shares(total, (rows + (has_bias(at) ? 1 : 0)) * row_, shares_.count(), share_size_);
      const Matrix all =
          Matrix::of(pass_.weight.as<S>(), pass_.weight.size(0), pass_.ins() * kernel, pass_.ins() * kernel);
      copy(Matrix::of(total, rows, at.outs, row_).transposed(),
           all.row_range(at.first_out, at.outs).col_range(at.first_in * kernel, rows));
      if (has_bias(at)) std::copy_n(total + rows * row_, at.outs, pass_.bias.as<S>() + at.first_out);
    });
  }

 private:
  struct Part {
    Index group, first_in, ins, first_out, outs;  // first_in counts within the group
  };
  struct Buffers {
    S* sums;     // [input][tap][output], then a row for the bias
    E* windows;  // [item][segment][input][position]
    E* packed;   // dy^T of each item
    Term<E>* terms;
  };

  Index cycles() const { return pass_.out.size() / width * (units<E>(pass_.ins() * stencil_.kernel()) + 8) / 2; }
  Index parts() const { return pass_.plan.groups * outs_.count() * ins_.count(); }
  Part part(Index i) const {
    const Index in = i % ins_.count(), out = i / ins_.count() % outs_.count(), group = i / ins_.count() / outs_.count();
    return {group, ins_.begin(in), ins_.size(in), group * pass_.outs() + outs_.begin(out), outs_.size(out)};
  }
  Matrix input_of(const Part& at, Index item) const {
    const Matrix all = channels_of(pass_.in, item, at.group * pass_.ins() + at.first_in, at.ins);
    return reached_part(all, pass_.plan, stencil_.kernel(), stencil_.positions);
  }
  Matrix dy_of(const Part& at, Index item, Index block) const {
    return channels_of(pass_.out, item, at.first_out, at.outs).col_range(blocks_.begin(block), blocks_.size(block));
  }
  bool has_bias(const Part& at) const { return pass_.bias && at.first_in == 0; }
  Index window_units() const { return stencil_.segment_count() * ins_.size(0) * pitch_; }
  Index packed_units() const { return units<E>(blocks_.size(0)) * outs_.length; }

  /// Where a tap reads the first input's row, in bytes.
  Index offset_of(Index k) const {
    return stencil_.tap(k).segment * ins_.size(0) * pitch_ * unit_bytes + stencil_.tap(k).shift * element_bytes;
  }

  /// One step is a block of positions. Short signals bring several items, each as a term.
  void accumulate(const Part& at, Index step, bool is_first, const Buffers& buffers) const {
    const Index block = step % blocks_.count(), items = step / blocks_.count(), kernel = stencil_.kernel();
    const Index first = blocks_.begin(block), count = blocks_.size(block);
    Prefetcher ahead;
    if (pass_.needs_prefetching() && !pass_.groups_share_lines() && items_.length == 1 && step + 1 < shares_.total) {
      const Index next = (step + 1) % blocks_.count(), item = (step + 1) / blocks_.count();
      ahead.add(stencil_.inputs_of(input_of(at, item), blocks_.begin(next), blocks_.size(next)));
      ahead.add(dy_of(at, item, next));
      ahead.spread_over(tile_count<E>(at.ins * kernel, at.outs));
    }
    Product<E> p{.cols = at.outs,
                 .depth = units<E>(count),
                 .terms = {buffers.terms, to_size(items_.size(items))},
                 .ahead = &ahead};
    for (Index i = 0; i < items_.size(items); ++i) {
      const Index item = items_.begin(items) + i;
      for (Index s = 0; s < stencil_.segment_count(); ++s) {
        auto* rows = reinterpret_cast<std::byte*>(buffers.windows + i * window_units() + s * ins_.size(0) * pitch_);
        stage(input_of(at, item), stencil_.input_at(s, first), stencil_.in_step,
              {rows, unit_type<E>, at.ins, p.depth * unit_depth<E> + stencil_.reach, pitch_ * unit_depth<E>});
      }
      E* packed = buffers.packed + i * packed_units();
      pack_strips(dy_of(at, item, block).transposed(), packed, p);
      buffers.terms[i].b = packed;
    }

    const auto add_rows = [&](const void* left, Index item_bytes, Index row, Index row_step) {
      for (Index i = 0; i < items_.size(items); ++i)
        buffers.terms[i].a = static_cast<const std::byte*>(left) + i * item_bytes;
      p.c = buffers.sums + row * row_;
      p.start = is_first ? nullptr : p.c;
      p.start_row = p.c_row = row_step * row_;
      multiply(p);
    };
    const auto* window = reinterpret_cast<const std::byte*>(buffers.windows);
    const Index item_bytes = window_units() * unit_bytes, input_bytes = pitch_ * unit_bytes;
    for (Index k = 0; k < kernel;) {
      // Too few inputs leave a tile short of rows; a run of evenly spaced taps can fill it instead.
      const Index taps = at.ins < tile_rows ? evenly_spaced(k) : 1;
      if (taps > at.ins) {
        p.rows = taps;
        p.a_row_bytes = offset_of(k + 1) - offset_of(k);
        for (Index i = 0; i < at.ins; ++i)
          add_rows(window + offset_of(k) + i * input_bytes, item_bytes, i * kernel + k, 1);
        k += taps;
      } else {
        p.rows = at.ins;
        p.a_row_bytes = input_bytes;
        add_rows(window + offset_of(k), item_bytes, k, kernel);
        ++k;
      }
    }
    if (has_bias(at)) add_to_bias(p, is_first, buffers.sums + at.ins * kernel * row_);
  }

  /// Adds up the columns of the product's right factors.
  static void add_to_bias(const Product<E>& p, bool is_first, S* sums) {
    Pack<S> one = 1;
    if constexpr (!Wide<E>) one = pair_up(1, 1);
    for (Index col = 0; col < p.cols; col += width) {
      const Index offset = col / strip_cols<E> * p.b_strip + col % strip_cols<E>;
      Pack<S> total = is_first ? 0 : load(sums + col);
      for (const Term<E>& term : p.terms) {
        const auto row = [&](Index k) { return load(reinterpret_cast<const S*>(term.b) + offset + k * p.b_step); };
        const auto add = [&](Index k, Pack<S> sum) { return multiply_add<E>(one, row(k), sum); };
        Pack<S> sum = 0;
        Index k = 0;
        for (; k + 4 <= p.depth; k += 4) sum += add(k, add(k + 1, 0)) + add(k + 2, add(k + 3, 0));
        for (; k < p.depth; ++k) sum = add(k, sum);
        total += sum;
      }
      store(sums + col, total);
    }
  }

  Index evenly_spaced(Index first) const {
    Index end = std::min(first + 2, stencil_.kernel());
    while (end < stencil_.kernel() && offset_of(end) - offset_of(end - 1) == offset_of(first + 1) - offset_of(first))
      ++end;
    return end - first;
  }

  const Pass& pass_;
  Stencil stencil_;
  Chunks ins_, outs_, blocks_, items_, shares_{};
  Index pitch_, row_, share_size_;
};

}  // namespace pullback::cpu::inline PULLBACK_ISA::conv
