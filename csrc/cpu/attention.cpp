#include "attention.h"

#include "softmax.h"
#include "team.h"

namespace fastdims {
namespace {

constexpr double kTanhCost = 16;  // in multiply-adds

template <class Lanes>
FASTDIMS_INLINE Vector features(const AttentionQuery& query, Index position, Lanes lanes) {
  Vector key = lanes.load(query.keys[position]), sum = key + lanes.load(query.query);
  if (query.gated_keys) sum += query.gate * (lanes.load(query.gated_keys[position]) - key);
  if (query.coverage) sum += query.coverage[position] * lanes.load(query.coverage_weight);
  return tanh(sum);
}

AttentionQuery query_of(const AdditiveAttention& job, Index row, Index step) {
  const Index index = row * job.steps + step;
  return {.length = job.source,
          .width = job.width,
          .query = job.query + index * job.width,
          .vector = job.vector,
          .keys = {job.keys + row * job.source * job.width, job.width},
          .coverage = job.coverage ? job.coverage + index * job.source : nullptr,
          .coverage_weight = job.coverage_weight,
          .mask = job.mask ? job.mask + row * job.source : nullptr};
}

double cost(const AdditiveAttention& job) {
  return kTanhCost * job.batch * job.steps * job.source * job.width;
}

}  // namespace

void attend(const AttentionQuery& shared_query, float* attention) {
  const AttentionQuery query = shared_query;  // a copy, which no store can change, stays in registers
  for (Index position = 0; position < query.length; ++position) {
    attention[position] = -kInfinity;
    if (query.mask && !query.mask[position]) continue;
    Vector sums{};
    for_each_vector(query.width,
                    [&](auto lanes) { sums += features(query, position, lanes) * lanes.load(query.vector); });
    attention[position] = sum_lanes(sums);
  }
  softmax(attention, query.length);
}

void attend_backward(const AttentionQuery& shared_query, const float* d_scores,
                     const AttentionGradients& shared_d) {
  const AttentionQuery query = shared_query;
  const AttentionGradients d = shared_d;
  Vector d_gate{};
  for (Index position = 0; position < query.length; ++position) {
    if (query.mask && !query.mask[position]) continue;
    const float d_score = d_scores[position];
    Vector d_coverage{};
    for_each_vector(query.width, [&](auto lanes) {
      Vector feature = features(query, position, lanes);
      Vector d_sum = d_score * lanes.load(query.vector) * (1 - feature * feature);
      lanes.add(d.vector, d_score * feature);
      lanes.add(d.query, d_sum);
      lanes.add(d.keys[position], (1 - query.gate) * d_sum);
      if (query.gated_keys) {
        lanes.add(d.gated_keys[position], query.gate * d_sum);
        d_gate += d_sum * (lanes.load(query.gated_keys[position]) - lanes.load(query.keys[position]));
      }
      if (query.coverage) {
        lanes.add(d.coverage_weight, query.coverage[position] * d_sum);
        d_coverage += d_sum * lanes.load(query.coverage_weight);
      }
    });
    if (query.coverage) d.coverage[position] += sum_lanes(d_coverage);
  }
  if (query.gated_keys) *d.gate += sum_lanes(d_gate);
}

void additive_attention_forward(const AdditiveAttention& job, float* attention, int threads) {
  Team::gather(threads, cost(job), [&](Team& team) {
    team.run(team.shares(), [&](Index share) {
      const Slice queries(job.batch * job.steps, team.shares(), share);
      for (Index index = queries.begin; index < queries.end; ++index)
        attend(query_of(job, index / job.steps, index % job.steps), attention + index * job.source);
    });
  });
}

void additive_attention_backward(const AdditiveAttention& job, const float* d_scores,
                                 const AdditiveAttentionGradients& d, int threads) {
  Team::gather(threads, cost(job), [&](Team& team) {
    const Index width = job.width, source = job.source;
    // With fewer rows than threads, a row's steps are shared out too, each part with its own sum for the
    // keys.
    const Index parts = divide_up(team.size(), std::max<Index>(job.batch, 1)), tasks = job.batch * parts;
    const Scratch d_vectors = zeros(tasks, width), d_coverage_weights = zeros(tasks, width);
    const Scratch d_key_parts = zeros(parts > 1 ? tasks : 0, source * width);
    const Rows d_keys{d.keys, source * width};

    team.run(tasks, [&](Index task) {
      const Index row = task / parts;
      const Slice steps(job.steps, parts, task % parts);
      if (task % parts == 0) clear(d_keys[row], source * width);
      for (Index step = steps.begin; step < steps.end; ++step) {
        const Index index = row * job.steps + step;
        float* d_coverage = job.coverage ? d.coverage + index * source : nullptr;
        if (d_coverage) clear(d_coverage, source);
        clear(d.query + index * width, width);
        attend_backward(query_of(job, row, step), d_scores + index * source,
                        {.query = d.query + index * width,
                         .vector = d_vectors[task],
                         .keys = {parts > 1 ? d_key_parts[task] : d_keys[row], width},
                         .coverage = d_coverage,
                         .coverage_weight = d_coverage_weights[task]});
      }
    });

    clear(d.vector, width);
    if (job.coverage) clear(d.coverage_weight, width);
    for (Index task = 0; task < tasks; ++task) {
      add_scaled(d.vector, d_vectors[task], 1, width);
      if (job.coverage) add_scaled(d.coverage_weight, d_coverage_weights[task], 1, width);
      if (parts > 1) add_scaled(d_keys[task / parts], d_key_parts[task], 1, source * width);
    }
  });
}

}  // namespace fastdims
