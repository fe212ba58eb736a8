#include <sys/resource.h>
#include <sys/wait.h>

#include <csignal>
#include <pullback/io/safetensors.hpp>
#include <tests/support/check.hpp>
#include <tests/support/files.hpp>
#include <thread>

namespace testing::safetensors {

using pb::Index;
using Names = std::set<std::string>;

/// A file put together from the specification.
std::string file_of(const std::string& header, const std::string& data = {}) {
  return bytes_of<std::uint64_t>({header.size()}) + header + data;
}

std::string entry(const std::string& name, const std::string& type, const std::string& shape,
                  const std::string& offsets) {
  return '"' + name + R"(":{"dtype":")" + type + R"(","shape":[)" + shape + R"(],"data_offsets":[)" + offsets + "]}";
}

pb::Safetensors opened(const std::string& header, const std::string& data = {}) {
  return pb::load_safetensors(ScratchFolder().write("x.safetensors", file_of(header, data)));
}

struct Model {
  pb::Tensor<> embedding = leaf({2, 2}, {1, 2, 3, 4}), head = embedding, bias = leaf({2}, {5, 6});
  void visit(auto&& member) { member("embedding", embedding), member("head", head), member("bias", bias); }
};

pb::NamedTensors filled_with(float value, Index size = 1000) {
  pb::NamedTensors tensors;
  for (const char* name : {"a", "b", "c"}) tensors.push_back({name, pb::Tensor<>::full({size}, value)});
  return tensors;
}

/// The one value that all three tensors of `filled_with` hold, or -1.
float value_in(const std::filesystem::path& path) {
  const pb::Safetensors file = pb::load_safetensors(path);
  std::set<float> values;
  for (const char* name : {"a", "b", "c"})
    for (const float value : file.get(name).to_vector()) values.insert(value);
  return values.size() == 1 ? *values.begin() : -1;
}

TEST_CASE("safetensors: the bytes written are those of the specification, aligned") {
  const ScratchFolder folder;
  pb::save_safetensors(folder / "x",
                       {{"a", pb::Tensor<pb::bfloat16>::from({1}, {1})}, {"b", pb::Tensor<>::from({2}, {2, 3})}});
  std::string header = R"({"a":{"data_offsets":[8,10],"dtype":"BF16","shape":[1]},)"
                       R"("b":{"data_offsets":[0,8],"dtype":"F32","shape":[2]}})";
  header.resize(120, ' ');
  CHECK(folder.read("x") == file_of(header, bytes_of({2.F, 3.F}) + "\x80\x3f"));
}

TEST_CASE("safetensors: an odd header length and unaligned tensors load") {
  std::string header = "{" + entry("a", "BF16", "1", "0,2") + "," + entry("b", "F32", "2", "2,10") + "}";
  if (header.size() % 2 == 0) header += ' ';
  const pb::Safetensors file = opened(header, "\x80\x3f" + bytes_of({2.F, 3.F}));
  CHECK(near(file.get("a"), {1}, 0));
  CHECK(near(file.get("b"), {2, 3}, 0));
  CHECK(near(file.get<double>("b"), {2, 3}, 0));
  CHECK(file.names() == std::vector<std::string>{"a", "b"});
  CHECK(file.dtype("a") == pb::DType::BFloat16);
  CHECK_FAILS_WITH("has no tensor \"c\"", file.get("c"));
}

TEST_CASE("safetensors: every type, layout and edge of shape round-trips") {
  const ScratchFolder folder;
  pb::Rng rng(1);
  const auto x = pb::normal<double>({3, 5}, rng, 0, 4);
  const pb::NamedTensors tensors{{"double", x},
                                 {"float", pb::cast<float>(x)},
                                 {"bfloat16", pb::cast<pb::bfloat16>(x)},
                                 {"half", pb::cast<pb::half>(x)},
                                 {"int32", pb::cast<std::int32_t>(x)},
                                 {"int64", pb::Tensor<std::int64_t>::from({2}, {INT64_MIN, INT64_MAX})},
                                 {"bool", pb::Tensor<bool>::from({3}, {true, false, true})},
                                 {"transposed", pb::transpose(x)},
                                 {"broadcast", pb::expand(pb::flip(x, 0), {2, 3, 5})},
                                 {"scalar", pb::Tensor<>::full({}, 7)},
                                 {"empty", pb::Tensor<>::zeros({0})},
                                 {"empty too", pb::Tensor<>::zeros({4, 0})},
                                 {"many chunks", pb::normal({1100, 1001}, rng)},
                                 {"\"odd\\\n名\"", pb::Tensor<>::ones({1})}};
  const pb::Metadata metadata{{"note", "a \"quoted\"\nline"}};
  pb::save_safetensors(folder / "x", tensors, metadata);
  const pb::Safetensors file = pb::load_safetensors(folder / "x");
  CHECK(file.metadata() == metadata);
  for (const auto& [name, tensor] : tensors) {
    CAPTURE(name.c_str());
    CHECK(file.dtype(name) == tensor.dtype());
    pb::with_element(tensor.dtype(),
                     [&, &name = name, &tensor = tensor]<class T>(T) { CHECK(same(file.get<T>(name), tensor)); });
    CHECK(same(file.get<double>(name), tensor));
  }
  CHECK(file.get<bool>("bool").to_vector() == std::vector{true, false, true});
  CHECK(file.get<std::int64_t>("int64").to_vector() == std::vector{INT64_MIN, INT64_MAX});

  pb::save_safetensors(folder / "x", tensors, {}, {.real_type = pb::DType::BFloat16});
  CHECK(same(pb::load_safetensors(folder / "x").get("float"), pb::cast<pb::bfloat16>(x)));
  CHECK(pb::load_safetensors(folder / "x").dtype("int32") == pb::DType::Int32);

  pb::save_safetensors(folder / "x", {}, metadata);
  CHECK(pb::load_safetensors(folder / "x").metadata() == metadata);
  pb::save_safetensors(folder / "x", {});
  CHECK(pb::load_safetensors(folder / "x").names().empty());
}

TEST_CASE("safetensors: types that we lack convert if they are integers, and do not block the rest") {
  const pb::Safetensors file = opened("{" + entry("u", "U8", "2", "0,2") + "," + entry("f", "F4", "2", "2,3") + "}",
                                      std::string("\x01\xff\x00", 3));
  CHECK(near(file.get<std::int32_t>("u"), {1, 255}, 0));
  CHECK(!file.dtype("u"));
  CHECK_FAILS_WITH("tensor \"f\" holds F4, which cannot be converted to float", file.get("f"));
}

TEST_CASE("safetensors: a damaged file is an error that names the tensor") {
  const std::string four(4, 'x'), eight(8, 'x');
  const auto one = [](const std::string& type, const std::string& shape, const std::string& offsets) {
    return "{" + entry("w", type, shape, offsets) + "}";
  };
  CHECK_FAILS_WITH("tensor \"w\", F32 of shape [4], needs 16 bytes, but its offsets span 4",
                   opened(one("F32", "4", "0,4"), four));
  CHECK_FAILS_WITH("tensor \"b\" overlaps tensor \"a\"",
                   opened("{" + entry("a", "F32", "2", "0,8") + "," + entry("b", "F32", "1", "4,8") + "}", eight));
  CHECK_FAILS_WITH("tensor \"w\" ends at byte 18446744073709551615",
                   opened(one("F32", "1", "18446744073709551611,18446744073709551615"), four));
  CHECK_FAILS_WITH("tensor \"w\" ends at byte 8 of the data, but the file is cut off after 4",
                   opened(one("F32", "2", "0,8"), four));
  CHECK_FAILS_WITH("tensor \"w\" has more than 2^56", opened(one("F32", "4294967296,4294967296", "0,0")));
  CHECK_FAILS_WITH("tensor \"w\" has more than 2^56", opened(one("F32", "18446744073709551615,0", "0,0")));
  CHECK_FAILS_WITH("tensor \"w\" has 9 axes", opened(one("F32", "1,1,1,1,1,1,1,1,1", "0,4"), four));
  CHECK_FAILS_WITH("tensor \"w\" needs a list of whole numbers", opened(one("F32", "-1", "0,4"), four));
  CHECK_FAILS_WITH("tensor \"w\" needs a list of whole numbers", opened(one("F32", "1", "0,4.0"), four));
  CHECK_FAILS_WITH("tensor \"w\" needs two data_offsets, in order", opened(one("F32", "1", "4,0"), four));
  CHECK_FAILS_WITH("tensor \"w\" has the unknown dtype \"F33\"", opened(one("F33", "1", "0,4"), four));
  CHECK_FAILS_WITH("tensor \"w\" does not fill a whole number", opened(one("F4", "1", "0,0")));
  CHECK_FAILS_WITH("tensor \"w\" needs a string as its dtype", opened(R"({"w":3})"));
  CHECK_FAILS_WITH("4 unused bytes lie before tensor \"w\"", opened(one("F32", "1", "4,8"), eight));
  CHECK_FAILS_WITH("4 unused bytes lie after", opened(one("F32", "1", "0,4"), eight));
  CHECK_FAILS_WITH("\"w\" appears twice",
                   opened("{" + entry("w", "F32", "1", "0,4") + "," + entry("w", "I32", "1", "0,4") + "}", four));
  CHECK_FAILS_WITH("element 0 of tensor \"w\" is 120, which bool cannot hold",
                   opened(one("BOOL", "4", "0,4"), four).get<bool>("w"));
  CHECK_FAILS_WITH("must map strings to strings", opened(R"({"__metadata__":{"a":1}})"));
  CHECK_FAILS_WITH("malformed", opened("{\"\xff\":1}"));
  CHECK_FAILS_WITH("zero byte", opened(std::string("{}\0x", 4)));
  CHECK_FAILS_WITH("nested more than", opened("{\"a\":" + std::string(100'000, '[')));

  const ScratchFolder folder;
  const auto load = [&](const std::string& contents) { return pb::load_safetensors(folder.write("x", contents)); };
  CHECK_FAILS_WITH("not a safetensors file", load(""));
  CHECK_FAILS_WITH("cut off inside its header", load(file_of("{    }").substr(0, 11)));
  CHECK_FAILS_WITH("allows 100000000", load(bytes_of<std::uint64_t>({100'000'001}) + "{}"));
  CHECK_FAILS_WITH("Git LFS pointer", load("version https://git-lfs.github.com/spec/v1\n"));
  CHECK_FAILS_WITH("model.safetensors\": No such file", pb::load_safetensors(folder.path()));
}

TEST_CASE("safetensors: a tie is stored once, and loads from either name or both") {
  const ScratchFolder folder;
  pb::save_safetensors(folder / "x", pb::state(Model{}));
  CHECK(pb::load_safetensors(folder / "x").names() == std::vector<std::string>{"bias", "embedding"});

  const auto values = pb::Tensor<>::from({2, 2}, {9, 8, 7, 6}), bias = pb::Tensor<>::ones({2});
  const auto loaded = [&](pb::NamedTensors tensors) {
    tensors.push_back({"bias", bias});
    pb::save_safetensors(folder / "x", tensors);
    Model model;
    pb::load_safetensors(folder / "x").load_into(pb::state(model));
    return model;
  };
  for (const Model& model : {loaded({{"embedding", values}}), loaded({{"head", values}}),
                             loaded({{"embedding", values}, {"head", pb::cast<pb::half>(values)}})}) {
    CHECK(same(model.embedding, values));
    CHECK(model.head.id() == model.embedding.id());
    CHECK(pb::parameters(model).size() == 2);
  }
  CHECK_FAILS_WITH("tied, but different in the file: tensor \"embedding\" and tensor \"head\"",
                   loaded({{"embedding", values}, {"head", values + 1}}));
}

TEST_CASE("safetensors: loading lists every misfit and changes nothing") {
  const ScratchFolder folder;
  const auto zeros = [](const pb::Shape& shape) { return pb::Tensor<>::zeros(shape); };
  pb::save_safetensors(folder / "x", {{"m.a", zeros({2})},
                                      {"m.b", zeros({3})},
                                      {"m.c", pb::Tensor<>::full({1}, 1e6)},
                                      {"m.d", zeros({1})},
                                      {"other", zeros({1})}});
  const pb::Safetensors file = pb::load_safetensors(folder / "x");
  const auto a = pb::Tensor<>::ones({2});
  const pb::LoadOptions lenient{.prefix = "m.", .allow_missing = true, .allow_unexpected = true};

  CHECK_FAILS_WITH(
      "nothing was loaded:\n  wrong shape: tensor \"m.b\" is [3] in the file, but should be [4]\n  missing: \"m.x\"\n"
      "  missing: \"m.y\"\n  unexpected: \"m.c\"\n  unexpected: \"m.d\"",
      file.load_into({{"a", a}, {"b", zeros({4})}, {"x", zeros({1})}, {"y", zeros({1})}}, {.prefix = "m."}));
  CHECK_FAILS_WITH("is 1000000, which half cannot hold",
                   file.load_into({{"a", a}, {"c", pb::Tensor<pb::half>::zeros({1})}}, lenient));
  CHECK_FAILS_WITH("broadcast view", file.load_into({{"a", a}, {"b", pb::expand(zeros({1}), {3})}}, lenient));
  CHECK_FAILS_WITH("is F32 in the file, but should be double",
                   file.load_into({{"m.a", pb::cast<double>(a)}}, {.convert = false}));
  CHECK(near(a, {1, 1}, 0));
  CHECK(a.version() == 0);

  const pb::LoadReport report = file.load_into({{"a", a}, {"x", zeros({1})}}, lenient);
  CHECK(report.missing == std::vector<std::string>{"m.x"});
  CHECK(report.unexpected == std::vector<std::string>{"m.b", "m.c", "m.d"});
  CHECK(near(a, {0, 0}, 0));

  const auto whole = pb::Tensor<pb::bfloat16>::ones({3, 2});
  file.load_into({{"m.b", pb::select(whole, 1, 1)}}, {.ignore = [](std::string_view) { return true; }});
  CHECK(near(whole, {1, 0, 1, 0, 1, 0}, 0));
}

TEST_CASE("safetensors: loading between forward and backward is an error there") {
  const ScratchFolder folder;
  const Model model;
  pb::save_safetensors(folder / "x", pb::state(model));
  pb::Tape tape;
  const auto loss = pb::sum(model.bias * model.bias);
  pb::load_safetensors(folder / "x").load_into(pb::state(model));
  CHECK_FAILS_WITH("has been written to since", tape.backward(loss));
}

TEST_CASE("safetensors: shards replace a single file and each other, and leave nothing stale") {
  const ScratchFolder folder;
  pb::save_safetensors(folder.path(), filled_with(1));
  CHECK(folder.names() == Names{"model.safetensors"});

  pb::save_safetensors(folder.path(), filled_with(2), {{"k", "v"}}, {.max_shard_bytes = 8000});
  CHECK(folder.names() ==
        Names{"model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors", "model.safetensors.index.json"});
  const auto index = nlohmann::json::parse(folder.read("model.safetensors.index.json"));
  CHECK(index["metadata"]["total_size"].get<int>() == 12000);
  CHECK(index["weight_map"]["b"].get<std::string>() == "model-00001-of-00002.safetensors");
  CHECK(pb::load_safetensors(folder.path()).metadata() == pb::Metadata{{"format", "pt"}, {"k", "v"}});
  for (const char* name : {"", "model.safetensors", "model.safetensors.index.json"})
    CHECK(value_in(folder / name) == 2);

  pb::save_safetensors(folder.path(), filled_with(3), {}, {.max_shard_bytes = 8000});
  CHECK(folder.names().size() == 3);
  CHECK(value_in(folder.path()) == 3);
  pb::save_safetensors(folder.path(), filled_with(4), {}, {.max_shard_bytes = 1});
  CHECK(folder.names().size() == 4);
  pb::save_safetensors(folder.path(), filled_with(5));
  CHECK(folder.names() == Names{"model.safetensors"});
  pb::save_safetensors(folder / "new/deep/", filled_with(6));
  CHECK(value_in(folder / "new/deep") == 6);
}

TEST_CASE("safetensors: an index must agree with its shards, and stay in its folder") {
  const ScratchFolder folder;
  pb::save_safetensors(folder / "s", filled_with(1));
  const auto load = [&](const std::string& map) {
    return pb::load_safetensors(folder.write("x.index.json", R"({"weight_map":)" + map + "}"));
  };
  CHECK_FAILS_WITH("puts \"z\" in \"s\", which lacks it", load(R"({"z":"s"})"));
  CHECK_FAILS_WITH("does not put tensor \"b\" in \"s\"", load(R"({"a":"s"})"));
  CHECK_FAILS_WITH("not a file beside the index", load(R"({"a":"../s"})"));
  CHECK_FAILS_WITH("not a regular file", load(R"({"a":".."})"));
  CHECK_FAILS_WITH("needs a weight_map", load("[]"));
  pb::save_safetensors(folder.write("y.index.json", R"({"weight_map":{"a":"s"}})").replace_filename("y"), {});
  CHECK(folder.names().contains("s"));
}

TEST_CASE("safetensors: a refused save leaves the old file") {
  const ScratchFolder folder;
  const auto x = pb::Tensor<>::ones({1});
  pb::save_safetensors(folder / "x", filled_with(1));
  CHECK_FAILS_WITH("two tensors are named \"a\"", pb::save_safetensors(folder / "x", {{"a", x}, {"a", x}}));
  CHECK_FAILS_WITH("reserves the name", pb::save_safetensors(folder / "x", {{"__metadata__", x}}));
  CHECK_FAILS_WITH("must be UTF-8", pb::save_safetensors(folder / "x", {{"\xff", x}}));
  CHECK_FAILS_WITH("\"a\" is undefined", pb::save_safetensors(folder / "x", {{"a", {}}}));
  CHECK_FAILS_WITH("No such file", pb::save_safetensors(folder / "absent/x", {{"a", x}}));
  CHECK(value_in(folder / "x") == 1);
  CHECK(folder.names() == Names{"x"});
}

TEST_CASE("safetensors: an open checkpoint survives a save to its path, which keeps its permissions") {
  const ScratchFolder folder;
  pb::save_safetensors(folder / "x", filled_with(1));
  const auto private_file = std::filesystem::perms::owner_read | std::filesystem::perms::owner_write;
  std::filesystem::permissions(folder / "x", private_file);
  const pb::Safetensors old = pb::load_safetensors(folder / "x");
  pb::save_safetensors(folder / "x", {{"a", old.get("a") + 1}});
  CHECK(same(old.get("c"), pb::Tensor<>::ones({1000})));
  CHECK(same(pb::load_safetensors(folder / "x").get("a"), pb::Tensor<>::full({1000}, 2)));
  CHECK(std::filesystem::status(folder / "x").permissions() == private_file);
}

TEST_CASE("safetensors: a process killed during a save, or out of room, leaves the old checkpoint whole") {
  for (const pb::SaveOptions options : {pb::SaveOptions{}, {.max_shard_bytes = 8000}}) {
    for (const bool killed : {true, false}) {
      const ScratchFolder folder;
      pb::save_safetensors(folder.path(), filled_with(1), {}, options);
      const Names before = folder.names();
      pb::NamedTensors next = filled_with(2);
      next.back().tensor = pb::Tensor<>::full({10'000}, 2);
      const pid_t child = ::fork();
      if (child == 0) {
        const rlimit most_bytes{20'000, 20'000};  // the last tensor crosses this
        ::setrlimit(RLIMIT_FSIZE, &most_bytes);
        std::signal(SIGXFSZ, killed ? +[](int) { std::raise(SIGKILL); } : SIG_IGN);
        ::_exit(fails_with("too large", [&] { pb::save_safetensors(folder.path(), next, {}, options); }) ? 0 : 1);
      }
      int status = 0;
      ::waitpid(child, &status, 0);
      CHECK(status == (killed ? SIGKILL : 0));
      CHECK(value_in(folder.path()) == 1);
      if (!killed) CHECK(folder.names() == before);
      pb::save_safetensors(folder.path(), next, {}, options);
      CHECK(value_in(folder.path()) == 2);
      CHECK(folder.names().size() == before.size());
    }
  }
}

TEST_CASE("safetensors: simultaneous saves to one file take turns") {
  const ScratchFolder folder;
  std::vector<std::jthread> writers;
  for (const float value : {1.F, 2.F, 3.F, 4.F})
    writers.emplace_back([&, value] { pb::save_safetensors(folder / "x", filled_with(value, 50'000)); });
  writers.clear();
  CHECK(value_in(folder / "x") > 0);
  CHECK(folder.names() == Names{"x"});
}

}  // namespace testing::safetensors
