// A batch of matrix products in any layout, on all threads.
#pragma once

#include "matrix.h"
#include "team.h"

namespace fastdims {

struct Matrices {
  Strided first;
  Index batch_stride = 0;

  Strided operator[](Index index) const {
    return {first.data + index * batch_stride, first.row_stride, first.column_stride};
  }
};

// out = left right + addend
struct Matmul {
  Index batch = 1, rows, columns, depth;
  Matrices left;          // [batch, rows, depth]
  Matrices right;         // [batch, depth, columns]
  float* out;             // [batch, rows, columns]
  ConstRows addend = {};  // absent, `out` itself, another matrix, or with a stride of 0 a bias
  // Given these, the other rows or columns of `left` are padding, which counts as zeros and costs nothing.
  const bool* real_rows = nullptr;   // [rows]
  const bool* real_depth = nullptr;  // [depth]
};

void matmul(Team& team, const Matmul& job);
void matmul(const Matmul& job, int threads);

}  // namespace fastdims
