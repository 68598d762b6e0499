// The pointer-generator's loss and its gradient. fastdims/ops/pointer/loss.py has the algebra.
#pragma once

#include "linear.h"
#include "vocabulary.h"

namespace fastdims {

struct PointerLoss {
  Index batch, steps, source, ignore_index;
  Vocabulary vocabulary;
  const float* hidden;      // [B, T, D]
  const float* gate_logit;  // [B, T]
  const Index* source_ids;  // [B, S]
  const Index* target;      // [B, T]

  Index rows() const { return batch * steps; }
};

// What the gradient needs, for each of the B * T rows. All are 0 on ignored rows.
template <class Number>
struct PointerLossTerms {
  Number *generated_share, *copy_factor;
  Number* mean_weight;  // [B, T, D]: softmax(z) W; or null, if `hidden` needs no gradient
};

struct PointerLossForward {
  const float* attention;  // [B, T, S]
  float impossible_loss, largest_copy_factor;
  float *loss, *lse;  // [B, T]
  // Null, or the vocabulary's gradient for the sum over rows of (1 - smoothing) loss + smoothing lse.
  WeightAndBias<float> d_vocabulary;
  float smoothing;
};

struct PointerLossGradients {
  const float *d_loss, *d_lse;  // [B, T]; either may be null
  float *hidden, *gate_logit, *attention;
  WeightAndBias<float> vocabulary;  // null if it is not wanted
  float* upstream;                  // [1]: d_loss + d_lse of the first row that counts, or 1
};

void pointer_loss_forward(const PointerLoss& job, const PointerLossForward& forward,
                          const PointerLossTerms<float>& terms, int threads);
void pointer_loss_backward(const PointerLoss& job, const PointerLossTerms<const float>& terms,
                           const PointerLossGradients& d, int threads);

}  // namespace fastdims
