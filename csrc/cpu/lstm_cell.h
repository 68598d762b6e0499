// One row of one LSTM step. The gates are in torch's order: input, forget, candidate, output.
#pragma once

#include "activations.h"

namespace fastdims {

struct LstmCell {
  Index width;
  const float* sums;          // [4H]: the gates before their activation
  const float* earlier_cell;  // [H]
  float* gates;               // [4H]; may be `sums`
  float* cell;                // [H]; may be `earlier_cell`
  float* hidden;              // [H]
};

inline void lstm_cell(const LstmCell step) {
  const Index width = step.width;
  // Short loops let the core overlap more of these long chains of arithmetic than one long loop would.
  for_each_vector(2 * width, [&](auto lanes) { lanes.store(step.gates, sigmoid(lanes.load(step.sums))); });
  for_each_vector(width, [&](auto lanes) {
    Vector candidate = tanh(lanes.load(step.sums + 2 * width));
    Vector kept = lanes.load(step.gates + width) * lanes.load(step.earlier_cell);
    lanes.store(step.gates + 2 * width, candidate);
    lanes.store(step.cell, kept + lanes.load(step.gates) * candidate);
  });
  for_each_vector(width, [&](auto lanes) {
    Vector output = sigmoid(lanes.load(step.sums + 3 * width));
    lanes.store(step.gates + 3 * width, output);
    lanes.store(step.hidden, output * tanh(lanes.load(step.cell)));
  });
}

struct LstmCellGradient {
  Index width;
  const float *gates, *earlier_cell, *cell, *d_hidden;
  float* d_cell;  // of this step's cell on entry, and of the earlier one on return
  float* d_sums;  // [4H]
};

inline void lstm_cell_backward(const LstmCellGradient step) {
  const Index width = step.width;
  for_each_vector(width, [&](auto lanes) {
    Vector input = lanes.load(step.gates), forget = lanes.load(step.gates + width);
    Vector candidate = lanes.load(step.gates + 2 * width), output = lanes.load(step.gates + 3 * width);
    Vector squashed = tanh(lanes.load(step.cell)), d_hidden = lanes.load(step.d_hidden);
    Vector d_cell = lanes.load(step.d_cell) + d_hidden * output * (1 - squashed * squashed);
    lanes.store(step.d_sums, d_cell * candidate * input * (1 - input));
    lanes.store(step.d_sums + width, d_cell * lanes.load(step.earlier_cell) * forget * (1 - forget));
    lanes.store(step.d_sums + 2 * width, d_cell * input * (1 - candidate * candidate));
    lanes.store(step.d_sums + 3 * width, d_hidden * squashed * output * (1 - output));
    lanes.store(step.d_cell, d_cell * forget);
  });
}

}  // namespace fastdims
