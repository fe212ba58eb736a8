// train_lm as an MPI job.
#pragma once

#include <examples/train_lm/ranks.hpp>
#include <pullback/distributed/data_parallel.hpp>

namespace train_lm {

class MpiRanks final : public Ranks<pb::Cpu> {
 public:
  explicit MpiRanks(bool shards_experts) : shards_experts_(shards_experts) {}

  int rank() const { return world_.rank(); }
  int count() const override { return world_.size(); }
  bool is_leader() const override { return rank() == 0; }

  std::span<const Index> share_of(std::span<const Index> batch) const override {
    const auto [first, size] = world_.share_of(std::ssize(batch));
    return batch.subspan(pb::to_size(first), pb::to_size(size));
  }

  bool any(bool flag) const override {
    std::array votes{flag ? 1.0 : 0.0};
    world_.sum(votes);
    return votes[0] > 0;
  }

  void spread(models::Lfm2Moe<>& model, const std::string& description) override {
    world_.require_same("the run", description + (shards_experts_ ? "--expert-parallel" : "no --expert-parallel"));
    if (shards_experts_) pb::distributed::shard_experts(world_, model);
    replicas_ = std::make_unique<pb::distributed::DataParallel>(world_, model);
  }
  void collect(models::Lfm2Moe<>& model) override { pb::distributed::gather_experts(world_, model); }

  Step backward(pb::Tape& tape, const pb::Tensor<>& loss, Index sequences) override {
    return {replicas_->backward(tape, loss, static_cast<double>(sequences)), replicas_->loss()};
  }

  pb::NamedTensors gather(const pb::NamedTensors& tensors) const override { return replicas_->gather(tensors); }
  void scatter(const pb::NamedTensors& whole, const pb::NamedTensors& tensors) const override {
    replicas_->scatter(whole, tensors);
  }

 private:
  pb::distributed::Communicator world_;
  bool shards_experts_;
  std::unique_ptr<pb::distributed::DataParallel> replicas_;
};

}  // namespace train_lm
