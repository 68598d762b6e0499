// The projection onto the vocabulary, a block of words at a time, for the loss and the search.
//
// A block's logits are laid out [words, rows], so each lane of a vector follows one row and a softmax needs
// no sums across lanes. The weights are read where they lie: there is no packed copy that could go stale.
#pragma once

#include <cmath>

#include "activations.h"
#include "multiply.h"
#include "team.h"

namespace fastdims {

constexpr Index kBlockWords = 16 * kTileRows;

struct Vocabulary {
  Index size, width;
  const float* weight;  // [V, D]
  const float* bias;    // [V], or null

  const float* weight_of(Index word) const { return weight + word * width; }
  float bias_of(Index word) const { return bias ? bias[word] : 0; }
  float logit(const float* hidden, Index word) const {
    return dot(hidden, weight_of(word), width) + bias_of(word);
  }
};

// The words of one block, and how many of the same slice come in the next.
struct WordBlock {
  Index first, count, next_count;

  WordBlock(Slice words, Index first_word)
      : first(first_word),
        count(std::min(kBlockWords, words.end - first)),
        next_count(std::min(kBlockWords, words.end - first - count)) {}
  // The next block's part of a matrix with a row for each word.
  Upcoming next_of(ConstRows matrix) const { return {matrix[first + count], next_count * matrix.stride}; }
};

// Hidden states as the columns of a matrix [D, rows], padded with zeros to whole vectors.
class HiddenColumns {
 public:
  HiddenColumns(ConstRows hidden, Index rows, Index width)
      : padded_rows_(round_up(rows, kLanes)), columns_(width, padded_rows_) {
    const Scratch padded = zeros(width, padded_rows_);
    copy_matrix(padded, transposed(hidden), width, rows);
    columns_.set_rows(0, width, strided(padded));
  }

  Index padded_rows() const { return padded_rows_; }

  // Writes the block's logits [words, padded_rows].
  void project(const Vocabulary& vocabulary, const WordBlock& block, Rows logits) const {
    columns_.multiply(block.count, strided({vocabulary.weight_of(block.first), vocabulary.width}), logits, {},
                      {block.next_of({vocabulary.weight, vocabulary.width})},
                      vocabulary.bias ? vocabulary.bias + block.first : nullptr);
  }

 private:
  Index padded_rows_;
  PackedMatrix columns_;
};

// The largest of `count` vectors, one below the other.
FASTDIMS_INLINE Vector column_maximum(ConstRows logits, Index count) {
  constexpr int kChains = 4;  // each waits for its own last maximum
  Vector largest[kChains];
  std::ranges::fill(largest, splat(kLowest));
  for (Index index = 0; index < count; index += kChains)
#pragma GCC unroll 4
    for (int chain = 0; chain < kChains; ++chain)
      largest[chain] = maximum(load(logits[std::min(index + chain, count - 1)]), largest[chain]);
  return maximum(maximum(largest[0], largest[1]), maximum(largest[2], largest[3]));
}

// The sum of exp(z) over the words so far is sum * exp(max), in each lane.
struct RunningSoftmax {
  Vector max = splat(kLowest), sum = {};

  // Raises the maximum, and returns the factor by which everything summed so far shrinks.
  FASTDIMS_INLINE Vector raise(Vector largest) {
    Vector earlier = std::exchange(max, maximum(largest, max)), decay = exp(earlier - max);
    sum *= decay;
    return decay;
  }
};

// One row's running softmax, for joining lanes and slices.
struct LogSumExp {
  float max = kLowest, sum = 0;

  void add(float other_max, float other_sum) {
    if (other_max > max) sum *= std::exp(std::exchange(max, other_max) - other_max);
    sum += other_sum * std::exp(other_max - max);
  }
  float value() const { return max + std::log(sum); }
};

}  // namespace fastdims
