// Where the floats of one sequence's recurrent state lie, for one layer.
#pragma once

#include "kernels.h"
#include "simd.h"

namespace octavo {
namespace {

// A matrix is stored in strips of this many columns, each as [key size][kStrip], so that the strip
// that a loop works on stays in L1.
constexpr int kStrip = 2 * kLanes;
static_assert(kGranule % kStrip == 0);

class StateBlocks {
 public:
  StateBlocks(const Recurrence& r, int table) : r(r), blocks(r.block_tables + table) {}

  // Points rows[k] at row k of one strip of a value head's matrix.
  void find_strip(int head, int column, float** rows) const {
    const size_t first = size_t(head) * r.matrix_floats + column * r.key_size;
    for_each_run(first, r.key_size * kStrip, [&](float* run, size_t, size_t count) {
      for (size_t i = 0; i < count; i += kStrip) *rows++ = run + i;
    });
  }

  // Copies one token's inputs for a key head out of the ring, or into it.
  void read_slot(int key_head, int position, float* to) const {
    for_each_run(slot(key_head, position), r.slot_floats,
                 [&](float* run, size_t done, size_t count) {
                   memcpy(to + done, run, count * sizeof(float));
                 });
  }

  void write_slot(int key_head, int position, const float* from) const {
    for_each_run(slot(key_head, position), r.slot_floats,
                 [&](float* run, size_t done, size_t count) {
                   memcpy(run, from + done, count * sizeof(float));
                 });
  }

 private:
  size_t slot(int key_head, int position) const {
    const size_t rings = size_t(r.num_key_heads) * r.heads_per_key * r.matrix_floats;
    return rings + (key_head * r.num_slots + position % r.num_slots) * r.slot_floats;
  }

  // Calls body(run, floats before the run, floats in the run) for the runs that make up a range.
  template <class Body>
  OCTAVO_INLINE void for_each_run(size_t first, size_t count, const Body& body) const {
    first += r.layer * r.layer_floats;
    size_t piece = first / r.piece_floats, offset = first % r.piece_floats;
    for (size_t done = 0; done < count; ++piece, offset = 0) {
      const size_t place = piece % r.num_planes * r.num_blocks + blocks[piece / r.num_planes];
      const size_t own = minimum(count - done, r.piece_floats - offset);
      body(r.cache + place * r.piece_floats + offset, done, own);
      done += own;
    }
  }

  const Recurrence& r;
  const int32_t* blocks;
};

}  // namespace
}  // namespace octavo
