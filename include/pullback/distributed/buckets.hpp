// Summing gradients over the ranks while backward is still producing them.
#pragma once

#include <pullback/distributed/collectives.hpp>
#include <pullback/nn/parameters.hpp>
#include <ranges>

namespace pullback::distributed::detail {

/// One backward pass's sums. Parameters are grouped into buckets from the last to the first, which is about the order
/// in which their gradients arrive, and a bucket is sent once it and all before it are full.
class Buckets {
 public:
  Buckets(Channel& channel, const NamedTensors& parameters, Index bucket_bytes) : channel_(channel) {
    for (const NamedTensor& parameter : parameters | std::views::reverse) {
      const DType type = work_type(parameter.tensor.dtype());
      if (buckets_.empty() || buckets_.back().type != type || buckets_.back().size * size_of(type) >= bucket_bytes)
        buckets_.push_back({type});
      Bucket& bucket = buckets_.back();
      places_.push_back({parameter.tensor, buckets_.size() - 1, bucket.size});
      bucket.size += round_up(parameter.tensor.size() + 1, 16);  // the extra element counts the ranks that used it
      ++bucket.missing;
    }
    std::ranges::sort(places_, {}, [](const Place& place) { return place.parameter.id(); });
    for (Bucket& bucket : buckets_) bucket.sums = Operand<float>::zeros({bucket.size}, bucket.type);
  }
  Buckets(const Buckets&) = delete;
  Buckets& operator=(const Buckets&) = delete;

  /// If an error cuts backward short, MPI may still write to the buckets that were sent, so those are never freed.
  ~Buckets() {
    for (std::size_t i = finished_; i < sent_; ++i) buckets_[i].sums.body().references.fetch_add(1);
  }

  /// A gradient that is not a parameter's is passed over.
  void add(TensorId id, const AnyTensor& gradient) {
    const auto place = std::ranges::lower_bound(places_, id, {}, [](const Place& each) { return each.parameter.id(); });
    if (place == places_.end() || place->parameter.id() != id) return;
    BackendTraits<Cpu>::copy(gradient.view(), sum_of(*place).view());
    BackendTraits<Cpu>::copy(one_.view(), users_of(*place).view());
    --buckets_[place->bucket].missing;
    while (sent_ < buckets_.size() && buckets_[sent_].missing == 0) send_next();
    for (std::size_t i = 0; i < sent_; ++i) Channel::advance(buckets_[i].pending);
  }

  /// Gives `gradients` the sum for each parameter that any rank used.
  void finish(Gradients& gradients) {
    while (sent_ < buckets_.size()) send_next();
    for (; finished_ < sent_; ++finished_) channel_.wait(buckets_[finished_].pending);
    for (const Place& place : places_) {
      const auto set = [&]<class W>(W) {
        if (Tensor<W>(users_of(place)).item() > 0)
          gradients.set(Operand<W>(Unchecked{}, place.parameter), Tensor<W>(sum_of(place)));
      };
      buckets_[place.bucket].type == DType::Float64 ? set(double{}) : set(float{});
    }
  }

 private:
  struct Bucket {
    DType type;
    Index size = 0, missing = 0;
    AnyTensor sums{};
    Channel::Pending pending{};
  };
  struct Place {
    AnyTensor parameter;
    std::size_t bucket;
    Index offset;
  };

  AnyTensor sum_of(const Place& place) const {
    return buckets_[place.bucket].sums.aliased(Layout::row_major(place.parameter.shape()), place.offset);
  }
  AnyTensor users_of(const Place& place) const {
    return buckets_[place.bucket].sums.aliased({}, place.offset + place.parameter.size());
  }

  void send_next() {
    Bucket& bucket = buckets_[sent_++];
    const auto start = [&]<class W>(W) {
      return channel_.start_reduce(std::span(bucket.sums.view().as<W>(), to_size(bucket.size)));
    };
    bucket.pending = bucket.type == DType::Float64 ? start(double{}) : start(float{});
  }

  Channel& channel_;
  PoolVector<Bucket> buckets_;
  PoolVector<Place> places_;  // by id
  std::size_t sent_ = 0, finished_ = 0;
  Tensor<float> one_ = Tensor<float>::ones({});
};

}  // namespace pullback::distributed::detail
