// Sampling and logprobs. Each row is one task.
//
// A token's gap is the row's maximum minus its logit, and its weight is exp(-gap / temperature).
// Top-k and top-p keep the tokens whose gap is within a cutoff, found by bisection with no sort.
#pragma once

#include "kernels.h"
#include "simd.h"

namespace octavo {

// `Sample` in wire.py, with the same fields in the same order.
struct Sample {
  int32_t row, sequence_id;
  float temperature;
  int32_t top_k;
  float top_p, min_p;
  float draw;
  int32_t top_logprobs;
};

namespace {

constexpr int kChunk = 4 * kLanes;  // four independent sums hide the adder's latency

// The greatest of `count` values, or NaN if any is NaN.
float max_or_nan(const float* values, int count) {
  Vec maxima = broadcast(-INFINITY);
  Vec nans{};
  for (int i = 0; i < count; i += kLanes) {
    const Vec x = load(values + i, count - i, -INFINITY);
    maxima = maximum(maxima, x);
    nans = x != x ? x : nans;
  }
  return max_lanes(maxima) + sum_lanes(nans);
}

// The sum of weight(i) over the tokens whose gap is at most `cutoff`.
template <class Weight>
float mass_within(const float* gaps, int padded_size, float cutoff, const Weight& weight) {
  Vec sums[4] = {};
  for (int i = 0; i < padded_size; i += kChunk) {
    OCTAVO_UNROLL
    for (int v = 0; v < 4; ++v) {
      sums[v] += load(gaps + i + v * kLanes) <= cutoff ? weight(i + v * kLanes) : Vec{};
    }
  }
  return sum_lanes((sums[0] + sums[1]) + (sums[2] + sums[3]));
}

// The smallest cutoff, up to `max_cutoff`, whose mass reaches `target`. It bisects on the cutoff's
// bits, because non-negative floats sort as their bits do.
template <class Weight>
float find_cutoff(const float* gaps, int padded_size, float max_cutoff, float target,
                  const Weight& weight) {
  uint32_t low = 0;
  uint32_t high = read_as<uint32_t>(&max_cutoff);
  while (low < high) {
    const uint32_t middle = low + (high - low) / 2;
    if (mass_within(gaps, padded_size, read_as<float>(&middle), weight) >= target) {
      high = middle;
    } else {
      low = middle + 1;
    }
  }
  return read_as<float>(&high);
}

// Inverse-CDF sampling: the token at which the cumulative weight passes `draw` times the total.
int draw_token(const float* weights, int padded_size, float draw) {
  const auto chunk_mass = [&](int i) {
    const float* at = weights + i;
    return sum_lanes((load(at) + load(at + kLanes)) +
                     (load(at + 2 * kLanes) + load(at + 3 * kLanes)));
  };
  double total = 0;
  for (int i = 0; i < padded_size; i += kChunk) total += chunk_mass(i);
  const double target = draw * total;
  double cumulative = 0;
  int first = 0;
  while (first + kChunk < padded_size && cumulative + chunk_mass(first) <= target) {
    cumulative += chunk_mass(first);
    first += kChunk;
  }
  int token = first;
  for (int i = first; i < first + kChunk && cumulative <= target; ++i) {
    if (weights[i] > 0) token = i;
    cumulative += weights[i];
  }
  return token;
}

// Samples one row's token. Returns -1 if its largest logit is not finite.
int sample_row(const float* logits, int vocab_size, const Sample sample) {
  const float row_max = max_or_nan(logits, vocab_size);
  if (!(fabsf(row_max) < INFINITY)) return -1;
  if (sample.temperature == 0) {
    int token = 0;
    while (logits[token] != row_max) ++token;
    return token;
  }
  const int padded_size = round_up(vocab_size, kChunk);
  float* gaps = scratch<float>(Scratch::outputs, 2 * padded_size);
  float* weights = gaps + padded_size;
  for (int i = 0; i < padded_size; i += kLanes) {
    const Vec gap = row_max - load(logits + i, vocab_size - i, -INFINITY);
    store(gaps + i, gap);
    store(weights + i, vector_exp(-gap / sample.temperature));
  }
  float cutoff = INFINITY;
  if (sample.top_k > 0) {
    cutoff = find_cutoff(gaps, padded_size, cutoff, sample.top_k, [](int) { return broadcast(1); });
  }
  if (sample.top_p < 1) {
    const auto weight = [&](int i) { return load(weights + i); };
    const float target = sample.top_p * mass_within(gaps, padded_size, cutoff, weight);
    cutoff = find_cutoff(gaps, padded_size, cutoff, target, weight);
  }
  for (int i = 0; i < padded_size; i += kLanes) {
    const Vec weight = load(weights + i);
    store(weights + i, (load(gaps + i) <= cutoff) & (weight >= sample.min_p) ? weight : Vec{});
  }
  return draw_token(weights, padded_size, sample.draw);
}

void sample(ThreadPool& pool, const Logits& logits, const Sample* samples, int32_t* tokens) {
  pool.run(logits.rows, [&](int row) {
    tokens[row] =
        sample_row(logits.data + size_t(row) * logits.width, logits.vocab_size, samples[row]);
  });
}

// Fills `ids` with the `count` most likely tokens, best first. Ties go to the lower id.
void find_top_tokens(const float* logits, int vocab_size, int count, int32_t* ids) {
  for (int token = 0; token < vocab_size && count > 0; ++token) {
    if (token >= count && !(logits[token] > logits[ids[count - 1]])) continue;
    int at = minimum(token, count - 1);
    for (; at > 0 && logits[token] > logits[ids[at - 1]]; --at) ids[at] = ids[at - 1];
    ids[at] = token;
  }
}

// Fills [rows][1 + top] ids and logprobs: each row's own token, and then its most likely ones.
void logprobs(ThreadPool& pool, const Logits& logits, const int32_t* tokens, int top, int32_t* ids,
              float* logprobs) {
  pool.run(logits.rows, [&](int row) {
    const float* values = logits.data + size_t(row) * logits.width;
    const float row_max = max_or_nan(values, logits.width);
    Vec sum{};
    for (int i = 0; i < logits.width; i += kLanes) {
      sum += vector_exp(load(values + i, logits.width - i, -INFINITY) - row_max);
    }
    const float log_sum = logf(sum_lanes(sum));
    const size_t first = size_t(row) * (1 + top);
    ids[first] = tokens[row];
    find_top_tokens(values, logits.vocab_size, top, ids + first + 1);
    for (size_t i = first; i <= first + top; ++i) logprobs[i] = values[ids[i]] - row_max - log_sum;
  });
}

}  // namespace
}  // namespace octavo
