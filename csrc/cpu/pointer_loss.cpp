#include "pointer_loss.h"

#include "softmax_pass.h"

namespace fastdims {
namespace {

bool is_counted(const PointerLoss& job, Index row) { return job.target[row] != job.ignore_index; }

bool is_in_vocabulary(const PointerLoss& job, Index row) {
  return is_counted(job, row) && 0 <= job.target[row] && job.target[row] < job.vocabulary.size;
}

bool is_target_at(const PointerLoss& job, Index row, Index position) {
  return job.target[row] >= 0 && job.source_ids[row / job.steps * job.source + position] == job.target[row];
}

std::vector<Index> counted_rows(const PointerLoss& job) {
  std::vector<Index> rows;
  for (Index row = 0; row < job.rows(); ++row)
    if (is_counted(job, row)) rows.push_back(row);
  return rows;
}

const float* hidden_of(const PointerLoss& job, Index row) { return job.hidden + row * job.vocabulary.width; }

// The one-hot term of the vocabulary's gradient.
void subtract_target(const PointerLoss& job, Index row, float scale, WeightAndBias<float> d) {
  if (!d.weight || !is_in_vocabulary(job, row)) return;
  const Index word = job.target[row], width = job.vocabulary.width;
  add_scaled(d.weight + word * width, hidden_of(job, row), -scale, width);
  d.bias[word] -= scale;
}

double cost(const PointerLoss& job, Index rows, bool scans_vocabulary) {
  return double(rows) * job.vocabulary.width * (scans_vocabulary ? job.vocabulary.size : 64);
}

}  // namespace

void pointer_loss_forward(const PointerLoss& job, const PointerLossForward& forward,
                          const PointerLossTerms<float>& terms, int threads) {
  const std::vector<Index> counted = counted_rows(job);
  const Index width = job.vocabulary.width;
  Team::gather(threads, cost(job, counted.size(), true), [&](Team& team) {
    // The log-probabilities of the target's two ways; that of generating it lacks the logsumexp.
    std::vector<float> unnormalized(job.rows()), copied(job.rows());
    team.for_each_row(job.rows(), [&](Index row) {
      forward.loss[row] = forward.lse[row] = terms.generated_share[row] = terms.copy_factor[row] = 0;
      if (!is_counted(job, row)) {
        if (terms.mean_weight) clear(terms.mean_weight + row * width, width);
        return;
      }
      float mass = 0;
      for (Index position = 0; position < job.source; ++position)
        if (is_target_at(job, row, position)) mass += forward.attention[row * job.source + position];
      copied[row] = log_sigmoid(-job.gate_logit[row]) + std::log(mass);
      unnormalized[row] = -kInfinity;
      if (is_in_vocabulary(job, row))
        unnormalized[row] =
            log_sigmoid(job.gate_logit[row]) + job.vocabulary.logit(hidden_of(job, row), job.target[row]);
    });

    auto finish_row = [&](Index row, float lse) {
      const float generated = unnormalized[row] - lse, log_probability = log_add_exp(generated, copied[row]);
      forward.lse[row] = lse;
      forward.loss[row] = forward.impossible_loss;
      if (log_probability != -kInfinity) {
        forward.loss[row] = -log_probability;
        terms.generated_share[row] = std::exp(generated - log_probability);
        terms.copy_factor[row] = std::min(std::exp(log_sigmoid(-job.gate_logit[row]) - log_probability),
                                          forward.largest_copy_factor);
      }
      return forward.smoothing + (1 - forward.smoothing) * terms.generated_share[row];
    };
    softmax_pass(team, {.vocabulary = job.vocabulary,
                        .hidden = job.hidden,
                        .rows = counted,
                        .scale_for = finish_row,
                        .mean_weight = terms.mean_weight,
                        .sums = forward.d_vocabulary});
    for (Index row : counted)
      subtract_target(job, row, (1 - forward.smoothing) * terms.generated_share[row], forward.d_vocabulary);
  });
}

void pointer_loss_backward(const PointerLoss& job, const PointerLossTerms<const float>& terms,
                           const PointerLossGradients& d, int threads) {
  const std::vector<Index> counted = counted_rows(job);
  const Index width = job.vocabulary.width;
  auto d_loss = [&](Index row) { return d.d_loss ? d.d_loss[row] : 0; };
  auto d_lse = [&](Index row) { return d.d_lse ? d.d_lse[row] : 0; };
  auto on_target = [&](Index row) { return d_loss(row) * terms.generated_share[row]; };
  auto on_softmax = [&](Index row) { return on_target(row) + d_lse(row); };
  *d.upstream = counted.empty() ? 1 : d_loss(counted[0]) + d_lse(counted[0]);

  Team::gather(threads, cost(job, counted.size(), d.vocabulary.weight), [&](Team& team) {
    team.for_each_row(job.rows(), [&](Index row) {
      float* d_hidden = terms.mean_weight ? d.hidden + row * width : nullptr;
      d.gate_logit[row] = 0;
      clear(d.attention + row * job.source, job.source);
      if (d_hidden) clear(d_hidden, width);
      if (!is_counted(job, row)) return;

      if (terms.generated_share[row] != 0 || terms.copy_factor[row] != 0)  // else the target is impossible
        d.gate_logit[row] = d_loss(row) * (sigmoid(job.gate_logit[row]) - terms.generated_share[row]);
      for (Index position = 0; position < job.source; ++position)
        if (is_target_at(job, row, position))
          d.attention[row * job.source + position] = -d_loss(row) * terms.copy_factor[row];
      if (!d_hidden) return;
      copy_scaled(d_hidden, terms.mean_weight + row * width, on_softmax(row), width);
      if (is_in_vocabulary(job, row))
        add_scaled(d_hidden, job.vocabulary.weight_of(job.target[row]), -on_target(row), width);
    });

    if (!d.vocabulary.weight) return;
    softmax_pass(team, {.vocabulary = job.vocabulary,
                        .hidden = job.hidden,
                        .rows = counted,
                        .scale_for = [&](Index row, float) { return on_softmax(row); },
                        .mean_weight = nullptr,
                        .sums = d.vocabulary});
    for (Index row : counted) subtract_target(job, row, on_target(row), d.vocabulary);
  });
}

}  // namespace fastdims
