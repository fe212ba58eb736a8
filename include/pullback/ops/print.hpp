// Tensors as text.
#pragma once

#include <pullback/autodiff/primitives.hpp>

namespace pullback {
namespace detail {

/// Lays a tensor's elements out in nested brackets and aligned columns.
template <Element W, class B>
class Table {
 public:
  /// Numbers take the precision and the notation of `format`.
  Table(const Operand<W, B>& x, const std::ostream& format) : shape_(x.shape()) {
    Operand<W, B> shown = detach(x);
    for (int axis = 0; axis < x.rank(); ++axis)
      if (is_cut(axis)) shown = concat({slice(shown, axis, 0, edge), slice(shown, axis, -edge)}, axis);
    std::ostringstream cell;
    cell.imbue(std::locale::classic());
    cell.flags((format.flags() & std::ios::floatfield) | std::ios::boolalpha | std::ios::dec);
    cell.precision(format.precision());
    for (const W value : cast<W>(shown).to_vector()) {
      cell.str("");
      value != value ? cell << "nan" : cell << value;
      width_ = std::max(width_, cells_.emplace_back(cell.str()).size());
    }
  }

  std::string text() const {
    std::string text;
    std::size_t next = 0;
    if (cells_.empty()) return "[]";
    write(text, 0, next);
    return text;
  }

 private:
  // A tensor of more than `most` elements shows only `edge` at each end of each axis.
  static constexpr Index most = 1000, edge = 3;

  bool is_cut(int axis) const { return shape_.product() > most && shape_[axis] > 2 * edge; }

  void write(std::string& text, int axis, std::size_t& next) const {
    if (axis == shape_.size()) {
      const std::string& cell = cells_[next++];
      text.append(width_ - cell.size(), ' ').append(cell);
      return;
    }
    constexpr std::size_t line_width = 100;
    const std::size_t inner_axes = to_size(shape_.size() - 1 - axis);
    const std::size_t per_line = std::max<std::size_t>(line_width / (width_ + 2), 2 * edge);
    const std::string new_line =
        ',' + std::string(std::max<std::size_t>(inner_axes, 1), '\n') + std::string(to_size(axis + 1), ' ');
    text += '[';
    for (std::size_t i = 0; i < to_size(is_cut(axis) ? 2 * edge : shape_[axis]); ++i) {
      const std::string gap = i == 0 ? "" : inner_axes > 0 || i % per_line == 0 ? new_line : ", ";
      text += is_cut(axis) && i == edge ? gap + "..." + gap : gap;
      write(text, axis + 1, next);
    }
    text += ']';
  }

  Shape shape_;
  PoolVector<std::string> cells_;
  std::size_t width_ = 0;
};

}  // namespace detail

/// The element type and the shape, then the elements, to the stream's precision and in its notation.
template <AnyOperand X>
std::ostream& operator<<(std::ostream& out, const X& x) {
  if (!x.defined()) return out << "undefined";
  const detail::Table<typename X::WorkType, typename X::BackendType> table(x, out);
  return out << detail::join({x.dtype(), x.shape(), x.rank() > 1 && x.size() > 0 ? "\n" : " ", table.text()});
}

}  // namespace pullback
