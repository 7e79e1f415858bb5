// Paged attention for prefill and decode alike, and the RoPE and KV write that come before it.
//
// A score is one chain over the head size, and an output one chain over the positions, so the
// result does not depend on the chunking, the tiling or the block size.
#pragma once

#include "kernels.h"
#include "norm.h"
#include "read_ahead.h"
#include "simd.h"

namespace octavo {
namespace {

constexpr int kMostVectors = 4;
// Positions whose values stay in the L1 cache while each part of the head is summed.
constexpr int kSpan = 64;

template <class Cached>
OCTAVO_INLINE Cached* keys_of(const Attention& a, int kv_head, size_t block) {
  return static_cast<Cached*>(a.cache) +
         (size_t(kv_head) * a.num_blocks + block) * 2 * a.block_size * a.head_size;
}

OCTAVO_INLINE size_t qkv_width(const Attention& a) {
  return (a.num_heads + 2 * a.num_kv_heads) * a.head_size;
}

void rotate(float* __restrict head, const float* __restrict cosines, int half) {
  const float* sines = cosines + half;
  for (int i = 0; i < half; ++i) {
    const float low = head[i], high = head[half + i];
    head[i] = low * cosines[i] - high * sines[i];
    head[half + i] = high * cosines[i] + low * sines[i];
  }
}

// Norms and rotates one token's queries and keys in place, and writes its keys and values to its
// slot.
template <class Cached>
void write_token(const Attention& a, int token, float* qkv) {
  const int size = a.head_size;
  float* heads = qkv + token * qkv_width(a);
  for (int index = 0; index < a.num_heads + a.num_kv_heads; ++index) {
    float* head = heads + index * size;
    if (a.head_norms) {
      const float* weight = a.head_norms + (index < a.num_heads ? 0 : size);
      norm_row({weight, nullptr, size, a.norm_epsilon}, head, nullptr, head);
    }
    if (a.rotary) rotate(head, a.rotary + size_t(a.positions[token]) * size, size / 2);
  }
  const size_t block = a.slot_mapping[token] / a.block_size;
  const size_t offset = a.slot_mapping[token] % a.block_size;
  for (int head = 0; head < a.num_kv_heads; ++head) {
    const float* key = heads + (a.num_heads + head) * size;
    const float* value = key + a.num_kv_heads * size;
    Cached* keys = keys_of<Cached>(a, head, block) + offset;
    Cached* values = keys_of<Cached>(a, head, block) + (a.block_size + offset) * size;
    for (int i = 0; i < size; ++i) {
      narrow(key[i], keys + i * a.block_size);
      narrow(value[i], values + i);
    }
  }
}

// sums[r][v] += factors[r * row_stride] * column(v). The shorter side is the one held in registers.
template <int Rows, int Vectors, class Column>
OCTAVO_INLINE void add_products(Vec (&sums)[Rows][Vectors], const float* factors, size_t row_stride,
                                const Column& column) {
  Vec columns[Vectors];
  OCTAVO_UNROLL
  for (int i = 0; i < Rows * Vectors; ++i) {
    const int r = Rows > Vectors ? i / Vectors : i % Rows;
    const int v = Rows > Vectors ? i % Vectors : i / Rows;
    if (r == 0) columns[v] = column(v);
    sums[r][v] = multiply_add(splat(factors[r * row_stride]), columns[v], sums[r][v]);
  }
}

OCTAVO_INLINE bool all_finite(const float* x, int count) {
  Vec zeros{};  // x - x is 0, unless x is infinite or NaN
  for (int i = 0; i < count; i += kLanes) {
    const Vec part = load(x + i, count - i, 0);
    zeros += part - part;
  }
  const Vec expected{};
  return memcmp(&zeros, &expected, sizeof zeros) == 0;
}

// Of the scores from `begin` to `end`, turns those from `first_seen` to `last_seen` into weights
// and the rest into zeros. Gives the weights' sum, in which a position always has the same lane.
template <class Ahead>
float soften(float* scores, int begin, int first_seen, int last_seen, int end, Ahead& ahead) {
  const int start = begin / (2 * kLanes) * (2 * kLanes), padded = round_up(end, 2 * kLanes);
  for (int i = start; i < first_seen; ++i) scores[i] = -INFINITY;
  for (int i = last_seen + 1; i < padded; ++i) scores[i] = -INFINITY;
  Vec most[2] = {splat(-INFINITY), splat(-INFINITY)}, sum{};
  for (int i = start; i < padded; i += 2 * kLanes) {
    for (int v = 0; v < 2; ++v) most[v] = greater(most[v], load(scores + i + v * kLanes));
  }
  const float peak = max_lanes(greater(most[0], most[1]));
  for (int i = start; i < padded; i += 2 * kLanes) {
    ahead.template pace<256>(0);
    const Vec first = exponential(load(scores + i) - peak);
    const Vec second = exponential(load(scores + i + kLanes) - peak);
    store(scores + i, first);
    store(scores + i + kLanes, second);
    sum += first + second;
  }
  return sum_lanes(sum);
}

template <int Rows, class Cached>
class TileAttention {
 public:
  TileAttention(const Attention& attention, const AttentionTile& tile)
      : a(attention),
        tile(tile),
        group(a.num_heads / a.num_kv_heads),
        length(position(Rows - 1) + 1),
        first_block(first_seen(0) / a.block_size),
        num_blocks(ceil_div(length, a.block_size)),
        head_stride(round_up(a.head_size, kVectors * kLanes)),
        score_stride(round_up(length, 2 * kLanes) + kLanes) {
    const size_t floats = Rows * (2 * head_stride + score_stride);
    const size_t most_runs = num_blocks * ceil_div(a.block_size, kLanes) + kVectors;
    const size_t most_blocks = 2 * (num_blocks + ReadAhead::kBlocks);
    queries = static_cast<float*>(thread_scratch(floats * sizeof(float) + most_runs * sizeof(Run) +
                                                 most_blocks * sizeof(char*)));
    outputs = queries + Rows * head_stride;
    scores = outputs + Rows * head_stride;
    runs = reinterpret_cast<Run*>(queries + floats);
    blocks_in_order = reinterpret_cast<const char**>(runs + most_runs);
  }

  void attend(const float* qkv, float* y) {
    for (int r = 0; r < Rows; ++r) {
      const float* query = qkv + token(r) * qkv_width(a) + head(r) * a.head_size;
      for (int i = 0; i < a.head_size; ++i) queries[r * head_stride + i] = query[i] * a.scale;
    }
    float totals[Rows];
    if (tile.first_row == 0) {  // the chunk's later tiles find the same blocks in the cache
      weigh_values(plan_reading(), totals);
    } else {
      weigh_values(NoReadAhead{}, totals);
    }
    for (int r = 0; r < Rows; ++r) {
      // A total of NaN means that the row attends to a bad key, so nothing can mend it.
      if (!all_finite(outputs + r * head_stride, a.head_size) && totals[r] == totals[r]) {
        sum_visible_values(r);
      }
      float* out = y + (token(r) * a.num_heads + head(r)) * a.head_size;
      for (int i = 0; i < a.head_size; ++i) out[i] = outputs[r * head_stride + i] / totals[r];
    }
  }

 private:
  static constexpr int kVectors = kRegisters == 32 || Rows <= 3 ? kMostVectors : 2;
  static constexpr int kTurnBytes = kVectors * kLanes * sizeof(Cached);

  // Up to one vector of consecutive positions within a block.
  struct Run {
    const Cached* keys;
    int position;
  };

  size_t token(int r) const { return tile.first_token + (tile.first_row + r) / group; }
  int position(int r) const { return tile.first_position + (tile.first_row + r) / group; }
  int first_seen(int r) const { return a.window ? greater(0, position(r) - a.window + 1) : 0; }
  int head(int r) const { return tile.kv_head * group + (tile.first_row + r) % group; }

  const Cached* keys(int index) const {
    return keys_of<Cached>(a, tile.kv_head, tile.block_table[index]);
  }
  const Cached* values(int index) const { return keys(index) + a.block_size * a.head_size; }

  // Keys, values, and then the next tile's first keys, as the tile before has fetched ours.
  ReadAhead plan_reading() {
    const char** end = blocks_in_order;
    const auto add = [&](const Cached* block) { *end++ = reinterpret_cast<const char*>(block); };
    for (int i = first_block; i < num_blocks; ++i) add(keys(i));
    for (int i = first_block; i < num_blocks; ++i) add(values(i));
    const AttentionTile& next = *lesser(&tile + 1, a.tiles + a.num_tiles - 1);
    for (int i = 0; i < 2 * ReadAhead::kBlocks; ++i) {
      const int index = lesser(i, next.first_position / a.block_size);
      add(keys_of<Cached>(a, next.kv_head, next.block_table[index]));
    }
    return {blocks_in_order + ReadAhead::kBlocks, end - ReadAhead::kBlocks,
            a.block_size * a.head_size * sizeof(Cached)};
  }

  template <class Ahead>
  void weigh_values(Ahead ahead, float* totals) {
    const int num_runs = list_runs();
    for (int first = 0; first < num_runs; first += kVectors) ahead = score(runs + first, ahead);
    for (int r = 0; r < Rows; ++r) {
      totals[r] = soften(scores + r * score_stride, first_block * a.block_size, first_seen(r),
                         position(r), length, ahead);
    }
    memset(outputs, 0, Rows * head_stride * sizeof(float));
    const int span = ceil_div(kSpan, a.block_size);
    for (int first = first_block; first < num_blocks; first += span) {
      for (int part = 0; part < a.head_size; part += kVectors * kLanes) {
        ahead = sum_span(first, lesser(first + span, num_blocks), part, ahead);
      }
    }
  }

  // Lanes past a block's end, or past the sequence's, score whatever lies there. The next run or
  // the mask overwrites them, so nothing unwritten reaches the output.
  int list_runs() {
    int num_runs = 0;
    for (int index = first_block; index < num_blocks; ++index) {
      const int start = index * a.block_size;
      for (int i = 0; i < lesser(a.block_size, length - start); i += kLanes) {
        runs[num_runs++] = {keys(index) + i, start + i};
      }
    }
    for (int i = 0; i < kVectors; ++i) runs[num_runs + i] = runs[num_runs - 1];
    return num_runs;
  }

  // The two inner loops are never inlined: among other code, the compiler spills their sums.
  template <class Ahead>
  __attribute__((noinline)) Ahead score(const Run* first, Ahead ahead) const {
    const size_t stride = a.block_size, size = a.head_size, query_stride = head_stride;
    Vec sums[Rows][kVectors] = {};
    _Pragma("GCC unroll 2") for (size_t i = 0; i < size; ++i) {
      ahead.template pace<kTurnBytes>(i);
      add_products(sums, queries + i, query_stride,
                   [&](int v) { return load(first[v].keys + i * stride); });
    }
    each_sum(
        [&](int r, int v) { store(scores + r * score_stride + first[v].position, sums[r][v]); });
    return ahead;
  }

  // Adds some blocks to one part of the outputs.
  template <class Ahead>
  __attribute__((noinline)) Ahead sum_span(int first, int end, int part, Ahead ahead) const {
    const size_t size = a.head_size, weight_stride = score_stride;
    float* const out = outputs + part;
    Vec sums[Rows][kVectors];
    each_sum([&](int r, int v) { sums[r][v] = load(out + r * head_stride + v * kLanes); });
    for (int index = first; index < end; ++index) {
      const Cached* value = values(index) + part;
      const size_t stop = lesser((index + 1) * a.block_size, length);
      for (size_t i = index * a.block_size; i < stop; ++i, value += size) {
        ahead.template pace<kTurnBytes>(i);
        add_products(sums, scores + i, weight_stride,
                     [&](int v) { return load(value + v * kLanes); });
      }
    }
    each_sum([&](int r, int v) { store(out + r * head_stride + v * kLanes, sums[r][v]); });
    return ahead;
  }

  // Recomputes one row's output from only the positions that it attends to, in the same order.
  // The fast loop gives masked positions a weight of 0, which makes NaN of an infinite value.
  __attribute__((noinline, cold)) void sum_visible_values(int r) const {
    float* const out = outputs + r * head_stride;
    memset(out, 0, head_stride * sizeof(float));
    for (int i = first_seen(r); i <= position(r); ++i) {
      const Vec weight = splat(scores[r * score_stride + i]);
      const Cached* value = values(i / a.block_size) + i % a.block_size * a.head_size;
      for (int part = 0; part < a.head_size; part += kLanes) {
        store(out + part, multiply_add(weight, load(value + part), load(out + part)));
      }
    }
  }

  template <class Body>
  OCTAVO_INLINE void each_sum(const Body& body) const {
    OCTAVO_UNROLL
    for (int r = 0; r < Rows; ++r) {
      OCTAVO_UNROLL
      for (int v = 0; v < kVectors; ++v) body(r, v);
    }
  }

  const Attention& a;
  const AttentionTile& tile;
  const int group, length, first_block, num_blocks, head_stride, score_stride;
  float *queries, *outputs, *scores;
  Run* runs;
  const char** blocks_in_order;
};

template <class Cached>
void write_and_attend(ThreadPool& pool, const Attention& a, float* qkv, float* y) {
  pool.run(a.num_tokens, [&](int token) { write_token<Cached>(a, token, qkv); });
  pool.run(a.num_tiles, [&](int index) {
    with_constant<kAttentionRows>(a.tiles[index].num_rows, [&](auto rows) {
      TileAttention<rows.value, Cached>(a, a.tiles[index]).attend(qkv, y);
    });
  });
}

void attend(ThreadPool& pool, const Attention& a, float* qkv, float* y) {
  if (a.dtype == DType::float16) return write_and_attend<Half>(pool, a, qkv, y);
  write_and_attend<float>(pool, a, qkv, y);
}

}  // namespace
}  // namespace octavo
