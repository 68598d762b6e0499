// One bidirectional LSTM layer over padded rows. Padding costs nothing.
#pragma once

#include <array>

#include "matrix.h"

namespace fastdims {

template <class Number>
struct LstmWeights {
  Number* input;           // [4H, I]
  Number* recurrent;       // [4H, H]
  Number* input_bias;      // [4H]
  Number* recurrent_bias;  // [4H]
};

struct Bilstm {
  Index batch, steps, input_width, width;
  const float* x;                                   // [B, S, I]
  const Index* lengths;                             // [B]
  std::array<LstmWeights<const float>, 2> weights;  // forward, then reverse
};

// What the gradient needs. `gates` and `cells` are left unwritten on padding, and are null with no gradient.
template <class Number>
struct BilstmTrace {
  Number* output;  // [B, S, 2H]
  Number* gates;   // [B, S, 8H]
  Number* cells;   // [B, S, 2H]
};

struct BilstmLastStates {
  float *hidden, *cell;  // [B, 2, H]
};

struct BilstmGradients {
  const float *d_output, *d_hidden, *d_cell;  // each may be null
  float* d_x;
  std::array<LstmWeights<float>, 2> d_weights;
};

void bilstm_forward(const Bilstm& layer, BilstmTrace<float> trace, BilstmLastStates last, int threads);
void bilstm_backward(const Bilstm& layer, BilstmTrace<const float> trace, const BilstmGradients& gradients,
                     int threads);

}  // namespace fastdims
