#include "matmul.h"

#include "multiply.h"
#include "team.h"

namespace fastdims {
namespace {

// A block of each of the three matrices fits in the second-level cache together.
constexpr Index kBlockRows = 40 * kTileRows, kBlockColumns = 256, kBlockDepth = 128;

void multiply_block(const Matmul& job, Index matrix, Slice rows, Slice columns) {
  const Strided left = job.left[matrix].from(rows.begin), right = job.right[matrix].from(0, columns.begin);
  const Rows out = Rows{job.out, job.columns}.from(matrix * job.rows + rows.begin, columns.begin);
  const bool left_is_transposed = job.left.first.row_stride == 1 && job.left.first.column_stride != 1;
  Scratch left_copy(left_is_transposed ? kBlockDepth : 0, rows.size());
  ConstRows addend = ConstRows{job.bias, 0}.from(0, columns.begin);

  const Index stretches = std::max<Index>(1, divide_up(job.depth, kBlockDepth));
  for (Index stretch = 0; stretch < stretches; ++stretch) {
    const Slice depth(job.depth, stretches, stretch, kLanes);
    Strided part = left.from(0, depth.begin);
    if (left_is_transposed) {
      copy_matrix(left_copy, {part.data, part.column_stride, 1}, depth.size(), rows.size());
      part = transposed(left_copy);
    }
    PackedMatrix(right.from(depth.begin), depth.size(), columns.size()).multiply(rows.size(), part, out, addend);
    addend = out;
  }
}

}  // namespace

void matmul(const Matmul& job, int threads) {
  if (job.batch == 0 || job.rows == 0 || job.columns == 0) return;
  Team::gather(threads, double(job.batch) * (job.rows + 8) * job.columns * job.depth, [&](Team& team) {
    Index row_blocks = divide_up(job.rows, kBlockRows), column_blocks = divide_up(job.columns, kBlockColumns);
    // Cut further, along the longer side, until the threads can share the blocks evenly.
    auto is_uneven = [&](Index blocks) { return blocks < team.shares() && blocks % team.size() != 0; };
    while (is_uneven(job.batch * row_blocks * column_blocks)) {
      const Index height = job.rows / row_blocks, width = job.columns / column_blocks;
      if (width >= 2 * kPanelWidth && width >= height) ++column_blocks;
      else if (height >= 4 * kTileRows) ++row_blocks;
      else break;
    }
    team.run(job.batch * row_blocks * column_blocks, [&](Index block) {
      const Slice columns(job.columns, column_blocks, block % column_blocks, kPanelWidth);
      const Slice rows(job.rows, row_blocks, block / column_blocks % row_blocks, kTileRows);
      multiply_block(job, block / column_blocks / row_blocks, rows, columns);
    });
  });
}

}  // namespace fastdims
