// Convolution as a linear layer on a matrix of its windows, for calls whose weights outweigh their signals. The direct
// kernel would spend its time on rearranging the weights tap by tap; here they are used as they lie.
#pragma once

#include <pullback/backend/cpu/conv1d/stencil.hpp>
#include <pullback/backend/cpu/matmul.hpp>

namespace pullback::cpu::inline PULLBACK_ISA::conv {

/// Moves values between a signal [B,C,L] and its windows [B positions, C kernel], by way of padded lines in which a
/// window's taps are neighbours. So there is a line for each remainder of the dilation that some window starts at.
template <Wide W>
class Windows {
 public:
  Windows(const Conv1dPlan& plan, const Shape& signal, Index positions, Index kernel)
      : plan_(plan),
        positions_(positions),
        kernel_(kernel),
        width_(signal[1] * kernel),
        lines_(std::min(positions, plan.dilation / std::gcd(plan.stride, plan.dilation))),
        shift_(plan.stride / std::gcd(plan.stride, plan.dilation)),
        length_((positions - 1) / lines_ * shift_ + kernel),
        pitch_((ceil_div(length_, lanes<W>) + 1) * lanes<W>),
        channels_(Chunks::balanced(signal[1], std::min<Index>(4096 / pitch_, 64))),
        batch_(signal[0]),
        values_(batch_ * positions * width_) {}

  Layout layout() const { return Layout::row_major({batch_ * positions_, width_}); }
  std::byte* data() const { return reinterpret_cast<std::byte*>(values_.data()); }

  void unfold(View signal) const { move(signal, {}, false); }

  /// signal = bias + the sum of all windows, each in its place. `bias` may be absent.
  void fold(View bias, View signal) const {
    if (plan_.dilation > 1 || length_ - plan_.left < signal.size(2)) fill_with_bias(bias, signal);
    move(signal, bias, true);
  }

 private:
  PULLBACK_NOINLINE void move(View signal, View bias, bool folds) const {
    const Crew crew(batch_ * channels_.count(), 2 * batch_ * positions_ * signal.size(1) * ceil_div(kernel_, lanes<W>));
    const PerWorker<W> buffers(crew, channels_.length * pitch_);
    crew.run([&](Index task, int worker) {
      const Index item = task / channels_.count(), first = channels_.begin(task % channels_.count());
      const Matrix channels = channels_of(signal, item, first, channels_.size(task % channels_.count()));
      const Matrix lines = Matrix::of(buffers[worker], channels.rows, pitch_, pitch_);
      for (Index line = 0; line < lines_; ++line) {
        const Index origin = line * plan_.stride - plan_.left;
        if (!folds) stage(channels, origin, plan_.dilation, lines);
        else if (bias) copy({bias.at(first * bias.stride(0)), bias.type, lines.rows, pitch_, bias.stride(0), 0}, lines);
        else Samples::clear(lines);
        W* taps = buffers[worker];
        for (Index p = line; p < positions_; p += lines_, taps += shift_) {
          W* const window = values_.data() + (item * positions_ + p) * width_ + first * kernel_;
          folds ? add(window, taps, channels.rows) : take(taps, window, channels.rows);
        }
        const Samples samples(channels, origin, plan_.dilation, length_);
        if (folds) copy(samples.part_of(lines), samples.matrix);
      }
    });
  }

  /// Whole registers are stored where the next channel's taps will cover the excess.
  void take(const W* taps, W* window, Index channels) const {
    const Index kernel = kernel_, pitch = pitch_;
    for (Index left = channels * kernel; left > 0; left -= kernel, window += kernel, taps += pitch)
      for (Index k = 0; k < kernel; k += lanes<W>) store(window + k, load(taps + k), left - k);
  }

  void add(const W* window, W* taps, Index channels) const {
    const Index kernel = kernel_, pitch = pitch_;
    for (; channels > 0; --channels, window += kernel, taps += pitch)
      for (Index k = 0; k < kernel; k += lanes<W>) store(taps + k, load(taps + k) + load(window + k, kernel - k));
  }

  Conv1dPlan plan_;
  Index positions_, kernel_, width_;
  Index lines_, shift_, length_, pitch_;  // window p is in line p % lines, p / lines shifts along
  Chunks channels_;
  Index batch_;
  Scratch<W> values_;
};

/// The strided side [B,C,positions] as a matrix [B positions, C]: in place if its strides allow, else in a buffer.
template <Wide W>
class ByPosition {
 public:
  explicit ByPosition(View signal)
      : signal_(signal),
        in_place_(Layout{{signal.size(0), signal.size(2), signal.size(1)},
                         {signal.stride(0), signal.stride(2), signal.stride(1)}}
                      .reshaped({signal.size(0) * signal.size(2), signal.size(1)})),
        buffer_(in_place_ ? 0 : signal.size()) {}

  Layout layout() const {
    return in_place_ ? *in_place_ : Layout::row_major({signal_.size(0) * signal_.size(2), signal_.size(1)});
  }
  View as(const Layout& layout) const {
    if (in_place_) return {signal_.data, signal_.type, &layout};
    return {reinterpret_cast<std::byte*>(buffer_.data()), dtype_of<W>, &layout};
  }

  void read() const {
    if (!in_place_) copy(signal_, as(Layout::ordered(signal_.shape(), {0, 2, 1})));
  }
  void write() const {
    if (!in_place_) copy(as(Layout::ordered(signal_.shape(), {0, 2, 1})), signal_);
  }

 private:
  View signal_;
  std::optional<Layout> in_place_;
  Scratch<W> buffer_;
};

/// A plain convolution from `wide` to `strided`, or the transpose of that. Its windows are never more than twice the
/// size of its weight or of its strided side.
template <Wide W>
class Unfolded {
 public:
  static bool suits(const Conv1dPlan& plan, View weight, View strided) {
    const Index outs = weight.size(0), ins = weight.size(1), kernel = weight.size(2);
    if (plan.groups > 1 || plan.stride > kernel || !weight.layout->reshaped({outs, ins * kernel})) return false;
    // A stride wider than a register leaves the direct kernel to gather each segment one element at a time.
    if (plan.stride > 16 && ins * kernel <= 2 * outs) return true;
    // Along the positions, the direct kernel also pays for each remainder of the stride.
    const bool has_many_phases = plan.stride > 2 && !is_channels_last(*strided.layout);
    return outs >= 64 && strided.size(0) * strided.size(2) <= (has_many_phases ? 2 * outs : outs / 4);
  }

  Unfolded(const Conv1dPlan& plan, View wide, View weight, View strided, DType precision)
      : windows_(plan, wide.shape(), strided.size(2), weight.size(2)),
        strided_(strided),
        weight_(weight),
        multiply_(with_storage<W>(precision, []<class T>(T) { return &matmul<T>; })) {}

  void forward(bool is_transposed, View x, View bias, View y) const {
    if (is_transposed) strided_.read(), to_wide(bias, y);
    else windows_.unfold(x), to_strided(strided_, bias);
  }

  void backward(bool is_transposed, View x, View dy, View dx, View dweight) const {
    if (!is_transposed || dweight) strided_.read();
    if (is_transposed || dweight) windows_.unfold(is_transposed ? dy : x);
    if (dweight)
      multiply_(strided_.as(flipped(strided_.layout())), windows(windows_.layout()), View{},
                viewed(dweight, flat(dweight)));
    if (dx) is_transposed ? to_strided(ByPosition<W>(dx), {}) : to_wide({}, dx);
  }

 private:
  static Layout flat(View weight) {
    return *weight.layout->reshaped({weight.size(0), weight.size(1) * weight.size(2)});
  }
  static Layout flipped(const Layout& m) { return {{m.shape[1], m.shape[0]}, {m.strides[1], m.strides[0]}}; }
  static View viewed(View data, const Layout& layout) { return {data.data, data.type, &layout}; }
  View windows(const Layout& layout) const { return {windows_.data(), dtype_of<W>, &layout}; }

  void to_strided(const ByPosition<W>& out, View bias) const {
    multiply_(windows(windows_.layout()), viewed(weight_, flipped(flat(weight_))), bias, out.as(out.layout()));
    out.write();
  }

  void to_wide(View bias, View out) const {
    multiply_(strided_.as(strided_.layout()), viewed(weight_, flat(weight_)), View{}, windows(windows_.layout()));
    windows_.fold(bias, out);
  }

  Windows<W> windows_;
  ByPosition<W> strided_;
  View weight_;
  void (*multiply_)(View a, View b, View bias, View out);
};

}  // namespace pullback::cpu::inline PULLBACK_ISA::conv
