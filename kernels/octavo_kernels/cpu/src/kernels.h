// The kernels' argument structs, and the table of kernels for each instruction set.
#pragma once

#include <cstddef>
#include <cstdint>

#include "thread_pool.h"

namespace octavo {

enum class DType { float32, float16, bfloat16, int8 };
enum class Activation { none, relu, silu, gelu, gelu_tanh, sigmoid, tanh, clamped_silu };

static constexpr size_t item_size(DType dtype) {
  return dtype == DType::float32 ? 4 : dtype == DType::int8 ? 1 : 2;
}

constexpr int kPageBytes = 4096;
constexpr int kStreams = 8;  // pages that are prefetched side by side

// A [rows][width] matrix that passes from one kernel to the next. It is float32, or bfloat16 if the
// next kernel would round it anyway. Half as many bytes then move between the cores' caches.
struct HiddenStates {
  void* data;
  DType dtype;
};

// In bfloat16 arithmetic, the length of a dot product is padded with zeros to a multiple of this.
constexpr int kBFloat16Depth = 32;

// A weight matrix, packed into an even number of panels. A panel holds all the inputs of two
// vectors of outputs. In a gated matrix the first vector is the gate and the second is the up
// projection, so a panel gives one vector of outputs.
struct Panels {
  const void* panels;
  const float* bias;  // [panels][2 vectors], or null
  int num_panels, inputs, outputs;
  int output_stride;  // the width of y, of which this matrix may write only some columns
  Activation activation;
  bool gated;
  // What LoRA adds to each row's sums: [outputs], or if gated the gate's and then the projection's.
  // A row with no adapter has a null entry, and `addends` is null if no row has an adapter.
  const float* const* addends;
};

// Unquantised weights, whose panels are [inputs][2 vectors]. bfloat16 weights are stored in pairs,
// and the pairing depends on the arithmetic:
// - For float32, the two vectors are interleaved, so that a shift and a mask convert them.
// - For bfloat16, two inputs are interleaved: a panel is [padded inputs / 2][2 vectors][2].
struct Matrix : Panels {
  DType dtype, compute_dtype;
};

constexpr int kUnit = 32;  // inputs that are quantised, and whose weights are stored, together

// The inputs that share a sub-scale, for weights of `bits` bits.
static constexpr int sub_group_size(int bits) { return bits <= 3 || bits == 6 ? kUnit / 2 : kUnit; }

// Quantised weights. A panel holds the fields of `QuantizedRows` in quantized.py one after another,
// each as [quantisation groups or sub-groups][2 vectors]. quantized_formats.h has the codes'
// layout.
struct QuantizedMatrix : Panels {
  int bits;
  bool is_float;      // whether a code is an E4M3 or an E2M1 number
  DType scale_dtype;  // of the scales and the mins
  int stored_inputs, group_size;
  const int32_t* order;  // the input for each stored column, or -1 for padding; null if in order
  size_t panel_bytes;
  // Where each field starts in a panel. The scales come first, so 0 means that a field is absent.
  size_t zeros, mins, sub_scales, sub_mins, codes;
};

// One projection's part of an adapter. It adds scale * B A x to its outputs.
struct LoraSection {
  int outputs, rank;
  float scale;
};

// One adapter's weights for one matrix, in the panels of float32 arithmetic. The A matrices of all
// sections come first, joined into one. Each section's B follows.
struct LoraWeights {
  const void* panels;
  DType dtype;
  int total_rank;
  const LoraSection* sections;
  int num_sections;
};

// Some of a batch's rows that have one adapter.
struct LoraTile {
  const LoraWeights* weights;
  const int32_t* rows;
  int num_rows;
  float* addends;  // where to write. A row needs a spare panel after its outputs
};

// How rows choose among experts. See Routing in interface/layers.py.
struct Routing {
  int num_experts, top_k;
  bool normalize;
  const float* scales;  // [experts], or null
};

// The outputs of the chosen experts. A place is one (row, chosen expert) pair.
struct ExpertOutputs {
  const float* data;      // [places][width]
  const int32_t* places;  // [rows][top_k]
  const float* weights;   // [rows][top_k]
  int width, top_k;
};

// The parameters of a layer norm or an RMS norm.
struct Norm {
  const float* weight;  // null for weights of 1
  const float* bias;    // null for an RMS norm, which does not subtract the mean
  int width;
  float epsilon;
};

// See Pointwise in interface/layers.py. Each matrix has a stride, and `x` may have a stride of 1.
struct Pointwise {
  const float *x, *factors;  // `factors` may be null
  float* y;
  int width, x_stride, factor_stride, y_stride;
  Activation activation;
  float scale;
  bool adds;  // whether `y` holds an addend
};

constexpr int kAttentionRows = 192;  // in a tile, at most
constexpr int kSpan = 256;  // attention takes this many positions at a time, counted from 0

// The query rows of one attention task. A row is one (token, query head). A tile's rows have the
// same sequence and KV head, so they share every load from the cache.
struct AttentionTile {
  const int32_t* block_table;
  int kv_head;
  int first_token, first_position;  // where the chunk starts: in the batch, and in its sequence
  int first_row, num_rows;          // counted within the chunk
  size_t first_page;                // where position 0 is, or would be, in CachePages
};

// The parts of a layer's cache that each sequence and KV head will read, in order, for prefetching.
// Each block is cut into equal pieces, none larger than a memory page.
struct CachePages {
  const size_t* offsets;  // in bytes; padded at the end by `lead` and kStreams
  size_t bytes, per_block;
  size_t lead;  // how many pages the prefetching runs ahead
};

// Spare bytes after the KV cache, because vector loads may read past its last block.
constexpr size_t kCachePadding = 4096;

// The part of attention's arguments that changes with each batch.
struct AttentionBatch {
  int num_tokens;
  const int32_t* rope_rows;
  const int64_t* slot_mapping;
  const AttentionTile* tiles;
  int num_tiles;
  CachePages pages;
};

// One layer's attention over one batch.
struct Attention : AttentionBatch {
  // [kv heads][blocks][keys, values], with the two strides below, so that a block's keys and values
  // share a memory page. Keys are [head size][block size], so that scores vectorise across tokens.
  // Values are [block size][head size]. In an int8 cache, each key's float32 scale follows, and
  // then each value's.
  void* cache;
  DType dtype;  // a bfloat16 cache is multiplied in bfloat16, and the others in float32
  int num_blocks, block_size, num_heads, num_kv_heads, head_size;
  size_t head_stride, block_stride;       // in bytes
  int query_stride, keys, values, width;  // see Columns in interface/cache.py
  const float* rotary;                    // [rows][cosines, sines][rotary size / 2], or null
  const float* head_norms;                // [queries, keys][head size], or null
  const float* sinks;                     // [heads], or null
  float scale, norm_epsilon, growth;
  bool normalizes_values;
  int rotary_size, growth_period;
  int window;  // 0 for none
};

// The bytes of one KV head in one block.
static constexpr size_t block_bytes(const Attention& a) {
  const size_t scale_bytes = a.dtype == DType::int8 ? sizeof(float) : 0;
  return 2 * (item_size(a.dtype) * a.head_size + scale_bytes) * a.block_size;
}

constexpr int kGranule = 32;  // see GRANULE in interface/recurrence.py

// The records and sizes of the same names in interface/recurrence.py.
struct StateChunk {
  int32_t first_token, start, end, table, position, first_save, end_save;
};
struct Save {
  int32_t position, table;
};
struct StateShape {
  int num_key_heads, heads_per_key, key_size, value_size, num_taps;
  int num_slots, slot_floats, matrix_floats;
  size_t layer_floats;
};
struct StateBatch {
  const int32_t* block_tables;
  const StateChunk* chunks;
  const Save* saves;
  int num_chunks;
};
enum Part { kQueries, kKeys, kValues, kBetas, kDecaySteps, kGates, kNumParts };

// The columns that one key head has of a part.
static constexpr int part_size(const StateShape& s, int part) {
  return part <= kKeys ? s.key_size
                       : s.heads_per_key * (part == kValues || part == kGates ? s.value_size : 1);
}

// One layer's gated delta rule over one batch. See DeltaLayer in interface/recurrence.py.
struct Recurrence : StateShape, StateBatch {
  float* cache;  // [planes][blocks][piece]
  size_t num_planes, num_blocks, piece_floats;
  size_t layer;
  int width;  // of a row of inputs
  int starts[kNumParts], strides[kNumParts];
  const float *taps, *rates, *biases, *norm;
  float norm_epsilon;
};

// A [rows][width] matrix of logits.
struct Logits {
  const float* data;
  int rows, width;
  int vocab_size;  // columns from here to `width` are padding, and never sampled
};

// The settings that sample one row of logits. Only sampling.h knows the fields.
struct Sample;

// Biases and penalties for some rows of logits. See LogitEdits in interface/sampling.py.
struct LogitEdits {
  int num_edits, vocab_size;
  const int32_t *rows, *count_rows, *bias_rows;
  const float *repetition_penalty, *presence_penalty, *frequency_penalty;
  const int32_t *drafted_tokens, *token_counts;
  const float* biases;
};

// The tokens that some rows of logits may choose. See TokenMasks in interface/sampling.py.
struct TokenMasks {
  int num_masked, num_words;
  const int32_t *rows, *mask_rows, *bits;
};

// The kernels, as compiled for one instruction set.
struct KernelTable {
  int lanes;
  size_t sample_bytes;  // sizeof(Sample)
  void (*linear)(ThreadPool&, const Matrix&, HiddenStates x, int rows, HiddenStates y);
  void (*gather)(ThreadPool&, const Matrix&, const int32_t* ids, int rows, float* y);
  void (*lora)(ThreadPool&, const LoraTile*, int num_tiles, HiddenStates x, int inputs,
               size_t addend_stride);
  void (*route)(ThreadPool&, const Routing&, const float* logits, int rows, int32_t* ids,
                float* weights);
  void (*add_experts)(ThreadPool&, const ExpertOutputs&, int rows, float* y);
  void (*norm)(ThreadPool&, const Norm&, float* x, const float* update, int rows, HiddenStates y);
  void (*section_norm)(ThreadPool&, const Norm* sections, int count, float* x, int width, int rows);
  void (*pointwise)(ThreadPool&, const Pointwise&, int rows);
  void (*recur)(ThreadPool&, const Recurrence&, const float* inputs, HiddenStates y);
  void (*attend)(ThreadPool&, const Attention&, const float* qkv, HiddenStates y);
  void (*edit_logits)(ThreadPool&, const LogitEdits&, float* logits, int width);
  void (*mask_logits)(ThreadPool&, const TokenMasks&, float* logits, int width);
  void (*sample)(ThreadPool&, const Logits&, const Sample*, int32_t* tokens);
  void (*logprobs)(ThreadPool&, const Logits&, const int32_t* tokens, int top, int32_t* ids,
                   float* logprobs);
};

// The kernels for quantised weights. They have a table of their own, because processors with the
// same floating-point instructions may have different integer instructions.
struct QuantizedKernelTable {
  int byte_depth;  // how many 8-bit codes of one output lie together
  void (*linear)(ThreadPool&, const QuantizedMatrix&, HiddenStates x, int rows, HiddenStates y);
  void (*gather)(ThreadPool&, const QuantizedMatrix&, const int32_t* ids, int rows, float* y);
};

extern const QuantizedKernelTable portable_quantized_kernels, arm_dotprod_quantized_kernels,
    avx2_quantized_kernels, avx_vnni_quantized_kernels, avx512_quantized_kernels,
    avx512_vnni_quantized_kernels;
extern const KernelTable portable_kernels, avx2_kernels, avx512_kernels, avx512_bf16_kernels,
    amx_kernels;

}  // namespace octavo
