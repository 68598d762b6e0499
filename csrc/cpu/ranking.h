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
  explicit BestK(Index k) : k_(k) { heap_.reserve(k); }

  // A score under this cannot get in.
  float threshold() const { return std::ssize(heap_) < k_ ? -kInfinity : heap_.front().score; }

  void offer(Scored candidate) {
    if (std::ssize(heap_) == k_) {
      if (!ranks_before(candidate, heap_.front())) return;
      std::ranges::pop_heap(heap_, kOrder);
      heap_.pop_back();
    }
    heap_.push_back(candidate);
    std::ranges::push_heap(heap_, kOrder);
  }

  const std::vector<Scored>& in_any_order() const { return heap_; }
  std::vector<Scored> best_first() && {
    std::ranges::sort_heap(heap_, kOrder);
    return std::move(heap_);
  }

 private:
  static constexpr auto kOrder = [](Scored a, Scored b) { return ranks_before(a, b); };

  Index k_;
  std::vector<Scored> heap_;  // with the worst on top
};

}  // namespace fastdims
