// Copies to the device that wait for nothing. cudaMemcpyAsync promises that only of pinned memory, which it reads late.
#pragma once

#include <pullback/backend/cuda/device/launch.hpp>

namespace pullback::cuda {
namespace upload_detail {

/// As much as fits in a kernel's 4 KB of arguments.
struct Parcel {
  std::array<std::byte, 4000> bytes;
  std::byte* to;

  __device__ void operator()(Index i) const { to[i] = bytes[to_size(i)]; }
};

/// A ring of pinned buffers. The host waits only if all of them hold copies that the device has yet to make.
class Staging {
 public:
  static constexpr std::size_t buffer_bytes = 256 << 10, buffers = 64;

  Staging() {
    check(cudaHostAlloc(&memory_, buffers * buffer_bytes, cudaHostAllocDefault), "cudaHostAlloc");
    for (cudaEvent_t& event : copied_)
      check(cudaEventCreateWithFlags(&event, cudaEventDisableTiming), "cudaEventCreateWithFlags");
  }

  void send(const std::byte* from, std::byte* to, std::size_t bytes) {
    const std::lock_guard lock(mutex_);
    const std::size_t place = next_++ % buffers;
    std::byte* const buffer = memory_ + place * buffer_bytes;
    check(cudaEventSynchronize(copied_[place]), "work on the device");  // at once, if it was never recorded
    std::memcpy(buffer, from, bytes);
    check(cudaMemcpyAsync(to, buffer, bytes, cudaMemcpyHostToDevice, stream()), "cudaMemcpyAsync");
    check(cudaEventRecord(copied_[place], stream()), "cudaEventRecord");
  }

 private:
  std::mutex mutex_;
  std::byte* memory_ = nullptr;
  std::array<cudaEvent_t, buffers> copied_{};
  std::size_t next_ = 0;
};

PULLBACK_SHARED inline Staging& staging() {
  static Staging* const made = new Staging;
  return *made;
}

}  // namespace upload_detail

/// `host` may change as soon as this returns. A few bytes travel as a kernel's arguments. So does everything in a
/// graph, which captures those by value.
inline void upload(const void* host, std::byte* to, std::size_t bytes) {
  using namespace upload_detail;
  const auto* const from = static_cast<const std::byte*>(host);
  Parcel parcel{};
  const bool is_staged = bytes > parcel.bytes.size() && !is_capturing();
  const std::size_t most = is_staged ? Staging::buffer_bytes : parcel.bytes.size();
  for (std::size_t first = 0; first < bytes; first += most) {
    const std::size_t count = std::min(bytes - first, most);
    if (is_staged) {
      staging().send(from + first, to + first, count);
    } else {
      std::memcpy(parcel.bytes.data(), from + first, count);
      parcel.to = to + first;
      for_each(static_cast<Index>(count), parcel);
    }
  }
}

}  // namespace pullback::cuda
