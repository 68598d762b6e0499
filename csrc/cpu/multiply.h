// Matrix products on one thread, which every kernel builds on.
#pragma once

#include <array>

#include "matrix.h"

namespace fastdims {

// A tile of the product stays in registers.
constexpr int kTileRows = 6, kTileVectors = kRegisters / 8;
constexpr Index kPanelWidth = kTileVectors * kLanes;

// Memory that the next product needs. It is fetched a little at a time, behind this one's arithmetic.
struct Upcoming {
  const float* data = nullptr;
  Index length = 0;
};

using Upcomings = std::array<Upcoming, 2>;

// out [rows, columns] = left [rows, depth] right [depth, columns] + addend
struct Product {
  Index rows, columns, depth;
  Strided left;
  ConstRows right;
  Rows out;
  ConstRows addend = {};            // absent, `out` itself, another matrix, or with a stride of 0 a bias
  const float* row_bias = nullptr;  // [rows]: added to each column
  Upcomings upcoming = {};
};

void multiply(const Product& product);

// out [rows] = matrix [rows, length] vector [length]
void multiply_by_vector(float* out, ConstRows matrix, const float* vector, Index rows, Index length);

// Copies a matrix in any layout.
void copy_matrix(Rows to, Strided from, Index rows, Index columns);

// The right side of many products, laid out in the order in which they read it.
class PackedMatrix {
 public:
  PackedMatrix(Index depth, Index columns);
  PackedMatrix(Strided matrix, Index depth, Index columns);

  // Fills `count` of its rows, from `first_row` on.
  void set_rows(Index first_row, Index count, Strided matrix);
  // out = left this + addend, as in `Product`
  void multiply(Index rows, Strided left, Rows out, ConstRows addend = {}, Upcomings upcoming = {},
                const float* row_bias = nullptr) const;

 private:
  Rows panel(Index first_column) const { return panels_.from(first_column / panel_width_ * depth_); }

  Index depth_, columns_;
  Index panel_count_, panel_width_;  // the panels are equally wide, since a thin one is slow
  Scratch panels_;
};

}  // namespace fastdims
