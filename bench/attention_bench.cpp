#include <bench/support.hpp>
#include <pullback/ops/attention.hpp>

namespace bench::attention {

enum class Pass : std::uint8_t { Both, Forward, Tangent };

struct Workload {
  Index batch, heads, kv_heads, queries, width;
  pb::Attention op{};
  Index keys = queries;
  bool is_length_major = false;  // stored as [B,L,H,D]
  bool has_bias = false;         // [H,Lq,Lk], with its gradient
  bool has_mask = false;         // [B,1,1,Lk], hiding about a tenth of the keys

  /// Of the scores that causality and the window leave: 2 products forward, and 5 more backward or for a tangent.
  double flops(Pass pass) const {
    const Index reach = op.window > 0 ? op.window : queries + keys;
    Index scores = 0;
    for (Index at = keys - queries; at < keys; ++at)
      scores += std::min(keys, at + (op.causal ? 1 : reach)) - std::max<Index>(at - reach + 1, 0);
    return (pass == Pass::Forward ? 4.0 : 14.0) * static_cast<double>(batch * heads * scores * width);
  }
};

template <pb::Real T>
Run prepare(const Workload& w, Pass pass) {
  using X = pb::Tensor<T>;
  const auto make = [&](Index heads, Index length) {
    X x = w.is_length_major ? pb::transpose(leaf<T>({w.batch, length, heads, w.width}), 1, 2)
                            : leaf<T>({w.batch, heads, length, w.width});
    x.set_requires_grad();
    return x;
  };
  const X q = make(w.heads, w.queries), k = make(w.kv_heads, w.keys), v = make(w.kv_heads, w.keys);
  const auto bias = w.has_bias ? leaf<float>({w.heads, w.queries, w.keys}) : pb::Tensor<float>();
  const auto mask = w.has_mask ? pb::uniform({w.batch, 1, 1, w.keys}, rng()) > 0.1 : pb::Tensor<bool>();
  const auto attend = [=](const X& a, const X& b, const X& c) { return pb::attention(a, b, c, bias, mask, w.op); };
  if (pass == Pass::Both) return forward_and_backward(attend, q, k, v);
  if (pass == Pass::Forward) return [=] { benchmark::DoNotOptimize(attend(q, k, v)); };
  return [=, dq = make(w.heads, w.queries), dk = make(w.kv_heads, w.keys), dv = make(w.kv_heads, w.keys)] {
    benchmark::DoNotOptimize(w.op.forward(q, k, v).tangent(dq, dk, dv));
  };
}

void add_row(const std::string& name, const Workload& w, Pass pass = Pass::Both) {
  const std::string family = pass == Pass::Both      ? "attention/"
                             : pass == Pass::Forward ? "attention_forward/"
                                                     : "attention_tangent/";
  const std::string label = describe({{"batch", w.batch},
                                      {"heads", w.heads},
                                      {"kv_heads", w.kv_heads},
                                      {"queries", w.queries},
                                      {"keys", w.keys},
                                      {"width", w.width},
                                      {"causal", w.op.causal},
                                      {"window", w.op.window}});
  add_both_types(family + name, [=]<class T>(T) { return prepare<T>(w, pass); }, w.flops(pass), label);
}

/// What forward and backward add to the pool's peak, their results included.
void peak_memory(benchmark::State& state) {
  const Run run = prepare<float>({1, 1, 1, 16384, 64}, Pass::Both);
  pb::release_memory();
  const std::size_t before = pb::memory_use().live;
  for ([[maybe_unused]] auto iteration : state) run();
  state.counters["added_MB"] = static_cast<double>(pb::memory_use().peak - before) / 1e6;
}

const Rows rows([] {
  const pb::Attention causal{.causal = true};
  const Workload grouped{2, 9, 3, 512, 64, causal}, encoder{1, 6, 6, 1500, 64};
  add_row("short", {32, 4, 4, 64, 32, causal});
  add_row("grouped", grouped);
  add_row("long", {1, 8, 2, 4096, 64, causal});
  add_row("encoder", encoder);
  add_row("window", {1, 8, 8, 4096, 64, {.causal = true, .window = 256}});

  add_row("small_model",
          {.batch = 8, .heads = 4, .kv_heads = 2, .queries = 128, .width = 32, .op = causal, .is_length_major = true});
  add_row(
      "wide",
      {.batch = 1, .heads = 8, .kv_heads = 8, .queries = 1024, .width = 128, .op = causal, .is_length_major = true});
  add_row("prime", {3, 5, 5, 197, 71});
  add_row("one_head", {1, 1, 1, 2048, 64, causal});
  add_row("cross", {1, 8, 8, 4096, 40, {}, 77});
  add_row("one_query", {1, 8, 8, 1, 64, {}, 4096});
  add_row("tiny", {64, 4, 4, 8, 16});
  add_row("bias", {.batch = 4, .heads = 4, .kv_heads = 4, .queries = 512, .width = 64, .has_bias = true});
  add_row("mask", {.batch = 4, .heads = 4, .kv_heads = 4, .queries = 512, .width = 64, .has_mask = true});
  add_row("softcap", {4, 4, 4, 512, 64, {.softcap = 50}});
  add_row("alibi", {4, 4, 4, 512, 64, {.slopes = pb::alibi_slopes(4)}});
  add_row("dropout", {4, 4, 4, 512, 64, {.dropout = 0.1, .dropout_key = rng().draw()}});

  add_row("decode_grouped", {1, 8, 1, 1, 128, causal, 8192}, Pass::Forward);
  for (const Pass pass : {Pass::Forward, Pass::Tangent}) {
    add_row("decode", {1, 8, 8, 1, 64, causal, 4096}, pass);
    add_row("grouped", grouped, pass);
    add_row("encoder", encoder, pass);
  }
  benchmark::RegisterBenchmark("attention_memory/16384/f32", peak_memory)->UseRealTime()->Unit(benchmark::kMillisecond);
});

}  // namespace bench::attention
