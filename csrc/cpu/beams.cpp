#include "beams.h"

#include "ranking.h"

namespace fastdims {

Beams::Beams(const SearchRules& rules, std::optional<std::span<const Index>> repeatable)
    : rules_(rules),
      bans_stutter_(repeatable.has_value()),
      beams_(rules.beams, {-kInfinity, 0, {}, {}}),
      earlier_(beams_) {
  if (repeatable)
    std::ranges::copy_if(*repeatable, std::back_inserter(repeatable_), [](Index id) { return id >= 0; });
  beams_[0].total = 0;
  ban(beams_[0]);
}

bool Beams::is_done() const {
  const float to_beat = std::ssize(finished_) < rules_.n_best ? -kInfinity : finished_.back().score;
  return written_ == rules_.max_length || score(beams_[0].total, rules_.max_length) <= to_beat;
}

void Beams::advance(const float* log_probs, const Index* ids) {
  const Index count = rules_.beams, k = count + 1;
  BestK best(2 * count);  // at most K of them end
  for (Index candidate = 0; candidate < count * k; ++candidate)
    if (is_alive(candidate / k) && log_probs[candidate] != -kInfinity)
      best.offer({beams_[candidate / k].total + log_probs[candidate], candidate});

  std::swap(beams_, earlier_);
  ++written_;
  Index rank = 0, kept = 0;
  for (auto [total, candidate] : best.best_first()) {
    const Index parent = candidate / k, word = ids[candidate];
    const bool may_finish = rank++ < count;
    if (word == rules_.eos) {
      if (may_finish) finish(score(total, written_), earlier_[parent].words);
    } else if (kept < count) {
      Beam& beam = beams_[kept++];
      beam.total = total;
      beam.parent = parent;
      beam.words = earlier_[parent].words;
      beam.words.push_back(word);
      ban(beam);
      if (may_finish && written_ == rules_.max_length) finish(score(total, written_), beam.words);
    }
  }
  for (; kept < count; ++kept) beams_[kept].total = -kInfinity;
}

float Beams::score(float total, Index length) const {
  return total * float(std::pow(length, -rules_.length_penalty));
}

void Beams::finish(float score, const std::vector<Index>& words) {
  auto is_worse = [&](const Hypothesis& other) { return ranks_before({score, 1}, {other.score, 0}); };
  finished_.insert(std::ranges::find_if(finished_, is_worse), {score, words});
  if (std::ssize(finished_) > rules_.n_best) finished_.pop_back();
}

void Beams::ban(Beam& beam) const {
  const std::vector<Index>& words = beam.words;
  beam.banned.assign(rules_.never.begin(), rules_.never.end());
  if (written_ < rules_.min_length) beam.banned.push_back(rules_.eos);
  if (bans_stutter_ && written_ > 0 && std::ranges::count(repeatable_, words.back()) == 0)
    beam.banned.push_back(words.back());
  if (rules_.no_repeat_ngram == 0) return;
  // A word is banned if the n - 1 before it are also the last n - 1.
  const Index context = rules_.no_repeat_ngram - 1;
  for (Index position = context; position < written_; ++position)
    if (std::equal(words.end() - context, words.end(), words.begin() + position - context))
      beam.banned.push_back(words[position]);
}

}  // namespace fastdims
