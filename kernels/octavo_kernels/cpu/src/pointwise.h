// An activation, a product and a sum, for what a linear layer cannot fuse.
#pragma once

#include "activations.h"

namespace octavo {
namespace {

void pointwise(ThreadPool& pool, const Pointwise& p, int rows) {
  const int task_rows = ceil_div(16384, p.width);
  pool.run(ceil_div(rows, task_rows), [&](int task) {
    for (int row = task * task_rows; row < minimum(rows, (task + 1) * task_rows); ++row) {
      const float* x = p.x + size_t(row) * p.x_stride;
      float* y = p.y + size_t(row) * p.y_stride;
      for (int i = 0; i < p.width; i += kLanes) {
        const int count = p.width - i;
        const Vec own = p.x_stride == 1 ? broadcast(*x) : load(x + i, count, 0);
        Vec result = p.factors
                         ? activate(p.activation, own,
                                    load(p.factors + size_t(row) * p.factor_stride + i, count, 0))
                         : activate(p.activation, own);
        if (p.adds) result += load(y + i, count, 0);
        store(y + i, result * p.scale, count);
      }
    }
  });
}

}  // namespace
}  // namespace octavo
