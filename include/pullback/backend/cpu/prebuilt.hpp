// The way into the kernels of pullback::compiled. Each has a slot, which src/ fills on first use with the build that
// suits the CPU. The linker matches the two sides' slots by name and signature.
#pragma once

#include <pullback/backend/cpu/functor_loop.hpp>
#include <pullback/backend/plans/attention.hpp>
#include <pullback/backend/plans/channel_norm.hpp>
#include <pullback/backend/plans/conv1d.hpp>
#include <pullback/backend/plans/edge_attention.hpp>
#include <pullback/backend/plans/experts.hpp>
#include <pullback/backend/plans/norm.hpp>
#include <pullback/backend/plans/pooling.hpp>
#include <pullback/backend/plans/rope.hpp>
#include <pullback/backend/plans/softmax.hpp>
#include <pullback/backend/plans/update.hpp>
#include <pullback/core/backend.hpp>

namespace pullback::cpu {

// Both are hidden, so that each shared library which links pullback::compiled fills slots of its own.
__attribute__((visibility("hidden"))) void load_kernels();
template <class Function, class... Key>
__attribute__((visibility("hidden"), abi_tag("shared"))) inline constinit Function* slot = nullptr;

/// A kernel of type `Function`, which `Key` tells from others of that type.
template <class Function, class... Key>
struct Prebuilt;

template <class Result, class... Arguments, class... Key>
struct Prebuilt<Result(Arguments...), Key...> {
  using Function = Result(Arguments...);

  void set(Function* kernel) const { slot<Function, Key...> = kernel; }

  /// Null if the library does not have it.
  static Function* get() {
    load_kernels();
    return slot<Function, Key...>;
  }

  Result operator()(Arguments... arguments) const {
    Function* const kernel = get();
    if (kernel == nullptr) fail("pullback::compiled", "a kernel is missing: the library was built from other headers");
    return kernel(arguments...);
  }
};

template <class W, class F, std::size_t Inputs, std::size_t Outputs>
using PrebuiltLoop = Prebuilt<std::remove_pointer_t<FunctorLoop<W>>, F, std::index_sequence<Inputs, Outputs>>;

/// The members of Kernels. Each has a signature of its own.
struct PrebuiltKernels {
  static constexpr bool are_prebuilt = true;
  static constexpr Prebuilt<const char*()> instruction_set{};

  static constexpr Prebuilt<void(View, View)> copy{};
  template <Wide W>
  static constexpr Prebuilt<void(RandomKey, View), W> random_uniform{};
  template <Element W, Reduction Kind>
  static constexpr Prebuilt<void(View, View), W, std::integral_constant<Reduction, Kind>> reduce{};
  template <Element W>
  static constexpr Prebuilt<void(View, int, View), W> scan{};
  template <Real T>
  static constexpr Prebuilt<void(View, View, View, View), T> matmul{};
  template <Real T>
  static constexpr Prebuilt<void(GroupedProduct, View, View, GroupsView, View), T> grouped_matmul{};
  static constexpr Prebuilt<void(std::string_view, View, Index, GroupsView)> group{};
  static constexpr Prebuilt<void(std::string_view, View, int, View, View)> gather{};
  template <Element W>
  static constexpr Prebuilt<void(std::string_view, View, int, View, View), W> scatter_add{};
  template <Element W>
  static constexpr Prebuilt<void(View, int, bool, View), W> argsort{};

  /// A user's own functor is compiled here, with the user's flags.
  template <Element W, class F, std::size_t Inputs, std::size_t Outputs>
  static FunctorLoop<W> loop_of() {
    const FunctorLoop<W> built_in = PrebuiltLoop<W, F, Inputs, Outputs>::get();
    return built_in != nullptr ? built_in : functor_loop<W, F, Inputs, Outputs>;
  }
  template <Element W>
  static constexpr Prebuilt<void(FunctorLoop<W>, const void*, std::span<const View>, std::span<const View>)> run_loop{};

  template <Wide W>
  static constexpr Prebuilt<void(std::span<const View>, W, double*)> norms{};
  static constexpr Prebuilt<void(FunctorLoop<float>, FunctorLoop<double>, std::span<const AnyUpdate>)> update{};
};

template <class... Plans>
struct PlanList {
  template <class Plan>
  static constexpr bool has = (std::same_as<Plan, Plans> || ...);
};

using PrebuiltPlans = PlanList<AttentionPlan, ChannelNormPlan, CombinePlan, Conv1dPlan, CrossEntropyPlan,
                               EdgeAttentionPlan, ExpertProjectionPlan, NormPlan<false>, NormPlan<true>, PoolingPlan,
                               RopePlan, SoftmaxPlan, SwiGluExpertsPlan>;

/// The members of Fused<Plan, Cpu>. `P` puts off naming a pass that the plan may not have.
template <class Plan>
struct PrebuiltFused {
  template <Wide W, class P = Plan>
  static constexpr Prebuilt<typename P::Forward, W, std::integral_constant<char, 'f'>> forward{};
  template <Wide W, class P = Plan>
  static constexpr Prebuilt<typename P::Backward, W, std::integral_constant<char, 'b'>> backward{};
  template <Wide W, class P = Plan>
  static constexpr Prebuilt<typename P::Tangent, W, std::integral_constant<char, 't'>> tangent{};
};

}  // namespace pullback::cpu
