// Pooling along the last axis of [...,length].
#pragma once

#include <pullback/autodiff/primitives.hpp>
#include <pullback/backend/plans/pooling.hpp>
#include <pullback/ops/creation.hpp>

namespace pullback {

struct MaxPool1d {
  Index kernel = 2;
  std::optional<Index> stride{};  // by default the kernel's size
  Index padding = 0;              // on each side
  Index dilation = 1;
  bool ceil_mode = false;  // keeps a last window that runs over the end
};

struct AvgPool1d {
  Index kernel = 2;
  std::optional<Index> stride{};
  Index padding = 0;
  bool ceil_mode = false;
  bool count_include_pad = true;
};

namespace detail {

/// `count` windows of `kernel` taps over a padded axis.
struct PoolingWindows {
  Index kernel, stride, dilation, count;
  Index before, after;  // the padding that they reach

  static PoolingWindows over(std::string_view op, const Shape& shape, const MaxPool1d& options) {
    const Index kernel = options.kernel, stride = options.stride.value_or(kernel);
    const Index dilation = options.dilation, padding = options.padding;
    constexpr Index most = std::numeric_limits<std::int32_t>::max();
    if (std::min({kernel, stride, dilation}) < 1 || std::max({kernel, stride, dilation}) > most)
      fail(op, "kernel, stride and dilation must be from 1 to 2^31 - 1, but are ", Dims{kernel, stride, dilation});
    if (padding < 0 || padding > kernel / 2)
      fail(op, "padding must be from 0 to half the kernel of ", kernel, ", but is ", padding);
    if (shape.empty() || shape[-1] == 0) fail(op, "the input must be [...,length] with a length, but is ", shape);
    const Index length = shape[-1], span = (kernel - 1) * dilation + 1;
    const Index slack = length + 2 * padding - span + (options.ceil_mode ? stride - 1 : 0);
    if (slack < 0) fail(op, "a window of ", span, " does not fit input ", shape, " with a padding of ", padding);
    Index count = slack / stride + 1;
    if ((count - 1) * stride >= length + padding) --count;  // no window starts in the right padding
    return {kernel, stride,  dilation,
            count,  padding, std::max<Index>((count - 1) * stride + span - length - padding, 0)};
  }

  PoolingPlan plan(Index length) const { return {length, count, kernel, stride, dilation, before}; }

  template <class X>
  X padded(const X& x, typename X::WorkType value) const {
    return before + after == 0 ? x : pad(x, -1, before, after, value);
  }

  /// [...,length] as [...,kernel,count], in which windows may overlap.
  Layout layout_in(const Layout& whole) const {
    const Index step = whole.strides[-1];
    return {whole.shape.with(-1, kernel).appended(count),
            whole.strides.with(-1, step * dilation).appended(step * stride)};
  }

  template <class B>
  Tensor<std::int64_t, B> starts() const {
    return arange<std::int64_t, B>(0, count * stride, stride);
  }
};

struct Fold;

struct Unfold {
  static constexpr std::string_view name = "unfold";
  PoolingWindows windows;

  template <class X>
  X compute(const X& x) const {
    return {Unchecked{}, x.aliased(windows.layout_in(x.layout()))};
  }
  template <class X, class Transposed = Fold>
  X transposed(const X& dy, const Shape& input) const {
    return linear_map(Transposed{windows, input[-1]}, dy);
  }
};

/// Adds each tap back to the position that it was read from.
struct Fold {
  static constexpr std::string_view name = "fold";
  PoolingWindows windows;
  Index length;

  template <class X>
  X compute(const X& taps) const {
    using W = typename X::WorkType;
    X total = X::zeros(taps.shape().without(-1).with(-1, length), dtype_of<W>);
    const AnyTensor targets = Unfold{windows}.compute(total);
    // Nothing overlaps within one window, nor within one tap of all windows; there is a pass for each of the fewer.
    const int axis = taps.rank() - (windows.kernel <= windows.count ? 2 : 1);
    for (Index i = 0; i < taps.size(axis); ++i) {
      const AnyTensor to = Span{axis, i, 1}.of(targets), from = Span{axis, i, 1}.of(taps);
      TraitsOf<X>::template elementwise<W>(Plus{}, std::array{to.view(), from.view()}, std::array{to.view()});
    }
    return total;
  }
  template <class X>
  X transposed(const X& dy, const Shape& /*input*/) const {
    return linear_map(Unfold{windows}, dy);
  }
};

/// A backend's own kernel. Results lie in memory as the first input did.
template <class X>
struct Pooling {
  static constexpr std::string_view name = "pool1d";
  PoolingPlan plan;
  Dims order;
  Saved<X> guide;  // absent for means

  static X of(const X& x, const PoolingPlan& plan, const X& guide = {}) {
    const Layout layout = x.layout().repeats() ? Layout::row_major(x.shape()) : x.layout();
    return linear_map(Pooling{plan, layout.memory_order(), guide}, x);
  }

  X compute(const X& x) const {
    X y =
        X::empty(Layout::ordered(x.shape().with(-1, plan.is_transposed ? plan.length : plan.count), order), x.dtype());
    Fused<PoolingPlan, typename X::BackendType>::template forward<typename X::WorkType>(plan, guide.get(name).view(),
                                                                                        x.view(), y.view());
    return y;
  }
  X transposed(const X& dy, const Shape& /*input*/) const {
    Pooling back = *this;
    back.plan.is_transposed = !plan.is_transposed;
    return linear_map(back, dy);
  }
};

template <class X>
concept HasPoolingKernel = HasFused<PoolingPlan, typename X::BackendType>;

/// As `adaptive_avg_pool1d`. The shorter windows are filled up with a zero that is put after the input.
template <class X>
X mean_of_gathered_windows(const X& x, const PoolingPlan& plan) {
  const Index count = plan.count, widest = plan.length / count + 2;
  PoolVector<Index> positions(to_size(widest * count), plan.length), sizes(to_size(count));
  for (Index i = 0; i < count; ++i) {
    sizes[to_size(i)] = plan.end(i) - plan.begin(i);
    for (Index tap = 0; tap < sizes[to_size(i)]; ++tap) positions[to_size(tap * count + i)] = plan.begin(i) + tap;
  }
  const X taps = index_select(pad(x, -1, 0, 1), -1, TensorLike<Index, X>::from({widest * count}, positions));
  const auto sums = sum(reshape(taps, x.shape().with(-1, widest).appended(count)), -2);
  return X(Unchecked{}, retype(sums / WorkTensor<X>::from({count}, sizes), x.dtype()));
}

}  // namespace detail

/// The greatest value in each window. The first of equal ones gets the gradient.
template <RealOperand X>
X max_pool1d(const X& x, const MaxPool1d& options = {}) {
  const detail::PoolingWindows windows = detail::PoolingWindows::over("max_pool1d", x.shape(), options);
  const auto padded = [&] {
    return windows.padded<OperandOf<X>>(x, -std::numeric_limits<typename X::WorkType>::infinity());
  };
  if constexpr (detail::HasPoolingKernel<X>) {
    const bool may_miss = windows.dilation > x.size(-1);  // a window's taps may all lie in the padding
    const OperandOf<X> input = may_miss ? padded() : OperandOf<X>(x);
    PoolingPlan plan = windows.plan(input.size(-1));
    if (may_miss) plan.padding = 0;
    return X(Unchecked{}, detail::Pooling<OperandOf<X>>::of(input, plan, input));
  } else {
    const OperandOf<X> input = padded();
    const auto taps = squeeze(top_k_indices(detail::Unfold{windows}.compute(input), 1, -2), -2);
    const auto positions = cast<std::int64_t>(taps) * windows.dilation + windows.starts<typename X::BackendType>();
    return X(Unchecked{}, gather(input, -1, positions));
  }
}

/// The mean of each window.
template <RealOperand X>
X avg_pool1d(const X& x, const AvgPool1d& options = {}) {
  const detail::PoolingWindows windows = detail::PoolingWindows::over(
      "avg_pool1d", x.shape(),
      {.kernel = options.kernel, .stride = options.stride, .padding = options.padding, .ceil_mode = options.ceil_mode});
  const Index counted_padding = options.count_include_pad ? options.padding : 0;
  if constexpr (detail::HasPoolingKernel<X>) {
    PoolingPlan plan = windows.plan(x.size(-1));
    plan.counted_padding = counted_padding;
    return X(Unchecked{}, detail::Pooling<OperandOf<X>>::of(x, plan));
  } else {
    const auto starts = windows.starts<typename X::BackendType>() - options.padding;
    const auto counts =
        minimum(starts + options.kernel, x.size(-1) + counted_padding) - maximum(starts, -counted_padding);
    const auto sums = sum(detail::linear_map(detail::Unfold{windows}, windows.padded<OperandOf<X>>(x, 0)), -2);
    return X(Unchecked{}, retype(sums / cast<typename X::WorkType>(counts), x.dtype()));
  }
}

/// The means of `count` windows, of which the i-th runs from floor(i length / count) to ceil((i + 1) length / count).
template <RealOperand X>
X adaptive_avg_pool1d(const X& x, Index count) {
  if (count < 1 || x.rank() == 0 || x.size(-1) == 0)
    fail("adaptive_avg_pool1d", "cannot make ", count, " windows along the last axis of ", x.shape());
  const Index length = x.size(-1);
  checked_size("adaptive_avg_pool1d", {length, count});
  if (count == 1) return X(Unchecked{}, retype(mean(x, -1, keep_dims), x.dtype()));
  if (length % count == 0) return avg_pool1d(x, {.kernel = length / count});
  const PoolingPlan plan{length, count};
  if constexpr (detail::HasPoolingKernel<X>) return X(Unchecked{}, detail::Pooling<OperandOf<X>>::of(x, plan));
  else return detail::mean_of_gathered_windows(x, plan);
}

}  // namespace pullback
