// Conditional self-attention (eq. 5-7) over a few segments: post-LN Transformer layers, and their gate.
#pragma once

#include <vector>

#include "linear.h"

namespace fastdims {

template <class Number>
struct LayerParameters {
  Index inner;  // F, the width of the feed-forward layer
  WeightAndBias<Number> qkv, output, expand, reduce, first_norm, second_norm;
};

struct SelfAttention {
  Index batch, segments, width, heads;
  const float* x;          // [B, G, D]
  const float* condition;  // [B, D]
  const Index* lengths;    // [B], or null
  std::vector<LayerParameters<const float>> layers;
  WeightAndBias<const float> gate;  // [D] and [1]

  Index rows() const { return batch * segments; }
  Index length(Index video) const {
    return lengths ? std::clamp<Index>(lengths[video], 0, segments) : segments;
  }
  // How many floats the forward pass keeps for the gradient.
  Index kept_size() const;
};

struct SelfAttentionGradients {
  const float* d_output;  // [B, G, D]
  float *x, *condition;
  std::vector<LayerParameters<float>> layers;
  WeightAndBias<float> gate;
};

void self_attention_forward(const SelfAttention& job, float* output, float* kept, int threads);
void self_attention_backward(const SelfAttention& job, const float* kept, const SelfAttentionGradients& d,
                             int threads);

}  // namespace fastdims
