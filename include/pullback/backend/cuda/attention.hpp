// Attention beyond cuDNN's limits, as dense products with one kernel between them for all that happens to the scores.
// Each pass holds whole score matrices while it runs, and none is kept from one pass to the next.
#pragma once

#include <cmath>
#include <pullback/backend/cuda/flash_attention.hpp>

namespace pullback {
namespace cuda::attention {

/// What turns the products q k into probabilities.
template <class W>
struct Rules {
  const AttentionSequence* sequences;
  const double* slopes;  // or null
  Index sequence_count, heads, queries, keys, least_distance, most_distance;
  W scale, softcap, kept_scale;
  float dropout;
  LiveKey dropout_key;
  Rows products, bias, mask;
  W *row_max, *row_sum;
};

/// One query's scores. Row i of the scores is query i of all the batch rows and heads.
template <class W>
class Query {
 public:
  PULLBACK_DEVICE Query(const Rules<W>& rules, Index i)
      : rules_(rules), i_(i), products_(rules.products[i]), bias_(rules.bias[i]), mask_(rules.mask[i]) {
    const Division row = divide(i, rules.queries), head = divide(row.quotient, rules.heads);
    const AttentionSequence sequence = rules.sequences[first_past(rules.sequence_count, [&](Index s) {
      const AttentionSequence& other = rules.sequences[s];
      return other.batch * rules.queries + other.first_query + other.queries >
             head.quotient * rules.queries + row.remainder;
    })];
    position_ = sequence.first_key + sequence.position(row.remainder - sequence.first_query);
    first_ = std::max(sequence.first_key, position_ - rules.most_distance);
    end_ = std::min(sequence.first_key + sequence.keys, position_ - rules.least_distance + 1);
    slope_ = rules.slopes != nullptr ? static_cast<W>(rules.slopes[head.remainder]) : 0;
  }

  struct Score {
    W logit;
    W steepness;  // of the logit, in the product
  };

  /// The logit is minus infinity for a key that the query does not see.
  PULLBACK_DEVICE Score score(Index j) const {
    if (j < first_ || j >= end_ || (mask_ && !mask_.get<bool>(j))) return {hidden(), 0};
    Score s{products_.get<W>(j) * rules_.scale, rules_.scale};
    if (rules_.softcap > 0) {
      const W capped = std::tanh(s.logit / rules_.softcap);
      s = {capped * rules_.softcap, rules_.scale * (1 - capped * capped)};
    }
    s.logit -= slope_ * static_cast<W>(j < position_ ? position_ - j : j - position_);
    if (bias_) s.logit += bias_.get<W>(j);
    return s;
  }

  /// Reduces `term(j)` over the keys within reach.
  template <class Term>
  PULLBACK_DEVICE W reduce(const Team& team, Reduction kind, const Term& term) const {
    W total = kind == Reduction::Sum ? 0 : hidden();
    for (Index j = first_ + team.lane; j < end_; j += team.size) total = Combine{kind}(total, term(j));
    return team.reduce(total, Combine{kind});
  }

  /// Finds the row's statistics, and saves them.
  PULLBACK_DEVICE void measure(const Team& team) {
    greatest_ = reduce(team, Reduction::Max, [&](Index j) { return score(j).logit; });
    sum_ = greatest_ == hidden()
               ? 0
               : reduce(team, Reduction::Sum, [&](Index j) { return std::exp(score(j).logit - greatest_); });
    if (team.lane == 0) rules_.row_max[i_] = greatest_, rules_.row_sum[i_] = sum_;
  }
  PULLBACK_DEVICE void recall() { greatest_ = rules_.row_max[i_], sum_ = rules_.row_sum[i_]; }

  PULLBACK_DEVICE W probability(Score s) const {
    return s.logit == hidden() ? 0 : std::exp(s.logit - greatest_) / sum_;
  }

  /// What dropout multiplies key j's probability by.
  PULLBACK_DEVICE W kept(Index j) const {
    if (rules_.dropout == 0) return 1;
    const std::size_t place = to_size(i_ * rules_.keys + j);
    return unit_number<float>(rules_.dropout_key.get().words(place / 4), place % 4) < rules_.dropout
               ? 0
               : rules_.kept_scale;
  }

 private:
  PULLBACK_DEVICE static W hidden() { return -std::numeric_limits<W>::infinity(); }

  const Rules<W>& rules_;
  Index i_;
  Row products_, bias_, mask_;
  Index position_, first_, end_;  // among the keys
  W slope_, greatest_ = 0, sum_ = 0;
};

/// What the passes share. A key head's query heads are stacked, as more rows of one product.
template <class W>
class Call {
 public:
  Call(const AttentionPlan& plan, const AttentionOperands& inputs)
      : precision(inputs.query.type == DType::BFloat16 ? DType::BFloat16 : dtype_of<W>),
        plan_(plan),
        sequences_(plan.sequences),
        slopes_(plan.slopes),
        query_(stacked(inputs.query)),
        products_(dots(query_.view(), inputs.key)) {}

  DType precision;  // half is too narrow for the gradients of the scores

  View query() const { return query_.view(); }

  Rules<W> rules(View bias, View mask, const AttentionResults& results) const {
    return {sequences_.data(),
            plan_.slopes.empty() ? nullptr : slopes_.data(),
            std::ssize(plan_.sequences),
            plan_.heads(),
            plan_.queries,
            plan_.keys,
            plan_.least_distance,
            plan_.most_distance,
            static_cast<W>(plan_.scale),
            static_cast<W>(plan_.softcap),
            static_cast<W>(plan_.kept_scale),
            plan_.dropout,
            plan_.dropout > 0 ? LiveKey(plan_.dropout_key) : LiveKey(),
            Rows(products_.view()),
            by_score(bias),
            by_score(mask),
            results.row_max.as<W>(),
            results.row_sum.as<W>()};
  }

  /// The rows of a view that broadcasts to the scores, if it is present.
  Rows by_score(View view) const {
    if (!view) return Rows(view);
    const Layout full = view.layout->broadcast(plan_.scores());
    return Rows(with_layout(view, full));
  }

  /// Room for `width` elements for each query.
  Buffer per_query(Index width, DType type) const {
    return {{plan_.batch, plan_.kv_heads, plan_.group * plan_.queries, width}, type};
  }

  Buffer stacked(View by_head) const {
    Buffer rows = per_query(by_head.size(-1), precision);
    const Layout unstacked = Layout::row_major(by_head.shape());
    copy(by_head, with_layout(rows.view(), unstacked));
    return rows;
  }
  void unstack(const Buffer& rows, View by_head) const {
    const Layout unstacked = Layout::row_major(by_head.shape());
    copy(with_layout(rows.view(), unstacked), by_head);
  }

  /// weights by_key + added, for each query.
  Buffer mix(View weights, View by_key, View added = {}) const {
    Buffer sums = per_query(by_key.size(-1), dtype_of<W>);
    matmul<W>(weights, by_key, added, sums.view(), precision);
    return sums;
  }
  /// Each query's row dotted with each key's, plus `added`.
  Buffer dots(View by_query, View by_key, View added = {}) const {
    const Layout columns = transposed(*by_key.layout);
    return mix(by_query, with_layout(by_key, columns), added);
  }
  /// to_key = weights^T by_query
  void collect(View weights, View by_query, View to_key) const {
    const Layout flipped = transposed(*weights.layout);
    matmul<W>(with_layout(weights, flipped), by_query, {}, to_key, precision);
  }

 private:
  const AttentionPlan& plan_;
  Table<AttentionSequence> sequences_;
  Table<double> slopes_;
  Buffer query_, products_;
};

template <class W>
void forward(const AttentionPlan& plan, const AttentionOperands& inputs, View mask, const AttentionResults& results) {
  if constexpr (std::same_as<W, float>)
    if (flash::suits(plan, inputs, mask) && flash::forward<W>(plan, inputs, results)) return;
  const Call<W> call(plan, inputs);
  const Rules<W> rules = call.rules(inputs.bias, mask, results);
  const Buffer weights = call.per_query(plan.keys, call.precision);
  const Rows to(weights.view());
  for_each_row(to.count(), plan.keys, [=] PULLBACK_DEVICE(Index i, const Team& team) {
    Query<W> query(rules, i);
    query.measure(team);
    const Row row = to[i];
    for_each_quad(team, row.width, [&](Index j) {
      row.set_quad<W>(j, [&](int k) { return query.probability(query.score(j + k)) * query.kept(j + k); });
    });
  });
  const Buffer output = call.mix(weights.view(), inputs.value);
  call.unstack(output, results.output);
  if (results.unrounded.data != results.output.data) call.unstack(output, results.unrounded);
}

template <class W>
void backward(const AttentionPlan& plan, const AttentionOperands& inputs, View mask, const AttentionResults& results,
              View dy, const AttentionOperands& gradients) {
  if constexpr (std::same_as<W, float>)
    if (flash::suits(plan, inputs, mask) && flash::backward<W>(plan, inputs, results, dy, gradients)) return;
  const Call<W> call(plan, inputs);
  const Rules<W> rules = call.rules(inputs.bias, mask, results);
  const Buffer doutput = call.stacked(dy), slopes = call.dots(doutput.view(), inputs.value);
  const Buffer weights = call.per_query(plan.keys, call.precision),
               dproducts = call.per_query(plan.keys, call.precision);
  const Rows slope_rows(slopes.view()), weight_rows(weights.view()), dproduct_rows(dproducts.view());
  const bool keeps_dlogits = static_cast<bool>(gradients.bias);  // in the place of the weights' gradients
  for_each_row(slope_rows.count(), plan.keys, [=] PULLBACK_DEVICE(Index i, const Team& team) {
    Query<W> query(rules, i);
    query.recall();
    const Row slope = slope_rows[i], weight = weight_rows[i], dproduct = dproduct_rows[i];
    const auto dprobability = [&](Index j, W p) { return p == 0 ? 0 : query.kept(j) * slope.get<W>(j); };
    const W mean = query.reduce(team, Reduction::Sum, [&](Index j) {
      const W p = query.probability(query.score(j));
      return p * dprobability(j, p);
    });
    for (Index j = team.lane; j < slope.width; j += team.size) {
      const auto score = query.score(j);
      const W p = query.probability(score), dlogit = p == 0 ? 0 : p * (dprobability(j, p) - mean);
      weight.set(j, p * query.kept(j));
      dproduct.set(j, dlogit * score.steepness);
      if (keeps_dlogits) slope.set(j, dlogit);
    }
  });
  if (gradients.value) call.collect(weights.view(), doutput.view(), gradients.value);
  if (gradients.key) call.collect(dproducts.view(), call.query(), gradients.key);
  if (gradients.query) call.unstack(call.mix(dproducts.view(), inputs.key), gradients.query);
  const Layout scores = Layout::row_major(plan.scores());
  if (gradients.bias) sum_into<W>(with_layout(slopes.view(), scores), gradients.bias);
}

template <class W>
void tangent(const AttentionPlan& plan, const AttentionOperands& inputs, View mask, const AttentionResults& results,
             const AttentionOperands& tangents, View dy) {
  const Call<W> call(plan, inputs);
  const Rules<W> rules = call.rules(inputs.bias, mask, results);
  std::optional<Buffer> dproducts;
  const auto so_far = [&] { return dproducts ? dproducts->view() : View{}; };
  if (tangents.query) dproducts = call.dots(call.stacked(tangents.query).view(), inputs.key);
  if (tangents.key) dproducts = call.dots(call.query(), tangents.key, so_far());
  const Buffer weights = call.per_query(plan.keys, call.precision),
               dweights = call.per_query(plan.keys, call.precision);
  const Rows dproduct_rows(so_far()), dbias_rows = call.by_score(tangents.bias);
  const Rows weight_rows(weights.view()), dweight_rows(dweights.view());
  for_each_row(weight_rows.count(), plan.keys, [=] PULLBACK_DEVICE(Index i, const Team& team) {
    Query<W> query(rules, i);
    query.recall();
    const Row dproduct = dproduct_rows[i], dbias = dbias_rows[i], weight = weight_rows[i], dweight = dweight_rows[i];
    const auto weighted_dlogit = [&](Index j, W less) -> W {
      const auto score = query.score(j);
      const W p = query.probability(score);
      if (p == 0) return 0;
      return p * ((dproduct ? dproduct.get<W>(j) * score.steepness : 0) + (dbias ? dbias.get<W>(j) : 0) - less);
    };
    const W mean = query.reduce(team, Reduction::Sum, [&](Index j) { return weighted_dlogit(j, 0); });
    for (Index j = team.lane; j < weight.width; j += team.size) {
      weight.set(j, query.probability(query.score(j)) * query.kept(j));
      dweight.set(j, weighted_dlogit(j, mean) * query.kept(j));
    }
  });
  const Buffer from_weights = call.mix(dweights.view(), inputs.value);
  call.unstack(tangents.value ? call.mix(weights.view(), tangents.value, from_weights.view()) : from_weights, dy);
}

}  // namespace cuda::attention

template <>
struct Fused<AttentionPlan, Cuda> {
  template <Wide W>
  static constexpr auto forward = cuda::attention::forward<W>;
  template <Wide W>
  static constexpr auto backward = cuda::attention::backward<W>;
  template <Wide W>
  static constexpr auto tangent = cuda::attention::tangent<W>;
};

}  // namespace pullback
