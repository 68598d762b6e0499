// The best few of many scored ids.
#pragma once

#include <algorithm>
#include <cmath>
#include <vector>

#include "simd.h"

namespace fastdims {

struct Scored {
  float score;
  Index id;
};

// Higher scores come first, NaN before all as in torch.topk, and of equal ones the lower id.
inline bool ranks_before(Scored a, Scored b) {
  if (a.score > b.score) return true;
  if (a.score < b.score) return false;
  return std::isnan(a.score) == std::isnan(b.score) ? a.id < b.id : std::isnan(a.score);
}

class BestK {
 public:
  explicit BestK(Index k) : k_(k) { best_.reserve(k); }

  // A score under this cannot get in.
  float threshold() const { return std::ssize(best_) < k_ ? -kInfinity : best_.back().score; }
  const std::vector<Scored>& best_first() const { return best_; }

  void offer(Scored candidate) {
    if (std::ssize(best_) < k_)
      best_.push_back(candidate);
    else if (!ranks_before(candidate, best_.back()))
      return;
    Index rank = best_.size() - 1;
    for (; rank > 0 && ranks_before(candidate, best_[rank - 1]); --rank) best_[rank] = best_[rank - 1];
    best_[rank] = candidate;
  }

 private:
  Index k_;
  std::vector<Scored> best_;
};

}  // namespace fastdims
