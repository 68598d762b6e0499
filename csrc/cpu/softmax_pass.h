// The pointer loss's pass over the vocabulary, with z = W h + b.
//
// It finds logsumexp(z), and for the gradients softmax(z) W and the sums of softmax(z) over rows. These are
// three products where a pass in each direction would take four. Only kChunkRows rows have their logits at
// once.
#pragma once

#include "vocabulary.h"

namespace fastdims {

constexpr Index kChunkRows = 128;

// Sums over rows of scale * softmax(z), times h and times 1. A row's scale may depend on its logsumexp:
//
//     scale = d_lse + d_generated * sigmoid(log_odds - lse)
struct SoftmaxSums {
  const float *d_lse, *d_generated, *log_odds;  // [N]
  float* weight;                                // [V, D]
  float* bias;                                  // [V]
};

struct SoftmaxPass {
  Index rows;
  Vocabulary vocabulary;
  const float* hidden;  // [N, D]
  const bool* counted;  // [N]; the other rows cost nothing and get zeros
  float* lse;           // [N]
  float* mean_weight;   // [N, D]: softmax(z) W, or null
  SoftmaxSums sums;     // all null if not wanted
};

void softmax_pass(const SoftmaxPass& job, int threads);

}  // namespace fastdims
