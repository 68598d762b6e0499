// A whole beam search with the DIMS decoder (eq. 11-18). An article leaves the batch as soon as it is done.
#pragma once

#include <functional>

#include "beams.h"
#include "decoder.h"
#include "vocabulary.h"

namespace fastdims {

struct Search {
  Decoder decoder;
  Vocabulary vocabulary;
  SearchRules rules;
  Index embedded_words, embedding_width;
  Index unknown;  // the id whose embedding stands for the words that have none
  bool sigmoid_readout;
  const float* embedding;     // [embedded_words, E]
  const float* inputs;        // [4H, E]
  const float* inputs_bias;   // [4H]
  const float* readout;       // [D, H + M]
  const float* readout_bias;  // [D]
  const float* gate;          // [H + M + E]
  float gate_bias;
  const Index* source_ids;  // [B, S]
  Index repeatable_count;
  const Index*
      repeatable;  // [B, R], padded with -1: the only words that may follow themselves. Null allows all
  Index* words;    // [B, n_best, max_length], best first, padded
  float* scores;   // [B, n_best]; -inf where fewer hypotheses are possible
};

// Calls `between_steps` on the caller's thread, which may throw to stop the search.
void search(const Search& job, int threads, const std::function<void()>& between_steps);

}  // namespace fastdims
