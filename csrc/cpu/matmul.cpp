#include "matmul.h"

#include <vector>

#include "multiply.h"

namespace fastdims {
namespace {

// A task packs the right side of its block, which fits in the second-level cache, and passes strips of rows
// by it.
constexpr Index kBlockRows = 160 * kTileRows, kBlockColumns = 256, kBlockDepth = 256,
                kStripRows = 8 * kTileRows;
constexpr Index kFewRows = 32;  // up to which transposing the right side costs as much as the product

// The indices of a dimension that are not padding. A slice of it counts those alone.
class Selection {
 public:
  Selection(Index length, const bool* is_real) : size_(length), is_whole_(!is_real) {
    for (Index index = 0; is_real && index < length; ++index)
      if (is_real[index]) indices_.push_back(index);
    if (is_real) size_ = indices_.size();
  }

  Index size() const { return size_; }
  Index operator[](Index position) const {
    return is_whole_ || position == size_ ? position : indices_[position];
  }
  // How many of the positions from `begin` to `end` have consecutive indices.
  Index run(Index begin, Index end) const {
    Index last = is_whole_ ? end : begin;
    while (last < end && indices_[last] - indices_[begin] == last - begin) ++last;
    return last - begin;
  }

 private:
  Index size_;
  bool is_whole_;
  std::vector<Index> indices_;
};

// These rows of a matrix, if their `used` floats lie close enough together to fetch them as one stretch.
Upcoming upcoming_rows(Strided first, Index rows, Index used) {
  const bool is_dense = rows > 0 && first.column_stride == 1 && first.row_stride <= 2 * used;
  return is_dense ? Upcoming{first.data, rows * first.row_stride} : Upcoming{};
}

class BlockedProduct {
 public:
  explicit BlockedProduct(const Matmul& job)
      : job_(job),
        rows_(job.rows, job.real_rows),
        depth_(job.depth, job.real_depth),
        copies_left_(job.real_depth ||
                     (job.left.first.row_stride == 1 && job.left.first.column_stride != 1)) {}

  void run(Team& team) const {
    // A copy of the left side must fit in the cache too.
    Index row_blocks = divide_up(rows_.size(), copies_left_ ? kBlockRows / 3 : kBlockRows);
    Index column_blocks = divide_up(job_.columns, kBlockColumns);
    // Cut further, along the longer side, until the threads can share the blocks evenly.
    auto is_uneven = [&](Index blocks) { return blocks < team.shares() && blocks % team.size() != 0; };
    while (is_uneven(job_.batch * row_blocks * column_blocks)) {
      const Index height = rows_.size() / row_blocks, width = job_.columns / column_blocks;
      if (width >= 2 * kPanelWidth && width >= height)
        ++column_blocks;
      else if (height >= 4 * kTileRows)
        ++row_blocks;
      else
        break;
    }
    team.run(job_.batch * row_blocks * column_blocks, [&](Index block) {
      const Slice columns(job_.columns, column_blocks, block % column_blocks, kPanelWidth);
      const Slice rows(rows_.size(), row_blocks, block / column_blocks % row_blocks, kTileRows);
      multiply_block(block / column_blocks / row_blocks, rows, columns);
    });
    if (job_.real_rows) team.for_each_row(job_.batch * job_.rows, [&](Index row) { fill_if_padding(row); });
  }

 private:
  void fill_if_padding(Index row) const {
    if (job_.real_rows[row % job_.rows]) return;
    float* out = job_.out + row * job_.columns;
    job_.addend ? copy(out, job_.addend[row], job_.columns) : clear(out, job_.columns);
  }

  void multiply_block(Index matrix, Slice rows, Slice columns) const {
    if (rows.size() == 0) return;
    const Index first_row = rows_[rows.begin], height = rows_[rows.end - 1] + 1 - first_row;
    const Strided left = job_.left[matrix].from(first_row), right = job_.right[matrix].from(0, columns.begin);
    const Rows out = Rows{job_.out, job_.columns}.from(matrix * job_.rows + first_row, columns.begin);
    const Scratch left_copy(copies_left_ ? std::min(depth_.size(), kBlockDepth) : 0, height);
    ConstRows addend = job_.addend.from(matrix * job_.rows + first_row, columns.begin);

    const Index stretches = std::max<Index>(1, divide_up(depth_.size(), kBlockDepth));
    for (Index stretch = 0; stretch < stretches; ++stretch, addend = out) {
      const Slice depth(depth_.size(), stretches, stretch, kLanes);
      PackedMatrix packed(depth.size(), columns.size());
      for (Index done = 0, count; done < depth.size(); done += count) {
        const Index first = depth_[depth.begin + done];
        count = depth_.run(depth.begin + done, depth.end);
        packed.set_rows(done, count, right.from(first));
        if (copies_left_) copy_matrix(left_copy.from(done), left.transposed().from(first), count, height);
      }

      const Strided part = copies_left_ ? transposed(left_copy) : left.from(0, depth.begin);
      Upcomings next_stretch = {};
      if (copies_left_) {  // as for a weight's gradient, whose depth is the batch
        const Index first = depth_[depth.end], next = std::min(depth.size(), depth_.size() - depth.end);
        next_stretch = {upcoming_rows(left.transposed().from(first), next, height),
                        upcoming_rows(right.from(first), next, columns.size())};
      }
      const Index strip_rows = next_stretch[0].length || next_stretch[1].length ? rows.size() : kStripRows;
      auto strip_at = [&](Index position) {
        return rows_.run(position, std::min(position + strip_rows, rows.end));
      };
      for (Index position = rows.begin, count; position < rows.end; position += count) {
        count = strip_at(position);
        const Index row = rows_[position] - first_row, next = strip_at(position + count),
                    next_row = rows_[position + count] - first_row;
        const Upcomings next_strip = {upcoming_rows(part.from(next_row), next, depth.size()),
                                      upcoming_rows(strided(out.from(next_row)), next, columns.size())};
        packed.multiply(count, part.from(row), out.from(row), addend.from(row),
                        next ? next_strip : next_stretch);
      }
    }
  }

  const Matmul& job_;
  const Selection rows_, depth_;
  const bool copies_left_;
};

// Takes the transpose of the product, which reads a linear layer's weights once, where they lie.
void multiply_few_rows(Team& team, const Matmul& job) {
  const Index padded_rows = round_up(job.rows, kLanes);
  const Scratch left_columns = zeros(job.depth, padded_rows);
  copy_matrix(left_columns, job.left.first.transposed(), job.depth, job.rows);
  const Strided weights = job.right.first.transposed();
  team.run(team.shares(), [&](Index share) {
    const Slice columns(job.columns, team.shares(), share, kLanes);
    const Scratch sums(kLanes, padded_rows), block(job.rows, kLanes);
    for (Index column = columns.begin; column < columns.end; column += kLanes) {
      const Index count = std::min<Index>(kLanes, columns.end - column),
                  next = std::min(count, columns.end - column - count);
      multiply({.rows = count,
                .columns = padded_rows,
                .depth = job.depth,
                .left = weights.from(column),
                .right = left_columns,
                .out = sums,
                .upcoming = {upcoming_rows(weights.from(column + count), next, job.depth)}});
      copy_matrix(block, transposed(sums), job.rows, count);
      for (Index row = 0; row < job.rows; ++row) {
        const Vector addend = job.addend ? load_first(job.addend[row] + column, count) : Vector{};
        store_first(job.out + row * job.columns + column, load_first(block[row], count) + addend, count);
      }
    }
  });
}

}  // namespace

void matmul(Team& team, const Matmul& job) {
  if (job.batch == 0 || job.rows == 0 || job.columns == 0) return;
  const bool is_plain = job.batch == 1 && !job.real_rows && !job.real_depth;
  if (is_plain && job.rows <= kFewRows && job.right.first.row_stride == 1)
    multiply_few_rows(team, job);
  else
    BlockedProduct(job).run(team);
}

void matmul(const Matmul& job, int threads) {
  const double cost = double(job.batch) * (job.rows + 8) * job.columns * job.depth;
  Team::gather(threads, cost, [&](Team& team) { matmul(team, job); });
}

}  // namespace fastdims
