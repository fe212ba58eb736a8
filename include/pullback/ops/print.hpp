// Tensors as text.
#pragma once

#include <pullback/autodiff/primitives.hpp>

namespace pullback {
namespace detail {

/// Lays a tensor's elements out in nested brackets and aligned columns.
class Table {
 public:
  // A tensor of more than `most` elements shows only `edge` at each end of each axis.
  static constexpr Index most = 1000, edge = 3;

  explicit Table(const Shape& shape) : shape_(shape) {}

  bool is_cut(int axis) const { return shape_.product() > most && shape_[axis] > 2 * edge; }

  void add(std::string cell) {
    width_ = std::max(width_, cell.size());
    cells_.push_back(std::move(cell));
  }

  std::string text() const {
    std::string text;
    std::size_t next = 0;
    if (cells_.empty()) return "[]";
    write(text, 0, next);
    return text;
  }

 private:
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
  std::vector<std::string> cells_;
  std::size_t width_ = 0;
};

}  // namespace detail

/// The element type and the shape, then the elements, to the stream's precision and in its notation.
template <AnyOperand X>
std::ostream& operator<<(std::ostream& out, const X& x) {
  if (!x.defined()) return out << "undefined";
  using W = typename X::WorkType;
  detail::Table table(x.shape());
  OperandOf<X> shown = detach(x);
  for (int axis = 0; axis < x.rank(); ++axis)
    if (table.is_cut(axis))
      shown = concat({slice(shown, axis, 0, detail::Table::edge), slice(shown, axis, -detail::Table::edge)}, axis);
  std::ostringstream cell;
  cell.imbue(std::locale::classic());
  cell.flags((out.flags() & std::ios::floatfield) | std::ios::boolalpha | std::ios::dec);
  cell.precision(out.precision());
  for (const W value : cast<W>(shown).to_vector()) {
    cell.str("");
    value != value ? cell << "nan" : cell << value;
    table.add(cell.str());
  }
  return out << detail::join({x.dtype(), x.shape(), x.rank() > 1 && x.size() > 0 ? "\n" : " ", table.text()});
}

}  // namespace pullback
