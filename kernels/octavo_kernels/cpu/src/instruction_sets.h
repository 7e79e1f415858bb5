// Which of the compiled instruction sets this processor can run.
#pragma once

#include <vector>

#include "kernels.h"

namespace octavo {

struct InstructionSet {
  const char* name;
  const KernelTable* table;
  const QuantizedKernelTable* quantized_table;
  bool has_fast_bfloat16;  // whether bfloat16 products are faster here than float32 ones
};

// The most capable comes first.
std::vector<InstructionSet> runnable_instruction_sets();

}  // namespace octavo
