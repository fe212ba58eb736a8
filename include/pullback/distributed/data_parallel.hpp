// Data parallelism: every rank runs the model on its own part of the batch, and all take the same step.
#pragma once

#include <pullback/distributed/buckets.hpp>
#include <pullback/distributed/expert_parallel.hpp>
#include <pullback/optim/clip.hpp>
#include <unordered_map>

namespace pullback::distributed {

struct DataParallelOptions {
  Index bucket_bytes = Index{4} << 20;  // gradients are sent in groups of at least this much
};

namespace detail {

/// The ids of the tensors that require a gradient, a tied one's at each of its places. It makes no heap allocation.
template <Module M>
PoolVector<TensorId> trained_ids(M& model) {
  PoolVector<TensorId> ids;
  for_each_part<NoPath>(model, [&]<class X>(NoPath, [[maybe_unused]] const X& part) {
    if constexpr (AnyOperand<X>) {
      if (part.requires_grad()) ids.push_back(part.id());
    }
  });
  return ids;
}

}  // namespace detail

class DataParallel {
 public:
  /// Throws on every rank if their models differ. Then gives all of them rank 0's values. The model must outlive this,
  /// and keep the same parameters.
  template <Module M>
  DataParallel(const Communicator& ranks, M& model, const DataParallelOptions& options = {})
      : ranks_(ranks),
        options_(options),
        list_parameters_([&model] { return parameters(model); }),
        list_trained_ids_([&model] { return detail::trained_ids(model); }) {
    detail::for_each_experts(model, [&](const std::string& /*path*/, const auto& experts) {
      for (const NamedTensor& x : experts.exchange ? state(experts) : NamedTensors()) shards_.push_back(x);
    });
    require_same("DataParallel", state(model));
    for (const NamedTensor& x : parameters_) (is_shard(x) ? sharded_ : replicated_).push_back(x);
    for (const NamedTensor& x : state(model))
      if (!is_shard(x)) copy_from_root(x.tensor, x.tensor);
  }

  /// In place of `tape.backward(loss)`. If `loss` is a mean over `count` tokens or examples, which may be none, then
  /// these are the gradients of the mean over all the ranks' together.
  template <RealOperand X>
  Gradients backward(Tape& tape, const X& loss, double count = 1) {
    using W = typename X::WorkType;
    const double share = weigh(static_cast<double>(cast<W>(detach(loss)).item()), count);
    detail::Buckets buckets(ranks_.background(), replicated_, options_.bucket_bytes);
    const BackwardOptions options{
        .on_ready = [&](TensorId id, const AnyTensor& gradient) { buckets.add(id, gradient); }};
    // A mean over nothing may be NaN, or not recorded at all, but this rank's experts still serve the others.
    if (count == 0) return finish(buckets, tape.backward_without_loss(options));
    return finish(buckets, tape.backward(loss, WorkTensor<X>::full(loss.shape(), static_cast<W>(share)), options));
  }

  /// The mean loss over all ranks, in the last `backward`.
  double loss() const { return loss_; }

  /// Sums gradients that each rank has accumulated over several backward passes of its own.
  Gradients sum(Gradients gradients) const {
    begin("sum");
    detail::Buckets buckets(ranks_.background(), replicated_, options_.bucket_bytes);
    for (const auto& [id, gradient] : gradients) buckets.add(id, gradient);
    return finish(buckets, std::move(gradients));
  }

  /// For saving `state(model)` or `state(optimizer)`: on rank 0, the tensors that one process alone would have.
  NamedTensors gather(NamedTensors tensors) const {
    require_same("gather", tensors);
    for (NamedTensor& x : tensors)
      if (is_shard(x)) x.tensor = send_rows(x.tensor, to_root(x.tensor.size(0)));
    return tensors;
  }

  /// For resuming: overwrites every rank's `tensors` from rank 0's `whole`, which is what `gather` gave, loaded into.
  void scatter(const NamedTensors& whole, const NamedTensors& tensors) const {
    require_same("scatter", tensors);
    if (whole.size() != tensors.size()) fail("scatter", "got ", whole.size(), " whole tensors for ", tensors.size());
    for (std::size_t i = 0; i < tensors.size(); ++i) {
      const AnyTensor& source = whole[i].tensor;
      if (is_shard(tensors[i]))
        overwrite(tensors[i], send_rows(source, detail::even_counts("scatter", ranks_, source.shape())));
      else copy_from_root(source, tensors[i]);
    }
  }

 private:
  /// A shard, or an optimizer's state for one, which has its shape and is named after it.
  bool is_shard(const NamedTensor& x) const {
    return std::ranges::any_of(shards_, [&](const NamedTensor& shard) {
      return x.tensor.id() == shard.tensor.id() ||
             (x.tensor.shape() == shard.tensor.shape() && is_named(x, shard.name));
    });
  }

  void begin(std::string_view call) const {
    if (list_trained_ids_() != trained_ids_) require_same_parameters();
    ranks_.require_same("DataParallel", call);
  }

  /// A parameter that came later would never be summed, and the replicas would drift apart.
  void require_same_parameters() const {
    const NamedTensors now = list_parameters_();
    const auto id = [](const NamedTensor& x) { return x.tensor.id(); };
    const auto [added, removed] = std::ranges::mismatch(now, parameters_, {}, id, id);
    if (added != now.end() || removed != parameters_.end())
      fail("DataParallel", "the model's parameters have changed at '", (added != now.end() ? added : removed)->name,
           "'; make a new DataParallel after freezing, unfreezing, adapting or sharding");
  }

  void require_same(std::string_view op, const NamedTensors& tensors) const {
    std::string list = detail::join({"buckets of ", options_.bucket_bytes, " bytes\n"});
    std::unordered_map<TensorId, std::string> first_names;
    for (const NamedTensor& x : tensors) {
      if (x.tensor.backend() != BackendTraits<Cpu>::name)
        fail(op, "works on the CPU, but '", x.name, "' is on ", x.tensor.backend());
      const auto [first, is_new] = first_names.try_emplace(x.tensor.id(), x.name);
      list +=
          detail::join({x.name, " ", x.tensor.dtype(), is_shard(x) ? x.tensor.shape().with(0, -1) : x.tensor.shape(),
                        x.tensor.requires_grad() ? "" : " frozen", is_new ? "" : " tied to " + first->second, "\n"});
    }
    ranks_.require_same(op, list);
  }

  /// This rank's share of the mean.
  double weigh(double loss, double count) {
    if (!(count >= 0) || std::isinf(count))
      fail("DataParallel", "the count must be finite and not negative, but is ", count);
    begin("backward");
    std::array totals{count, count > 0 ? count * loss : 0};
    ranks_.sum(totals);
    loss_ = totals[0] > 0 ? totals[1] / totals[0] : 0;
    return count > 0 ? count / totals[0] : 0;
  }

  Gradients finish(detail::Buckets& buckets, Gradients gradients) const {
    buckets.finish(gradients);
    // A shard's gradient holds every rank's tokens already. Clipping needs the norm of all its shards together.
    PoolVector<AnyTensor> shards;
    for (const NamedTensor& x : sharded_)
      shards.push_back(gradients.contains(x)
                           ? pullback::detail::row_major_as<Cpu>(*gradients.find(x), work_type(x.tensor.dtype()))
                           : Tensor<>::zeros({0}));
    PoolVector<double> norms(shards.size());
    pullback::detail::find_norms<Cpu>(shards, norms.data());
    for (double& norm : norms) norm *= norm;
    ranks_.sum(norms);
    for (std::size_t i = 0; i < norms.size(); ++i) gradients.set_whole_norm(sharded_[i], std::sqrt(norms[i]));
    return gradients;
  }

  RowCounts to_root(Index rows) const {
    RowCounts counts(to_size(ranks_.size()));
    counts[0] = rows;
    return counts;
  }

  AnyTensor send_rows(const AnyTensor& x, const RowCounts& counts) const {
    const NoGrad never_recorded;
    return pullback::detail::with_real<Cpu>(
        x, [&](const auto& rows) -> AnyTensor { return all_to_all(ranks_, rows, counts).rows; });
  }

  void copy_from_root(const AnyTensor& source, const AnyTensor& target) const {
    const AnyTensor dense = Operand<float>::empty(target.shape(), target.dtype());
    if (ranks_.rank() == 0) overwrite(dense, source);
    ranks_.channel().broadcast(detail::bytes_of(dense), 0);
    overwrite(target, dense);
  }

  static void overwrite(const AnyTensor& target, const AnyTensor& source) {
    if (source.shape() != target.shape())
      fail("scatter", "a tensor of shape ", source.shape(), " does not fit ", target.shape());
    BackendTraits<Cpu>::copy(source.view(), target.view_for_writing());
  }

  Communicator ranks_;
  DataParallelOptions options_;
  std::function<NamedTensors()> list_parameters_;
  std::function<PoolVector<TensorId>()> list_trained_ids_;
  NamedTensors parameters_ = list_parameters_();
  PoolVector<TensorId> trained_ids_ = list_trained_ids_();
  NamedTensors shards_;  // under their names within their layers
  NamedTensors replicated_, sharded_;
  double loss_ = 0;
};

}  // namespace pullback::distributed
