// Multi-head attention of a sequence to itself or to another.
#pragma once

#include <pullback/nn/kv_cache.hpp>
#include <pullback/nn/linear.hpp>
#include <pullback/nn/norms.hpp>
#include <pullback/ops/attention.hpp>
#include <pullback/ops/rope.hpp>

namespace pullback::nn {

/// What the members are saved as.
struct AttentionNames {
  std::string query = "q_proj", key = "k_proj", value = "v_proj", output = "o_proj";
  std::string query_norm = "q_norm", key_norm = "k_norm";
};

struct MultiHeadAttentionOptions {
  std::optional<Index> kv_heads{};       // fewer than `heads` for grouped queries
  std::optional<Index> head_width{};     // by default width / heads
  std::optional<Index> context_width{};  // of the sequence that is attended to; by default `width`
  bool bias = true;
  std::optional<bool> key_bias{}, output_bias{};  // by default `bias`
  std::optional<double> qk_norm_eps{};            // if given, each head's queries and keys go through RMSNorm
  std::optional<Rope> rope{};
  pullback::Attention attention{};  // causal, window, scale, softcap, slopes and dropout
  AttentionNames names{};
};

/// What one call may be given besides its sequences.
template <Real T = float, class B = Cpu>
struct AttentionExtras {
  KvCache<T, B>* cache = nullptr;
  Tensor<bool, B> mask{};  // true where a query may attend; broadcasts to [batch,heads,queries,keys]
  Weight<T, B> bias{};     // added to the scores; broadcasts likewise
  Rng* rng = nullptr;      // for dropout
};

template <Real T = float, class B = Cpu>
struct MultiHeadAttention {
  using Extras = AttentionExtras<T, B>;

  Linear<T, B> q_proj, k_proj, v_proj, o_proj;
  std::optional<RmsNorm<T, B>> q_norm, k_norm;
  Index head_width = 0;
  std::optional<Rope> rope;
  pullback::Attention attention;
  AttentionNames names;
  bool training = true;

  MultiHeadAttention() = default;
  MultiHeadAttention(Index width, Index heads, Rng& rng, const MultiHeadAttentionOptions& options = {})
      : rope(options.rope), attention(options.attention), names(options.names) {
    const Index kv_heads = options.kv_heads.value_or(heads), context = options.context_width.value_or(width);
    if (heads < 1 || kv_heads < 1 || heads % kv_heads != 0)
      fail(name, heads, " query heads cannot share ", kv_heads, " key and value heads");
    if (!options.head_width && width % heads != 0)
      fail(name, "a width of ", width, " does not divide into ", heads, " heads; give head_width");
    head_width = options.head_width.value_or(width / heads);
    if (head_width < 1) fail(name, "head_width must be positive, but is ", head_width);
    const Index inner = checked_size(name, {heads, head_width});
    q_proj = {width, inner, rng, LinearOptions{.bias = options.bias}};
    k_proj = {context, kv_heads * head_width, rng, LinearOptions{.bias = options.key_bias.value_or(options.bias)}};
    v_proj = {context, kv_heads * head_width, rng, LinearOptions{.bias = options.bias}};
    o_proj = {inner, width, rng, LinearOptions{.bias = options.output_bias.value_or(options.bias)}};
    if (options.qk_norm_eps)
      for (auto* norm : {&q_norm, &k_norm}) norm->emplace(head_width, RmsNormOptions{.eps = *options.qk_norm_eps});
  }

  void visit(auto&& member) {
    member(names.query, q_proj), member(names.key, k_proj), member(names.value, v_proj), member(names.output, o_proj);
    member(names.query_norm, q_norm), member(names.key_norm, k_norm);
  }

  /// Self-attention over x [batch,length,width], which continues what the cache holds and is added to it.
  template <ActivationFor<T, B> X>
  X operator()(const X& x, const Extras& extras = {}) const {
    return attend(x, x, extras, extras.cache != nullptr ? extras.cache->length() : 0, true);
  }

  /// Cross-attention to a context [batch,any length,context_width]. An empty cache is filled from it, and a filled one
  /// stands in for it.
  template <ActivationFor<T, B> X>
  X operator()(const X& x, const X& context, const Extras& extras = {}) const {
    if (rope) fail(name, "cross-attention has no common positions for `rope` to encode");
    const Index cached = extras.cache != nullptr ? extras.cache->length() : 0;
    if (cached > 0 && (context.rank() != 3 || context.size(1) != cached))
      fail(name, "the cache holds a context of ", cached, " positions, but this one is ", context.shape());
    return attend(x, context, extras, cached, cached == 0);
  }

 private:
  static constexpr std::string_view name = "MultiHeadAttention";
  using Any = Operand<Work<T>, B>;

  /// [batch,length,heads * head_width] to [batch,heads,length,head_width]
  template <class X>
  Any split_heads(const X& x, const std::optional<RmsNorm<T, B>>& norm = {}) const {
    const X heads = reshape(x, {x.size(0), x.size(1), x.size(2) / head_width, head_width});
    return transpose(norm ? (*norm)(heads) : heads, 1, 2);
  }

  Any rotate(const Any& heads, Index first) const {
    if (!rope) return heads;
    return pullback::rope(heads, arange<Index, B>(first, first + heads.size(-2)), *rope);
  }

  Any mix(const Any& q, const Any& k, const Any& v, const Extras& extras) const {
    pullback::Attention op = attention;
    if (!training) op.dropout = 0;
    if (op.dropout > 0) {
      if (extras.rng == nullptr) fail(name, "dropout needs `{.rng = &rng}` in training; nn::eval switches it off");
      op.dropout_key = extras.rng->draw();
    }
    return flatten(transpose(pullback::attention(q, k, v, extras.bias, extras.mask, op), 1, 2), 2);
  }

  template <class X>
  X attend(const X& x, const X& context, const Extras& extras, Index cached, bool projects_context) const {
    if (x.rank() != 3 || context.rank() != 3)
      fail(name, "sequences must be [batch,length,width], but one is ", (x.rank() != 3 ? x : context).shape());
    const Any q = rotate(split_heads(q_proj(x), q_norm), cached);
    const Any k = projects_context ? rotate(split_heads(k_proj(context), k_norm), cached) : Any();
    const Any v = projects_context ? split_heads(v_proj(context)) : Any();
    if (extras.cache == nullptr) return o_proj(X(Unchecked{}, mix(q, k, v, extras)));
    if (projects_context) extras.cache->append(k, v);
    try {
      return o_proj(X(Unchecked{}, mix(q, extras.cache->keys(), extras.cache->values(), extras)));
    } catch (...) {
      extras.cache->truncate(cached);
      throw;
    }
  }
};

}  // namespace pullback::nn
