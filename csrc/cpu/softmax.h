// The softmax of one short array, and its gradient, in place.
#pragma once

#include <algorithm>

#include "activations.h"

namespace fastdims {

// Scores that are all -inf give zeros.
inline void softmax(float* scores, Index length) {
  float largest = kLowest;
  for (Index index = 0; index < length; ++index) largest = std::max(largest, scores[index]);
  Vector sums{};
  for_each_vector(length, [&](auto lanes) {
    lanes.store(scores, exp(lanes.load(scores) - largest));
    sums += lanes.load(scores);  // read back, so that lanes past the end are 0
  });
  const float total = sum_lanes(sums), scale = total == 0 ? 0 : 1 / total;
  for_each_vector(length, [&](auto lanes) { lanes.store(scores, scale * lanes.load(scores)); });
}

// Turns the gradient of the probabilities into that of their scores.
inline void softmax_backward(float* gradient, const float* probabilities, Index length) {
  const float mean = dot(gradient, probabilities, length);
  for_each_vector(length, [&](auto lanes) {
    lanes.store(gradient, lanes.load(probabilities) * (lanes.load(gradient) - mean));
  });
}

}  // namespace fastdims
