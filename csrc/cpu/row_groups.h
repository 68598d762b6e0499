// Cuts a batch of sequences into groups that step together, and so read the weights once a step.
#pragma once

#include <algorithm>
#include <numeric>
#include <vector>

#include "simd.h"

namespace fastdims {

// Its rows are ordered longest first, so those that are still running are always the first few.
struct RowGroup {
  std::vector<Index> rows, lengths;

  Index size() const { return rows.size(); }
  Index longest() const { return lengths.front(); }
  Index tokens() const { return std::accumulate(lengths.begin(), lengths.end(), Index{0}); }
  Index running(Index step) const {
    return std::count_if(lengths.begin(), lengths.end(), [&](Index length) { return length > step; });
  }
};

// Groups of up to `largest` rows, longest first. They come in bands of `threads` that take equally long.
// Lengths are clamped to [0, steps].
inline std::vector<RowGroup> group_rows(const Index* lengths, Index batch, Index steps, Index largest,
                                        Index threads) {
  if (batch == 0) return {};
  std::vector<Index> order(batch);
  std::iota(order.begin(), order.end(), 0);
  std::stable_sort(order.begin(), order.end(), [&](Index a, Index b) { return lengths[a] > lengths[b]; });

  const Index bands = divide_up(batch, largest * threads),
              band_rows = divide_up(batch, bands * threads) * threads;
  std::vector<RowGroup> groups(bands * threads);
  for (Index rank = 0; rank < batch; ++rank) {
    RowGroup& group = groups[rank / band_rows * threads + rank % threads];
    group.rows.push_back(order[rank]);
    group.lengths.push_back(std::clamp<Index>(lengths[order[rank]], 0, steps));
  }
  std::erase_if(groups, [](const RowGroup& group) { return group.rows.empty(); });
  return groups;
}

}  // namespace fastdims
