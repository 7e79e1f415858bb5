#include "attention_plan.h"

#include <algorithm>

namespace octavo {
namespace {

// Large tiles read the cache least often, but each thread needs several to even out the work.
int rows_per_tile(size_t batch_rows, size_t num_threads) {
  size_t rows = kAttentionRows;
  while (rows > kAttentionRows / 4 && batch_rows < rows * 4 * num_threads) rows /= 2;
  return rows;
}

}  // namespace

void AttentionPlan::plan(Attention& a, const std::vector<Chunk>& chunks, size_t num_threads) {
  tiles_.clear();
  page_offsets_.clear();
  CachePages& pages = a.pages;
  pages.per_block = (block_bytes(a) + kPageBytes - 1) / kPageBytes;
  pages.bytes = block_bytes(a) / pages.per_block;
  // A span's keys are all read in the first half of the span's time.
  pages.lead = kSpan / 2 * pages.per_block / a.block_size + kStreams;

  size_t batch_rows = 0;
  for (const Chunk& chunk : chunks) batch_rows += size_t(chunk.num_tokens) * a.num_heads;
  const int tile_rows = rows_per_tile(batch_rows, num_threads);
  for (const Chunk& chunk : chunks) {
    const int rows = chunk.num_tokens * (a.num_heads / a.num_kv_heads);
    for (int head = 0; head < a.num_kv_heads; ++head) {
      const size_t first_page = page_offsets_.size() - chunk.first_block * pages.per_block;
      for (int row = 0; row < rows; row += tile_rows) {
        tiles_.push_back({chunk.block_table, head, chunk.first_token, chunk.first_position, row,
                          std::min(tile_rows, rows - row), first_page});
      }
      add_pages(a, chunk, head);
    }
  }
  page_offsets_.resize(page_offsets_.size() + pages.lead + kStreams);
  pages.offsets = page_offsets_.data();
  a.tiles = tiles_.data();
  a.num_tiles = tiles_.size();
}

void AttentionPlan::add_pages(const Attention& a, const Chunk& chunk, int kv_head) {
  for (int i = chunk.first_block; i <= (chunk.first_position + chunk.num_tokens - 1) / a.block_size;
       ++i) {
    const size_t block = kv_head * a.head_stride + chunk.block_table[i] * a.block_stride;
    for (size_t page = 0; page < a.pages.per_block; ++page)
      page_offsets_.push_back(block + page * a.pages.bytes);
  }
}

}  // namespace octavo
