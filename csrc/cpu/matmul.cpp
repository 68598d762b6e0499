#include "matmul.h"

#include "multiply.h"
#include "team.h"

namespace fastdims {
namespace {

// A task packs the right side of its block, which fits in the second-level cache, and passes strips of rows
// by it.
constexpr Index kBlockRows = 160 * kTileRows, kBlockColumns = 256, kBlockDepth = 256,
                kStripRows = 8 * kTileRows;

// These rows of a matrix, if their `used` floats lie close enough together to fetch them as one stretch.
Upcoming upcoming_rows(Strided first, Index rows, Index used) {
  const bool is_dense = rows > 0 && first.column_stride == 1 && first.row_stride <= 2 * used;
  return is_dense ? Upcoming{first.data, rows * first.row_stride} : Upcoming{};
}

void multiply_block(const Matmul& job, Index matrix, Slice rows, Slice columns) {
  const Strided left = job.left[matrix].from(rows.begin), right = job.right[matrix].from(0, columns.begin);
  const Rows out = Rows{job.out, job.columns}.from(matrix * job.rows + rows.begin, columns.begin);
  const bool left_is_transposed = left.row_stride == 1 && left.column_stride != 1;
  const Scratch left_copy(left_is_transposed ? std::min(job.depth, kBlockDepth) : 0, rows.size());
  ConstRows addend = ConstRows{job.bias, 0}.from(0, columns.begin);

  const Index stretches = std::max<Index>(1, divide_up(job.depth, kBlockDepth));
  for (Index stretch = 0; stretch < stretches; ++stretch, addend = out) {
    const Slice depth(job.depth, stretches, stretch, kLanes);
    const PackedMatrix packed(right.from(depth.begin), depth.size(), columns.size());
    Strided part = left.from(0, depth.begin);
    Upcomings next_stretch = {};
    if (left_is_transposed) {  // as for a weight's gradient, whose depth is the batch
      copy_matrix(left_copy, {part.data, part.column_stride, 1}, depth.size(), rows.size());
      part = transposed(left_copy);
      const Index next = std::min(depth.size(), job.depth - depth.end);
      next_stretch = {upcoming_rows({left.from(0, depth.end).data, left.column_stride, 1}, next, rows.size()),
                      upcoming_rows(right.from(depth.end), next, columns.size())};
    }
    const Index strip_rows = next_stretch[0].length || next_stretch[1].length ? rows.size() : kStripRows;
    for (Index row = 0; row < rows.size(); row += strip_rows) {
      const Index count = std::min(strip_rows, rows.size() - row),
                  next = std::min(count, rows.size() - row - count);
      const Upcomings next_strip = {upcoming_rows(part.from(row + count), next, depth.size()),
                                    upcoming_rows(strided(out.from(row + count)), next, columns.size())};
      packed.multiply(count, part.from(row), out.from(row), addend.from(row),
                      next ? next_strip : next_stretch);
    }
  }
}

}  // namespace

void matmul(const Matmul& job, int threads) {
  if (job.batch == 0 || job.rows == 0 || job.columns == 0) return;
  Team::gather(threads, double(job.batch) * (job.rows + 8) * job.columns * job.depth, [&](Team& team) {
    // A transposed left side is copied, and that copy must fit in the cache too.
    const Index block_rows = job.left.first.column_stride == 1 ? kBlockRows : kBlockRows / 3;
    Index row_blocks = divide_up(job.rows, block_rows), column_blocks = divide_up(job.columns, kBlockColumns);
    // Cut further, along the longer side, until the threads can share the blocks evenly.
    auto is_uneven = [&](Index blocks) { return blocks < team.shares() && blocks % team.size() != 0; };
    while (is_uneven(job.batch * row_blocks * column_blocks)) {
      const Index height = job.rows / row_blocks, width = job.columns / column_blocks;
      if (width >= 2 * kPanelWidth && width >= height)
        ++column_blocks;
      else if (height >= 4 * kTileRows)
        ++row_blocks;
      else
        break;
    }
    team.run(job.batch * row_blocks * column_blocks, [&](Index block) {
      const Slice columns(job.columns, column_blocks, block % column_blocks, kPanelWidth);
      const Slice rows(job.rows, row_blocks, block / column_blocks % row_blocks, kTileRows);
      multiply_block(job, block / column_blocks / row_blocks, rows, columns);
    });
  });
}

}  // namespace fastdims
