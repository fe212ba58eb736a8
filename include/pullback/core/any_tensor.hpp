// A handle to a tensor of any element type and backend: what tapes, gradients and parameter lists hold.
#pragma once

#include <pullback/core/journal.hpp>
#include <pullback/core/layout.hpp>
#include <pullback/core/storage.hpp>

namespace pullback {

class AnyTensor;

namespace detail {

struct Tangent;

/// What the copies of one tensor share.
struct Body {
  Body(const Layout& its_layout, Counted<Storage>&& its_storage, std::byte* first, const char* its_backend,
       DType its_type)
      : layout(its_layout), storage(std::move(its_storage)), data(first), backend(its_backend), type(its_type) {}

  Layout layout;
  Counted<Storage> storage;
  std::byte* data;
  const char* backend;
  DType type;
  bool requires_grad = false;
  std::atomic<int> references{1};
  TensorId id = new_id();
  const void* library = &unclaimed_id;  // differs only if a process holds two copies of the library's globals

  // Written once, while the op that made this tensor is being recorded.
  std::uint64_t recorded_on = 0;   // the serial number of the outermost level that recorded it
  const void* recorder = nullptr;  // that level's thread
  std::int32_t slot = 0;           // its place on that level, if that is a tape
  std::uint32_t inner_reach = 0;   // the innermost such level's serial number less `recorded_on`; it saturates
  Counted<Tangent> tangents{};

  static void destroy(Body* body) {
    body->~Body();
    pool_free(body, sizeof(Body));
  }
};

/// One link in the list of a tensor's tangents, of which it has one for each forward-mode level that reached it.
struct Tangent {
  std::uint64_t level = 0;
  Counted<Body> value;
  Counted<Tangent> next;
  std::atomic<int> references{1};

  static void destroy(Tangent* tangent) {
    tangent->~Tangent();
    pool_free(tangent, sizeof(Tangent));
  }
};

[[noreturn, gnu::cold]] PULLBACK_NOINLINE inline void fail_stale(std::string_view op, const Shape& shape) {
  fail(op, "a tensor of shape ", shape, " that was saved for backward has been written to since; ",
       "call backward before assigning to it, taking its non-const data() or stepping the optimizer");
}

struct HandleCensus;
PULLBACK_SHARED inline constinit thread_local HandleCensus* current_census = nullptr;

/// Lists the memory behind each handle that is copied in its scope: copying any struct shows what it keeps alive.
struct HandleCensus {
  mutable PoolVector<const Storage*> storages;

  HandleCensus() { current_census = this; }
  HandleCensus(const HandleCensus&) = delete;
  HandleCensus& operator=(const HandleCensus&) = delete;
  ~HandleCensus() { current_census = nullptr; }

  [[gnu::cold]] PULLBACK_NOINLINE void note(const Body* body) const {
    if (body != nullptr) storages.push_back(body->storage.get());
  }
};

}  // namespace detail

/// Copies share data and identity. A default-constructed handle is undefined: it stands for an absent tensor.
class AnyTensor {
 public:
  AnyTensor() = default;
  PULLBACK_NOINLINE AnyTensor(const AnyTensor& other) : body_(other.body_) {
    if (detail::current_census != nullptr) detail::current_census->note(body_.get());
  }
  AnyTensor(AnyTensor&&) noexcept = default;
  PULLBACK_NOINLINE AnyTensor& operator=(const AnyTensor&) = default;
  AnyTensor& operator=(AnyTensor&&) noexcept = default;
  ~AnyTensor() = default;
  explicit AnyTensor(Counted<detail::Body> body) : body_(std::move(body)) {}

  /// A tensor with a new identity over `storage`, whose first element is at `data`.
  PULLBACK_NOINLINE AnyTensor(Counted<Storage> storage, std::byte* data, const Layout& layout, DType type,
                              const char* backend)
      : body_(new(detail::pool_allocate(sizeof(detail::Body)))
                  detail::Body(layout, std::move(storage), data, backend, type)) {}

  bool defined() const { return body_.get() != nullptr; }
  TensorId id() const { return body().id; }
  DType dtype() const { return body().type; }
  std::string_view backend() const { return body().backend; }  // its BackendTraits' name
  const Layout& layout() const { return body().layout; }
  const Shape& shape() const { return layout().shape; }
  const Dims& strides() const { return layout().strides; }
  int rank() const { return shape().size(); }
  PULLBACK_NOINLINE Index size() const { return shape().product(); }
  Index size(Index axis) const { return shape()[checked_axis("size", axis, shape())]; }
  PULLBACK_NOINLINE bool is_contiguous() const { return layout().is_row_major(); }
  bool requires_grad() const { return body().requires_grad; }

  /// Makes this a leaf that tapes track, or freezes it again.
  void set_requires_grad(bool required = true) const {
    if (required && !is_real(dtype())) fail("set_requires_grad", "a tensor of ", dtype(), " has no gradient");
    body().requires_grad = required;
  }

  /// The elements, for a kernel to read, or to fill if this tensor is new. An undefined tensor gives an absent View.
  PULLBACK_INLINE View view() const {
    if (!defined()) return {};
    note_read();
    return {body_->data, body_->type, &body_->layout};
  }

  /// The elements, for a kernel to change: whatever saved this tensor will refuse to use it.
  PULLBACK_NOINLINE View view_for_writing() const {
    const View elements = view();
    body().storage->version.fetch_add(1, std::memory_order_relaxed);
    return elements;
  }

  /// Tells the checkpoint that is running, if any, that its function depends on this tensor.
  PULLBACK_INLINE void note_read() const {
    if (detail::current_run != nullptr) [[unlikely]]
      tell_current_run();
  }

  std::uint64_t version() const { return body().storage->version.load(std::memory_order_relaxed); }

  /// Whether no other handle, view or owner can see these elements.
  PULLBACK_NOINLINE bool is_exclusive() const {
    return body_.is_unique() && body_->storage.is_unique() && !body_->storage->is_borrowed && !layout().repeats();
  }

  bool may_overlap(const AnyTensor& other) const {
    const Storage& mine = *body().storage.get();
    const Storage& theirs = *other.body().storage.get();
    return &mine == &theirs || mine.is_borrowed || theirs.is_borrowed;
  }

  /// The same memory under a new identity and layout, starting `offset` elements in. Never recorded.
  PULLBACK_NOINLINE AnyTensor aliased(const Layout& layout, Index offset = 0) const {
    const detail::Body& source = body();
    std::byte* first = layout.shape.product() == 0 ? source.data : view().at(offset);
    return {source.storage, first, layout, source.type, source.backend};
  }

  detail::Body& body() const {
    if (!defined()) fail_undefined();
    return *body_.get();
  }
  const Counted<detail::Body>& shared_body() const { return body_; }

 private:
  [[gnu::cold]] PULLBACK_NOINLINE void tell_current_run() const { detail::current_run->read(id(), version(), shape()); }
  [[noreturn, gnu::cold]] PULLBACK_NOINLINE static void fail_undefined() {
    fail("tensor", "this tensor is undefined: it was default-constructed or moved from");
  }

  Counted<detail::Body> body_;
};

/// A tensor kept for a backward pass, which refuses to be read once something has written to it.
template <std::derived_from<AnyTensor> X>
class Saved {
 public:
  Saved() = default;
  Saved(const X& tensor) : tensor_(tensor), version_(tensor.defined() ? tensor.version() : 0) {}

  /// Whether there is a tensor, and nothing has written to it.
  bool is_intact() const { return tensor_.defined() && tensor_.version() == version_; }

  const X& get(std::string_view op) const {
    if (tensor_.defined() && tensor_.version() != version_) detail::fail_stale(op, tensor_.shape());
    return tensor_;
  }

 private:
  X tensor_;
  std::uint64_t version_ = 0;
};

}  // namespace pullback
