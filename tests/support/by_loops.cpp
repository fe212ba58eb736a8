#include <tests/support/by_loops.hpp>
#include <tests/support/check_op.hpp>

namespace testing {
namespace {

std::byte* element_at(const pb::AnyTensor& x, const pb::Dims& position) {
  pb::Index offset = 0;
  for (int axis = 0; axis < position.size(); ++axis) offset += position[axis] * x.strides()[axis];
  return x.view().at(offset);
}

}  // namespace

void for_each_position(const pb::Shape& shape, const std::function<void(const pb::Dims&)>& f) {
  pb::Dims position = pb::Dims::filled(shape.size(), 0);
  for (pb::Index left = shape.product(); left > 0; --left) {
    f(position);
    for (int axis = shape.size() - 1; axis >= 0 && ++position[axis] == shape[axis]; --axis) position[axis] = 0;
  }
}

std::size_t place_of(const pb::Dims& position, const pb::Shape& shape) {
  pb::Index place = 0;
  for (int axis = -shape.size(); axis < 0; ++axis) place = place * shape[axis] + (shape[axis] > 1 ? position[axis] : 0);
  return pb::to_size(place);
}

std::vector<double> read_by_loops(const pb::AnyTensor& x) {
  std::vector<double> values;
  for_each_position(x.shape(), [&](const pb::Dims& position) {
    values.push_back(pb::with_element(x.dtype(), [&]<class T>(T) {
      return static_cast<double>(static_cast<pb::Work<T>>(*reinterpret_cast<const T*>(element_at(x, position))));
    }));
  });
  return values;
}

pb::Shape random_shape(pb::Index rank, pb::Index largest) {
  pb::Shape shape;
  while (shape.size() < rank) shape.push_back(between(1, largest));
  return shape;
}

pb::AnyTensor scrambled(const pb::AnyTensor& x, bool may_repeat) {
  pb::Dims order;
  for (int axis = 0; axis < x.rank(); ++axis)
    order = order.inserted(between(0, 1) == 0 ? axis : between(0, axis), axis);
  pb::Layout layout{x.shape(), x.shape()};
  pb::Index room = 1, first = 0;
  for (int i = x.rank() - 1; i >= 0; --i) {
    const pb::Index axis = order[i], size = std::max<pb::Index>(x.shape()[axis], 1), style = between(0, 7);
    const pb::Index step = style == 0 ? 2 * room : room;
    layout.strides[axis] = style == 1 ? -step : style == 2 && may_repeat ? 0 : step;
    if (style == 1) first += (size - 1) * step;
    room = step * (size + (style == 3 ? 1 : 0));
  }
  pb::AnyTensor result = pb::Operand<float>::empty(pb::Shape{room}, x.dtype()).aliased(layout, first);
  for_each_position(x.shape(), [&](const pb::Dims& position) {
    std::memcpy(element_at(result, position), element_at(x, position), pb::to_size(pb::size_of(x.dtype())));
  });
  return result;
}

}  // namespace testing
