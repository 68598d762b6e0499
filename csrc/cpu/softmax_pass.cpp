#include "softmax_pass.h"

#include <vector>

namespace fastdims {
namespace {

// What a slice of the vocabulary adds up for the rows of a chunk.
struct SliceSums {
  RunningSoftmax softmax[kChunkRows / kLanes];
  Scratch weights;  // [D, rows]: the sum of exp(z - max) W
};

// Memory that serves one chunk after another. The last two are there only if the sums over rows are wanted.
struct Workspace {
  std::vector<SliceSums> slices;
  Scratch odds;    // [V, rows]: exp(z - max)
  Scratch maxima;  // [blocks, rows]: the running maximum that each block's odds refer to
};

class Chunk {
 public:
  Chunk(const SoftmaxPass& job, std::span<const Index> rows, Workspace& space)
      : job_(job),
        vocabulary_(job.vocabulary),
        rows_(rows),
        space_(space),
        hidden_(gather_hidden()),
        columns_(hidden_, rows.size(), vocabulary_.width),
        packed_hidden_(strided(hidden_), rows.size(), vocabulary_.width),
        maxima_(zeros(1, kChunkRows)),
        reciprocals_(zeros(1, kChunkRows)),
        scales_(zeros(1, kChunkRows)) {}

  void run(Team& team, bool is_first) {
    team.run(space_.slices.size(), [&](Index slice) { scan(words_of(slice), space_.slices[slice]); });
    join_lse();
    if (job_.mean_weight)
      team.run(columns_.padded_rows() / kLanes, [&](Index vector) { join_mean_weight(vector); });
    if (job_.sums.weight)
      team.run(space_.slices.size(), [&](Index slice) { sum_over_rows(words_of(slice), is_first); });
  }

 private:
  Slice words_of(Index slice) const {
    return {vocabulary_.size, std::ssize(space_.slices), slice, kBlockWords};
  }

  Scratch gather_hidden() const {
    Scratch hidden(rows_.size(), vocabulary_.width);
    for (Index row = 0; row < std::ssize(rows_); ++row)
      copy(hidden[row], job_.hidden + rows_[row] * vocabulary_.width, vocabulary_.width);
    return hidden;
  }

  void scan(Slice words, SliceSums& sums) const {
    const Index padded_rows = columns_.padded_rows(), width = vocabulary_.width;
    const bool keeps_odds = job_.sums.weight;
    const Scratch passing_odds(keeps_odds ? 0 : kBlockWords, padded_rows);
    std::ranges::fill(sums.softmax, RunningSoftmax{});
    sums.weights.fill(0);

    for (Index first = words.begin; first < words.end; first += kBlockWords) {
      const WordBlock block(words, first);
      const Rows odds = keeps_odds ? space_.odds.from(first) : passing_odds.from(0);
      columns_.project(vocabulary_, block, odds);
      for (Index row = 0; row < padded_rows; row += kLanes) {
        RunningSoftmax& softmax = sums.softmax[row / kLanes];
        const Rows column = odds.from(0, row);
        const Vector decay = softmax.raise(column_maximum(column, block.count)), max = softmax.max;
        Vector sum{};
        for (Index word = 0; word < block.count; ++word) {
          const Vector value = exp(load(column[word]) - max);
          store(column[word], value);
          sum += value;
        }
        softmax.sum += sum;
        if (keeps_odds) store(space_.maxima[first / kBlockWords] + row, max);
        if (job_.mean_weight && any_above(splat(1), decay))
          for (Index feature = 0; feature < width; ++feature)
            store(sums.weights[feature] + row, decay * load(sums.weights[feature] + row));
      }
      if (job_.mean_weight)
        multiply({.rows = width,
                  .columns = padded_rows,
                  .depth = block.count,
                  .left = transposed({vocabulary_.weight_of(first), width}),
                  .right = odds,
                  .out = sums.weights,
                  .addend = sums.weights,
                  .upcoming = {keeps_odds ? block.next_of(space_.odds) : Upcoming{}}});
    }
  }

  void join_lse() {
    for (Index row = 0; row < std::ssize(rows_); ++row) {
      LogSumExp total;
      for (const SliceSums& slice : space_.slices) {
        const RunningSoftmax& softmax = slice.softmax[row / kLanes];
        total.add(softmax.max[row % kLanes], softmax.sum[row % kLanes]);
      }
      maxima_[0][row] = total.max;
      reciprocals_[0][row] = 1 / total.sum;
      scales_[0][row] = job_.scale_for(rows_[row], total.value()) / total.sum;
    }
  }

  void join_mean_weight(Index vector) const {
    const Index first = vector * kLanes, width = vocabulary_.width;
    const Scratch columns = zeros(width, kLanes), means(kLanes, width);
    for (const SliceSums& slice : space_.slices) {
      const Vector factor =
          exp(slice.softmax[vector].max - load(maxima_[0] + first)) * load(reciprocals_[0] + first);
      for (Index feature = 0; feature < width; ++feature)
        store(columns[feature], load(columns[feature]) + factor * load(slice.weights[feature] + first));
    }
    copy_matrix(means, transposed(columns), kLanes, width);
    for (Index row = first; row < std::min(first + kLanes, std::ssize(rows_)); ++row)
      copy(job_.mean_weight + rows_[row] * width, means[row - first], width);
  }

  void sum_over_rows(Slice words, bool is_first) const {
    const Index rows = rows_.size(), width = vocabulary_.width;
    const Scratch factors(1, rows), scaled(kBlockWords, rows);
    const Rows out{job_.sums.weight, width};
    for (Index first = words.begin; first < words.end; first += kBlockWords) {
      const WordBlock block(words, first);
      const float *block_maxima = space_.maxima[first / kBlockWords], *maxima = maxima_[0],
                  *scales = scales_[0];
      float* factor = factors[0];
      for_each_vector(rows, [&](auto lanes) {
        lanes.store(factor, lanes.load(scales) * exp(lanes.load(block_maxima) - lanes.load(maxima)));
      });
      for (Index word = 0; word < block.count; ++word) {
        const float* odds = space_.odds[first + word];
        float* to = scaled[word];
        Vector sum{};
        for_each_vector(rows, [&](auto lanes) {
          const Vector value = lanes.load(odds) * lanes.load(factor);
          lanes.store(to, value);
          sum += value;
        });
        float& bias_sum = job_.sums.bias[first + word];
        bias_sum = (is_first ? 0 : bias_sum) + sum_lanes(sum);
      }
      packed_hidden_.multiply(block.count, strided(scaled), out.from(first),
                              is_first ? Rows{} : out.from(first),
                              {block.next_of(space_.odds), block.next_of(out)});
    }
  }

  const SoftmaxPass& job_;
  const Vocabulary& vocabulary_;
  const std::span<const Index> rows_;
  Workspace& space_;
  const Scratch hidden_;
  const HiddenColumns columns_;
  const PackedMatrix packed_hidden_;
  // softmax(z) = exp(z - maximum) * reciprocal, which rounds less than exp(z - lse) where z is large.
  Scratch maxima_, reciprocals_;
  Scratch scales_;  // times the reciprocals
};

}  // namespace

void softmax_pass(Team& team, const SoftmaxPass& job) {
  const Index words = job.vocabulary.size, width = job.vocabulary.width,
              blocks = divide_up(words, kBlockWords);
  const Index count = job.rows.size(), chunks = divide_up(count, kChunkRows);
  if (count == 0 && job.sums.weight) {
    clear(job.sums.weight, words * width);
    clear(job.sums.bias, words);
  }
  if (count == 0) return;

  const Index tallest = divide_up(divide_up(count, kLanes), chunks) * kLanes;
  Workspace space{.slices = std::vector<SliceSums>(std::min(blocks, team.shares())),
                  .odds = Scratch(job.sums.weight ? words : 0, tallest),
                  .maxima = Scratch(job.sums.weight ? blocks : 0, tallest)};
  for (SliceSums& slice : space.slices) slice.weights = Scratch(job.mean_weight ? width : 0, tallest);
  for (Index chunk = 0; chunk < chunks; ++chunk) {
    const Slice rows(count, chunks, chunk, kLanes);
    Chunk(job, job.rows.subspan(rows.begin, rows.size()), space).run(team, chunk == 0);
  }
}

}  // namespace fastdims
