#include "topk.h"

#include <numbers>

#include "ranking.h"

namespace fastdims {
namespace {

constexpr Index kPanelRows = 64;  // rows that one task takes through the vocabulary
// A few rows would leave most lanes empty, so a vector then holds several words of kNarrowRows rows.
constexpr int kNarrowRows = 4, kNarrowWords = kLanes / kNarrowRows;
constexpr Index kMostNarrowRows = std::max(kLanes, kNarrowRows);

bool is_banned(const WordQuery& query, Index word) { return std::ranges::count(query.banned, word) > 0; }

// What a slice of the vocabulary holds for one row.
struct Findings {
  LogSumExp lse;
  BestK logits;
};

// Follows one vector of logits down the vocabulary. Lane i is row i % period, and i / period words further
// on.
template <int period>
class LaneScanner {
 public:
  LaneScanner(std::span<const WordQuery> queries, Findings* findings)
      : queries_(queries.first(std::min<Index>(period, queries.size()))), findings_(findings) {
    for (int lane = 0; lane < kLanes; ++lane)
      threshold_[lane] = lane % period < std::ssize(queries_) ? -kInfinity : kInfinity;
  }

  void take(ConstRows logits, Index vectors, Index first_word) {
    const Vector largest = column_maximum(logits, vectors);
    softmax_.raise(largest);
    const Vector max = softmax_.max;
    Vector sum{};
    for (Index vector = 0; vector < vectors; ++vector) sum += exp(load(logits[vector]) - max);
    softmax_.sum += sum;

    if (!any_above(largest, threshold_)) return;  // as nearly always, once a few blocks have been seen
    for (Index vector = 0; vector < vectors; ++vector)
      if (any_above(load(logits[vector]), threshold_))
        offer(logits[vector], first_word + vector * (kLanes / period));
  }

  void finish() const {
    for (int lane = 0; lane < kLanes; ++lane)
      if (lane % period < std::ssize(queries_))
        findings_[lane % period].lse.add(softmax_.max[lane], softmax_.sum[lane]);
  }

 private:
  void offer(const float* logits, Index first_word) {
    for (int lane = 0; lane < kLanes; ++lane) {
      const Index row = lane % period, word = first_word + lane / period;
      if (!(logits[lane] > threshold_[lane]) || is_banned(queries_[row], word)) continue;
      findings_[row].logits.offer({logits[lane], word});
      for (Index same_row = row; same_row < kLanes; same_row += period)
        threshold_[same_row] = findings_[row].logits.threshold();
    }
  }

  RunningSoftmax softmax_;
  Vector threshold_;
  std::span<const WordQuery> queries_;
  Findings* findings_;
};

template <int period>
std::vector<LaneScanner<period>> scanners_for(std::span<const WordQuery> queries, Findings* findings) {
  std::vector<LaneScanner<period>> scanners;
  for (Index row = 0; row < std::ssize(queries); row += period)
    scanners.emplace_back(queries.subspan(row), findings + row);
  return scanners;
}

// Padded with rows of zeros to a multiple of kNarrowRows.
Scratch gather_hidden(std::span<const WordQuery> queries, Index width) {
  Scratch hidden = zeros(round_up(queries.size(), kNarrowRows), width);
  for (Index row = 0; row < std::ssize(queries); ++row) copy(hidden[row], queries[row].hidden, width);
  return hidden;
}

void scan_wide(const Vocabulary& vocabulary, Slice words, std::span<const WordQuery> queries,
               Findings* findings) {
  const HiddenColumns columns(gather_hidden(queries, vocabulary.width), queries.size(), vocabulary.width);
  const Scratch logits(kBlockWords, columns.padded_rows());
  auto scanners = scanners_for<kLanes>(queries, findings);
  for (Index first = words.begin; first < words.end; first += kBlockWords) {
    const WordBlock block(words, first);
    columns.project(vocabulary, block, logits);
    for (Index index = 0; index < std::ssize(scanners); ++index)
      scanners[index].take(logits.from(0, index * kLanes), block.count, first);
  }
  for (const auto& scanner : scanners) scanner.finish();
}

constexpr int word_of_lane(int lane) { return lane / kNarrowRows; }

// The products of kNarrowWords words, `word_stride` floats apart, with kNarrowRows rows.
FASTDIMS_INLINE Vector narrow_products(const float* weights, Index word_stride, ConstRows hidden,
                                       Index width) {
  constexpr Index kFetchAhead = 2048;  // floats, fetched in the order in which they lie
  Vector sums[kLanes] = {};
  for_each_vector(width, [&](auto lanes) {
#pragma GCC unroll 4
    for (int word = 0; word < kNarrowWords; ++word) {
      __builtin_prefetch(weights + kFetchAhead + lanes.offset * kNarrowWords + word * kLanes);
      const Vector weight = lanes.load(weights + word * word_stride);
#pragma GCC unroll 4
      for (int row = 0; row < kNarrowRows; ++row)
        sums[word * kNarrowRows + row] += weight * lanes.load(hidden[row]);
    }
  });
  return sum_each(sums);
}

// Writes the block's logits [words, kNarrowRows], and -inf to the end of their last vector.
void project_narrow(const Vocabulary& shared_vocabulary, const WordBlock& block, ConstRows hidden,
                    float* logits) {
  const Vocabulary vocabulary = shared_vocabulary;
  const Index first = block.first, count = block.count;
  Index word = 0;
  for (; word + kNarrowWords <= count; word += kNarrowWords) {
    const Vector biases =
        vocabulary.bias ? load_first(vocabulary.bias + first + word, kNarrowWords) : Vector{};
    const Vector products =
        narrow_products(vocabulary.weight_of(first + word), vocabulary.width, hidden, vocabulary.width);
    store(logits + word * kNarrowRows, products + shuffle<word_of_lane>(biases, biases));
  }
  for (; word < round_up(count, kNarrowWords); ++word) {
    Vector last = splat(-kInfinity);
    if (word < count)
      last = narrow_products(vocabulary.weight_of(first + word), 0, hidden, vocabulary.width) +
             vocabulary.bias_of(first + word);
    store_first(logits + word * kNarrowRows, last, kNarrowRows);
  }
}

void scan_narrow(const Vocabulary& vocabulary, Slice words, std::span<const WordQuery> queries,
                 Findings* findings) {
  const Scratch hidden = gather_hidden(queries, vocabulary.width), logits(1, kBlockWords * kNarrowRows);
  auto scanners = scanners_for<kNarrowRows>(queries, findings);
  for (Index first = words.begin; first < words.end; first += kBlockWords) {
    const WordBlock block(words, first);
    for (Index index = 0; index < std::ssize(scanners); ++index) {
      project_narrow(vocabulary, block, hidden.from(index * kNarrowRows), logits[0]);
      scanners[index].take({logits[0], kLanes}, divide_up(block.count, kNarrowWords), first);
    }
  }
  for (const auto& scanner : scanners) scanner.finish();
}

// Joins a row's findings, which lie `stride` apart, with the source words.
void mix_in_source(const Vocabulary& vocabulary, const WordQuery& query, const Findings* findings,
                   Index stride, Index slices, Index k) {
  const SourceWords& source = *query.source;
  LogSumExp lse;
  for (Index slice = 0; slice < slices; ++slice)
    lse.add(findings[slice * stride].lse.max, findings[slice * stride].lse.sum);
  const float generate = log_sigmoid(query.gate_logit) - lse.value(),
              log_copy = log_sigmoid(-query.gate_logit);
  if (std::isnan(generate)) {
    std::fill_n(query.log_probs, k, generate);
    std::fill_n(query.ids, k, 0);
    return;
  }

  BestK best(k);
  for (Index slice = 0; slice < slices; ++slice)
    for (auto [logit, word] : findings[slice * stride].logits.best_first())
      if (!std::ranges::binary_search(source.ids, word)) best.offer({generate + logit, word});

  std::vector<float> masses(source.ids.size());
  for (Index position = 0; position < std::ssize(source.slots); ++position)
    if (source.slots[position] >= 0) masses[source.slots[position]] += query.attention[position];
  for (Index slot = 0; slot < std::ssize(masses); ++slot) {
    const Index word = source.ids[slot];
    const float generated =
        word < vocabulary.size ? generate + vocabulary.logit(query.hidden, word) : -kInfinity;
    const float copied = log_copy + std::log(masses[slot]);
    // A sum of two is at most twice the larger.
    if (std::max(copied, generated) + std::numbers::ln2_v<float> < best.threshold() || is_banned(query, word))
      continue;
    best.offer({log_add_exp(generated, copied), word});
  }

  std::vector<Scored> ranked = best.best_first();
  ranked.resize(k, {-kInfinity, 0});
  for (Index rank = 0; rank < k; ++rank) {
    query.log_probs[rank] = ranked[rank].score;
    query.ids[rank] = ranked[rank].score == -kInfinity ? 0 : ranked[rank].id;
  }
}

}  // namespace

SourceWords::SourceWords(std::span<const Index> source) : ids(source.begin(), source.end()) {
  std::erase_if(ids, [](Index id) { return id < 0; });
  std::ranges::sort(ids);
  ids.erase(std::unique(ids.begin(), ids.end()), ids.end());
  for (Index id : source) slots.push_back(id < 0 ? -1 : std::ranges::lower_bound(ids, id) - ids.begin());
}

void find_best_words(Team& team, const Vocabulary& vocabulary, std::span<const WordQuery> queries, Index k) {
  const Index rows = queries.size(), panels = divide_up(rows, kPanelRows);
  if (rows == 0) return;
  // Each slice has to find its own thresholds, so there are no more than the threads need.
  Index slices = divide_up(team.shares(), panels);
  slices = std::min(panels * slices % team.size() ? round_up(slices, team.size()) : slices,
                    round_up(divide_up(vocabulary.size, 32 * kBlockWords), team.size()));

  std::vector<Findings> findings;
  findings.reserve(slices * rows);
  for (Index index = 0; index < slices * rows; ++index)
    findings.push_back({{}, BestK(std::min(k, vocabulary.size))});
  team.run(slices * panels, [&](Index task) {
    const Index slice = task / panels;
    const Slice words(vocabulary.size, slices, slice, kBlockWords),
        panel(rows, panels, task % panels, kLanes);
    const auto scan = rows <= kMostNarrowRows ? scan_narrow : scan_wide;
    scan(vocabulary, words, queries.subspan(panel.begin, panel.size()),
         &findings[slice * rows + panel.begin]);
  });

  const Index groups = divide_up(rows, 16);
  team.run(groups, [&](Index group) {
    const Slice part(rows, groups, group);
    for (Index row = part.begin; row < part.end; ++row)
      mix_in_source(vocabulary, queries[row], &findings[row], rows, slices, k);
  });
}

void pointer_topk(const PointerTopk& job, int threads) {
  const Index rows = job.batch * job.steps;
  Team::gather(threads, double(rows + kLanes) * job.vocabulary.size * job.vocabulary.width, [&](Team& team) {
    std::vector<SourceWords> sources(job.batch);
    team.run(job.batch, [&](Index article) {
      sources[article] = SourceWords(std::span(job.source_ids + article * job.source, job.source));
    });
    std::vector<WordQuery> queries;
    for (Index row = 0; row < rows; ++row)
      queries.push_back({.hidden = job.hidden + row * job.vocabulary.width,
                         .gate_logit = job.gate_logit[row],
                         .attention = job.attention + row * job.source,
                         .source = &sources[row / job.steps],
                         .banned = std::span(job.banned + row * job.ban_count, job.ban_count),
                         .log_probs = job.log_probs + row * job.k,
                         .ids = job.ids + row * job.k});
    find_best_words(team, job.vocabulary, queries, job.k);
  });
}

}  // namespace fastdims
