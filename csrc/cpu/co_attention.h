// Co-attention (eq. 8-10) between a long sequence and a short one. Padding costs nothing.
//
// Only the short side is projected, twice: (W x + b) . p = x . (W^T p) + b . p, a key and an offset.
#pragma once

#include "linear.h"

namespace fastdims {

struct CoAttentionSide {
  Index steps;
  const float* states;   // [B, steps, D]
  const Index* lengths;  // [B], or null
  WeightAndBias<const float> projection;

  Index length(Index row) const { return lengths ? std::clamp<Index>(lengths[row], 0, steps) : steps; }
};

struct CoAttention {
  Index batch, width;
  bool softmax;
  CoAttentionSide longer, shorter;
};

// What the gradient needs.
template <class Number>
struct CoAttentionTrace {
  Number *projected, *keys;  // [B, G, D]
  // [B, G, S], zero on padding: the weights with which the long side reads the short one, and the reverse.
  Number *over_short, *over_long;
};

struct CoAttentionSideGradients {
  const float* d_output;  // [B, steps, D]
  float* states;
  WeightAndBias<float> projection;
};

void co_attention_forward(const CoAttention& job, float* long_output, float* short_output,
                          const CoAttentionTrace<float>& trace, int threads);
void co_attention_backward(const CoAttention& job, const CoAttentionTrace<const float>& trace,
                           const CoAttentionSideGradients& d_long, const CoAttentionSideGradients& d_short,
                           int threads);

}  // namespace fastdims
