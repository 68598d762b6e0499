// A batch of matrix products in any layout, on all threads.
#pragma once

#include "matrix.h"

namespace fastdims {

struct Matrices {
  Strided first;
  Index batch_stride;

  Strided operator[](Index index) const {
    return {first.data + index * batch_stride, first.row_stride, first.column_stride};
  }
};

struct Matmul {
  Index batch, rows, columns, depth;
  Matrices left;      // [batch, rows, depth]
  Matrices right;     // [batch, depth, columns]
  const float* bias;  // [columns], or null
  float* out;         // [batch, rows, columns]
};

void matmul(const Matmul& job, int threads);

}  // namespace fastdims
