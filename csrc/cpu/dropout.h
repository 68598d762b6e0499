// Dropout whose mask is a hash of a seed and each element's index. The gradient makes it again, so it is not
// kept.
#pragma once

#include "simd.h"

namespace fastdims {

struct Dropout {
  Index size;
  double probability;  // of a zero; below 1
  std::uint64_t seed;
  const float* x;
  float* out;
};

void dropout(const Dropout& job, int threads);

}  // namespace fastdims
