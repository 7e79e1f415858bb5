// Sampling and logprobs, a row to a task. Filters find their cut-off by bisection, not by sorting.
#pragma once

#include "kernels.h"
#include "simd.h"

namespace octavo {
namespace {

constexpr int kChunk = 4 * kLanes;  // four independent sums hide the adder's latency

// The greatest of `count` values, or NaN if any is NaN.
float peak_of(const float* values, int count) {
  Vec most = splat(-INFINITY), poison{};
  for (int i = 0; i < count; i += kLanes) {
    const Vec x = load(values + i, count - i, -INFINITY);
    most = greater(most, x);
    poison = x != x ? x : poison;
  }
  return max_lanes(most) + sum_lanes(poison);
}

// The sum of weight(i) over the tokens whose gap to the best logit is at most `reach`.
template <class Weight>
float mass_within(const float* gaps, int padded, float reach, const Weight& weight) {
  Vec sums[4] = {};
  for (int i = 0; i < padded; i += kChunk) {
    OCTAVO_UNROLL
    for (int v = 0; v < 4; ++v) {
      sums[v] += load(gaps + i + v * kLanes) <= reach ? weight(i + v * kLanes) : Vec{};
    }
  }
  return sum_lanes((sums[0] + sums[1]) + (sums[2] + sums[3]));
}

// The least reach, up to `most`, that holds `target` mass. Positive floats order as their bits do.
template <class Weight>
float reach_for(const float* gaps, int padded, float most, float target, const Weight& weight) {
  uint32_t low = 0, high = read_as<uint32_t>(&most);
  while (low < high) {
    const uint32_t middle = low + (high - low) / 2;
    if (mass_within(gaps, padded, read_as<float>(&middle), weight) >= target) {
      high = middle;
    } else {
      low = middle + 1;
    }
  }
  return read_as<float>(&high);
}

// The token at which the running sum of weights, in id order, passes `draw` of their total.
int pick(const float* weights, int padded, float draw) {
  const auto chunk_mass = [&](int i) {
    const float* at = weights + i;
    return sum_lanes((load(at) + load(at + kLanes)) +
                     (load(at + 2 * kLanes) + load(at + 3 * kLanes)));
  };
  double total = 0;
  for (int i = 0; i < padded; i += kChunk) total += chunk_mass(i);
  const double target = draw * total;
  double below = 0;
  int first = 0;
  while (first + kChunk < padded && below + chunk_mass(first) <= target) {
    below += chunk_mass(first);
    first += kChunk;
  }
  int token = first;
  for (int i = first; i < first + kChunk && below <= target; ++i) {
    if (weights[i] > 0) token = i;
    below += weights[i];
  }
  return token;
}

int sample_row(const float* logits, int vocab_size, const Sampling& sampling, int row) {
  const float peak = peak_of(logits, vocab_size);
  if (!(fabsf(peak) < INFINITY)) return -1;
  const float temperature = sampling.temperature[row];
  if (temperature == 0) {
    int token = 0;
    while (logits[token] != peak) ++token;
    return token;
  }
  const int padded = round_up(vocab_size, kChunk);
  float* gaps = static_cast<float*>(thread_scratch(2 * padded * sizeof(float)));
  float* weights = gaps + padded;
  for (int i = 0; i < padded; i += kLanes) {
    const Vec gap = peak - load(logits + i, vocab_size - i, -INFINITY);
    store(gaps + i, gap);
    store(weights + i, exponential(-gap / temperature));
  }
  float reach = INFINITY;
  if (sampling.top_k[row] > 0) {
    reach = reach_for(gaps, padded, reach, sampling.top_k[row], [](int) { return splat(1); });
  }
  if (sampling.top_p[row] < 1) {
    const auto weight = [&](int i) { return load(weights + i); };
    const float target = sampling.top_p[row] * mass_within(gaps, padded, reach, weight);
    reach = reach_for(gaps, padded, reach, target, weight);
  }
  for (int i = 0; i < padded; i += kLanes) {
    const Vec weight = load(weights + i);
    store(weights + i,
          (load(gaps + i) <= reach) & (weight >= sampling.min_p[row]) ? weight : Vec{});
  }
  return pick(weights, padded, sampling.draw[row]);
}

void sample(ThreadPool& pool, const Logits& logits, const Sampling& sampling, int32_t* tokens) {
  pool.run(logits.rows, [&](int row) {
    tokens[row] =
        sample_row(logits.data + size_t(row) * logits.width, logits.vocab_size, sampling, row);
  });
}

// Fills `ids` with the `count` best tokens, best first. Of equals, the lower id comes first.
void find_best(const float* logits, int vocab_size, int count, int32_t* ids) {
  for (int token = 0; token < vocab_size && count > 0; ++token) {
    if (token >= count && !(logits[token] > logits[ids[count - 1]])) continue;
    int at = lesser(token, count - 1);
    for (; at > 0 && logits[token] > logits[ids[at - 1]]; --at) ids[at] = ids[at - 1];
    ids[at] = token;
  }
}

void logprobs(ThreadPool& pool, const Logits& logits, const int32_t* tokens, int top, int32_t* ids,
              float* logprobs) {
  pool.run(logits.rows, [&](int row) {
    const float* values = logits.data + size_t(row) * logits.width;
    const float peak = peak_of(values, logits.width);
    Vec sum{};
    for (int i = 0; i < logits.width; i += kLanes) {
      sum += exponential(load(values + i, logits.width - i, -INFINITY) - peak);
    }
    const float log_total = logf(sum_lanes(sum));
    const size_t first = size_t(row) * (1 + top);
    ids[first] = tokens[row];
    find_best(values, logits.vocab_size, top, ids + first + 1);
    for (size_t i = first; i <= first + top; ++i) logprobs[i] = values[ids[i]] - peak - log_total;
  });
}

}  // namespace
}  // namespace octavo
