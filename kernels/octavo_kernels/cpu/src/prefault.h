// Takes the faults of the KV cache's huge pages on all threads at once.
#pragma once

#include <vector>

#include "kernels.h"

namespace octavo {

// A page of the cache gets its memory when it is first written. In a virtual machine that can take
// milliseconds for a huge page, and a new block may need a page for each KV head of each layer.
// Inside the kernels, these faults would come one at a time, with all the other threads waiting.
class Prefaulter {
 public:
  Prefaulter(uint8_t* cache, size_t bytes, int num_blocks)
      : cache_(cache), bytes_(bytes), is_faulted_(num_blocks) {}

  // Touches each block that the batch is the first to use: one byte in every head and layer.
  void fault(ThreadPool& pool, const Attention& a) {
    std::vector<size_t> offsets;
    for (int token = 0; token < a.num_tokens; ++token) {
      const size_t block = a.slot_mapping[token] / a.block_size;
      if (!is_faulted_[block]) offsets.push_back(block * a.block_stride);
      is_faulted_[block] = true;
    }
    if (offsets.empty()) return;
    pool.run(bytes_ / a.head_stride, [&](int head) {
      for (size_t offset : offsets) {
        // An atomic OR reads and writes in one access, where a separate read would fault by itself.
        // Without volatile, the compiler could reduce it to a read.
        volatile uint8_t* byte = cache_ + head * a.head_stride + offset;
        __atomic_fetch_or(byte, 0, __ATOMIC_RELAXED);
      }
    });
  }

 private:
  uint8_t* cache_;
  size_t bytes_;
  std::vector<bool> is_faulted_;  // by block
};

}  // namespace octavo
