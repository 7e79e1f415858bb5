// Logit biases, penalties and masks, applied in place. Each row is one task.
#pragma once

#include "kernels.h"
#include "simd.h"

namespace octavo {
namespace {

constexpr float kMaxLogit = 1e30f;  // so that an extreme repetition penalty cannot overflow

struct Penalties {
  float repetition, presence, frequency;
};

// Edits one vector of logits. Nothing is fused, so that it rounds as the torch version does.
OCTAVO_INLINE Vec edit_vector(Vec logits, IntVec token_counts, Vec bias, Penalties penalties) {
  const IntVec is_seen = token_counts != 0;
  const Vec count = __builtin_convertvector(token_counts >> 1, Vec);
  const Vec is_generated = count > 0 ? broadcast(1) : Vec{};
  Vec x = logits > 0 ? logits / penalties.repetition : logits * penalties.repetition;
  x = is_seen ? x : logits;
  x = minimum(maximum(x, broadcast(-kMaxLogit)), broadcast(kMaxLogit));
  x += bias - (count * penalties.frequency + is_generated * penalties.presence);
  return is_seen | (bias != 0) ? x : logits;
}

void edit_row(float* logits, const int32_t* token_counts, const float* biases, int vocab_size,
              Penalties penalties) {
  int i = 0;
  for (; i + kLanes <= vocab_size; i += kLanes) {
    const IntVec counts = read_as<IntVec>(token_counts + i);
    store(logits + i, edit_vector(load(logits + i), counts, load(biases + i), penalties));
  }
  const int rest = vocab_size - i;
  IntVec counts{};
  for (int lane = 0; lane < rest; ++lane) counts[lane] = token_counts[i + lane];
  const Vec bias = load(biases + i, rest, 0);
  store(logits + i, edit_vector(load(logits + i, rest, 0), counts, bias, penalties), rest);
}

struct Drafted {
  int token, times;
};

// The lowest token id, from `least` on, in an edit's draft. The vocabulary's size if there is none.
Drafted next_drafted(const LogitEdits& edits, int edit, int least) {
  Drafted next{edits.vocab_size, 0};
  for (int i = edit; i >= 0 && edits.drafted_tokens[i] >= 0; --i) {
    const int token = edits.drafted_tokens[i];
    if (token >= least && token < next.token) next = {token, 0};
    next.times += token == next.token;
  }
  return next;
}

void edit_logits(ThreadPool& pool, const LogitEdits& edits, float* logits, int width) {
  const size_t vocab_size = edits.vocab_size;
  pool.run(edits.num_edits, [&](int i) {
    const Penalties penalties{edits.repetition_penalty[i], edits.presence_penalty[i],
                              edits.frequency_penalty[i]};
    float* row = logits + size_t(edits.rows[i]) * width;
    const int32_t* counts = edits.token_counts + edits.count_rows[i] * vocab_size;
    const float* biases = edits.biases + edits.bias_rows[i] * vocab_size;
    // The tokens between drafted ones keep their counts, and are edited a run at a time.
    for (int start = 0; start < edits.vocab_size;) {
      const auto [token, times] = next_drafted(edits, i, start);
      edit_row(row + start, counts + start, biases + start, token - start, penalties);
      if (token == edits.vocab_size) break;
      const int32_t count = counts[token] + 2 * times;
      edit_row(row + token, &count, biases + token, 1, penalties);
      start = token + 1;
    }
  });
}

void mask_row(float* logits, const int32_t* words, int width) {
  IntVec lane_bits;
  for (int lane = 0; lane < kLanes; ++lane) lane_bits[lane] = 1 << lane;
  const auto masked = [&](int i, Vec x) {
    return (words[i / 32] >> i % 32 & lane_bits) != 0 ? x : broadcast(-INFINITY);
  };
  int i = 0;
  for (; i + kLanes <= width; i += kLanes) store(logits + i, masked(i, load(logits + i)));
  if (i < width) store(logits + i, masked(i, load(logits + i, width - i, 0)), width - i);
}

void mask_logits(ThreadPool& pool, const TokenMasks& masks, float* logits, int width) {
  pool.run(masks.num_masked, [&](int i) {
    mask_row(logits + size_t(masks.rows[i]) * width,
             masks.bits + size_t(masks.mask_rows[i]) * masks.num_words,
             minimum(width, 32 * masks.num_words));
  });
}

}  // namespace
}  // namespace octavo
