// Cuts a batch's attention into tiles, once for all layers.
#pragma once

#include <vector>

#include "kernels.h"

namespace octavo {

// One sequence's tokens in a batch.
struct Chunk {
  const int32_t* block_table;  // only its entries from `first_block` on may be read
  int first_block;
  int first_token, first_position, num_tokens;
};

// Holds the arrays that an Attention's tiles and pages point to.
class AttentionPlan {
 public:
  // Reads the shapes in `a`, and sets its tiles and pages. They are valid until the next call.
  void plan(Attention& a, const std::vector<Chunk>& chunks, size_t num_threads);

 private:
  void add_pages(const Attention& a, const Chunk& chunk, int kv_head);

  std::vector<AttentionTile> tiles_;
  std::vector<size_t> page_offsets_;
};

}  // namespace octavo
