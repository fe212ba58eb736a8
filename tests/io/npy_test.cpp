#include <pullback/io/npy.hpp>
#include <tests/support/check.hpp>
#include <tests/support/files.hpp>

namespace testing::npy {

/// A file put together from the specification.
std::string file_of(const std::string& header, const std::string& data, char version = 1) {
  const auto length = static_cast<std::uint32_t>(header.size() + 1);
  return "\x93NUMPY" + std::string{version, 0} + bytes_of({length}).substr(0, version == 1 ? 2 : 4) + header + '\n' +
         data;
}

std::string header_of(const std::string& descr, const std::string& shape, const std::string& fortran = "False") {
  return "{'descr': '" + descr + "', 'fortran_order': " + fortran + ", 'shape': (" + shape + "), }";
}

template <class T = float>
pb::Tensor<T> loaded(const std::string& contents) {
  return pb::load_npy<T>(ScratchFolder().write("x.npy", contents));
}

template <class T, class Stored>
pb::Tensor<T> converted(const std::string& descr, std::initializer_list<Stored> values) {
  return loaded<T>(file_of(header_of(descr, std::to_string(values.size()) + ","), bytes_of(values)));
}

TEST_CASE("npy: the bytes written are those of the specification") {
  const ScratchFolder folder;
  const auto padded = [](std::string header) { return header.resize(117, ' '), header; };
  const auto x = pb::Tensor<>::from({2, 3}, {1, 2, 3, 4, 5, 6});
  const std::string data = bytes_of({1.F, 2.F, 3.F, 4.F, 5.F, 6.F});
  pb::save_npy(folder / "x", pb::cast<pb::bfloat16>(x));
  CHECK(folder.read("x") == file_of(padded(header_of("<f4", "2, 3")), data));
  pb::save_npy(folder / "x", pb::transpose(x));
  CHECK(folder.read("x") == file_of(padded(header_of("<f4", "3, 2", "True")), data));
  pb::save_npy(folder / "x", pb::Tensor<bool>::from({1}, {true}));
  CHECK(folder.read("x") == file_of(padded(header_of("|b1", "1,")), "\1"));
}

TEST_CASE("npy: views and edges of shape round-trip") {
  const ScratchFolder folder;
  pb::Rng rng(1);
  const auto x = pb::normal({3, 4, 5}, rng);
  for (const pb::Tensor<>& view : {x, pb::permute(x, {2, 1, 0}), pb::permute(x, {1, 0, 2}), pb::flip(x, 1),
                                   pb::slice(x, 1, 0, 0), pb::sum(x), pb::normal({300, 301}, rng)}) {
    pb::save_npy(folder / "x", view);
    CHECK(same(pb::load_npy(folder / "x"), view));
    CHECK(same(pb::load_npy<pb::half>(folder / "x"), pb::cast<pb::half>(view)));
  }
}

TEST_CASE("npy: every version, order, byte order and spelling of the header loads") {
  const std::string data = bytes_of<std::int16_t>({1, 2, 3, 4, 5, -6});
  for (const char version : {'\1', '\2', '\3'})
    CHECK(near(loaded(file_of(header_of("<i2", "2, 3"), data, version)), {1, 2, 3, 4, 5, -6}, 0));
  CHECK(same(loaded(file_of(header_of("<i2", "2, 3", "True"), data)), pb::Tensor<>::from({2, 3}, {1, 3, 5, 2, 4, -6})));
  CHECK(loaded(file_of(R"({"shape":(6L,),"fortran_order":False,"descr":"i2"})", data)).shape() == pb::Shape{6});

  CHECK(near(converted<std::int32_t, std::uint16_t>(">i2", {0x0201, 0xfeff}), {0x0102, -2}, 0));
  CHECK(near(converted<float, std::uint16_t>(">f2", {0x003c}), {1}, 0));
  CHECK(near(converted<float, std::uint32_t>(">f4", {0x0000803f}), {1}, 0));
  CHECK(near(converted<double, std::uint64_t>(">f8", {0xf03f}), {1}, 0));
  CHECK(near(converted<std::int64_t, std::uint64_t>(">u8", {0x0500000000000000}), {5}, 0));
}

TEST_CASE("npy: every integer type converts, within the target's range") {
  using std::int32_t, std::int64_t;
  CHECK(near(converted<int32_t, std::int8_t>("|i1", {-128, 127}), {-128, 127}, 0));
  CHECK(near(converted<int32_t, std::uint8_t>("|u1", {0, 255}), {0, 255}, 0));
  CHECK(near(converted<int32_t, std::uint16_t>("<u2", {65535}), {65535}, 0));
  CHECK(near(converted<int64_t, std::uint32_t>("<u4", {UINT32_MAX}), {UINT32_MAX}, 0));
  CHECK(near(converted<int32_t, int64_t>("<i8", {INT32_MIN, INT32_MAX}), {INT32_MIN, INT32_MAX}, 0));
  CHECK(converted<int64_t, std::uint64_t>("<u8", {INT64_MAX}).item() == INT64_MAX);
  CHECK(near(converted<double, std::uint64_t>("<u8", {UINT64_MAX}), {0x1p64}, 0));
  CHECK(near(converted<bool, int32_t>("<i4", {0, 1}), {0, 1}, 0));
  CHECK_FAILS_WITH("element 1 of the array is 2147483648, which int32 cannot hold",
                   converted<int32_t, std::uint32_t>("<u4", {1, 1U << 31}));
  CHECK_FAILS_WITH("is -2147483649", converted<int32_t, int64_t>("<i8", {int64_t{INT32_MIN} - 1}));
  CHECK_FAILS_WITH("is 18446744073709551615", converted<int64_t, std::uint64_t>("<u8", {UINT64_MAX}));
  CHECK_FAILS_WITH("is -1, which bool", converted<bool, std::int8_t>("|i1", {-1}));
  CHECK_FAILS_WITH("is 65535, which half", converted<pb::half, std::uint16_t>("<u2", {65535}));
}

TEST_CASE("npy: floats round, but neither overflow nor lose a fraction") {
  constexpr double infinity = std::numeric_limits<double>::infinity();
  CHECK(near(converted<std::int32_t, double>("<f8", {-0x1p31, 3}), {-0x1p31, 3}, 0));
  CHECK(near(converted<pb::half, double>("<f8", {65519.9, -infinity, NAN}), {65504, -infinity, NAN}, 0));
  CHECK(near(converted<float, double>("<f8", {0x1.fffffefp127}), {0x1.fffffep127}, 0));
  CHECK_FAILS_WITH("is 0.5, which int32", converted<std::int32_t, float>("<f4", {0.5F}));
  CHECK_FAILS_WITH("is nan", converted<std::int64_t, float>("<f4", {NAN}));
  CHECK_FAILS_WITH("which int64", converted<std::int64_t, double>("<f8", {0x1p63}));
  CHECK_FAILS_WITH("is -65520, which half", converted<pb::half, float>("<f4", {-65520.F}));
  CHECK_FAILS_WITH("which float", converted<float, double>("<f8", {1e39}));
  CHECK_FAILS_WITH("which bfloat16", converted<pb::bfloat16, double>("<f8", {3.4e38}));
}

TEST_CASE("npy: what is not an array of numbers is an error that says what it is") {
  const std::string four(4, '\0');
  CHECK_FAILS_WITH("not a .npy file", loaded("1,2,3\n4,5,6\n7,8,9\n"));
  CHECK_FAILS_WITH("zip archive", loaded("PK\3\4"));
  CHECK_FAILS_WITH("version is 4.0", loaded(file_of(header_of("<f4", ""), four, 4)));
  CHECK_FAILS_WITH("the elements are \"|O\"", loaded(file_of(header_of("|O", "1,"), four)));
  CHECK_FAILS_WITH("the elements are \"<c8\"", loaded(file_of(header_of("<c8", "0,"), "")));
  CHECK_FAILS_WITH("array of records", loaded(file_of("{'descr': [('a', '<f4')]}", four)));
  CHECK_FAILS_WITH("8 bytes of data, but 4 follow it", loaded(file_of(header_of("<f4", "2,"), four)));
  CHECK_FAILS_WITH("more than one array", loaded(file_of(header_of("<f4", ""), four + four)));
  CHECK_FAILS_WITH("cut off at byte 20", loaded(file_of(header_of("<f4", ""), four).substr(0, 20)));
  CHECK_FAILS_WITH("expected a size", loaded(file_of(header_of("<f4", "-1,"), four)));
  CHECK_FAILS_WITH("more than 2^56", loaded(file_of(header_of("<f4", "4294967296, 4294967296"), "")));
  CHECK_FAILS_WITH("needs the keys", loaded(file_of("{'descr': '<f4'}", four)));
  CHECK_FAILS_WITH("repeated key \"shape\"", loaded(file_of("{'shape': (), 'shape': ()}", four)));
}

}  // namespace testing::npy
