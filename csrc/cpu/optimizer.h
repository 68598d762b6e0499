// Clipping by value and AdamW or Adagrad, in one pass over memory, from the gradients where they lie.
#pragma once

#include <vector>

#include "simd.h"

namespace fastdims {

// One parameter's gradient: dense, sparse in its rows, or absent, which stands for zeros.
struct Gradient {
  Index start, size;    // of the parameter in the flat buffers
  const float* values;  // [size], or [entries, row_width], or null
  bool is_sparse = false;
  const Index* rows = nullptr;  // [entries], in any order and with repeats
  Index entries = 0, row_width = 0;
};

struct Update {
  std::vector<Gradient> gradients;
  float *weights, *squares;
  float* momentum;  // null for Adagrad
  double step;      // counted from 1
  double learning_rate;
  double gradient_scale;  // applied before the clipping
  double clip_value, weight_decay, beta1, beta2, epsilon;
};

void optimizer_step(const Update& update, int threads);

}  // namespace fastdims
