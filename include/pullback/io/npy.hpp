// NumPy's .npy format: a magic string, a version, the header's length, a Python dictionary, and the elements.
#pragma once

#include <charconv>
#include <pullback/io/stored_array.hpp>

namespace pullback {
namespace io {

inline constexpr std::string_view npy_magic = "\x93NUMPY";

/// The header of an array of numbers takes under 300 bytes. NumPy itself stops at 10,000.
inline constexpr std::uint64_t most_npy_header_bytes = 1 << 20;

/// Reads a Python literal such as {'descr': '<f4', 'fortran_order': False, 'shape': (2, 3), }.
class NpyHeader {
 public:
  std::optional<std::string> descr;
  std::optional<bool> fortran_order;
  std::optional<std::vector<std::uint64_t>> shape;

  NpyHeader(const InputFile& file, std::string_view text) : file_(&file), rest_(text) {
    items("{", "}", [&] {
      const std::string key = string();
      expect(":");
      if (key == "descr" && take("[")) file.reject("an array of records cannot be a tensor; save each field alone");
      if (key == "descr" && !descr) descr = string();
      else if (key == "fortran_order" && !fortran_order) fortran_order = boolean();
      else if (key == "shape" && !shape) shape = tuple();
      else file.reject("the header has the unknown or repeated key ", std::quoted(key));
    });
    skip_spaces();
    if (!rest_.empty()) malformed("nothing more");
    if (!descr || !fortran_order || !shape) file.reject("the header needs the keys descr, fortran_order and shape");
  }

 private:
  [[noreturn]] void malformed(std::string_view wanted) const {
    file_->reject("the header is malformed: expected ", wanted, " at ", std::quoted(rest_.substr(0, 20)));
  }

  void skip_spaces() { rest_.remove_prefix(std::min(rest_.find_first_not_of(" \t\r\n"), rest_.size())); }

  bool take(std::string_view token) {
    skip_spaces();
    if (!rest_.starts_with(token)) return false;
    rest_.remove_prefix(token.size());
    return true;
  }

  void expect(std::string_view token) {
    if (!take(token)) malformed(token);
  }

  /// Items between brackets, with commas between them and perhaps after the last.
  template <class F>
  void items(std::string_view open, std::string_view close, const F& read_item) {
    expect(open);
    while (!take(close)) {
      read_item();
      if (!take(",")) return expect(close);
    }
  }

  std::string string() {
    const char quote = take("'") ? '\'' : take("\"") ? '"' : '\0';
    const std::size_t end = rest_.find(quote);
    if (quote == '\0' || end == std::string_view::npos) malformed("a string");
    std::string text(rest_.substr(0, end));
    rest_.remove_prefix(end + 1);
    return text;
  }

  bool boolean() {
    if (take("True")) return true;
    expect("False");
    return false;
  }

  std::vector<std::uint64_t> tuple() {
    std::vector<std::uint64_t> sizes;
    items("(", ")", [&] {
      const auto [end, error] = std::from_chars(rest_.data(), rest_.data() + rest_.size(), sizes.emplace_back());
      if (error != std::errc{}) malformed("a size");
      rest_.remove_prefix(to_size(end - rest_.data()));
      take("L");  // as Python 2 wrote long integers
    });
    return sizes;
  }

  const InputFile* file_;
  std::string_view rest_;
};

inline std::string npy_code(const StoredType& type) { return type.kind + std::to_string(type.bytes()); }

/// The same memory with the axes in the opposite order, which turns Fortran's order into C's and back.
inline AnyTensor with_axes_reversed(const AnyTensor& x) {
  Layout layout = x.layout();
  std::ranges::reverse(layout.shape);
  std::ranges::reverse(layout.strides);
  return x.aliased(layout);
}

struct NpyArray {
  StoredArray array;  // row-major: under fortran_order, its shape is the header's reversed
  bool fortran_order = false;
};

inline NpyArray open_npy(const Path& path) {
  const auto file = std::make_shared<const InputFile>("load_npy", path);
  const std::string start = file->text(0, std::min<Index>(file->size(), 12));
  if (start.starts_with("PK")) file->reject("this is a zip archive, as .npz files are; unzip it for its .npy files");
  if (start.size() < 12 || !start.starts_with(npy_magic)) file->reject("this is not a .npy file");
  const int major = static_cast<unsigned char>(start[6]), minor = static_cast<unsigned char>(start[7]);
  if (major < 1 || major > 3 || minor != 0)
    file->reject("the format version is ", major, ".", minor, ", but only 1.0, 2.0 and 3.0 are known");
  const Index header_start = major == 1 ? 10 : 12;
  const std::uint64_t length = from_little_endian(start.substr(8, to_size(header_start - 8)));
  if (length > most_npy_header_bytes)
    file->reject("the header claims ", length, " bytes, but the limit is ", most_npy_header_bytes);
  const std::string text = file->text(header_start, static_cast<Index>(length));
  NpyHeader header(*file, text);

  std::string_view code = *header.descr;
  const bool is_big_endian = code.starts_with('>');
  if (code.find_first_of("<>|=") == 0) code.remove_prefix(1);
  const auto type = std::ranges::find_if(
      stored_types, [&](const StoredType& candidate) { return candidate.kind != 0 && npy_code(candidate) == code; });
  if (type == stored_types.end())
    file->reject("the elements are ", std::quoted(*header.descr),
                 ", but a tensor holds bools, integers, or floats of 2, 4 or 8 bytes");

  if (*header.fortran_order) std::ranges::reverse(*header.shape);
  const Shape shape = checked_shape(*file, "the array", *header.shape);
  StoredArray array{file, "the array", &*type, shape, header_start + std::ssize(text), is_big_endian};
  const Index present = file->size() - array.offset;
  if (present != array.bytes())
    file->reject("the header describes ", array.bytes(), " bytes of data, but ", present, " follow it: the file ",
                 present < array.bytes() ? "is cut off" : "holds more than one array");
  return {std::move(array), *header.fortran_order};
}

/// Everything before the elements, in version 1.0, which has room for any shape of ours.
inline std::string npy_preamble(DType type, bool fortran_order, const Shape& shape) {
  std::string sizes;
  for (const Index size : shape) sizes += (sizes.empty() ? "" : ", ") + std::to_string(size);
  std::string header = detail::join({"{'descr': '", size_of(type) == 1 ? "|" : "<", npy_code(stored_type(type)),
                                     "', 'fortran_order': ", fortran_order ? "True" : "False", ", 'shape': (", sizes,
                                     shape.size() == 1 ? "," : "", "), }"});
  header.resize(to_size(round_up(10 + std::ssize(header) + 1, 64) - 10), ' ');
  header.back() = '\n';
  return std::string(npy_magic) + '\1' + '\0' + to_little_endian(header.size(), 2) + header;
}

}  // namespace io

/// The array, converted to T. Throws for a value that T cannot hold. As in NumPy, a file in Fortran's order gives
/// column-major strides.
template <Element T = float, class B = Cpu>
Tensor<T, B> load_npy(const std::filesystem::path& path) {
  const io::NpyArray npy = io::open_npy(path);
  Tensor<T, B> x = io::read_tensor<T, B>(npy.array);
  return npy.fortran_order ? Tensor<T, B>(Unchecked{}, io::with_axes_reversed(x)) : x;
}

/// Saves atomically and durably. NumPy has no bfloat16, so that is stored as float, which holds it exactly.
template <Element W, class B>
void save_npy(const std::filesystem::path& path, const Operand<W, B>& x) {
  const DType type = x.dtype() == DType::BFloat16 ? DType::Float32 : x.dtype();
  const AnyTensor reversed = io::with_axes_reversed(x);
  const bool fortran_order = !x.is_contiguous() && reversed.is_contiguous();
  io::AtomicFile file("save_npy", path);
  file.write(io::npy_preamble(type, fortran_order, x.shape()));
  io::write_elements<B>(file, fortran_order ? reversed : x, type);
  file.commit();
}

}  // namespace pullback
