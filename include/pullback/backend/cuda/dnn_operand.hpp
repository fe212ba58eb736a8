// Views as cuDNN's arrays.
#pragma once

#include <pullback/backend/cuda/backend.hpp>

namespace pullback::cuda {

/// An argument of cuDNN's: the view itself if that will do, or else a copy.
class DnnOperand {
 public:
  /// `wanted` has no gaps. It is the copy's layout, and the only one that will do unless `takes_own_layout`.
  DnnOperand(View view, DType type, const Layout& wanted, bool takes_own_layout = false)
      : view_(view), type_(type), layout_(wanted) {
    is_in_place_ = view && view.type == type && reinterpret_cast<std::uintptr_t>(view.data) % dnn_alignment == 0;
    for (int axis = 0; is_in_place_ && !takes_own_layout && axis < view.rank(); ++axis)
      is_in_place_ = view.size(axis) == 1 || view.stride(axis) == wanted.strides[axis];
    for (int axis = 0; is_in_place_ && axis < view.rank(); ++axis)
      if (view.size(axis) > 1) layout_.strides[axis] = view.stride(axis);
  }

  DType type() const { return type_; }
  const Layout& layout() const { return layout_; }

  /// The elements, to be written. `finish` brings them to the view, if there is one.
  View output() {
    if (!is_in_place_ && !room_) room_.emplace(layout_.shape, type_);
    return with_layout(is_in_place_ ? view_ : room_->view(), layout_);
  }
  void finish() {
    if (view_ && !is_in_place_) copy(output(), view_);
  }

  /// The elements, to be read.
  View input() {
    if (!is_in_place_) copy(view_, output());
    return output();
  }

 private:
  View view_;
  DType type_;
  Layout layout_;
  bool is_in_place_;
  std::optional<Buffer> room_;
};

/// cuDNN's kernels hold sizes and offsets in 32 bits.
inline bool is_within_dnn_range(const Layout& layout) {
  Index span = 1;
  for (int axis = 0; axis < layout.shape.size(); ++axis) span += (layout.shape[axis] - 1) * layout.strides[axis];
  return std::in_range<std::int32_t>(span);
}

}  // namespace pullback::cuda
