// The paged KV cache: where a position's keys and values lie, and how they are written.
#pragma once

#include <type_traits>

#include "bfloat16.h"
#include "float16.h"
#include "integers.h"
#include "kernels.h"
#include "norm.h"
#include "prefetch.h"

namespace octavo {
namespace {

// The positions from `begin` up to `end`.
struct Range {
  int begin, end;
};

// The keys of one KV head in one block. That head's values follow them.
template <class Cached>
OCTAVO_INLINE Cached* block_keys(const Attention& a, int kv_head, size_t block) {
  const size_t offset = kv_head * a.head_stride + block * a.block_stride;
  return reinterpret_cast<Cached*>(static_cast<char*>(a.cache) + offset);
}

// One of a token's heads in `qkv`. Query heads come first, and then key heads.
OCTAVO_INLINE const float* qkv_head(const Attention& a, const float* qkv, size_t token, int index) {
  const int key = index - a.num_heads;
  return qkv + token * a.width + (key < 0 ? index * a.query_stride : a.keys + key * a.head_size);
}

// Copies a query or key head to `to`, and applies its norm and RoPE there.
void prepare_head(const Attention& a, const float* qkv, int token, int index,
                  float* __restrict to) {
  const int size = a.head_size;
  const float* from = qkv_head(a, qkv, token, index);
  for (int i = 0; i < size; i += kLanes) store(to + i, load(from + i, size - i, 0));
  if (a.head_norms) {
    const float* weight = a.head_norms + (index < a.num_heads ? 0 : size);
    norm_row({weight, nullptr, size, a.norm_epsilon}, to, nullptr, {to, DType::float32}, 0);
  }
  if (!a.rotary) return;
  const int half = a.rotary_size / 2;  // column i is paired with column half + i
  const float* cosines = a.rotary + size_t(a.rope_rows[token]) * a.rotary_size;
  for (int i = 0; i < half; i += kLanes) {
    const Vec cosine = load(cosines + i, half - i, 0);
    const Vec sine = load(cosines + half + i, half - i, 0);
    const Vec low = load(to + i, half - i, 0);
    const Vec high = load(to + half + i, half - i, 0);
    store(to + i, low * cosine - high * sine, half - i);
    store(to + half + i, high * cosine + low * sine, half - i);
  }
}

// Rounds `count` floats to the cache's type, and stores them `stride` elements apart.
template <class Cached>
OCTAVO_INLINE void store_strided(const float* from, int count, Cached* to, size_t stride) {
  for (int i = 0; i < count; i += kLanes) {
    if (stride == 1 && i + kLanes <= count) {
      store(to + i, load(from + i));
      continue;
    }
    Cached rounded[kLanes];
    store(rounded, load(from + i, count - i, 0));
    for (int lane = 0; lane < minimum(kLanes, count - i); ++lane)
      to[(i + lane) * stride] = rounded[lane];
  }
}

// Writes one key and its value, at `offset` in the block that starts with `keys`.
template <class Cached>
OCTAVO_INLINE void write_slot(const Attention& a, float* key, const float* value, Cached* keys,
                              size_t offset) {
  store_strided(key, a.head_size, keys + offset, a.block_size);
  store_strided(value, a.head_size, keys + (a.block_size + offset) * a.head_size, 1);
}

// Scales a head to the range of int8, and returns the scale. The scale is NaN if any value is not
// finite.
OCTAVO_INLINE float scale_head(const float* from, int size, float* to) {
  const auto at = [=](int i) { return load(from + i, size - i, 0); };
  const float scale = greatest_magnitude(size, at) / 127;
  for (int i = 0; i < size; i += kLanes) store(to + i, at(i) / scale);
  return scale;
}

// Where a key's scale lies in an int8 block. The value's scale is `block_size` floats further on.
OCTAVO_INLINE size_t scale_offset(const Attention& a, size_t offset) {
  return size_t(2) * a.block_size * a.head_size + offset * sizeof(float);
}

// A value that is not finite gets a scale of 0, and its key gets a scale of NaN. See TorchCache.
OCTAVO_INLINE void write_slot(const Attention& a, float* key, const float* value, int8_t* keys,
                              size_t offset) {
  float* const scaled_value = scratch<float>(Scratch::values, round_up(a.head_size, kLanes));
  float value_scale = scale_head(value, a.head_size, scaled_value);
  const float key_scale = scale_head(key, a.head_size, key) + value_scale * 0;
  if (value_scale != value_scale) value_scale = 0;
  write_slot<int8_t>(a, key, scaled_value, keys, offset);
  memcpy(keys + scale_offset(a, offset), &key_scale, sizeof(float));
  memcpy(keys + scale_offset(a, a.block_size + offset), &value_scale, sizeof(float));
}

// Writes the whole batch's keys and values to their slots.
template <class Cached>
void write_to_cache(ThreadPool& pool, const Attention& a, const float* qkv) {
  constexpr int kTaskTokens = 4;
  const int size = a.head_size;
  pool.run(ceil_div(a.num_tokens, kTaskTokens), [&](int task) {
    float* const key = scratch<float>(Scratch::keys, 2 * round_up(size, kLanes));
    float* const normalised = key + round_up(size, kLanes);
    const int end = minimum(a.num_tokens, (task + 1) * kTaskTokens);
    for (int token = task * kTaskTokens; token < end; ++token) {
      prefetch(qkv_head(a, qkv, token, a.num_heads), (a.width - a.keys) * sizeof(float));
    }
    for (int token = task * kTaskTokens; token < end; ++token) {
      const size_t block = a.slot_mapping[token] / a.block_size;
      const size_t offset = a.slot_mapping[token] % a.block_size;
      for (int head = 0; head < a.num_kv_heads; ++head) {
        prepare_head(a, qkv, token, a.num_heads + head, key);
        const float* value = qkv_head(a, qkv, token, a.num_heads + head) + a.values - a.keys;
        if (a.normalizes_values) {
          memcpy(normalised, value, size * sizeof(float));
          norm_row({nullptr, nullptr, size, a.norm_epsilon}, normalised, nullptr,
                   {normalised, DType::float32}, 0);
          value = normalised;
        }
        write_slot(a, key, value, block_keys<Cached>(a, head, block), offset);
      }
    }
  });
}

// Consecutive positions that lie in one block.
template <class Cached>
struct Run {
  const Cached* keys;    // [head size][block size], from the first position's column
  const Cached* values;  // [count][head size]
  int position, count;
};

// Calls body(run) for the runs of a tile's sequence and KV head that make up `range`.
template <class Cached, class Body>
OCTAVO_INLINE void for_each_run(const Attention& a, const AttentionTile& tile, Range range,
                                const Body& body) {
  const int32_t* block = tile.block_table + range.begin / a.block_size;
  int offset = range.begin % a.block_size;
  for (int position = range.begin; position < range.end; offset = 0) {
    const Cached* keys = block_keys<Cached>(a, tile.kv_head, *block++);
    const int count = minimum(a.block_size - offset, range.end - position);
    body(Run<Cached>{keys + offset, keys + size_t(a.block_size + offset) * a.head_size, position,
                     count});
    position += count;
  }
}

// Points rows[i] at the value of position `start` + i, for each position in `range`. Returns the
// range of i, padded to multiples of `Multiple`. The padding is `zeros`, because a weight of 0
// would not cancel a NaN left in the cache.
template <int Multiple, class Cached>
OCTAVO_INLINE Range list_values(const Attention& a, const AttentionTile& tile, int start,
                                Range range, const Cached* zeros, const Cached** rows) {
  const Range padded{(range.begin - start) & -Multiple, round_up(range.end - start, Multiple)};
  for (int i = padded.begin; i < range.begin - start; ++i) rows[i] = zeros;
  for (int i = range.end - start; i < padded.end; ++i) rows[i] = zeros;
  const size_t size = a.head_size;
  for_each_run<Cached>(a, tile, range, [&](const Run<Cached>& run) {
    for (int i = 0; i < run.count; ++i) rows[run.position - start + i] = run.values + i * size;
  });
  return padded;
}

// Reads one term of a dot product for each lane: from one row of the cache, or as pairs from two.
template <class Cached>
OCTAVO_INLINE Vec load_interleaved(const Cached* row, const Cached*) {
  return load(row);
}

OCTAVO_INLINE UintVec load_interleaved(const BFloat16* row, const BFloat16* next_row) {
  return load_bits(row) | load_bits(next_row) << 16;
}

// The arithmetic in which a cache of `Cached` values is multiplied.
template <class Cached>
using InputFor = std::conditional_t<std::is_same_v<Cached, BFloat16>, Pair, float>;

}  // namespace
}  // namespace octavo
