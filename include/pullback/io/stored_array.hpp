// An array of numbers inside a file, and the way between it and a tensor. Every format reads and writes through this.
#pragma once

#include <bit>
#include <iomanip>
#include <memory>
#include <pullback/backend/cpu/backend.hpp>
#include <pullback/core/tensor.hpp>
#include <pullback/io/file.hpp>

namespace pullback::io {

static_assert(std::endian::native == std::endian::little, "pullback/io needs a little-endian machine");

/// A type of element in a file.
struct StoredType {
  std::string_view name;  // as safetensors spells it
  char kind;              // as NumPy spells it: b, i, u or f; 0 if NumPy lacks the type
  int bits;
  std::optional<DType> native = {};

  bool is_whole() const { return kind == 'b' || kind == 'i' || kind == 'u'; }
  bool is_readable() const { return is_whole() || native.has_value(); }
  Index bytes() const { return bits / 8; }
};

/// Those that cannot be read are here so that the other tensors of their files can.
inline constexpr std::array<StoredType, 22> stored_types{{
    {"F32", 'f', 32, DType::Float32},
    {"F64", 'f', 64, DType::Float64},
    {"BF16", 0, 16, DType::BFloat16},
    {"F16", 'f', 16, DType::Float16},
    {"I32", 'i', 32, DType::Int32},
    {"I64", 'i', 64, DType::Int64},
    {"BOOL", 'b', 8, DType::Bool},
    {"I8", 'i', 8},
    {"I16", 'i', 16},
    {"U8", 'u', 8},
    {"U16", 'u', 16},
    {"U32", 'u', 32},
    {"U64", 'u', 64},
    {"F4", 0, 4},
    {"F6_E2M3", 0, 6},
    {"F6_E3M2", 0, 6},
    {"F8_E4M3", 0, 8},
    {"F8_E4M3FNUZ", 0, 8},
    {"F8_E5M2", 0, 8},
    {"F8_E5M2FNUZ", 0, 8},
    {"F8_E8M0", 0, 8},
    {"C64", 0, 64},
}};

inline const StoredType& stored_type(DType type) { return *std::ranges::find(stored_types, type, &StoredType::native); }

/// Calls `f(I{})` with the C++ type of a whole `type`. A bool is a byte, as a file may hold any value there.
template <class F>
void with_whole(const StoredType& type, const F& f) {
  const auto either = [&]<class I>(I) { type.kind == 'i' ? f(I{}) : f(std::make_unsigned_t<I>{}); };
  switch (type.bits) {
    case 8: return either(std::int8_t{});
    case 16: return either(std::int16_t{});
    case 32: return either(std::int32_t{});
    default: return either(std::int64_t{});
  }
}

/// The sizes of a shape in a file, which the library can hold. `what` names its array.
inline Shape checked_shape(const InputFile& file, std::string_view what, const std::vector<std::uint64_t>& sizes) {
  if (sizes.size() > max_rank) file.reject(what, " has ", sizes.size(), " axes, but a tensor has at most ", max_rank);
  try {
    checked_size("shape", sizes);
  } catch (const Error&) {
    file.reject(what, " has more than 2^56 elements");
  }
  return sizes;
}

struct StoredArray {
  std::shared_ptr<const InputFile> file;
  std::string what;  // its name in messages
  const StoredType* type = nullptr;
  Shape shape;
  Index offset = 0;
  bool is_big_endian = false;

  Index bytes() const { return shape.product() * type->bits / 8; }

  /// Throws what `read` would for these values, without writing anything.
  void check_fits(DType target) const {
    if (!type->is_readable() || can_overflow(target)) read(target, nullptr);
  }

  /// Converts the elements, in the file's order, into host memory. Throws for a value that `target` cannot hold.
  PULLBACK_NOINLINE void read(DType target, std::byte* into) const {
    if (!type->is_readable()) file->reject(what, " holds ", type->name, ", which cannot be converted to ", target);
    const bool is_direct = type->native == target && !can_overflow(target) && into != nullptr;
    // A chunk that is converted stays in L2 meanwhile.
    const cpu::Chunks chunks = cpu::Chunks::balanced(shape.product(), is_direct ? 1 << 17 : 1 << 15, 64);
    const cpu::Crew crew(chunks.count(), bytes() / 2);
    const cpu::PerWorker<double> buffers(crew, is_direct ? 0 : 3 * chunks.length);
    crew.run([&](Index chunk, int worker) {
      const Index first = chunks.begin(chunk), count = chunks.size(chunk);
      const auto buffer = [&](Index i) { return reinterpret_cast<std::byte*>(buffers[worker] + i * chunks.length); };
      std::byte* const to = into != nullptr ? into + first * size_of(target) : buffer(2);
      std::byte* const raw = is_direct ? to : buffer(0);
      file->read(offset + first * type->bytes(), count * type->bytes(), raw);
      if (is_big_endian) swap_bytes(raw, count);
      if (!is_direct) convert({first, count, raw, reinterpret_cast<double*>(buffer(1)), to, target});
    });
  }

 private:
  struct Run {
    Index first, count;
    std::byte* from;
    double* wide;  // scratch
    std::byte* to;
    DType target;
  };

  /// bfloat16 has the range of float, so converting to it from float only rounds.
  bool can_overflow(DType target) const {
    if (target == DType::Bool) return true;
    if (type->native == target || target == DType::Float64) return false;
    if (is_real(target)) return target == DType::Float16 || type->native == DType::Float64;
    return !type->is_whole() || type->bytes() >= size_of(target);
  }

  void swap_bytes(std::byte* data, Index count) const {
    const auto swap_all = [&]<class U>(U (*swapped)(U)) {
      std::transform(reinterpret_cast<U*>(data), reinterpret_cast<U*>(data) + count, reinterpret_cast<U*>(data),
                     swapped);
    };
    if (type->bits == 16) swap_all(+[](std::uint16_t x) { return __builtin_bswap16(x); });
    if (type->bits == 32) swap_all(+[](std::uint32_t x) { return __builtin_bswap32(x); });
    if (type->bits == 64) swap_all(+[](std::uint64_t x) -> std::uint64_t { return __builtin_bswap64(x); });
  }

  void convert(const Run& run) const {
    const auto copy = [&](void* from, DType from_type, void* to, DType to_type) {
      const Layout layout = Layout::row_major({run.count});
      BackendTraits<Cpu>::copy({static_cast<std::byte*>(from), from_type, &layout},
                               {static_cast<std::byte*>(to), to_type, &layout});
    };
    if (type->is_whole() && !is_real(run.target)) {
      return with_whole(*type, [&]<class From>(From) {
        if (run.target == DType::Bool) narrow<From, bool>(run);
        else if (run.target == DType::Int32) narrow<From, std::int32_t>(run);
        else narrow<From, std::int64_t>(run);
      });
    }
    if (type->is_whole())
      with_whole(*type, [&]<class From>(From) { std::copy_n(reinterpret_cast<From*>(run.from), run.count, run.wide); });
    else if (can_overflow(run.target)) copy(run.from, *type->native, run.wide, DType::Float64);
    else return copy(run.from, *type->native, run.to, run.target);
    if (can_overflow(run.target)) check_wide(run);
    copy(run.wide, DType::Float64, run.to, run.target);
  }

  template <class From, class To>
  void narrow(const Run& run) const {
    const auto fits = [](From x) {
      if constexpr (std::same_as<To, bool>) return x == 0 || x == 1;
      else return std::in_range<To>(x);
    };
    const From* const from = reinterpret_cast<const From*>(run.from);
    check(run, from, fits);
    std::transform(from, from + run.count, reinterpret_cast<To*>(run.to), [](From x) { return static_cast<To>(x); });
  }

  void check_wide(const Run& run) const {
    if (is_real(run.target)) {
      // The least magnitudes that round to infinity. 16-bit types are reached by way of float, which rounds too.
      const double limit = run.target == DType::Float16    ? 0x1.ffdfffp15
                           : run.target == DType::BFloat16 ? 0x1.feffffp127
                                                           : 0x1.ffffffp127;
      return check(run, run.wide, [limit](double x) { return !(std::abs(x) >= limit) || std::isinf(x); });
    }
    const double end = run.target == DType::Bool ? 2 : run.target == DType::Int32 ? 0x1p31 : 0x1p63;
    const double begin = run.target == DType::Bool ? 0 : -end;
    check(run, run.wide, [=](double x) { return x >= begin && x < end && x == std::floor(x); });
  }

  template <class Value, class Fits>
  void check(const Run& run, const Value* values, const Fits& fits) const {
    unsigned misfits = 0;  // no early exit, so that the loop is vectorised
    for (Index i = 0; i < run.count; ++i) misfits |= fits(values[i]) ? 0U : 1U;
    if (misfits == 0) return;
    const Value* const bad = std::find_if_not(values, values + run.count, fits);
    file->reject("element ", run.first + (bad - values), " of ", what, " is ", std::setprecision(17), +*bad, ", which ",
                 run.target, " cannot hold");
  }
};

/// Files hold tensors of any type, and no step here depends on the type that arithmetic is done in.
template <class B>
using Untyped = Operand<float, B>;

inline bool is_on_host(const AnyTensor& x) { return x.backend() == BackendTraits<Cpu>::name; }

/// An untyped handle does not lead to its backend, so callers name the one that they use beside the CPU.
template <class B>
void check_backend(std::string_view op, std::string_view name, const AnyTensor& x) {
  if (!x.defined()) fail(op, "the tensor ", std::quoted(name), " is undefined");
  if (!is_on_host(x) && x.backend() != BackendTraits<B>::name)
    fail(op, "the tensor ", std::quoted(name), " is on ", x.backend(), "; give that backend as the template argument");
}

/// Overwrites `target`, of the array's shape, and counts that as a write.
template <class B>
void read_into(const StoredArray& array, const AnyTensor& target) {
  if (is_on_host(target) && target.is_contiguous()) return array.read(target.dtype(), target.view_for_writing().data);
  const auto host = Untyped<Cpu>::empty(array.shape, target.dtype());
  array.read(target.dtype(), host.view().data);
  if (is_on_host(target)) return BackendTraits<Cpu>::copy(host.view(), target.view_for_writing());
  const auto dense = Untyped<B>::empty(array.shape, target.dtype());
  BackendTraits<B>::upload(host.view().data, dense.view());
  BackendTraits<B>::copy(dense.view(), target.view_for_writing());
}

template <Element T, class B>
Tensor<T, B> read_tensor(const StoredArray& array) {
  auto x = Tensor<T, B>::empty(array.shape);
  read_into<B>(array, x);
  return x;
}

/// Appends the elements of `x` in row-major order, as `type`. Only what is not in that form already is copied.
template <class B>
void write_elements(AtomicFile& file, const AnyTensor& x, DType type) {
  AnyTensor host = x;
  if (!is_on_host(x)) {
    host = Untyped<Cpu>::empty(x.shape(), type);
    BackendTraits<B>::download(Untyped<B>(Unchecked{}, x).copied(type).view(), host.view().data);
  } else if (!x.is_contiguous() || x.dtype() != type) {
    host = Untyped<Cpu>(Unchecked{}, x).copied(type);
  }
  file.write(host.view().data, host.size() * size_of(type));
}

/// The unsigned little-endian number in `bytes`, and the reverse.
inline std::uint64_t from_little_endian(std::string_view bytes) {
  std::uint64_t value = 0;
  std::memcpy(&value, bytes.data(), bytes.size());
  return value;
}
inline std::string to_little_endian(std::uint64_t value, std::size_t bytes) {
  return {reinterpret_cast<const char*>(&value), bytes};
}

}  // namespace pullback::io
