#include "co_attention.h"

#include <cmath>

#include "multiply.h"
#include "softmax.h"

namespace fastdims {
namespace {

double cost(const CoAttention& job) {
  return double(job.batch) * job.width * (job.longer.steps + job.width) * (job.shorter.steps + kLanes);
}

float score_scale(const CoAttention& job) { return job.softmax ? 1 / std::sqrt(float(job.width)) : 1; }

Linear projection(const CoAttention& job, WeightAndBias<const float> parameters) {
  return {job.batch * job.shorter.steps, job.width, job.width, parameters};
}

// One row of the batch. Scores are laid out [short, long].
class Pair {
 public:
  Pair(const CoAttention& job, Index row)
      : job_(job),
        row_(row),
        width_(job.width),
        // If one side is empty, so is what the other reads.
        many_(job.shorter.length(row) ? job.longer.length(row) : 0),
        few_(many_ ? job.shorter.length(row) : 0),
        long_states_(long_rows(job.longer.states)),
        short_states_(short_rows(job.shorter.states)) {}

  void forward(const CoAttentionTrace<float>& trace, float* long_output, float* short_output) const {
    const Rows over_short = score_rows(trace.over_short), over_long = score_rows(trace.over_long);
    for (Rows scores : {over_short, over_long}) clear(scores.data, job_.shorter.steps * job_.longer.steps);
    overlap(short_rows(trace.keys), long_states_, over_short);
    for (Index step = 0; step < few_; ++step) {
      float* scores = over_short[step];
      // A softmax over the long side ignores the offset.
      if (job_.softmax) copy(over_long[step], scores, many_);
      const float offset = dot(short_rows(trace.projected)[step], job_.longer.projection.bias, width_);
      for_each_vector(many_, [&](auto lanes) { lanes.add(scores, splat(offset)); });
      job_.softmax ? softmax(over_long[step], many_) : copy(over_long[step], scores, many_);
    }
    if (job_.softmax) softmax_of_columns(over_short);
    read_short(over_short, short_states_, long_rows(long_output));
    read_long(over_long, long_states_, short_rows(short_output));
  }

  // Fills the gradients of the long states, the keys and the offsets [B, G], and the short states' as values.
  void backward(const CoAttentionTrace<const float>& trace, const CoAttentionSideGradients& d_long,
                const CoAttentionSideGradients& d_short, float* d_keys, float* d_offsets) const {
    const ConstRows over_short = score_rows(trace.over_short), over_long = score_rows(trace.over_long);
    const ConstRows d_long_output = long_rows(d_long.d_output), d_short_output = short_rows(d_short.d_output);
    const Scratch d_scores(few_, many_), d_over_long(few_, many_);
    overlap(short_states_, d_long_output, d_scores);
    overlap(d_short_output, long_states_, d_over_long);
    if (job_.softmax) softmax_of_columns_backward(d_scores, over_short);
    d_offsets += row_ * job_.shorter.steps;
    clear(d_offsets, job_.shorter.steps);
    for (Index step = 0; step < few_; ++step) {
      d_offsets[step] = sum(d_scores[step], many_);
      if (job_.softmax)
        softmax_backward(d_over_long[step], over_long[step], many_);
      else
        d_offsets[step] += sum(d_over_long[step], many_);
      add_scaled(d_scores[step], d_over_long[step], 1, many_);
    }

    const Rows d_long_states = long_rows(d_long.states);
    read_short(d_scores, short_rows(trace.keys), d_long_states);
    read_short(over_long, d_short_output, d_long_states, d_long_states);
    read_long(over_short, d_long_output, short_rows(d_short.states));
    read_long(d_scores, long_states_, short_rows(d_keys));
  }

 private:
  template <class Number>
  RowsOf<Number> long_rows(Number* batch) const {
    return {batch + row_ * job_.longer.steps * width_, width_};
  }
  template <class Number>
  RowsOf<Number> short_rows(Number* batch) const {
    return {batch + row_ * job_.shorter.steps * width_, width_};
  }
  template <class Number>
  RowsOf<Number> score_rows(Number* batch) const {
    return {batch + row_ * job_.shorter.steps * job_.longer.steps, job_.longer.steps};
  }

  // scores = short_side long_side^T
  void overlap(ConstRows short_side, ConstRows long_side, Rows scores) const {
    const Scratch columns(width_, few_), products(many_, few_);
    copy_matrix(columns, transposed(short_side), width_, few_);
    multiply({.rows = many_,
              .columns = few_,
              .depth = width_,
              .left = strided(long_side),
              .right = columns,
              .out = products,
              .upcoming = {Upcoming{long_side[kTileRows], std::max<Index>(many_ - kTileRows, 0) * width_}}});
    copy_matrix(scores, transposed(products), few_, many_);
  }

  // out = weights^T short_side + addend, and zero on padding
  void read_short(ConstRows weights, ConstRows short_side, Rows out, ConstRows addend = {}) const {
    multiply({.rows = many_,
              .columns = width_,
              .depth = few_,
              .left = transposed(weights),
              .right = short_side,
              .out = out,
              .addend = addend});
    clear(out[many_], (job_.longer.steps - many_) * width_);
  }

  // out = weights long_side, and zero on padding
  void read_long(ConstRows weights, ConstRows long_side, Rows out) const {
    multiply({.rows = few_,
              .columns = width_,
              .depth = many_,
              .left = strided(weights),
              .right = long_side,
              .out = out});
    clear(out[few_], (job_.shorter.steps - few_) * width_);
  }

  void softmax_of_columns(Rows scores) const {
    for_each_vector(many_, [&](auto lanes) {
      Vector largest = splat(kLowest), total{};
      for (Index step = 0; step < few_; ++step) largest = maximum(lanes.load(scores[step]), largest);
      for (Index step = 0; step < few_; ++step) {
        const Vector odds = exp(lanes.load(scores[step]) - largest);
        lanes.store(scores[step], odds);
        total += odds;
      }
      for (Index step = 0; step < few_; ++step) lanes.store(scores[step], lanes.load(scores[step]) / total);
    });
  }

  void softmax_of_columns_backward(Rows gradient, ConstRows probabilities) const {
    for_each_vector(many_, [&](auto lanes) {
      Vector mean{};
      for (Index step = 0; step < few_; ++step)
        mean += lanes.load(gradient[step]) * lanes.load(probabilities[step]);
      for (Index step = 0; step < few_; ++step)
        lanes.store(gradient[step], lanes.load(probabilities[step]) * (lanes.load(gradient[step]) - mean));
    });
  }

  const CoAttention& job_;
  const Index row_, width_, many_, few_;
  const ConstRows long_states_, short_states_;
};

}  // namespace

void co_attention_forward(const CoAttention& job, float* long_output, float* short_output,
                          const CoAttentionTrace<float>& trace, int threads) {
  Team::gather(threads, cost(job), [&](Team& team) {
    projection(job, job.shorter.projection).forward(team, job.shorter.states, trace.projected);
    copy_scaled(trace.projected, trace.projected, score_scale(job),
                job.batch * job.shorter.steps * job.width);
    projection(job, job.longer.projection).input_gradient(team, trace.projected, trace.keys);  // W^T p
    team.run(job.batch, [&](Index row) { Pair(job, row).forward(trace, long_output, short_output); });
  });
}

void co_attention_backward(const CoAttention& job, const CoAttentionTrace<const float>& trace,
                           const CoAttentionSideGradients& d_long, const CoAttentionSideGradients& d_short,
                           int threads) {
  Team::gather(threads, 2 * cost(job), [&](Team& team) {
    const Index rows = job.batch * job.shorter.steps, width = job.width;
    const Scratch d_keys = contiguous(rows, width), d_projected = contiguous(rows, width), d_offsets(1, rows);
    team.run(job.batch, [&](Index row) {
      Pair(job, row).backward(trace, d_long, d_short, d_keys.data, d_offsets.data);
    });

    // The keys are the long side's projection run backwards, so their gradient runs it forwards.
    const Linear long_projection = projection(job, {.weight = job.longer.projection.weight, .bias = nullptr});
    long_projection.forward(team, d_keys.data, d_projected.data);
    long_projection.parameter_gradients(team, d_keys.data, trace.projected,
                                        {.weight = d_long.projection.weight, .bias = nullptr});
    clear(d_long.projection.bias, width);
    for (Index row = 0; row < rows; ++row) {
      add_scaled(d_long.projection.bias, trace.projected + row * width, d_offsets[0][row], width);
      add_scaled(d_projected[row], job.longer.projection.bias, d_offsets[0][row], width);
      copy_scaled(d_projected[row], d_projected[row], score_scale(job), width);
    }

    const Linear short_projection = projection(job, job.shorter.projection);
    short_projection.parameter_gradients(team, job.shorter.states, d_projected.data, d_short.projection);
    short_projection.input_gradient(team, d_projected.data, d_short.states, d_short.states);
  });
}

}  // namespace fastdims
