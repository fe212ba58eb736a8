// Forward mode. A tangent hangs on its tensor and is freed with it, so a sweep keeps no list.
#pragma once

#include <pullback/core/tensor.hpp>

namespace pullback::detail {

class Sweep final : public Level {
 public:
  Sweep() : Level(Mode::Forward) {}

  bool tracks(const AnyTensor& x) const override { return link_of(x)->get() != nullptr; }

  /// Undefined if `x` is, or if its tangent is zero.
  AnyTensor tangent_of(const AnyTensor& x) const {
    return x.defined() && tracks(x) ? AnyTensor((*link_of(x))->value) : AnyTensor();
  }

  /// `x` is new: no other thread can see it yet.
  PULLBACK_NOINLINE void attach(std::string_view op, const AnyTensor& x, const AnyTensor& tangent) const {
    if (!tangent.defined()) return;
    if (tangent.shape() != x.shape())
      fail(op, "a tensor of shape ", x.shape(), " cannot have a tangent of shape ", tangent.shape());
    claim(x);
    *link_of(x) = Counted(new (pool_allocate(sizeof(Tangent))) Tangent{serial(), tangent.shared_body(), {}});
  }

  /// Takes the tangent off `x`, so that a result which outlives the sweep does not keep it alive.
  AnyTensor take_tangent(const AnyTensor& x) const {
    AnyTensor tangent = tangent_of(x);
    if (tangent.defined()) *link_of(x) = (*link_of(x))->next;
    return tangent;
  }

 private:
  /// The link in x's list that holds this sweep's tangent, or else the empty one at its end.
  Counted<Tangent>* link_of(const AnyTensor& x) const {
    Counted<Tangent>* link = &x.body().tangents;
    while (link->get() != nullptr && (*link)->level != serial()) link = &(*link)->next;
    return link;
  }
};

}  // namespace pullback::detail
