// The processes that share a run. This base is one process alone; mpi_ranks.hpp overrides it for a job under mpirun.
#pragma once

#include <examples/models/lfm2_moe.hpp>

namespace train_lm {

namespace pb = pullback;
using pb::Index;

/// Whether mpirun, or srun with an MPI plugin, started this process.
inline bool is_launched() {
  const auto is_set = [](const char* name) { return std::getenv(name) != nullptr; };  // NOLINT(concurrency-mt-unsafe)
  return is_set("OMPI_COMM_WORLD_SIZE") || is_set("PMIX_RANK") || is_set("PMI_SIZE");
}

template <class B>
class Ranks {
 public:
  struct Step {
    pb::Gradients gradients;
    double loss;
  };

  Ranks() = default;
  Ranks(const Ranks&) = delete;
  Ranks& operator=(const Ranks&) = delete;
  virtual ~Ranks() = default;

  virtual int count() const { return 1; }
  /// The leader alone prints, and reads and writes the run's files.
  virtual bool is_leader() const { return true; }
  virtual std::span<const Index> share_of(std::span<const Index> batch) const { return batch; }
  /// Whether the flag is set on any rank.
  virtual bool any(bool flag) const { return flag; }

  /// Before training, which needs the same `description` on every rank, and after it.
  virtual void spread(models::Lfm2Moe<B>& /*model*/, const std::string& /*description*/) {}
  virtual void collect(models::Lfm2Moe<B>& /*model*/) {}

  /// Of the mean loss over all ranks, of which this one has `sequences`.
  virtual Step backward(pb::Tape& tape, const pb::Tensor<float, B>& loss, Index /*sequences*/) {
    return {tape.backward(loss), loss.item()};
  }

  /// The leader's copy of these tensors as one process would hold them, and the way back from it.
  virtual pb::NamedTensors gather(const pb::NamedTensors& tensors) const { return tensors; }
  virtual void scatter(const pb::NamedTensors& /*whole*/, const pb::NamedTensors& /*tensors*/) const {}
};

}  // namespace train_lm
