// Matrix products in which each row meets the matrix of its own group.
#pragma once

#include <limits>
#include <pullback/autodiff/primitives/arithmetic.hpp>

namespace pullback {

/// Row numbers sorted by group. Sorting once serves any number of products over the same rows.
template <class B = Cpu>
class RowGroups {
 public:
  using Ids = Tensor<std::int32_t, B>;

  /// Row i belongs to group ids[i] - first, of `count` groups. `op` is the name that errors give.
  RowGroups(const Ids& ids, Index count, Index first = 0, std::string_view op = "row_groups") {
    constexpr Index most = std::numeric_limits<std::int32_t>::max();
    if (ids.rank() != 1 || ids.size() > most)
      fail(op, "the ids must be a list of under 2^31, but their shape is ", ids.shape());
    if (count < 0 || first < 0 || count > most || first > most)
      fail(op, "cannot have ", count, " groups starting at id ", first);
    rows_ = ids.size();
    offsets_ = Ids::empty({count + 1});
    order_ = Ids::empty({rows_});
    BackendTraits<B>::group(op, ids.view(), first, view());
  }

  Index count() const { return offsets_.size() - 1; }
  Index rows() const { return rows_; }

  /// [count + 1]: where each group starts in `order()`.
  const Ids& offsets() const { return offsets_; }
  /// [rows]: the row numbers, group by group. Undefined for `sorted()` groups.
  const Ids& order() const { return order_; }

  /// The same groups, for rows that have been put in `order()`.
  RowGroups sorted() const {
    RowGroups groups = *this;
    groups.order_ = {};
    return groups;
  }

  GroupsView view() const { return {offsets_.view(), order_.view()}; }

 private:
  Index rows_ = 0;
  Ids offsets_, order_;
};

namespace detail {

/// y [M,N], x [M,K] and w [G,N,K] meet in one form, the sum of y[m,n] x[m,k] w[group(m),n,k]. Its derivative in any one
/// is a product of the other two, so these three products are each other's gradients.
enum class Factor : std::uint8_t { Y, X, W };

template <class X>
struct GroupedResult;

/// Takes the two factors other than `gives`, in the order of the enum.
template <class B>
struct GroupedMatmul {
  static constexpr std::string_view name = "grouped_matmul";
  static constexpr bool closed = true;
  RowGroups<B> groups;
  Factor gives;
  DType precision, type;
  std::string_view caller;  // the op that errors name

  template <class X>
  GroupedResult<X> forward(const X& a, const X& b) const {
    Layout right = b.layout();
    if (gives == Factor::Y)
      right = {{b.size(0), b.size(2), b.size(1)}, {b.strides()[0], b.strides()[2], b.strides()[1]}};
    const X c = X::empty(
        gives == Factor::W ? Shape{groups.count(), a.size(1), b.size(1)} : Shape{a.size(0), right.shape[2]}, type);
    with_storage<typename X::WorkType>(precision, [&]<class T>(T) {
      BackendTraits<B>::template grouped_matmul<T>(gives == Factor::W ? GroupedProduct::Outer : GroupedProduct::Project,
                                                   a.view(), {b.view().data, b.dtype(), &right}, groups.view(),
                                                   c.view());
    });
    return {c, *this, a, b};
  }
};

template <class X>
struct GroupedResult {
  using Wanted = BinaryWanted;
  using Op = GroupedMatmul<typename X::BackendType>;

  X output;
  Op op;
  Saved<X> first, second;

  BinaryBackward<X> backward(const X& dy, Wanted wanted = {}) const {
    const X &a = first.get(op.caller), &b = second.get(op.caller);
    const auto product = [&](Factor gives, const X& like, const X& left, const X& right) {
      const DType type = gives == Factor::W ? dtype_of<typename X::WorkType> : like.dtype();
      return record(Op{op.groups, gives, op.precision, type, op.caller}, left, right);
    };
    BinaryBackward<X> gradients;
    if (wanted.first)
      gradients.first = op.gives == Factor::W ? product(Factor::Y, a, b, dy)
                                              : product(op.gives == Factor::Y ? Factor::X : Factor::Y, a, dy, b);
    if (wanted.second)
      gradients.second = op.gives == Factor::Y ? product(Factor::W, b, dy, a)
                                               : product(op.gives == Factor::X ? Factor::W : Factor::X, b, a, dy);
    return gradients;
  }

  X tangent(const X& da, const X& db) const {
    return add_defined(da.defined() ? record(op, da, second.get(op.caller)) : X(),
                       db.defined() ? record(op, first.get(op.caller), db) : X());
  }
};

}  // namespace detail

/// y[m] = weight[group of m] x[m], for x [M,K] and weight [G,N,K].
template <RealOperand X>
X grouped_linear(const X& x, const RowGroups<typename X::BackendType>& groups, const OperandOf<X>& weight) {
  if (x.rank() != 2 || x.size(0) != groups.rows() || weight.rank() != 3 || weight.size(0) != groups.count() ||
      weight.size(2) != x.size(1))
    fail("grouped_linear", groups.rows(), " rows in ", groups.count(),
         " groups need input [rows,in] and weight [groups,out,in], but they are ", x.shape(), " and ", weight.shape());
  const detail::GroupedMatmul<typename X::BackendType> op{groups, detail::Factor::Y, x.dtype(), x.dtype(),
                                                          "grouped_linear"};
  return X(Unchecked{}, record(op, detail::lift<OperandOf<X>>(x), weight));
}

}  // namespace pullback
