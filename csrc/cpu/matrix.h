// Views of matrices, and scratch memory.
#pragma once

#include <algorithm>
#include <cstdlib>
#include <memory>
#include <new>

#include "simd.h"

namespace fastdims {

constexpr Index kCacheLine = 64;  // bytes
constexpr Index kLineFloats = kCacheLine / sizeof(float);

// A matrix whose rows are contiguous.
template <class Number>
struct RowsOf {
  Number* data = nullptr;
  Index stride = 0;

  Number* operator[](Index row) const { return data + row * stride; }
  explicit operator bool() const { return data != nullptr; }
  operator RowsOf<const Number>() const { return {data, stride}; }
  // The part from this row and column on. That of an absent matrix is absent.
  RowsOf from(Index row, Index column = 0) const {
    return {data ? data + row * stride + column : nullptr, stride};
  }
};

using Rows = RowsOf<float>;
using ConstRows = RowsOf<const float>;

// A matrix in any layout.
struct Strided {
  const float* data = nullptr;
  Index row_stride = 0, column_stride = 1;

  Strided from(Index row, Index column = 0) const {
    return {data + row * row_stride + column * column_stride, row_stride, column_stride};
  }
  Strided transposed() const { return {data, column_stride, row_stride}; }
};

inline Strided strided(ConstRows matrix) { return {matrix.data, matrix.stride, 1}; }
inline Strided transposed(ConstRows matrix) { return {matrix.data, 1, matrix.stride}; }

// An odd number of cache lines: rows a power of two apart would compete for a few sets of the cache.
constexpr Index padded_stride(Index columns) { return (divide_up(columns, kLineFloats) | 1) * kLineFloats; }

// An aligned matrix that owns its memory, which starts out unwritten.
class Scratch : public Rows {
 public:
  Scratch() = default;
  Scratch(Index rows, Index columns) : Scratch(rows, columns, padded_stride(columns)) {}
  Scratch(Index rows, Index, Index row_stride) : size_(rows * row_stride) {
    // Aligned by hand: glibc's own aligned blocks leave splinters that keep it from reusing large ones.
    memory_.reset(new char[size_ * sizeof(float) + kCacheLine - 1]);
    data = reinterpret_cast<float*>(round_up(reinterpret_cast<Index>(memory_.get()), kCacheLine));
    stride = row_stride;
  }

  void fill(float value) { std::fill_n(data, size_, value); }

 private:
  Index size_ = 0;
  std::unique_ptr<char[]> memory_;
};

inline Scratch contiguous(Index rows, Index columns) { return Scratch(rows, columns, columns); }

inline Scratch zeros(Index rows, Index columns) {
  Scratch matrix(rows, columns);
  matrix.fill(0);
  return matrix;
}

FASTDIMS_INLINE void copy(float* to, const float* from, Index length) {
  for_each_vector(length, [&](auto lanes) { lanes.store(to, lanes.load(from)); });
}

// For what will not be read soon. Call finish_streaming after the last.
FASTDIMS_INLINE void copy_past_cache(float* to, const float* from, Index length) {
  if (reinterpret_cast<Index>(to) % kCacheLine || length % kLineFloats) return copy(to, from, length);
  for (Index offset = 0; offset < length; offset += kLanes) stream(to + offset, load(from + offset));
}

inline void clear(float* array, Index length) { std::fill_n(array, length, 0.f); }

// Asks for floats that are about to be used.
FASTDIMS_INLINE void prefetch(const float* array, Index length) {
  for (Index offset = 0; offset < length; offset += kLineFloats) __builtin_prefetch(array + offset, 0, 2);
}

}  // namespace fastdims
