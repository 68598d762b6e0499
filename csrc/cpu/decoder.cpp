#include "decoder.h"

#include "lstm_cell.h"
#include "multiply.h"
#include "row_groups.h"
#include "softmax.h"
#include "team.h"

namespace fastdims {

float Decoder::editing_gate(const float* projected) const {
  return versions == 2 ? sigmoid(projected[key_width]) : 0;
}

AttentionQuery Decoder::attention_query(Index article, const float* projected, const float* covered) const {
  const ConstRows first_keys{keys + article * versions * source * key_width, key_width};
  return {.length = length(article),
          .width = key_width,
          .query = projected,
          .vector = score,
          .keys = first_keys.from((versions - 1) * source),
          .gated_keys = versions == 2 ? first_keys : ConstRows{},
          .gate = editing_gate(projected),
          .coverage = coverage ? covered : nullptr,
          .coverage_weight = coverage};
}

namespace {

// A group's articles are read at every step, so it should be small; the weights too, so it should be large.
Index largest_group(const Decoder& decoder) { return (decoder.width > 192 ? 4 : 2) * kTileRows; }

// Eq. 13: a version's weight in the edited article.
float version_share(const Decoder& decoder, const float* projected, Index version) {
  const float gate = decoder.editing_gate(projected);
  return version == decoder.versions - 1 ? 1 - gate : gate;
}

double cost(const Decoder& decoder, Index steps) {
  const Index step = decoder.state_width() * (4 * decoder.width + 8 * decoder.source);
  return double(decoder.batch) * steps * step;
}

// A trace's fields as matrices, with a row for each of the B * T steps.
template <class Number>
struct TraceRows {
  RowsOf<Number> states, attention, gates, cells, queries, coverage;

  TraceRows(const Decoder& decoder, const DecoderTrace<Number>& trace)
      : states{trace.states, decoder.state_width()},
        attention{trace.attention, decoder.source},
        gates{trace.gates, 4 * decoder.width},
        cells{trace.cells, decoder.width},
        queries{trace.queries, decoder.query_width()},
        coverage{trace.coverage, decoder.coverage_width()} {}
};

struct ForwardWeights {
  PackedMatrix recurrent, query;
};

void run_forward(const Decoder& decoder, const ForwardWeights& weights, const RowGroup& group,
                 ConstRows inputs, const DecoderTrace<float>& fields) {
  const TraceRows<float> trace(decoder, fields);
  const Index width = decoder.width, members = group.size();
  Scratch states(members, decoder.state_width()), sums(members, 4 * width),
      projected(members, decoder.query_width());
  Scratch covered = zeros(members, decoder.source), first_cell = zeros(1, width), shares(1, decoder.source);
  for (Index member = 0; member < members; ++member)
    copy(states[member], decoder.initial + group.rows[member] * decoder.state_width(), decoder.state_width());

  for (Index step = 0; step < group.longest(); ++step) {
    const Index running = group.running(step);
    weights.recurrent.multiply(running, strided(states), sums);
    for (Index member = 0; member < running; ++member) {  // eq. 11
      const Index now = group.rows[member] * fields.steps + step;
      add_scaled(sums[member], inputs[now], 1, 4 * width);
      lstm_cell({.width = width,
                 .sums = sums[member],
                 .earlier_cell = step ? trace.cells[now - 1] : first_cell[0],
                 .gates = trace.gates[now],
                 .cell = trace.cells[now],
                 .hidden = states[member]});
    }
    weights.query.multiply(running, strided(states), projected, {decoder.query_bias, 0});
    for (Index member = 0; member < running; ++member) {
      const Index now = group.rows[member] * fields.steps + step;
      read_article(decoder, {.article = group.rows[member],
                             .count = 1,
                             .projected = projected.from(member),
                             .covered = covered.from(member),
                             .attention = trace.attention.from(now),
                             .context = states.from(member, width),
                             .shares = shares});
      copy(trace.states[now], states[member], decoder.state_width());
      copy(trace.queries[now], projected[member], decoder.query_width());
      copy(trace.coverage[now], covered[member], decoder.coverage_width());
      add_scaled(covered[member], trace.attention[now], 1, decoder.coverage_width());
    }
  }

  for (Index member = 0; member < members; ++member) {
    const Index end = group.rows[member] * fields.steps + group.lengths[member];
    for (Rows field :
         {trace.states, trace.attention, trace.gates, trace.cells, trace.queries, trace.coverage})
      clear(field[end], (fields.steps - group.lengths[member]) * field.stride);
  }
}

struct BackwardWeights {
  PackedMatrix recurrent, query;
};

// Takes a group of rows from their last step to their first.
class GroupBackward {
 public:
  // Row b of `d_vectors` [B, 2A] gets that row's sums for the score and coverage weights.
  GroupBackward(const Decoder& decoder, const DecoderTrace<const float>& trace, const DecoderGradients& d,
                const RowGroup& group, Rows d_vectors)
      : decoder_(decoder),
        trace_(decoder, trace),
        d_(d),
        group_(group),
        steps_(trace.steps),
        d_vectors_(d_vectors),
        d_states_(zeros(group.size(), decoder.state_width())),
        d_cells_(zeros(group.size(), decoder.width)),
        d_covered_(zeros(group.size(), decoder.source)),
        d_projected_(group.size(), decoder.query_width()),
        d_sums_(group.size(), 4 * decoder.width),
        d_contexts_(group.size() * group.longest(), decoder.value_width),
        d_scores_(2, decoder.source),
        first_cell_(zeros(1, decoder.width)) {}

  void run(const BackwardWeights& weights) {
    for (Index article : group_.rows)
      clear(d_keys(article)[0], decoder_.versions * decoder_.source * decoder_.key_width);
    for (Index step = group_.longest() - 1; step >= 0; --step) {
      const Index running = group_.running(step);
      for (Index member = 0; member < running; ++member) through_attention(member, step);
      weights.query.multiply(running, strided(d_projected_), d_states_, d_states_);
      for (Index member = 0; member < running; ++member) through_cell(member, step);
      weights.recurrent.multiply(running, strided(d_sums_), d_states_);
    }
    for (Index member = 0; member < group_.size(); ++member) finish(member);
  }

 private:
  Rows d_keys(Index article) const {
    return {d_.keys + article * decoder_.versions * decoder_.source * decoder_.key_width, decoder_.key_width};
  }

  void through_attention(Index member, Index step) {
    const Index article = group_.rows[member], now = article * steps_ + step;
    const Index value_width = decoder_.value_width, key_width = decoder_.key_width;
    add_scaled(d_states_[member], d_.d_states + now * decoder_.state_width(), 1, decoder_.state_width());
    float* d_context = d_contexts_[member * group_.longest() + step];
    copy(d_context, d_states_[member] + decoder_.width, value_width);

    const AttentionQuery query = decoder_.attention_query(article, trace_.queries[now], trace_.coverage[now]);
    const float *attention = trace_.attention[now], *upstream = d_.d_attention + now * decoder_.source;
    float *d_scores = d_scores_[0], *d_gated = d_scores_[1], d_gate = 0;
    multiply_by_vector(d_scores, decoder_.values_of(article, decoder_.versions - 1), d_context, query.length,
                       value_width);  // eq. 15
    if (query.gated_keys) {           // eq. 13
      multiply_by_vector(d_gated, decoder_.values_of(article, 0), d_context, query.length, value_width);
      add_scaled(d_gated, d_scores, -1, query.length);
      add_scaled(d_scores, d_gated, query.gate, query.length);
      d_gate = dot(attention, d_gated, query.length);
    }
    add_scaled(d_scores, upstream, 1, query.length);
    add_scaled(d_scores, d_covered_[member], 1, query.length);
    softmax_backward(d_scores, attention, query.length);  // eq. 14

    float* d_projected = d_projected_[member];
    clear(d_projected, key_width);
    attend_backward(query, d_scores,
                    {.query = d_projected,
                     .vector = d_vectors_[article],
                     .keys = d_keys(article).from((decoder_.versions - 1) * decoder_.source),
                     .gated_keys = d_keys(article),
                     .gate = &d_gate,
                     .coverage = d_covered_[member],
                     .coverage_weight = d_vectors_[article] + key_width});
    if (decoder_.versions == 2) d_projected[key_width] = d_gate * query.gate * (1 - query.gate);  // eq. 12
    copy(d_.queries + now * decoder_.query_width(), d_projected, decoder_.query_width());
  }

  void through_cell(Index member, Index step) {
    const Index now = group_.rows[member] * steps_ + step;
    lstm_cell_backward({.width = decoder_.width,
                        .gates = trace_.gates[now],
                        .earlier_cell = step ? trace_.cells[now - 1] : first_cell_[0],
                        .cell = trace_.cells[now],
                        .d_hidden = d_states_[member],
                        .d_cell = d_cells_[member],
                        .d_sums = d_sums_[member]});
    copy(d_.gates + now * 4 * decoder_.width, d_sums_[member], 4 * decoder_.width);
  }

  // The gradients of the first state and of the values, and zeros on padding.
  void finish(Index member) {
    const Index article = group_.rows[member], taken = group_.lengths[member], first = article * steps_;
    const Index value_width = decoder_.value_width, length = decoder_.length(article);
    copy(d_.initial + article * decoder_.state_width(), d_states_[member], decoder_.state_width());
    for (Rows field : {Rows{d_.gates, 4 * decoder_.width}, Rows{d_.queries, decoder_.query_width()}})
      clear(field[first + taken], (steps_ - taken) * field.stride);

    const Scratch shares = zeros(taken, length);
    for (Index version = 0; version < decoder_.versions; ++version) {
      for (Index step = 0; step < taken; ++step) {
        const float share = version_share(decoder_, trace_.queries[first + step], version);
        copy_scaled(shares[step], trace_.attention[first + step], share, length);
      }
      const Rows d_values{d_.values + (article * decoder_.versions + version) * decoder_.source * value_width,
                          value_width};
      multiply({.rows = length,
                .columns = value_width,
                .depth = taken,
                .left = transposed(shares),
                .right = d_contexts_.from(member * group_.longest()),
                .out = d_values});
      clear(d_values[length], (decoder_.source - length) * value_width);
    }
  }

  const Decoder& decoder_;
  const TraceRows<const float> trace_;
  const DecoderGradients& d_;
  const RowGroup& group_;
  const Index steps_;
  const Rows d_vectors_;
  Scratch d_states_, d_cells_, d_covered_;  // carried from step to step
  Scratch d_projected_, d_sums_, d_contexts_, d_scores_, first_cell_;
};

}  // namespace

void read_article(const Decoder& decoder, const ArticleReading& reading) {
  const Index length = decoder.length(reading.article);
  for (Index row = 0; row < reading.count; ++row) {
    attend(decoder.attention_query(reading.article, reading.projected[row], reading.covered[row]),
           reading.attention[row]);
    clear(reading.attention[row] + length, decoder.source - length);
  }
  for (Index version = 0; version < decoder.versions; ++version) {
    for (Index row = 0; row < reading.count; ++row) {
      const float share = version_share(decoder, reading.projected[row], version);
      copy_scaled(reading.shares[row], reading.attention[row], share, length);
    }
    multiply({.rows = reading.count,  // eq. 15
              .columns = decoder.value_width,
              .depth = length,
              .left = strided(reading.shares),
              .right = decoder.values_of(reading.article, version),
              .out = reading.context,
              .addend = version == 0 ? Rows{} : reading.context});
  }
}

void decoder_forward(const Decoder& decoder, const float* inputs, const DecoderTrace<float>& trace,
                     int threads) {
  Team::gather(threads, cost(decoder, trace.steps), [&](Team& team) {
    const Index width = decoder.width, state_width = decoder.state_width();
    const ForwardWeights weights{
        .recurrent = {transposed({decoder.recurrent, state_width}), state_width, 4 * width},
        .query = {transposed({decoder.query, width}), width, decoder.query_width()}};
    const auto groups =
        group_rows(trace.lengths, decoder.batch, trace.steps, largest_group(decoder), team.size());
    team.run(groups.size(),
             [&](Index group) { run_forward(decoder, weights, groups[group], {inputs, 4 * width}, trace); });
  });
}

void decoder_backward(const Decoder& decoder, const DecoderTrace<const float>& trace,
                      const DecoderGradients& d, int threads) {
  Team::gather(threads, 2 * cost(decoder, trace.steps), [&](Team& team) {
    const Index width = decoder.width, state_width = decoder.state_width(), key_width = decoder.key_width;
    const BackwardWeights weights{
        .recurrent = {strided({decoder.recurrent, state_width}), 4 * width, state_width},
        .query = {strided({decoder.query, width}), decoder.query_width(), width}};
    const Scratch d_vectors = zeros(decoder.batch, 2 * key_width);
    const auto groups =
        group_rows(trace.lengths, decoder.batch, trace.steps, largest_group(decoder), team.size());
    team.run(groups.size(),
             [&](Index group) { GroupBackward(decoder, trace, d, groups[group], d_vectors).run(weights); });

    clear(d.score, key_width);
    clear(d.coverage, key_width);
    for (Index article = 0; article < decoder.batch; ++article) {
      add_scaled(d.score, d_vectors[article], 1, key_width);
      add_scaled(d.coverage, d_vectors[article] + key_width, 1, key_width);
    }
  });
}

}  // namespace fastdims
