// The k likeliest words of a pointer-generator, exactly, in one scan of the vocabulary that keeps no logits.
//
// Copying only adds mass to source words, so the best k lie among those and the k with the highest logits.
#pragma once

#include <span>
#include <vector>

#include "vocabulary.h"

namespace fastdims {

// An article's distinct words.
struct SourceWords {
  std::vector<Index> ids;    // in rising order
  std::vector<Index> slots;  // for each position, its word's index in `ids`, or -1 for a negative id

  SourceWords() = default;
  explicit SourceWords(std::span<const Index> source);
};

// One decoder state, and where its best words go.
struct WordQuery {
  const float* hidden;  // [D]
  float gate_logit;
  const float* attention;  // [S]
  const SourceWords* source;
  std::span<const Index> banned;
  float* log_probs;  // [k], best first; -inf where fewer are possible
  Index* ids;        // [k]; 0 beside -inf
};

void find_best_words(Team& team, const Vocabulary& vocabulary, std::span<const WordQuery> queries, Index k);

// ---- The op, for a batch

struct PointerTopk {
  Index batch, steps, source, ban_count, k;
  Vocabulary vocabulary;
  const float* hidden;      // [B, T, D]
  const float* gate_logit;  // [B, T]
  const float* attention;   // [B, T, S]
  const Index* source_ids;  // [B, S]
  const Index* banned;      // [B, T, N], or null
  float* log_probs;         // [B, T, k]
  Index* ids;               // [B, T, k]
};

void pointer_topk(const PointerTopk& job, int threads);

}  // namespace fastdims
