// The pointer loss's pass over the vocabulary, with z = W h + b.
//
// It finds logsumexp(z), and for the gradients softmax(z) W and the sums of softmax(z) over rows. These are
// three products where a pass in each direction would take four. Only kChunkRows rows have their logits at
// once.
#pragma once

#include <span>

#include "linear.h"
#include "vocabulary.h"

namespace fastdims {

constexpr Index kChunkRows = 128;

struct SoftmaxPass {
  Vocabulary vocabulary;
  const float* hidden;          // [N, D]
  std::span<const Index> rows;  // those to take
  // Gets each row's logsumexp as soon as it is known, and gives the row's scale in `sums`.
  std::function<float(Index row, float lse)> scale_for;
  float* mean_weight;  // [N, D]: softmax(z) W, or null
  // [V, D] and [V], or null: the sums over rows of scale * softmax(z), times h and times 1.
  WeightAndBias<float> sums;
};

void softmax_pass(Team& team, const SoftmaxPass& job);

}  // namespace fastdims
