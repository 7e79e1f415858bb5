// Defines one instruction set's table of kernels for quantised weights. This file is compiled once
// for each instruction set, under the rules in kernels.cpp.
#include "quantized_linear.h"

namespace octavo {

const QuantizedKernelTable OCTAVO_TABLE = {ByteFormat::kDepth, quantized_linear, quantized_gather};

}  // namespace octavo
