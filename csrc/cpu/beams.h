// One article's beams: which go on, which finish, and which words each may not write next.
#pragma once

#include <optional>
#include <span>
#include <vector>

#include "simd.h"

namespace fastdims {

struct SearchRules {
  Index beams, n_best, min_length, max_length, no_repeat_ngram;
  double length_penalty;
  Index bos, eos, pad;
  std::span<const Index> never;
};

struct Beam {
  float total;   // its log-probability; -inf for a beam that holds nothing
  Index parent;  // the beam of the last step that it continues
  std::vector<Index> words, banned;
};

struct Hypothesis {
  float score;
  std::vector<Index> words;  // without the end mark
};

class Beams {
 public:
  // Given `repeatable`, no other word follows itself.
  Beams(const SearchRules& rules, std::optional<std::span<const Index>> repeatable);

  const Beam& operator[](Index index) const { return beams_[index]; }
  Index last_word(Index index) const {
    return written_ && is_alive(index) ? beams_[index].words.back() : rules_.bos;
  }
  bool is_alive(Index index) const { return beams_[index].total != -kInfinity; }
  // Whether no beam can better the finished hypotheses any more.
  bool is_done() const;
  // Best first; there may be fewer than n_best.
  const std::vector<Hypothesis>& finished() const { return finished_; }

  // Takes each living beam's best next words, [K, K + 1]. The best K candidates that do not end go on. One
  // that ends within the first K ranks is finished.
  void advance(const float* log_probs, const Index* ids);

 private:
  float score(float total, Index length) const;
  void finish(float score, const std::vector<Index>& words);
  void ban(Beam& beam) const;

  const SearchRules& rules_;
  std::vector<Index> repeatable_;
  bool bans_stutter_;
  std::vector<Beam> beams_, earlier_;
  std::vector<Hypothesis> finished_;
  Index written_ = 0;
};

}  // namespace fastdims
