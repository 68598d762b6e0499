// The DIMS decoder over whole summaries (eq. 11-15), forwards and backwards. Padding costs nothing.
#pragma once

#include "attention.h"

namespace fastdims {

// What training and the search share: the articles, and the weights that read them.
struct Decoder {
  Index batch, source;
  Index versions;                // G: 2 where the editing gate mixes in a video-aware version of the article
  Index width;                   // H
  Index value_width, key_width;  // M and A
  const float* initial;          // [B, H + M]
  const float* values;           // [B, G, S, M]
  const float* keys;             // [B, G, S, A]
  const Index* source_lengths;   // [B]
  const float* recurrent;        // [4H, H + M]
  const float* query;            // [A + G - 1, H]; the row after the first A is the editing gate's
  const float* query_bias;       // [A + G - 1]
  const float* score;            // [A]
  const float* coverage;         // [A], or null

  Index state_width() const { return width + value_width; }
  Index query_width() const { return key_width + versions - 1; }
  Index coverage_width() const { return coverage ? source : 0; }
  Index length(Index article) const { return std::clamp<Index>(source_lengths[article], 0, source); }
  ConstRows values_of(Index article, Index version) const {
    return {values + (article * versions + version) * source * value_width, value_width};
  }
  // Eq. 12: the share of the first version, if there are two.
  float editing_gate(const float* projected) const;
  // `projected` [A + G - 1] is the hidden state times `query`; `covered` [S] is the attention so far.
  AttentionQuery attention_query(Index article, const float* projected, const float* covered) const;
};

// Eq. 12-15 for `count` decoder states of one article.
struct ArticleReading {
  Index article, count;
  ConstRows projected;  // [count, A + G - 1]
  ConstRows covered;    // [count, S]
  Rows attention;       // [count, S]
  Rows context;         // [count, M]
  Rows shares;          // [count, S] of scratch
};

void read_article(const Decoder& decoder, const ArticleReading& reading);

// Every step's values, zero on padding.
template <class Number>
struct DecoderTrace {
  Index steps;
  const Index* lengths;  // [B]
  Number* states;        // [B, T, H + M]
  Number* attention;     // [B, T, S]
  Number* gates;         // [B, T, 4H]
  Number* cells;         // [B, T, H]
  Number* queries;       // [B, T, A + G - 1]
  Number* coverage;      // [B, T, S] before the step, in a model that has it
};

struct DecoderGradients {
  const float *d_states, *d_attention;
  float* gates;  // before their activation
  float *queries, *initial, *values, *keys;
  float *score, *coverage;  // [A] each
};

// `inputs` [B, T, 4H] is the previous word's term of the gates.
void decoder_forward(const Decoder& decoder, const float* inputs, const DecoderTrace<float>& trace,
                     int threads);
void decoder_backward(const Decoder& decoder, const DecoderTrace<const float>& trace,
                      const DecoderGradients& d, int threads);

}  // namespace fastdims
