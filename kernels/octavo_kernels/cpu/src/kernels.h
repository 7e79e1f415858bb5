// What the bindings and the kernels share: plain arguments, and a table for each instruction set.
#pragma once

#include <cstddef>
#include <cstdint>

#include "thread_pool.h"

namespace octavo {

enum class DType { float32, float16, bfloat16 };
enum class Activation { none, relu, silu, gelu, gelu_tanh };

// A weight matrix in an even number of panels. A panel is [inputs][2 vectors of outputs]; in
// bfloat16 the two vectors are interleaved, so that a shift and a mask widen them. In a gated
// matrix the first vector is the gate of the second, and they yield one vector of outputs.
struct Matrix {
  const void* panels;
  const float* bias;  // [panels][2 vectors], or null
  DType dtype;
  int num_panels, inputs, outputs;
  Activation activation;
  bool gated;
};

struct Norm {
  const float* weight;
  const float* bias;  // null for an RMS norm, which also leaves the mean alone
  int width;
  float epsilon;
};

// The query rows that attend together. A row is one (token, query head), and a tile's rows share a
// sequence and a KV head, so they share every load from the cache.
constexpr int kAttentionRows = 6;
struct AttentionTile {
  const int32_t* block_table;
  int kv_head;
  int first_token, first_position;  // of the sequence's chunk: in the batch, and in the sequence
  int first_row, num_rows;          // counted within the chunk
};

// Vector loads may run this far past the last block. The lanes that they fill are thrown away.
constexpr size_t kCachePadding = 4096;

// One layer's attention over one batch.
struct Attention {
  // [kv heads][blocks][keys, values], side by side since they then share a page of memory. Keys
  // are [head size][block size], so scores vectorise across tokens. Values are the other way round.
  void* cache;
  DType dtype;
  int num_blocks, block_size, num_heads, num_kv_heads, head_size;
  int num_tokens;
  const int32_t* positions;
  const int64_t* slot_mapping;
  const AttentionTile* tiles;
  int num_tiles;
  const float* rotary;      // [positions][cosines, sines][head size / 2], or null
  const float* head_norms;  // [queries, keys][head size], or null
  float scale, norm_epsilon;
  int window;  // 0 for none
};

struct Logits {
  const float* data;
  int rows, width;
  int vocab_size;  // columns from here to `width` are spare, and never chosen
};

struct Sampling {
  const float* temperature;
  const int32_t* top_k;
  const float *top_p, *min_p, *draw;
};

// As LogitEdits in interface.py.
struct LogitEdits {
  int num_edits, vocab_size;
  const int32_t *rows, *count_rows, *bias_rows;
  const float *repetition_penalty, *presence_penalty, *frequency_penalty;
  const int32_t* token_counts;
  const float* biases;
};

struct KernelTable {
  int lanes;
  void (*linear)(ThreadPool&, const Matrix&, const float* x, int rows, float* y);
  void (*gather)(const Matrix&, const int32_t* ids, int rows, float* y);
  void (*norm)(ThreadPool&, const Norm&, float* x, const float* update, int rows, float* y);
  void (*attend)(ThreadPool&, const Attention&, float* qkv, float* y);
  void (*edit_logits)(ThreadPool&, const LogitEdits&, float* logits, int width);
  void (*sample)(ThreadPool&, const Logits&, const Sampling&, int32_t* tokens);
  void (*logprobs)(ThreadPool&, const Logits&, const int32_t* tokens, int top, int32_t* ids,
                   float* logprobs);
};

extern const KernelTable portable_kernels, avx2_kernels, avx512_kernels;

}  // namespace octavo
