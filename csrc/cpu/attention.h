// Additive attention of one query over one article (eq. 13-14), and its gradient:
//
//     attention = softmax(tanh(query + key + coverage * coverage_weight) . vector)
#pragma once

#include "matrix.h"

namespace fastdims {

struct AttentionQuery {
  Index length, width;
  const float* query;   // [A]
  const float* vector;  // [A]
  ConstRows keys;       // [length, A]
  // With these, key = gate * gated_keys + (1 - gate) * keys.
  ConstRows gated_keys = {};
  float gate = 0;
  const float* coverage = nullptr;         // [length]
  const float* coverage_weight = nullptr;  // [A]
  const bool* mask = nullptr;              // [length]: false where attention is zero
};

// Each is added to, and must be present if the query has the matching input.
struct AttentionGradients {
  float *query, *vector;
  Rows keys, gated_keys = {};
  float* gate = nullptr;
  float *coverage = nullptr, *coverage_weight = nullptr;
};

// Writes attention [length].
void attend(const AttentionQuery& query, float* attention);
// `d_scores` [length] is the gradient before the softmax.
void attend_backward(const AttentionQuery& query, const float* d_scores, const AttentionGradients& d);

// ---- The op, for a batch

struct AdditiveAttention {
  Index batch, steps, source, width;
  const float* query;            // [B, T, A]
  const float* keys;             // [B, S, A]
  const float* vector;           // [A]
  const bool* mask;              // [B, S], or null
  const float* coverage;         // [B, T, S], or null
  const float* coverage_weight;  // [A], with `coverage`
};

struct AdditiveAttentionGradients {
  float *query, *keys, *vector, *coverage, *coverage_weight;
};

void additive_attention_forward(const AdditiveAttention& job, float* attention, int threads);
void additive_attention_backward(const AdditiveAttention& job, const float* d_scores,
                                 const AdditiveAttentionGradients& d, int threads);

}  // namespace fastdims
