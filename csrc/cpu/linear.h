// A linear layer within a larger kernel, forwards and backwards.
#pragma once

#include "matmul.h"

namespace fastdims {

// A layer's two parameters, or their gradients.
template <class Number>
struct WeightAndBias {
  Number *weight, *bias;
};

// Over `rows` rows. All matrices are contiguous.
struct Linear {
  Index rows, inputs, outputs;
  WeightAndBias<const float> parameters;  // [outputs, inputs] and [outputs]

  void forward(Team& team, const float* x, float* out) const {
    matmul(team, {.rows = rows,
                  .columns = outputs,
                  .depth = inputs,
                  .left = {strided({x, inputs})},
                  .right = {transposed({parameters.weight, inputs})},
                  .out = out,
                  .addend = {parameters.bias, 0}});
  }

  // d_x = d_out weight + d_residual, which may be null or `d_x` itself.
  void input_gradient(Team& team, const float* d_out, float* d_x, const float* d_residual = nullptr) const {
    matmul(team, {.rows = rows,
                  .columns = inputs,
                  .depth = outputs,
                  .left = {strided({d_out, outputs})},
                  .right = {strided({parameters.weight, inputs})},
                  .out = d_x,
                  .addend = {d_residual, inputs}});
  }

  // The bias's gradient may be null.
  void parameter_gradients(Team& team, const float* x, const float* d_out, WeightAndBias<float> d) const {
    matmul(team, {.rows = outputs,
                  .columns = inputs,
                  .depth = rows,
                  .left = {transposed({d_out, outputs})},
                  .right = {strided({x, inputs})},
                  .out = d.weight});
    if (!d.bias) return;
    clear(d.bias, outputs);
    for (Index row = 0; row < rows; ++row) add_scaled(d.bias, d_out + row * outputs, 1, outputs);
  }
};

}  // namespace fastdims
