// Paged attention for prefill and decode alike, and the RoPE and KV write that come before it.
//
// Each score is summed over the head's columns in order, and each output over the positions in
// order. So the result does not depend on the chunking, the tiling or the block size.
#pragma once

#include "kernels.h"
#include "norm.h"
#include "prefetch.h"
#include "simd.h"

namespace octavo {
namespace {

constexpr int kMaxVectors = 4;
// Values are summed this many positions at a time, so that they stay in the L1 cache.
constexpr int kSpanPositions = 64;

// The keys of one KV head in one block. Its values follow them.
template <class Cached>
OCTAVO_INLINE Cached* block_keys(const Attention& a, int kv_head, size_t block) {
  return static_cast<Cached*>(a.cache) +
         (size_t(kv_head) * a.num_blocks + block) * 2 * a.block_size * a.head_size;
}

OCTAVO_INLINE size_t qkv_width(const Attention& a) {
  return (a.num_heads + 2 * a.num_kv_heads) * a.head_size;
}

// Rotates one head in place. Column i is paired with column half + i.
void apply_rope(float* __restrict head, const float* __restrict cosines, int half) {
  const float* sines = cosines + half;
  for (int i = 0; i < half; ++i) {
    const float low = head[i];
    const float high = head[half + i];
    head[i] = low * cosines[i] - high * sines[i];
    head[half + i] = high * cosines[i] + low * sines[i];
  }
}

// Applies head norms and RoPE to one token's queries and keys in place, and writes its keys and
// values to its cache slot.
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
    if (a.rotary) apply_rope(head, a.rotary + size_t(a.positions[token]) * size, size / 2);
  }
  const size_t block = a.slot_mapping[token] / a.block_size;
  const size_t offset = a.slot_mapping[token] % a.block_size;
  for (int head = 0; head < a.num_kv_heads; ++head) {
    const float* key = heads + (a.num_heads + head) * size;
    const float* value = key + a.num_kv_heads * size;
    Cached* keys = block_keys<Cached>(a, head, block) + offset;
    Cached* values = block_keys<Cached>(a, head, block) + (a.block_size + offset) * size;
    for (int i = 0; i < size; ++i) {
      store_as(key[i], keys + i * a.block_size);
      store_as(value[i], values + i);
    }
  }
}

// sums[r][v] += factors[r * row_stride] * column(v). The loop order keeps the smaller of the two
// operands in registers.
template <int Rows, int Vectors, class Column>
OCTAVO_INLINE void add_outer_product(Vec (&sums)[Rows][Vectors], const float* factors,
                                     size_t row_stride, const Column& column) {
  Vec columns[Vectors];
  OCTAVO_UNROLL
  for (int i = 0; i < Rows * Vectors; ++i) {
    const int r = Rows > Vectors ? i / Vectors : i % Rows;
    const int v = Rows > Vectors ? i % Vectors : i / Rows;
    if (r == 0) columns[v] = column(v);
    sums[r][v] = multiply_add(broadcast(factors[r * row_stride]), columns[v], sums[r][v]);
  }
}

OCTAVO_INLINE bool all_finite(const float* x, int count) {
  UintVec bits{};
  for (int i = 0; i < count; i += kLanes) {
    const Vec values = load(x + i, count - i, 0);
    bits |= (UintVec)(values - values);  // all zeros, unless a value is infinite or NaN
  }
  uint32_t any = 0;
  for (int lane = 0; lane < kLanes; ++lane) any |= bits[lane];
  return any == 0;
}

// An unnormalised softmax, in place. Scores from `first_visible` to `last_visible` become weights,
// and the others from `begin` to `end` become 0. Returns the weights' sum. A position always falls
// in the same lane, so the sum does not depend on `begin` or `end`.
template <class Prefetcher>
float softmax(float* scores, int begin, int first_visible, int last_visible, int end,
              Prefetcher& prefetcher) {
  const int start = begin / (2 * kLanes) * (2 * kLanes);
  const int padded = round_up(end, 2 * kLanes);
  for (int i = start; i < first_visible; ++i) scores[i] = -INFINITY;
  for (int i = last_visible + 1; i < padded; ++i) scores[i] = -INFINITY;
  Vec maxima[2] = {broadcast(-INFINITY), broadcast(-INFINITY)};
  Vec sum{};
  for (int i = start; i < padded; i += 2 * kLanes) {
    for (int v = 0; v < 2; ++v) maxima[v] = maximum(maxima[v], load(scores + i + v * kLanes));
  }
  const float row_max = max_lanes(maximum(maxima[0], maxima[1]));
  for (int i = start; i < padded; i += 2 * kLanes) {
    prefetcher.template step<256>(0);
    const Vec first = vector_exp(load(scores + i) - row_max);
    const Vec second = vector_exp(load(scores + i + kLanes) - row_max);
    store(scores + i, first);
    store(scores + i + kLanes, second);
    sum += first + second;
  }
  return sum_lanes(sum);
}

// Computes attention for one tile of `Rows` query rows: all scores, then their softmax, then the
// weighted sum of the values. `Cached` is the KV cache's element type.
template <int Rows, class Cached>
class TileAttention {
 public:
  TileAttention(const Attention& attention, const AttentionTile& tile)
      : a(attention),
        tile(tile),
        group_size(a.num_heads / a.num_kv_heads),
        length(position(Rows - 1) + 1),
        first_block(first_visible(0) / a.block_size),
        num_blocks(ceil_div(length, a.block_size)),
        head_stride(round_up(a.head_size, kVectors * kLanes)),
        score_stride(round_up(length, 2 * kLanes) + kLanes) {
    const size_t num_floats = Rows * (2 * head_stride + score_stride);
    const size_t max_key_vectors = num_blocks * ceil_div(a.block_size, kLanes) + kVectors;
    const size_t max_prefetch_blocks = 2 * (num_blocks + BlockPrefetcher::kBlocks);
    queries = static_cast<float*>(thread_scratch(num_floats * sizeof(float) +
                                                 max_key_vectors * sizeof(KeyVector) +
                                                 max_prefetch_blocks * sizeof(char*)));
    outputs = queries + Rows * head_stride;
    scores = outputs + Rows * head_stride;
    key_vectors = reinterpret_cast<KeyVector*>(queries + num_floats);
    prefetch_list = reinterpret_cast<const char**>(key_vectors + max_key_vectors);
  }

  // Reads the tile's queries from `qkv` and writes its outputs to `y`.
  void attend(const float* qkv, float* y) {
    for (int r = 0; r < Rows; ++r) {
      const float* query = qkv + token(r) * qkv_width(a) + head(r) * a.head_size;
      for (int i = 0; i < a.head_size; ++i) queries[r * head_stride + i] = query[i] * a.scale;
    }
    float row_sums[Rows];
    if (tile.first_row == 0) {  // later tiles of the chunk read the same blocks, by then cached
      compute_outputs(make_prefetcher(), row_sums);
    } else {
      compute_outputs(NoPrefetcher{}, row_sums);
    }
    if (!all_finite(outputs, Rows * head_stride)) recompute_non_finite_rows(row_sums);
    for (int r = 0; r < Rows; ++r) {
      float* out = y + (token(r) * a.num_heads + head(r)) * a.head_size;
      for (int i = 0; i < a.head_size; ++i) out[i] = outputs[r * head_stride + i] / row_sums[r];
    }
  }

 private:
  // The vectors of sums that each row keeps in registers.
  static constexpr int kVectors = kRegisters == 32 || Rows <= 3 ? kMaxVectors : 2;
  static constexpr int kIterationBytes = kVectors * kLanes * sizeof(Cached);

  // The keys of up to kLanes consecutive positions in one block, which are scored as one vector.
  struct KeyVector {
    const Cached* keys;
    int position;
  };

  // For row r: its token in the batch, its position, the start of its window, and its query head.
  size_t token(int r) const { return tile.first_token + (tile.first_row + r) / group_size; }
  int position(int r) const { return tile.first_position + (tile.first_row + r) / group_size; }
  int first_visible(int r) const { return a.window ? maximum(0, position(r) - a.window + 1) : 0; }
  int head(int r) const { return tile.kv_head * group_size + (tile.first_row + r) % group_size; }

  // The keys and values of entry `index` of the block table.
  const Cached* keys(int index) const {
    return block_keys<Cached>(a, tile.kv_head, tile.block_table[index]);
  }
  const Cached* values(int index) const { return keys(index) + a.block_size * a.head_size; }

  // Lists blocks in the order of their use: this tile's keys, its values, and the next tile's first
  // keys. It starts kBlocks into the list, because the previous tile has prefetched those.
  BlockPrefetcher make_prefetcher() {
    const char** end = prefetch_list;
    const auto add = [&](const Cached* block) { *end++ = reinterpret_cast<const char*>(block); };
    for (int i = first_block; i < num_blocks; ++i) add(keys(i));
    for (int i = first_block; i < num_blocks; ++i) add(values(i));
    const AttentionTile& next = *minimum(&tile + 1, a.tiles + a.num_tiles - 1);
    for (int i = 0; i < 2 * BlockPrefetcher::kBlocks; ++i) {
      const int index = minimum(i, next.first_position / a.block_size);
      add(block_keys<Cached>(a, next.kv_head, next.block_table[index]));
    }
    return {prefetch_list + BlockPrefetcher::kBlocks, end - BlockPrefetcher::kBlocks,
            a.block_size * a.head_size * sizeof(Cached)};
  }

  // Fills `outputs` with each row's weighted sum of values, and `row_sums` with its sum of weights.
  template <class Prefetcher>
  void compute_outputs(Prefetcher prefetcher, float* row_sums) {
    const int count = list_key_vectors();
    for (int first = 0; first < count; first += kVectors)
      prefetcher = compute_scores(key_vectors + first, prefetcher);
    for (int r = 0; r < Rows; ++r) {
      row_sums[r] = softmax(scores + r * score_stride, first_block * a.block_size, first_visible(r),
                            position(r), length, prefetcher);
    }
    memset(outputs, 0, Rows * head_stride * sizeof(float));
    const int span_blocks = ceil_div(kSpanPositions, a.block_size);
    for (int first = first_block; first < num_blocks; first += span_blocks) {
      for (int column = 0; column < a.head_size; column += kVectors * kLanes) {
        prefetcher =
            accumulate_values(first, minimum(first + span_blocks, num_blocks), column, prefetcher);
      }
    }
  }

  // Fills `key_vectors` and returns their count. Lanes past the end of a block or of the sequence
  // score garbage, which the next vector or the softmax's mask overwrites.
  int list_key_vectors() {
    int count = 0;
    for (int index = first_block; index < num_blocks; ++index) {
      const int start = index * a.block_size;
      for (int i = 0; i < minimum(a.block_size, length - start); i += kLanes) {
        key_vectors[count++] = {keys(index) + i, start + i};
      }
    }
    for (int i = 0; i < kVectors; ++i) key_vectors[count + i] = key_vectors[count - 1];
    return count;
  }

  // Scores every row against kVectors key vectors. This and accumulate_values are the hot loops.
  // They are never inlined, because the compiler then spills their sums.
  template <class Prefetcher>
  __attribute__((noinline)) Prefetcher compute_scores(const KeyVector* first,
                                                      Prefetcher prefetcher) const {
    const size_t stride = a.block_size;
    const size_t size = a.head_size;
    const size_t query_stride = head_stride;
    Vec sums[Rows][kVectors] = {};
    _Pragma("GCC unroll 2") for (size_t i = 0; i < size; ++i) {
      prefetcher.template step<kIterationBytes>(i);
      add_outer_product(sums, queries + i, query_stride,
                        [&](int v) { return load(first[v].keys + i * stride); });
    }
    for_each_sum(
        [&](int r, int v) { store(scores + r * score_stride + first[v].position, sums[r][v]); });
    return prefetcher;
  }

  // Adds the weighted values of blocks `first` to `end` to kVectors vectors of each row's output.
  template <class Prefetcher>
  __attribute__((noinline)) Prefetcher accumulate_values(int first, int end, int column,
                                                         Prefetcher prefetcher) const {
    const size_t size = a.head_size;
    const size_t weight_stride = score_stride;
    float* const out = outputs + column;
    Vec sums[Rows][kVectors];
    for_each_sum([&](int r, int v) { sums[r][v] = load(out + r * head_stride + v * kLanes); });
    for (int index = first; index < end; ++index) {
      const Cached* value = values(index) + column;
      const size_t stop = minimum((index + 1) * a.block_size, length);
      for (size_t i = index * a.block_size; i < stop; ++i, value += size) {
        prefetcher.template step<kIterationBytes>(i);
        add_outer_product(sums, scores + i, weight_stride,
                          [&](int v) { return load(value + v * kLanes); });
      }
    }
    for_each_sum([&](int r, int v) { store(out + r * head_stride + v * kLanes, sums[r][v]); });
    return prefetcher;
  }

  // The hot loop gives masked positions a weight of 0, and 0 times an infinite value is NaN. This
  // mends the rows that such a value spoiled. Rows that attend to it stay non-finite.
  __attribute__((noinline, cold)) void recompute_non_finite_rows(const float* row_sums) const {
    for (int r = 0; r < Rows; ++r) {
      if (row_sums[r] != row_sums[r]) continue;  // it attends to a non-finite key
      if (!all_finite(outputs + r * head_stride, a.head_size)) sum_visible_values(r);
    }
  }

  // Computes one row's output from only the positions that it attends to, in the usual order.
  void sum_visible_values(int r) const {
    float* const out = outputs + r * head_stride;
    memset(out, 0, head_stride * sizeof(float));
    for (int i = first_visible(r); i <= position(r); ++i) {
      const Vec weight = broadcast(scores[r * score_stride + i]);
      const Cached* value = values(i / a.block_size) + i % a.block_size * a.head_size;
      for (int column = 0; column < a.head_size; column += kLanes) {
        store(out + column, multiply_add(weight, load(value + column), load(out + column)));
      }
    }
  }

  template <class Body>
  OCTAVO_INLINE void for_each_sum(const Body& body) const {
    OCTAVO_UNROLL
    for (int r = 0; r < Rows; ++r) {
      OCTAVO_UNROLL
      for (int v = 0; v < kVectors; ++v) body(r, v);
    }
  }

  const Attention& a;
  const AttentionTile& tile;
  const int group_size;   // query heads for each KV head
  const int length;       // the context length of the last row
  const int first_block;  // the first within the sliding window
  const int num_blocks;
  const int head_stride;
  const int score_stride;
  // These point into the thread's scratch memory.
  float* queries;  // [Rows][head_stride], already scaled
  float* outputs;  // [Rows][head_stride], before the division by the row sums
  float* scores;   // [Rows][score_stride], by position; softmax turns them into weights
  KeyVector* key_vectors;
  const char** prefetch_list;
};

// Writes the whole batch to the cache, and then runs one task for each tile.
template <class Cached>
void write_and_attend(ThreadPool& pool, const Attention& a, float* qkv, float* y) {
  pool.run(a.num_tokens, [&](int token) { write_token<Cached>(a, token, qkv); });
  pool.run(a.num_tiles, [&](int index) {
    dispatch_constant<kAttentionRows>(a.tiles[index].num_rows, [&](auto rows) {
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
