// Defines one instruction set's table of kernels. It is compiled once for each.
//
// Two rules hold in every header below:
// - A row's sums run in one fixed order, whatever the tile, the batch or the thread.
// - All code has internal linkage and calls no standard template. The linker keeps one copy of an
//   inline function, and might keep the AVX-512 one for a processor without AVX-512.
#include "attention.h"
#include "linear.h"
#include "logit_edits.h"
#include "lora.h"
#include "norm.h"
#include "pointwise.h"
#include "recurrence.h"
#include "routing.h"
#include "sampling.h"

namespace octavo {

const KernelTable OCTAVO_TABLE = {
    kLanes,       sizeof(Sample), linear, gather, lora,        route,       add_experts, norm,
    section_norm, pointwise,      recur,  attend, edit_logits, mask_logits, sample,      logprobs};

}  // namespace octavo
