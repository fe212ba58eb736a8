// What a backend must supply. Everything else is defined in terms of these primitives, and a backend may add a fused
// kernel for any op. Arguments are checked before they get here, except for the values of indices.
#pragma once

#include <array>
#include <pullback/core/layout.hpp>
#include <pullback/core/random.hpp>
#include <pullback/core/storage.hpp>

namespace pullback {

struct Cpu;

/// Specialised for each backend. One with an `is_device` member runs only functors that are PULLBACK_HOST_DEVICE.
template <class B>
struct BackendTraits;

/// A backend accelerates an op by specialising this for the op's plan: the plain description of one call, which
/// backend/plans/ declares. The specialisation has a static `forward<W>`, `backward<W>` and `tangent<W>`, as far as the
/// plan has a `Forward`, `Backward` and `Tangent` to give their types.
template <class Plan, class B>
struct Fused;

template <class Plan, class B>
concept HasFused = requires { sizeof(Fused<Plan, B>); };

enum class Reduction : std::uint8_t { Sum, Max, Min };

/// Which side of a grouped product has one matrix per group. `rows(g)` are the rows that belong to group g.
enum class GroupedProduct : std::uint8_t {
  Project,  // c[rows(g)] = a[rows(g)] b[g]       a [M,K], b [G,K,N], c [M,N]
  Outer     // c[g] = a[rows(g)]^T b[rows(g)]     a [M,K], b [M,N], c [G,K,N]
};

/// Rows by group, in dense int32 arrays: group g has the rows order[offsets[g]] to order[offsets[g + 1] - 1].
struct GroupsView {
  View offsets;  // [G + 1]
  View order;    // [M]; absent if the rows are in group order already
};

namespace detail {
struct Identity {
  template <class X>
  PULLBACK_HOST_DEVICE X operator()(X x) const {
    return x;
  }
};
}  // namespace detail

/// `W` is the type that a primitive computes in. Its views may hold any real type, and have any strides.
template <class B, class W = float, class Traits = BackendTraits<B>>
concept Backend =
    requires(View in, View out, std::size_t bytes, void* host, std::array<View, 1> views, int axis, RandomKey key,
             GroupedProduct product, GroupsView groups, std::string_view op, bool descending, Index first) {
      { Traits::name } -> std::convertible_to<const char*>;
      { Traits::allocate(bytes) } -> std::same_as<Counted<Storage>>;

      // Between the host and a row-major view.
      Traits::upload(host, out);
      Traits::download(in, host);
      // Repeats one host element of the view's type.
      Traits::fill(host, out);
      // Broadcasts and converts.
      Traits::copy(in, out);
      // Element i of a row-major view gets a number in [0, 1) from the key's word i, or for double, its i-th two.
      Traits::template random_uniform<W>(key, out);

      // Calls a functor on broadcast inputs. It returns a value, or an array of one per output. Outputs may be absent,
      // and may be the very views that are inputs.
      Traits::template elementwise<W>(detail::Identity{}, views, views);
      // Over the axes where `out`, of the same rank, has size 1. `in` is not empty. Max and Min pass NaN on.
      Traits::template reduce<W, Reduction::Sum>(in, out);
      // Running sums.
      Traits::template scan<W>(in, axis, out);

      // out [...,M,N] = a [...,M,K] b [...,K,N] + an optional bias [N]. In place of W, these two take any real type T:
      // factors may be rounded to it, and sums are in Work<T>.
      Traits::template matmul<W>(in, in, in, out);
      Traits::template grouped_matmul<W>(product, in, in, groups, out);
      // Groups row numbers by their int32 ids, in order. Throws for an id outside [first, first + G).
      Traits::group(op, in, first, groups);

      // out[..., i, ...] = in[..., index[..., i, ...], ...], and its transpose, which adds to `out` in index order.
      // Both throw for an index out of range.
      Traits::gather(op, in, axis, in, out);
      Traits::template scatter_add<W>(op, in, axis, in, out);
      // The int32 positions of the first out.size(axis) elements in stable sorted order. NaN is the greatest value.
      Traits::template argsort<W>(in, axis, descending, out);
    };

}  // namespace pullback
