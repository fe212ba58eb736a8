// Dense and grouped convolution as loops around the micro-kernel, with a term for each tap.
#pragma once

#include <pullback/backend/cpu/conv1d/stencil.hpp>
#include <pullback/backend/cpu/packing.hpp>

namespace pullback::cpu::inline PULLBACK_ISA::conv {

/// `m` if its rows or its columns are dense, which packing needs to be fast; else such a copy of it in `buffer`.
inline Matrix with_a_dense_axis(const Matrix& m, void* buffer) {
  if (m.has_dense_rows() || m.transposed().has_dense_rows()) return m;
  if (std::abs(m.row_stride) < std::abs(m.col_stride)) return with_a_dense_axis(m.transposed(), buffer).transposed();
  const Matrix dense{static_cast<std::byte*>(buffer), m.type, m.rows, m.cols, m.cols};
  copy(m, dense);
  return dense;
}

/// The columns of `out` come from `even` and `odd` by turns. Their rows are readable in whole registers.
template <Wide W>
PULLBACK_NOINLINE void interleave_rows(const Matrix& even, const Matrix& odd, const Matrix& out) {
  with_element(out.type, [&]<class T>(T) {
    if constexpr (std::same_as<Work<T>, W> && Real<T>) {
      for (Index i = 0, rows = out.rows, cols = out.cols; i < rows; ++i) {
        const W *a = even.row<W>(i), *b = odd.row<W>(i);
        T* const to = out.row<T>(i);
        for (Index j = 0; j < cols; j += 2 * lanes<W>, a += lanes<W>, b += lanes<W>) {
          const Pack<W> first = load(a), second = load(b);
          store(to + j, interleave<0>(first, second), cols - j);
          if (j + lanes<W> < cols) store(to + j + lanes<W>, interleave<1>(first, second), cols - j - lanes<W>);
        }
      }
    }
  });
}

/// A task is a block of positions of one item, for a range of one group's outputs. Where registers run along the
/// positions, the weights are the left factor and the window the right; across the channels it is the reverse.
template <Unit E>
class Dense {
  using S = Sum<E>;
  static constexpr Index width = lanes<S>, unit_bytes = sizeof(E);
  static constexpr Index right_units = (Index{384} << 10) / unit_bytes;  // what stays in L2 beside the streams
  static constexpr Index band_rows = 4 * tile_rows;                      // of sums that wait in L1 to be converted

 public:
  Dense(const Pass& pass, const Stencil& stencil)
      : pass_(pass),
        stencil_(stencil),
        across_(pass.runs_across(pass.outs(), stencil.positions, width)),
        depth_(units<E>(pass.ins())),
        tap_units_(depth_ * (across_ ? round_up(pass.outs(), strip_cols<E>) : pass.outs())),
        cycles_(pass.batch() * pass.out.size(1) * ceil_div(stencil.positions, width) * stencil.kernel() * (depth_ + 2) /
                2),
        weights_(pass.plan.groups * stencil.kernel() * tap_units_),
        bias_(pass.bias ? pass.bias.size() : 0) {
    const Index signals = pass.batch() * pass.plan.groups, threads = threads_for(cycles_);
    const Index pieces = threads == 1 ? 1 : ceil_div(4 * threads, signals);
    const Index out_unit = across_ ? strip_cols<E> : band_rows, position_unit = across_ ? band_rows : strip_cols<E>;
    const Index longest = across_ ? 4 * band_rows : std::min<Index>(right_units / window_rows(), 512);
    const Index length = std::min(longest, ceil_div(stencil.positions, pieces));
    blocks_ = Chunks::balanced(stencil.positions, std::max<Index>(length / position_unit, 1) * position_unit,
                               across_ ? tile_rows : strip_cols<E>);
    const Index widest = across_ ? right_units / (depth_ * stencil.kernel()) : pass.outs();
    outs_ = Chunks::balanced(pass.outs(), std::min(widest, ceil_div(pass.outs(), ceil_div(pieces, blocks_.count()))),
                             out_unit);
    // Packing may write a register past a row's end. An odd number of cache lines keeps rows out of each other's sets.
    pitch_ = across_ ? blocks_.size(0) + stencil.reach
                     : ((ceil_div(blocks_.size(0) + stencil.reach, width) + 1) | 1) * width;
  }

  void run() const {
    if (pass_.bias) copy(Rows(pass_.bias)[0], Matrix::of(bias_.data(), 1, pass_.bias.size(), 0));
    pack_weights();
    const Index tasks = outs_.count() * pass_.plan.groups * pass_.batch() * blocks_.count();
    const Crew crew(tasks, cycles_);
    const PerWorker<E> windows(crew, window_rows() * pitch_);
    // The room for sums also serves for gathering a strided input that is to be paired up.
    const PerWorker<S> sums(
        crew, across_ ? band_rows * outs_.length : std::max(2 * band_rows + 1, Wide<E> ? 0 : pass_.ins()) * pitch_);
    const PerWorker<Term<E>> terms(crew, stencil_.kernel());
    crew.run([&](Index task, int worker) {
      Task t{place_of(task), {}, windows[worker], sums[worker], terms[worker]};
      if (prefetches() && task + 1 < tasks) {
        const Place next = place_of(task + 1);
        t.next_in = stencil_.inputs_of(next.in, next.first, next.count);
      }
      across_ ? across_channels(t) : along_positions(t);
    });
  }

 private:
  struct Place {
    Matrix in, out;      // [channels, L]
    Index first, count;  // positions
    const E* weights;    // of tap 0
    const S* bias;
  };
  struct Task : Place {
    Matrix next_in;  // to prefetch
    E* window;
    S* sums;
    Term<E>* terms;
  };

  Place place_of(Index task) const {
    // Groups that share cache lines follow each other, so that one core has those lines.
    const Index groups = pass_.plan.groups, each = blocks_.count() * pass_.batch() * outs_.count();
    const bool by_block = pass_.groups_share_lines();
    const Index group = by_block ? task % groups : task / each, i = by_block ? task / groups : task % each;
    const Index block = i % blocks_.count(), signal = i / blocks_.count();
    const Index item = signal % pass_.batch(), chunk = signal / pass_.batch();
    const Index first_out = group * pass_.outs() + outs_.begin(chunk);
    return {.in = channels_of(pass_.in, item, group * pass_.ins(), pass_.ins()),
            .out = channels_of(pass_.out, item, first_out, outs_.size(chunk)),
            .first = blocks_.begin(block),
            .count = blocks_.size(block),
            .weights = weights_of(group, 0) + outs_.begin(chunk) * depth_,
            .bias = pass_.bias ? bias_.data() + first_out : nullptr};
  }

  bool prefetches() const { return pass_.needs_prefetching() && !pass_.groups_share_lines(); }
  Index window_rows() const { return stencil_.segment_count() * depth_; }
  E* weights_of(Index group, Index k) const { return weights_.data() + (group * stencil_.kernel() + k) * tap_units_; }

  void pack_weights() const {
    const View w = pass_.weight;
    const std::array strides = pass_.strides_of(w);
    const bool runs_along_rows = std::abs(strides[2]) < std::abs(strides[1]);
    const Chunks rows = Chunks::balanced(pass_.outs(), strip_cols<E>, strip_cols<E>);
    const Crew crew(pass_.plan.groups * rows.count(), w.size() / 2);
    const PerWorker<S> buffers(crew, rows.size(0) * pass_.ins() + depth_ * strip_cols<E>);
    crew.run([&](Index task, int worker) {
      const Index group = task / rows.count(), chunk = task % rows.count(), first = rows.begin(chunk);
      for (Index k = 0; k < stencil_.kernel(); ++k) {
        std::byte* data = w.at(group * strides[0] + first * strides[1] + k * w.stride(2));
        const Matrix tap{data, w.type, rows.size(chunk), pass_.ins(), strides[1], strides[2]};
        E* to = weights_of(group, k) + first * depth_;
        if (across_) pack_right(with_a_dense_axis(tap, buffers[worker]).transposed(), to, strip_cols<E>);
        else if (runs_along_rows) pack_rows(tap, to, depth_);
        else pack_crossed(with_a_dense_axis(tap, buffers[worker]), to, buffers[worker] + tap.rows * tap.cols);
      }
    });
  }

  /// As `pack_rows`, for a strip whose columns are dense. Pairs are made first, and then transposed whole.
  void pack_crossed(const Matrix& tap, E* to, S* buffer) const {
    if constexpr (Wide<E>) return pack_rows(tap, to, depth_);
    pack_right(tap.transposed(), reinterpret_cast<E*>(buffer), strip_cols<E>);
    copy(Matrix::of(buffer, depth_, tap.rows, strip_cols<E>).transposed(),
         Matrix::of(reinterpret_cast<S*>(to), tap.rows, depth_, depth_));
  }

  /// The window is [segment][unit of channels][position].
  void along_positions(const Task& t) const {
    const Index cols = round_up(t.count, width) + stencil_.reach;
    for (Index s = 0; s < stencil_.segment_count(); ++s) {
      E* rows = t.window + s * depth_ * pitch_;
      const Samples samples(t.in, stencil_.input_at(s, t.first), stencil_.in_step, cols);
      const Matrix window = Matrix::of(reinterpret_cast<S*>(rows), depth_, cols, pitch_);
      if constexpr (Wide<E>) copy(samples.matrix, samples.part_of(window));
      else pack_right(with_a_dense_axis(samples.matrix, t.sums), rows + samples.skipped, pitch_);
      samples.pad(window);
    }
    const Chunks bands{t.out.rows, band_rows};
    const bool in_place = stencil_.out_step == 1 && is_writable(t.out);
    const bool interleaves = stencil_.out_step == 2 && stencil_.phases() == 2 && t.out.col_stride == 1;
    for (Index band = 0; band < bands.count(); ++band) {
      const Index first_row = bands.begin(band), rows = bands.size(band);
      const Matrix out = t.out.row_range(first_row, rows);
      Prefetcher ahead;
      if (!in_place && prefetches()) ahead.add(stencil_.outputs_of(out, t.first, t.count));
      const Index next_row = t.next_in.rows * first_row / t.out.rows;
      ahead.add(t.next_in.row_range(next_row, t.next_in.rows * (first_row + rows) / t.out.rows - next_row));
      ahead.spread_over(tile_count<E>(rows * stencil_.phases(), t.count));
      if (in_place) multiply_band(t, 0, first_row, rows, out.col_range(t.first, t.count), ahead);
      else if (interleaves) interleave_phases(t, first_row, out, ahead);
      else scatter_phases(t, first_row, out, ahead);
    }
  }

  void interleave_phases(const Task& t, Index first_row, const Matrix& out, Prefetcher& ahead) const {
    const Matrix sums = Matrix::of(t.sums, 2 * out.rows, t.count, pitch_);
    const Matrix even = sums.row_range(0, out.rows), odd = sums.row_range(out.rows, out.rows);
    multiply_band(t, 0, first_row, out.rows, even, ahead);
    multiply_band(t, 1, first_row, out.rows, odd, ahead);
    const Matrix to = stencil_.outputs_of(out, t.first, t.count);
    if (stencil_.output_at(0, t.first) < 0) interleave_rows<S>(odd, even.col_range(1, t.count - 1), to);
    else interleave_rows<S>(even, odd, to);
  }

  void scatter_phases(const Task& t, Index first_row, const Matrix& out, Prefetcher& ahead) const {
    for (Index phase = 0, together = 0; phase < stencil_.phases(); phase += together) {
      together = phases_together(phase);
      const Matrix sums = Matrix::of(t.sums, together * out.rows, t.count, pitch_);
      multiply_band(t, phase, first_row, out.rows, sums, ahead);
      for (Index i = 0; i < together; ++i) {
        const Samples samples(out, stencil_.output_at(phase + i, t.first), stencil_.out_step, t.count);
        copy(samples.part_of(sums.row_range(i * out.rows, out.rows)), samples.matrix);
      }
    }
  }

  static bool is_writable(const Matrix& c) { return c.is_plain(dtype_of<S>) || c.is_plain(DType::BFloat16); }
  static void write_to(const Matrix& c, Product<E>& p) {
    p.c = c.row<S>(0);
    p.rounded_c = is_narrow(c.type) ? c.row<bfloat16>(0) : nullptr;
    p.c_row = c.row_stride;
  }

  /// `sums` has `rows` outputs of each of one or more phases.
  void multiply_band(const Task& t, Index phase, Index first_row, Index rows, const Matrix& sums,
                     Prefetcher& ahead) const {
    std::array<S, band_rows> biases{};
    for (Index i = 0; t.bias != nullptr && i < sums.rows; i += rows)
      std::copy_n(t.bias + first_row, rows, &biases[to_size(i)]);
    Product<E> p{.rows = sums.rows,
                 .depth = depth_,
                 .a_row_bytes = depth_ * unit_bytes,
                 .b_step = pitch_,
                 .row_start = biases.data(),
                 .ahead = &ahead};
    // As many columns at a time as stay in L1 for all the rows.
    const Index strips = (Index{24} << 10) / (window_rows() * strip_cols<E> * unit_bytes);
    const Chunks cols{t.count, strips > 0 ? strips * strip_cols<E> : t.count};
    for (Index i = 0; i < cols.count(); ++i) {
      p.terms = terms_of(t, phase, [&](const E* weights, const Stencil::Tap& tap) {
        return term(weights + first_row * depth_, t.window + tap.segment * depth_ * pitch_ + tap.shift + cols.begin(i));
      });
      p.cols = cols.size(i);
      write_to(sums.col_range(cols.begin(i), p.cols), p);
      multiply(p);
    }
  }

  /// Phases that read the same columns have their weights side by side, so with few outputs they share one product.
  Index phases_together(Index first) const {
    const auto is_alike = [&](Index phase) {
      const Stencil::Tap &a = stencil_.tap(first), &b = stencil_.tap(phase);
      return stencil_.taps_in(phase) == stencil_.taps_in(first) && a.segment == b.segment && a.shift == b.shift;
    };
    Index count = 1;
    while (first + count < stencil_.phases() && (count + 1) * pass_.outs() <= band_rows && is_alike(first + count))
      ++count;
    return count;
  }

  /// The window is [segment][position][unit of channels].
  void across_channels(const Task& t) const {
    const Index step = depth_ * unit_depth<E>;
    for (Index s = 0; s < stencil_.segment_count(); ++s) {
      auto* rows = reinterpret_cast<std::byte*>(t.window + s * pitch_ * depth_);
      const Matrix window{rows, unit_type<E>, step, t.count + stencil_.reach, 1, step};
      stage(t.in, stencil_.input_at(s, t.first), stencil_.in_step, window.row_range(0, t.in.rows));
      if (t.in.rows < step) Samples::clear(window.row_range(t.in.rows, 1));
    }
    Prefetcher ahead;
    if (prefetches() && t.out.type != dtype_of<S>) ahead.add(stencil_.outputs_of(t.out, t.first, t.count));
    ahead.add(t.next_in);
    ahead.spread_over(tile_count<E>(t.count * stencil_.phases(), t.out.rows) / 2);
    Product<E> p{.cols = t.out.rows,
                 .depth = depth_,
                 .a_row_bytes = depth_ * unit_bytes,
                 .b_step = strip_cols<E>,
                 .b_strip = depth_ * strip_cols<E>,
                 .start = t.bias,
                 .ahead = &ahead};
    for (Index phase = 0; phase < stencil_.phases(); ++phase) {
      const Samples samples(t.out, stencil_.output_at(phase, t.first), stencil_.out_step, t.count);
      const Chunks bands{samples.matrix.cols, band_rows};
      for (Index band = 0; band < bands.count(); ++band) {
        const Matrix out = samples.matrix.transposed().row_range(bands.begin(band), p.rows = bands.size(band));
        const Index first = samples.skipped + bands.begin(band);
        p.terms = terms_of(t, phase, [&](const E* weights, const Stencil::Tap& tap) {
          return term(t.window + (tap.segment * pitch_ + tap.shift + first) * depth_, weights);
        });
        const bool in_place = is_writable(out);
        const Matrix sums = in_place ? out : Matrix::of(t.sums, out.rows, out.cols, outs_.length);
        write_to(sums, p);
        multiply(p);
        if (!in_place) copy(sums, out);
      }
    }
  }

  static Term<E> term(const E* a, const E* b) { return {reinterpret_cast<const std::byte*>(a), b}; }

  template <class F>
  std::span<const Term<E>> terms_of(const Task& t, Index phase, const F& make) const {
    Term<E>* end = t.terms;
    for (Index k = phase; k < stencil_.kernel(); k += stencil_.phases())
      *end++ = make(t.weights + k * tap_units_, stencil_.tap(k));
    return {t.terms, end};
  }

  const Pass& pass_;
  const Stencil& stencil_;
  bool across_;
  Index depth_, tap_units_, cycles_, pitch_ = 0;
  Scratch<E> weights_;  // [group][tap], then rows of outputs, or strips of them
  Scratch<S> bias_;
  Chunks blocks_{}, outs_{};
};

}  // namespace pullback::cpu::inline PULLBACK_ISA::conv
